//! How many GPUs a program on this host would see.

use std::process::Command;

const DEVICE_LISTS: [&str; 3] = [
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
];

/// Those in the list that restricts the program, or else all of NVIDIA's.
pub(crate) fn visible() -> u32 {
    let Some(list) = DEVICE_LISTS
        .iter()
        .find_map(|name| std::env::var(name).ok())
    else {
        return installed();
    };
    // CUDA stops at the first entry that names no device, such as -1.
    let is_device =
        |it: &&str| it.parse::<u32>().is_ok() || it.starts_with("GPU-") || it.starts_with("MIG-");
    list.split(',').map(str::trim).take_while(is_device).count() as u32
}

pub(crate) fn installed() -> u32 {
    let listing = Command::new("nvidia-smi")
        .arg("-L")
        .output()
        .map(|it| it.stdout);
    let listing = listing.unwrap_or_default();
    listing
        .split(|&byte| byte == b'\n')
        .filter(|line| line.starts_with(b"GPU "))
        .count() as u32
}
