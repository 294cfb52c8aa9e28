//! Keeps a forked child away from the job.
//!
//! Close-on-exec does not cover a child that never executes anything, such as a data loader's
//! worker. If it kept our sockets open, peers would not notice this instance's death.

use std::{
    os::fd::RawFd,
    sync::{
        Once,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

/// Has one bit for each descriptor number, up to the kernel's usual limit. These are atomics
/// because another thread could be holding a lock at the moment of the fork.
static WATCHED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// Remembers which process created it, so that a forked child can find out that it is one without a
/// system call.
#[derive(Clone, Copy)]
pub struct Origin(usize);

impl Origin {
    pub fn here() -> Self {
        Self(FORKS.load(Relaxed))
    }

    pub fn is_here(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// For as long as this exists, a forked child does not keep the descriptor. Drop it before closing
/// the descriptor.
pub struct CloseOnFork(usize);

impl CloseOnFork {
    pub fn new(descriptor: RawFd) -> Self {
        static INSTALL: Once = Once::new();
        // SAFETY: the handler uses only atomics and async-signal-safe calls.
        INSTALL.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
        });
        let bit = descriptor as usize;
        if let Some(word) = WATCHED.get(bit / 64) {
            WORDS_IN_USE.fetch_max(bit / 64 + 1, Relaxed);
            word.fetch_or(1 << (bit % 64), Relaxed);
        }
        Self(bit)
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if let Some(word) = WATCHED.get(self.0 / 64) {
            word.fetch_and(!(1 << (self.0 % 64)), Relaxed);
        }
    }
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    // Objects in the child still own the numbers, so each is replaced rather than closed.
    // SAFETY: a plain system call without pointers.
    let stand_in = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
    for (index, word) in WATCHED[..WORDS_IN_USE.load(Relaxed)].iter().enumerate() {
        let mut bits = word.swap(0, Relaxed);
        while bits != 0 {
            let descriptor = (index * 64) as RawFd + bits.trailing_zeros() as RawFd;
            // SAFETY: the descriptor is one of ours, and stays open.
            unsafe { libc::dup3(stand_in, descriptor, libc::O_CLOEXEC) };
            bits &= bits - 1;
        }
    }
    // SAFETY: it was opened above, and nothing else knows it.
    unsafe { libc::close(stand_in) };
}
