//! Whole jobs over real sockets and shared memory.

mod collectives;
mod mistakes;
mod order;
mod support;
