//! What can go wrong, locally and across the job.

use std::{fmt, io, sync::Arc};

use serde::{Deserialize, Serialize};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings or the environment do not describe a job that can run.
    #[error("{0}")]
    Config(String),
    /// The arguments of a call are wrong.
    #[error("{0}")]
    Usage(String),
    /// The operating system refused something.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being attempted.
        action: String,
        /// What the system said.
        cause: Arc<io::Error>,
    },
    /// The job has failed. Every instance gets the same, first, failure.
    #[error("{0}")]
    Failed(Failure),
    /// [`Config::interrupt`](crate::Config::interrupt) ended the wait.
    #[error("interrupted while waiting for other instances")]
    Interrupted,
    /// This communicator's generation has ended, for the reason given, and the job goes on:
    /// [`rejoin`](crate::Communicator::rejoin) it. Only a program that has called
    /// [`start_healing`](crate::Communicator::start_healing) gets this.
    #[error("the job's instances have changed: {0}")]
    Regrouping(String),
    /// This instance's host was told to stop, and the job has gone on without it. Exit, and leave
    /// out what comes after the loop. Only [`admit`](crate::Communicator::admit) and
    /// [`rejoin`](crate::Communicator::rejoin) return this.
    #[error("this instance has left the job, which goes on without it")]
    Left,
}

impl Error {
    pub(crate) fn io(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::Io {
            action: action.into(),
            cause: Arc::new(cause.into()),
        }
    }
}

/// The event that ended a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failure {
    /// What happened.
    pub kind: FailureKind,
    /// The instance to blame.
    pub instance: usize,
    /// A description for people.
    pub message: String,
}

/// The ways in which a job fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FailureKind {
    /// The instance died, or left or gave up while its peers needed it.
    Died,
    /// The instance sent no heartbeat within the timeout.
    Silent,
    /// The instance is alive but did not arrive within the collective timeout.
    Late,
    /// Instances disagree about a call or about the job's settings, or one made a wrong call.
    Mismatch,
    /// The instance reported an error of its own.
    Error,
    /// The instance reported an error that a restart would only repeat.
    BadInput,
}

impl Failure {
    /// Describes a failure that is blamed on `instance`.
    #[doc(hidden)]
    pub fn new(kind: FailureKind, instance: usize, message: impl Into<String>) -> Self {
        Self {
            kind,
            instance,
            message: message.into(),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}
