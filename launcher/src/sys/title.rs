//! The name and the command line by which `ps` and `pkill` know this process.

use std::ffi::CStr;

/// Replaces both with `title`, or with as much of it as fits. Call it before any thread starts.
pub(crate) fn set(title: &CStr) {
    let _ = nix::sys::prctl::set_name(title);
    let Some([start, end]) = command_line() else {
        return;
    };
    let title = title.to_bytes();
    // SAFETY: the kernel put the arguments at these addresses, on the main thread's stack. The
    // standard library only ever hands out copies of them, and no other thread is making one.
    let room = unsafe {
        std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(start), end - start)
    };
    let len = title.len().min(room.len() - 1);
    room.fill(0);
    room[..len].copy_from_slice(&title[..len]);
}

/// The addresses at which the command line starts and ends, from fields 48 and 49 of
/// `/proc/self/stat`.
fn command_line() -> Option<[usize; 2]> {
    let (_, fields) = super::descendants::stat("self")?;
    let from_third = fields.split(' ');
    let mut addresses = from_third.skip(48 - 3).map(|field| field.parse().ok());
    let (start, end) = (addresses.next()??, addresses.next()??);
    // Under an emulator such as QEMU, they may be another program's.
    let own_len: usize = std::env::args_os().map(|word| word.len() + 1).sum();
    (own_len > 0 && start + own_len == end).then_some([start, end])
}
