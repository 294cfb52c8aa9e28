//! Memory that two processes share. It is a sealed memfd, so it has no name to leave behind and
//! takes nothing from `/dev/shm`.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    ptr::{self, NonNull},
    slice,
    sync::atomic::AtomicU64,
};

use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    mm::{self, MapFlags, ProtFlags},
    process::{Resource, getrlimit},
};

pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Returns zeroed memory, and the file through which another process can map it.
    pub fn create(len: usize) -> io::Result<(Self, OwnedFd)> {
        // Going past this limit would raise SIGXFSZ.
        let limit = getrlimit(Resource::Fsize).current;
        if limit.is_some_and(|limit| limit < len as u64) {
            let problem = "the file size limit is too low";
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
        }
        let file = fs::memfd_create("popdist", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // A shortage shows here as an error, and not later as SIGBUS.
        rustix::io::retry_on_intr(|| fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64))?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok((Self::open(&file)?, file))
    }

    pub fn open(file: impl AsFd) -> io::Result<Self> {
        let len = fs::fstat(&file)?.st_size as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // Otherwise each page would fault in the middle of a call, for a ring's whole first lap.
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: the kernel picks an address that nothing else uses.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, flags, file, 0)? };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: it is in bounds and aligned, and both sides use it only as an atomic.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }

    /// # Safety
    /// The other process must not write these bytes while the slice lives.
    pub unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: they are in bounds, and the caller vouches for the rest.
        unsafe { slice::from_raw_parts(self.at(offset, len), len) }
    }

    /// # Safety
    /// The other process must not use these bytes while the slice lives.
    pub unsafe fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: they are in bounds, and the caller vouches for the rest.
        unsafe { slice::from_raw_parts_mut(self.at(offset, len), len) }
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= self.len && offset <= self.len - len);
        self.start.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it any more.
        unsafe { mm::munmap(self.start.as_ptr().cast(), self.len).ok() };
    }
}
