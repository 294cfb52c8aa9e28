//! The jobs that the binary runs by itself.

mod bench;
mod inference;
mod instance;
mod options;
mod plan;
mod report;
mod train;

use std::process::ExitCode;

use popdist::Topology;
use poprun_run::console::{self, Console};

use inference::{evaluate, predict};
use instance::Instance;

/// A built-in job and its options. This and the two functions below serve the binary alone.
#[doc(hidden)]
#[derive(Clone, Debug, clap::Subcommand)]
#[non_exhaustive]
pub enum Job {
    /// Train a model, and score it on the test split after each epoch
    Train(Box<train::Options>),
    /// Score a model on the test split
    Evaluate(Box<evaluate::Options>),
    /// Write a model's predictions to a file, in the order of the data
    Predict(Box<predict::Options>),
    /// Time a collective, and print its bandwidth
    Bench(bench::Options),
    /// Print the layout, a model's split over the IPUs, and their memory
    Plan(Box<plan::Options>),
    /// Write RUN_DIR/report.html, a page of a run's curves and tables
    Report(report::Options),
}

impl Job {
    /// Checks what can be checked without reading a file or starting an instance.
    pub fn validate(&self) -> Result<(), String> {
        match self {
            Job::Train(options) => options.validate(),
            Job::Predict(options) => options.validate(),
            Job::Plan(options) => options.validate(),
            _ => Ok(()),
        }
    }

    /// Whether the job needs no instances, and is for [`run_locally`].
    pub fn is_local(&self) -> bool {
        matches!(self, Job::Plan(_) | Job::Report(_))
    }

    fn wants_json(&self) -> bool {
        match self {
            Job::Train(options) => options.format.json,
            Job::Evaluate(options) => options.common.format.json,
            Job::Predict(options) => options.common.format.json,
            Job::Plan(options) => options.format.json,
            Job::Bench(options) => options.format.json,
            Job::Report(_) => false,
        }
    }

    fn execute(&self, instance: &mut Instance) -> anyhow::Result<()> {
        match self {
            Job::Train(options) => train::run(options, instance),
            Job::Evaluate(options) => evaluate::run(options, instance),
            Job::Predict(options) => predict::run(options, instance),
            Job::Bench(options) => bench::run(options, instance),
            _ => self.execute_locally(instance.communicator.topology(), instance.console),
        }
    }

    fn execute_locally(&self, topology: &Topology, console: Console) -> anyhow::Result<()> {
        match self {
            Job::Plan(options) => plan::run(options, topology, console),
            Job::Report(options) => report::run(options, console),
            _ => anyhow::bail!("this job needs instances"),
        }
    }
}

/// Acts as one instance of `job`. The environment says which.
#[doc(hidden)]
pub fn run(job: Job) -> ExitCode {
    Instance::serve(job.wants_json(), |instance| job.execute(instance))
}

/// Runs a job that [is local](Job::is_local) in this process, for the layout of `topology`.
#[doc(hidden)]
pub fn run_locally(job: Job, topology: &Topology) -> ExitCode {
    let console = Console::new(true, job.wants_json());
    match job
        .execute_locally(topology, console)
        .and_then(|()| console::check_stdout())
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            console.note(format_args!("error: {}", instance::describe(&error)));
            ExitCode::FAILURE
        }
    }
}
