//! Whole jobs over real sockets and shared memory.

mod collectives;
mod mistakes;
mod order;
mod processes;
mod resources;
mod strangers;
mod support;
