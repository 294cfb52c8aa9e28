//! Messages on a byte stream: each is a little-endian `u32` length, then that many bytes of
//! bincode. This is public for the launcher, and not part of the stable API.

use std::io;

use serde::{Serialize, de::DeserializeOwned};

/// This leaves room for the roster of the largest job.
const FRAME_BYTES_MAX: usize = 16 << 20;

/// Encodes `message`, with its length in front.
pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let body = bincode::serde::encode_to_vec(message, bincode::config::standard())
        .expect("messages are plain data");
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

/// The length of the body that follows `prefix`.
pub fn body_length(prefix: [u8; 4]) -> io::Result<usize> {
    match u32::from_le_bytes(prefix) as usize {
        length @ ..=FRAME_BYTES_MAX => Ok(length),
        length => Err(io::Error::other(format!("a frame of {length} bytes"))),
    }
}

/// Decodes a body, which must hold one message and nothing more.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    let config = bincode::config::standard().with_limit::<FRAME_BYTES_MAX>();
    match bincode::serde::decode_from_slice(body, config) {
        Ok((message, used)) if used == body.len() => Ok(message),
        Ok(_) => Err(io::Error::other("bytes are left over in a frame")),
        Err(problem) => Err(io::Error::other(problem)),
    }
}
