//! This process as one instance of a built-in job.

use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::Signal;
use popdist::{Communicator, Scheduler};
use poprun_runtime::{Isa, SessionOptions};

use crate::data::arguments::positive_count;
use poprun_run::console::{self, Console};
use poprun_run::recovery::Stopped;

/// What every job gets: its peers, its share of the CPU and its console.
pub struct Instance {
    pub communicator: Communicator,
    pub threads: usize,
    pub isa: Isa,
    /// Whether the job was given `--precision bf16`.
    pub is_bf16: bool,
    pub console: Console,
    json: bool,
}

impl Instance {
    /// Joins the job and does `work`. An error is printed once, however many instances meet it.
    pub fn serve(json: bool, work: impl FnOnce(&mut Self) -> Result<()>) -> ExitCode {
        let communicator = match popdist::init() {
            Ok(communicator) => communicator,
            // The launcher is about to say what failed.
            Err(popdist::Error::Failed(_)) if Scheduler::detect() == Some(Scheduler::Poprun) => {
                return ExitCode::FAILURE;
            }
            Err(error) => {
                Console::new(true, json).note(format_args!("error: {error}"));
                return ExitCode::FAILURE;
            }
        };
        let mut instance = Self {
            console: Console::new(communicator.index() == 0, json),
            communicator,
            threads: 1,
            isa: Isa::default(),
            is_bf16: false,
            json,
        };
        let outcome = cpu_share().and_then(|share| {
            (instance.threads, instance.isa) = share;
            work(&mut instance)?;
            console::check_stdout()
        });
        let communicator = &instance.communicator;
        match outcome.map_err(anyhow::Error::downcast::<Stopped>) {
            Ok(()) => ExitCode::SUCCESS,
            Err(Ok(stopped)) => {
                instance.console.note(&stopped);
                // No instance leaves, and so has the others ended, before that line is out.
                let _ = communicator.barrier();
                stopped.exit_code()
            }
            Err(Err(error)) if matches!(error.downcast_ref(), Some(popdist::Error::Left)) => {
                ExitCode::from(128 + Signal::SIGTERM as u8)
            }
            Err(Err(error)) => {
                match error.chain().any(is_transient) {
                    true => communicator.report_error(&describe(&error)),
                    false => communicator.report_bad_input(&describe(&error)),
                }
                ExitCode::FAILURE
            }
        }
    }

    /// Takes this instance's place in a new generation, where another may be the one to speak.
    pub fn move_to(&mut self, communicator: Communicator) {
        self.console = Console::new(communicator.index() == 0, self.json);
        self.communicator = communicator;
    }

    /// The options for scoring. It has no micro-batches to pipeline, so it runs as one stage.
    pub fn unsplit_options(&self) -> SessionOptions {
        self.session_options().ipus_per_replica(1)
    }

    /// The threads, kernels, precision and stages that this instance's sessions use.
    pub fn session_options(&self) -> SessionOptions {
        SessionOptions::default()
            .threads(self.threads)
            .isa(self.isa)
            .bf16_products(self.is_bf16)
            .ipus_per_replica(self.communicator.topology().num_ipus_per_replica())
    }
}

/// The error with its causes, and with the fix where the system's own words do not show it.
pub fn describe(error: &anyhow::Error) -> String {
    let mut faults = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>());
    match faults.any(|fault| fault.kind() == io::ErrorKind::FileTooLarge) {
        true => format!("{error:#}; raise the limit with ulimit -f"),
        false => format!("{error:#}"),
    }
}

/// Whether a restart may cure it: a fault between instances, or a lack of memory.
fn is_transient(cause: &(dyn std::error::Error + 'static)) -> bool {
    matches!(
        cause.downcast_ref(),
        Some(popdist::Error::Failed(_) | popdist::Error::Io { .. })
    ) || matches!(
        cause.downcast_ref(),
        Some(poprun_runtime::Error::OutOfMemory(_))
    )
}

fn cpu_share() -> Result<(usize, Isa)> {
    let variable = |name| std::env::var(name).ok().filter(|text| !text.is_empty());
    let threads = variable("POPRUN_THREADS")
        .map(|text| positive_count(&text).map_err(|why| anyhow!("POPRUN_THREADS={text}: {why}")));
    let isa = variable("POPRUN_ISA").map(|text| text.parse().context("POPRUN_ISA"));
    Ok((
        threads.transpose()?.unwrap_or(1),
        isa.transpose()?.unwrap_or_default(),
    ))
}
