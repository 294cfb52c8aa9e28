//! The error for bad options, and how any other error becomes an exit status.

use std::io::{self, Write};

/// Launch options that cannot be followed. The text names the option and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadOptions(String);

impl From<String> for BadOptions {
    fn from(message: String) -> Self {
        Self(message)
    }
}

impl From<&str> for BadOptions {
    fn from(message: &str) -> Self {
        Self(message.into())
    }
}

/// Prints the error, if there is one, and gives status 1 for it.
pub(crate) fn status_of(outcome: io::Result<u8>) -> u8 {
    outcome.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: {error}");
        1
    })
}
