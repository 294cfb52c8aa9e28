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
    /// A model that may be valid, but needs an op, type, opset or gradient that the runtime lacks.
    #[error("{0}")]
    Unsupported(String),
    /// The system refused memory or a thread. The same call may succeed once more is free.
    #[error("{0}")]
    OutOfMemory(String),
    /// The `Link` to the other instances failed.
    #[error("cannot exchange data with the other instances")]
    Link(#[source] LinkError),
    /// An earlier run failed in the middle of an update, and no state has been loaded since.
    #[error(
        "an earlier run failed with the weights half updated; load a saved state, or prepare a new session"
    )]
    HalfUpdated,
}

impl Error {
    /// Says where the failure was found, and keeps its kind.
    #[doc(hidden)]
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Invalid(message) => Self::Invalid(format!("{place}: {message}")),
            Self::Unsupported(message) => Self::Unsupported(format!("{place}: {message}")),
            Self::OutOfMemory(message) => Self::OutOfMemory(format!("{place}: {message}")),
            other => other,
        }
    }
}

/// Makes an [`Error::Invalid`] from a format string.
#[macro_export]
macro_rules! invalid {
    ($($format:tt)+) => { $crate::error::Error::Invalid(format!($($format)+)) };
}

/// Makes an [`Error::Unsupported`] from a format string.
#[macro_export]
macro_rules! unsupported {
    ($($format:tt)+) => { $crate::error::Error::Unsupported(format!($($format)+)) };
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

pub use {ensure, invalid, unsupported};
