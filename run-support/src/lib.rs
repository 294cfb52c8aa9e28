//! What a training loop needs around its session, whoever wrote the loop.
//!
//! - [`JobLink`] joins a session to the instances of a job.
//! - [`recovery`] gives the loop checkpoints, restarts and pre-emption.
//!
//! The hidden modules keep the rest of a run folder for the built-in jobs and for Python, and may
//! change in any release. Nothing here parses a command line, or reads a model or a data set.

#![warn(missing_docs, missing_debug_implementations)]

#[doc(hidden)]
pub mod console;
#[doc(hidden)]
pub mod files;
#[doc(hidden)]
pub mod folder;
mod job_link;
#[doc(hidden)]
pub mod progress;
pub mod recovery;
#[doc(hidden)]
pub mod report;
#[doc(hidden)]
pub mod script;

/// The crate of the errors that this one returns.
pub use anyhow;
pub use job_link::JobLink;
