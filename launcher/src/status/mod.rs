//! `poprun-rs status`, and the socket on which a launcher answers it.

mod client;
mod server;
mod table;

pub use self::client::{StatusOptions, show_status};
pub(crate) use self::server::{Question, Questions};

/// An abstract socket's name. The job's id follows, so that nobody can take the name first.
const SOCKET_PREFIX: &str = "poprun-rs/status/";
