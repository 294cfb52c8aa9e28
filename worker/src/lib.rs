//! The built-in jobs of poprun-rs, with their data sets and run folders.

mod console;
pub mod data;
mod instance;
mod link;
pub mod metrics;
mod options;
pub mod scoring;
mod train;

use std::process::ExitCode;

use instance::Instance;

pub use link::JobLink;

/// A built-in job and its options.
#[derive(Clone, Debug, clap::Subcommand)]
#[non_exhaustive]
pub enum Job {
    /// Train a model, and score it on the test split after each epoch
    Train(Box<train::Options>),
}

impl Job {
    /// Checks what can be checked without reading a file or starting an instance.
    pub fn validate(&self) -> Result<(), String> {
        match self {
            Job::Train(options) => options.validate(),
        }?;
        instance::check_environment().map_err(|error| format!("{error:#}"))
    }

    fn wants_json(&self) -> bool {
        match self {
            Job::Train(options) => options.format.json,
        }
    }

    fn execute(&self, instance: &mut Instance) -> anyhow::Result<()> {
        match self {
            Job::Train(options) => train::run(options, instance),
        }
    }
}

/// Acts as one instance of `job`. The environment says which.
pub fn run(job: Job) -> ExitCode {
    let mut instance = match Instance::join(job.wants_json()) {
        Ok(instance) => instance,
        Err(error) => {
            eprintln!("error: {error:#}");
            return ExitCode::FAILURE;
        }
    };
    match job.execute(&mut instance) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => instance.fail(&error),
    }
}
