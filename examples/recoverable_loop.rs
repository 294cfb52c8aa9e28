//! A training loop of your own that survives lost instances and pre-emption, with the same result.
//!
//! ```text
//! cargo build --release --example recoverable_loop
//! poprun-rs --num-instances 3 --num-replicas 4 --max-restarts 2 --min-instances 1 \
//!     target/release/examples/recoverable_loop run
//! ```
//!
//! Kill an instance, or press Ctrl-C and run the command again.

use std::process::ExitCode;

use anyhow::{Context, Result};
use popdist::Communicator;
use poprun_runtime::ndarray::array;
use poprun_runtime::{Adam, Builder, DType, DataFlow, Reduction, SessionOptions, TrainingSession};
use poprun_worker::JobLink;
use poprun_worker::recovery::{Checkpoint, Existing, Recovery, RecoveryOptions};

fn main() -> Result<ExitCode> {
    let communicator = popdist::init()?;
    Ok(train(&communicator).unwrap_or_else(|error| {
        // The job prints its first error, once. A lost peer comes first, and is retried; any
        // other error of this program would only happen again.
        communicator.report_bad_input(&format!("{error:#}"));
        ExitCode::FAILURE
    }))
}

fn train(communicator: &Communicator) -> Result<ExitCode> {
    let mut arguments = std::env::args().skip(1);
    let folder = arguments
        .next()
        .context("usage: recoverable_loop RUN_DIR [STEPS]")?;
    let steps: u64 = arguments
        .next()
        .map_or(Ok(1_000_000), |steps| steps.parse())?;

    // The model is one number, which is drawn to the median of the samples.
    let mut builder = Builder::new();
    let sample = builder.input("sample", DType::F32, &[1])?;
    let median = builder.variable("median", array![0f32])?;
    let error = builder.sub(median, sample)?;
    let loss = builder.l1_loss(error, 1.0, Reduction::Mean)?;
    let (options, link) = (SessionOptions::default(), JobLink::new(communicator));
    let mut session = TrainingSession::new(
        &builder.finish(),
        loss,
        Adam::new(0.01),
        DataFlow::new(1),
        options,
        link,
    )?;

    let options = RecoveryOptions::default()
        .folder(folder, Existing::Resume)
        .setting("model", "median");
    let (mut recovery, checkpoint) = Recovery::open(communicator, options)?;
    if let Some(checkpoint) = checkpoint {
        session.load_state(&checkpoint.state)?;
    }

    for step in session.steps() + 1..=steps {
        // Each sample is a function of the step and the replica, so any layout can carry on.
        let replicas = communicator.topology().local_replicas();
        for (value, replica) in session.input_mut(sample)?.iter_mut().zip(replicas) {
            *value = ((step * 37 + replica as u64 * 11) % 101) as f32 / 10.0;
        }
        session.run()?;
        if let Some(stopped) =
            recovery.after_step(step, || Ok(Checkpoint::new(step, session.state()?)))?
        {
            if communicator.index() == 0 {
                eprintln!("stopped after step {step}; run the same command to carry on");
            }
            return Ok(stopped.exit_code());
        }
    }
    recovery.finish(Checkpoint::new(session.steps(), session.state()?))?;

    let weights = session.weights()?;
    if communicator.index() == 0 {
        println!("median {}", weights["median"].to_f32().sum());
    }
    Ok(ExitCode::SUCCESS)
}
