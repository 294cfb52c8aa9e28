//! The `train` job.

mod feed;
mod freeze;
mod half;
mod history;
pub mod model;
pub mod objective;
mod options;
mod outcome;
mod progress;
mod rewrite;
mod schedule;
mod timing;
mod trace;
mod trainer;

use anyhow::{Context, Result, ensure};
use popdist::shard::Batching;
use poprun_runtime::{DataFlow, GradientReduction, TrainingSession};

use crate::JobLink;
use crate::data::Splits;
use crate::instance::Instance;
use crate::recovery::{Checkpoint, Recovery};
use crate::run_folder::metrics::Start;
use crate::scoring::Scorer;
use feed::Feed;
use history::History;
use model::{Model, Source};
pub use options::Options;
use outcome::Outcome;
use schedule::Schedule;
use timing::Timing;
use trainer::Trainer;

pub fn run(options: &Options, instance: &Instance) -> Result<()> {
    options.check_output_spares_model()?;
    let source = Source::open(&options.model)?;
    let data = options.data.load_splits(&source.needs())?;
    // Rows that no sample can ever fill would cost memory and time.
    let rows = options.batch_size.min(data.train.len());
    let model = source.fit(&data.train, rows, options.seed, options.new_head)?;
    introduce(instance, &model, &data);
    // The folder comes last, so that a mistake in the data or the model leaves none behind.
    let mut trainer = prepare(options, instance, &model, &data)?;
    let saving = options.recovery(&model.identity, &data);
    let (mut recovery, checkpoint) = Recovery::open(&instance.communicator, saving)?;
    if let Some(checkpoint) = checkpoint {
        resume(&mut trainer, checkpoint)?;
    }
    if let Some(folder) = recovery.output() {
        model.info.publish(folder)?;
    }

    let start = Start {
        restarts: restarts(),
        instances: instance.communicator.size(),
    };
    let resumed_from_step = trainer.session.steps();
    let totals = trainer.run(&mut recovery, start)?;
    let weights = trainer.session.weights()?;
    let outcome = Outcome::new(&trainer, totals, &weights, start, resumed_from_step)?;
    if let Some(folder) = recovery.output() {
        outcome.publish(folder, &model, &weights)?;
    }
    // The result is printed only once every host has its files.
    instance.communicator.barrier()?;
    outcome.print(instance.console, options.saving.output.as_deref());
    Ok(())
}

fn introduce(instance: &Instance, model: &Model, data: &Splits) {
    let console = instance.console;
    console.note(format_args!("data   {}", data.train.describe()));
    console.note(format_args!(
        "model  {}; {} kernels",
        model.description, instance.isa
    ));
    let splits = [&data.train].into_iter().chain(&data.test);
    let warnings: std::collections::BTreeSet<_> =
        splits.flat_map(|split| split.warnings()).collect();
    warnings.iter().for_each(|warning| console.warn(warning));
}

fn prepare<'a>(
    options: &Options,
    instance: &'a Instance,
    model: &Model,
    data: &'a Splits,
) -> Result<Trainer<'a>> {
    ensure!(
        !options.saving.keep_best || data.test.is_some(),
        "--keep-best needs a test split to score, and this data has none: add --holdout 0.1"
    );
    let communicator = &instance.communicator;
    let objective = options
        .objective
        .objective(&model.graph, data.train.target())?;
    let mut batching = Batching::new(
        options.batch_size,
        communicator.topology().num_total_replicas(),
    );
    batching.accumulation = options.gradient_accumulation;
    batching.drop_remainder = options.drop_remainder;
    let feed = Feed::new(
        &data.train,
        &objective,
        batching,
        options.seed,
        communicator.topology().local_replicas(),
    )?;
    let total_steps = feed
        .order
        .steps_per_epoch()
        .saturating_mul(options.epochs as u64);

    let session_options = options
        .split
        .apply(instance.session_options())
        .seed(options.seed)
        .stochastic_rounding(options.stochastic_rounding)
        .reduction(GradientReduction::Mean);
    let flow = DataFlow::new(1).accumulation(batching.accumulation);
    let link = JobLink::new(communicator);
    let session = TrainingSession::new(
        &objective.graph,
        objective.loss,
        objective.optimizer,
        flow,
        session_options,
        link,
    )?;
    // Scoring has no micro-batches to pipeline, so it runs as one stage on all the threads.
    let unsplit = instance.session_options().ipus_per_replica(1);
    let scorer = data
        .test
        .as_ref()
        .map(|test| Scorer::new(&model.graph, test, unsplit, communicator));
    Ok(Trainer {
        instance,
        session,
        feed,
        scorer: scorer.transpose()?,
        schedule: Schedule {
            peak: options.objective.learning_rate,
            warmup_steps: options.warmup_steps,
            decay: options.schedule,
            total_steps,
        },
        last_step: total_steps.min(options.max_steps.unwrap_or(u64::MAX)),
        keep_best: options.saving.keep_best,
        history: History::default(),
        timing: Timing::default(),
        trace: options.trace.clone(),
    })
}

fn resume(trainer: &mut Trainer, checkpoint: Checkpoint) -> Result<()> {
    ensure!(
        checkpoint.step <= trainer.last_step,
        "the run is already at step {}, and these options end it at step {}: raise --epochs or --max-steps",
        checkpoint.step,
        trainer.last_step
    );
    trainer.history = History::from_notes(&checkpoint.notes)?;
    trainer
        .session
        .load_state(&checkpoint.state)
        .context("cannot resume")
}

/// Our launcher and torchrun both set this variable.
fn restarts() -> u64 {
    let count = std::env::var("TORCHELASTIC_RESTART_COUNT").ok();
    count.and_then(|count| count.parse().ok()).unwrap_or(0)
}
