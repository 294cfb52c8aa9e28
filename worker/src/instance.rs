//! This process as one instance of a built-in job.

use std::process::ExitCode;

use anyhow::{Result, anyhow};

use crate::console::Console;
use crate::options::positive_count;

/// What every job gets: its share of the CPU and its console.
pub struct Instance {
    pub threads: usize,
    /// The kernel set that `POPRUN_ISA` forces.
    pub isa: Option<String>,
    pub console: Console,
}

impl Instance {
    pub fn join(json: bool) -> Result<Self> {
        let index = std::env::var("POPDIST_INSTANCE_INDEX").unwrap_or_else(|_| "0".into());
        Ok(Self {
            threads: threads()?,
            isa: std::env::var("POPRUN_ISA").ok(),
            console: Console::new(index == "0", json),
        })
    }

    /// Reports the error that ended the job, and gives the status to exit with.
    pub fn fail(self, error: &anyhow::Error) -> ExitCode {
        self.console.note(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    }
}

/// Checks the variables that a user may set, so that a mistake in one is reported once.
pub fn check_environment() -> Result<()> {
    threads().map(drop)
}

fn threads() -> Result<usize> {
    match std::env::var("POPRUN_THREADS") {
        Ok(text) => positive_count(&text).map_err(|why| anyhow!("POPRUN_THREADS={text}: {why}")),
        Err(_) => Ok(1),
    }
}
