//! Another process's memory, read while it runs. Anything there may be half written.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::unistd::Pid;

/// No name or line table is longer.
const MAX_BYTES: u64 = 1 << 20;

pub(super) struct Memory(File);

impl Memory {
    pub fn of(pid: Pid) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/mem")).map(Self)
    }

    pub fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact_at(&mut bytes, address).ok()?;
        Some(bytes)
    }

    /// A pointer or a size. Larger values are neither, and adding to them might overflow.
    pub fn word(&self, address: u64) -> Option<u64> {
        (self.array(address).map(u64::from_ne_bytes)).filter(|&word| word < 1 << 57)
    }

    pub fn int(&self, address: u64) -> Option<i32> {
        self.array(address).map(i32::from_ne_bytes)
    }

    pub fn bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = (length <= MAX_BYTES).then(|| vec![0; length as usize])?;
        self.0.read_exact_at(&mut bytes, address).ok()?;
        Some(bytes)
    }
}
