//! An encrypted stream is a series of *records*. Each is two Noise messages: a length, and then
//! that many bytes.
//!
//! The length is sealed too. If it were not, a changed one would leave the reader waiting for bytes
//! that never come.

use std::sync::atomic::{AtomicU64, Ordering};

use snow::StatelessTransportState;

pub const TAG_BYTES: usize = 16;
pub const HEAD_BYTES: usize = 2 + TAG_BYTES;
/// Noise allows a message 65,535 bytes. This is the most that keeps elements and cache lines whole.
pub const PAYLOAD_BYTES_MAX: usize = (64 << 10) - 64;

/// A record is not what the other end sent next.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("bytes were changed on the way")]
pub struct Tampered;

/// The keys of one connection. One task may seal while another opens.
pub struct Cipher {
    noise: StatelessTransportState,
    sealed: AtomicU64,
    opened: AtomicU64,
}

pub const fn record_bytes(payload: usize) -> usize {
    HEAD_BYTES + payload + TAG_BYTES
}

impl Cipher {
    pub(super) fn new(noise: StatelessTransportState) -> Self {
        Self {
            noise,
            sealed: AtomicU64::new(0),
            opened: AtomicU64::new(0),
        }
    }

    /// Writes the record of `payload` at the start of `record`, and returns its length.
    pub fn seal(&self, payload: &[u8], record: &mut [u8]) -> usize {
        let (head, body) = record.split_at_mut(HEAD_BYTES);
        let length = (payload.len() as u16).to_le_bytes();
        for (plain, sealed) in [(&length[..], head), (payload, body)] {
            let nonce = self.sealed.fetch_add(1, Ordering::Relaxed);
            let written = self.noise.write_message(nonce, plain, sealed);
            written.expect("the payload fits a message, and the record has room");
        }
        record_bytes(payload.len())
    }

    /// The length of the body that follows `head`.
    pub fn open_head(&self, head: &[u8]) -> Result<usize, Tampered> {
        let mut length = [0; HEAD_BYTES];
        self.open(head, &mut length)?;
        match usize::from(u16::from_le_bytes([length[0], length[1]])) {
            length @ 1..=PAYLOAD_BYTES_MAX => Ok(length + TAG_BYTES),
            _ => Err(Tampered),
        }
    }

    /// Writes the payload of `body` at the start of `payload`, and returns its length. With room
    /// for the whole body there, it allocates nothing.
    pub fn open(&self, body: &[u8], payload: &mut [u8]) -> Result<usize, Tampered> {
        let nonce = self.opened.fetch_add(1, Ordering::Relaxed);
        (self.noise.read_message(nonce, body, payload)).map_err(|_| Tampered)
    }
}
