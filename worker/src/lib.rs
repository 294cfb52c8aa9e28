//! The built-in jobs of poprun-rs, with their data sets and run folders.
//!
//! A Rust program can use these parts of them:
//! - [`JobLink`] joins a session to the instances of a job;
//! - [`recovery`] gives a training loop checkpoints, restarts and pre-emption;
//! - [`data`] reads what `--data` does, and [`ModelFile`] what `--model` does;
//! - [`Scorer`] scores a model, with the same result on any layout.
//!
//! The first two come from `poprun-run`. A program that needs no more should depend on that crate,
//! which builds without the readers and the command line.

#![warn(missing_docs, missing_debug_implementations)]

mod jobs;
mod models;
mod scoring;

/// The crate of the errors that this one returns.
pub use anyhow;
pub use jobs::{Job, run, run_locally};
pub use models::ModelFile;
#[doc(inline)]
pub use poprun_data as data;
pub use poprun_run::{JobLink, recovery};
pub use scoring::Scorer;
pub use scoring::metrics::{ClassMetrics, ErrorMetrics, LabelMetrics, Metrics};
