//! Everything that crosses a connection, and its encoding. No I/O happens here.

pub mod call;
pub mod handshake;
pub mod message;
pub mod records;
