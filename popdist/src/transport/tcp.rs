//! A channel over a TCP connection.
//!
//! The kernel often puts the start of a message at the start of a page. AMD's CPUs copy fifteen
//! times slower to a place less than 32 bytes further into a page than the source, and that is
//! just where `malloc` puts a large buffer. So reads avoid such places.

use std::{io::IoSlice, ops::Range};

use rustix::{
    io::Errno,
    net::{self, RecvFlags, SendAncillaryBuffer, SendFlags},
};

use super::Closed;
use crate::net::Descriptor;

/// A read asks for at least this much, so that a header and a small payload take one system call.
/// Larger payloads are read straight into their destination.
const READ_AHEAD_BYTES: usize = 8 << 10;
/// Bytes that are to be combined pass through a buffer, which is kept small enough to stay in the
/// cache.
const BUFFER_BYTES_MAX: usize = 128 << 10;
const PAGE_BYTES: usize = 4096;

pub struct TcpChannel {
    socket: Descriptor,
    buffer: Vec<u8>,
    unread: Range<usize>,
}

impl TcpChannel {
    pub fn new(socket: Descriptor) -> Self {
        Self {
            socket,
            buffer: Vec::new(),
            unread: 0..0,
        }
    }

    pub fn socket(&self) -> &Descriptor {
        &self.socket
    }

    pub fn send(&mut self, parts: &[IoSlice]) -> Result<usize, Closed> {
        write(&self.socket, parts)
    }

    pub fn peek(&mut self, wanted: usize) -> Result<&[u8], Closed> {
        if self.unread.is_empty() {
            let length = wanted.clamp(READ_AHEAD_BYTES, BUFFER_BYTES_MAX);
            if self.buffer.len() < PAGE_BYTES + length {
                // Growing once, to the full size, keeps later calls free of allocation.
                let is_small = length == READ_AHEAD_BYTES;
                self.buffer =
                    vec![0; PAGE_BYTES + if is_small { length } else { BUFFER_BYTES_MAX }];
            }
            let mid_page = (PAGE_BYTES / 2).wrapping_sub(self.buffer.as_ptr().addr()) % PAGE_BYTES;
            let count = read(&self.socket, &mut self.buffer[mid_page..][..length])?;
            self.unread = mid_page..mid_page + count;
        }
        Ok(&self.buffer[self.unread.clone()])
    }

    pub fn consume(&mut self, bytes: usize) {
        self.unread.start += bytes;
    }

    /// `origin` is as in [`crate::algorithms::Wire::read_directly`].
    pub fn should_bypass_buffer(&self, bytes: usize, origin: usize) -> bool {
        self.unread.is_empty() && bytes >= READ_AHEAD_BYTES && !is_slow_place(origin)
    }

    pub fn read(&mut self, target: &mut [u8]) -> Result<usize, Closed> {
        read(&self.socket, target)
    }
}

fn is_slow_place(address: usize) -> bool {
    // Only AMD's CPUs have SSE4a. Testing for it is cheaper than reading the vendor's name, because
    // the standard library caches the answer.
    #[cfg(target_arch = "x86_64")]
    let is_amd = is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    let is_amd = false;
    is_amd && (1..32).contains(&(address % PAGE_BYTES))
}

pub(super) fn write(socket: &Descriptor, parts: &[IoSlice]) -> Result<usize, Closed> {
    let control = &mut SendAncillaryBuffer::default();
    match net::sendmsg(socket, parts, control, SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        outcome => outcome.map_err(|_| Closed),
    }
}

pub(super) fn read(socket: &Descriptor, target: &mut [u8]) -> Result<usize, Closed> {
    match net::recv(socket, target, RecvFlags::empty()) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Ok((0, _)) | Err(_) => Err(Closed),
        Ok((count, _)) => Ok(count),
    }
}
