//! What can go wrong when a graph is built, prepared or run.

/// The result of most calls in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a `Link` failed.
pub type LinkError = Box<dyn std::error::Error + Send + Sync>;

/// A failure. Its text names the op, tensor or option at fault.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A mistake in the graph, the options or the data.
    #[error("{0}")]
    Invalid(String),
    /// The `Link` to the other instances failed.
    #[error("cannot exchange data with the other instances")]
    Link(#[source] LinkError),
}

impl Error {
    /// Says where the mistake was found.
    #[doc(hidden)]
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Invalid(message) => Self::Invalid(format!("{place}: {message}")),
            other => other,
        }
    }
}

/// Makes an [`Error::Invalid`] from a format string.
#[macro_export]
macro_rules! invalid {
    ($($format:tt)+) => { $crate::error::Error::Invalid(format!($($format)+)) };
}

/// Returns an [`Error::Invalid`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($format:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::invalid!($($format)+));
        }
    };
}

pub use {ensure, invalid};
