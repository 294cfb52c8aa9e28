//! The `train` job.

mod census;
mod collapse;
mod feed;
pub mod freeze;
mod half;
mod history;
pub mod model;
pub mod objective;
mod options;
mod outcome;
mod progress;
pub mod rates;
pub mod rules;
mod schedule;
mod setup;
mod timing;
mod trace;
mod trainer;

use anyhow::{Context, Result, ensure};
use popdist::shard::Batching;
use poprun_runtime::{DataFlow, GradientReduction, TrainingSession};

use crate::data::Splits;
use crate::data::arguments::word;
use crate::jobs::instance::Instance;
use crate::scoring::Scorer;
use feed::Feed;
use history::History;
use model::Source;
use objective::{LEARNING_RATE, Treatment};
pub use options::Options;
use outcome::Outcome;
use poprun_run::JobLink;
use poprun_run::folder::Info;
use poprun_run::folder::metrics::Start;
use poprun_run::recovery::{Checkpoint, Recovery};
use rules::Rules;
use schedule::Schedule;
use setup::Setup;
use timing::Timing;
use trainer::Trainer;

pub fn run(options: &Options, instance: &Instance) -> Result<()> {
    options.check_output_spares_model()?;
    let source = Source::open(&options.model, options.using)?;
    let data = options.data.load_splits(&source.needs())?;
    let (setup, mut trainer, mut recovery) = start(options, instance, &source, &data)?;
    let model = &setup.model;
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
    let final_metrics = totals.metrics.clone();
    let outcome = Outcome::new(&trainer, totals, &weights, start, resumed_from_step)?;
    if let Some(folder) = recovery.output() {
        outcome.publish(folder, model, &weights)?;
    }
    if trainer.session.steps() > 0 {
        let (metrics, rate) = (final_metrics.as_ref(), setup.rates.body);
        collapse::check(instance, &model.graph, &weights, &data.train, metrics, rate)?;
    }
    // The result is printed only once every host has its files.
    instance.communicator.barrier()?;
    outcome.print(instance.console, options.saving.output.as_deref());
    Ok(())
}

/// Prepares the model, takes the run folder, and loads its checkpoint if it has one.
fn start<'a>(
    options: &Options,
    instance: &'a Instance,
    source: &Source,
    data: &'a Splits,
) -> Result<(Setup, Trainer<'a>, Recovery)> {
    let saving = options.recovery(&source.identity()?, data);
    let take_folder = || Recovery::open_silently(&instance.communicator, saving.clone());
    introduce_data(instance, data);
    // The folder comes last, so that a mistake in the model leaves none behind. But a run that is
    // resumed has rules of its own, which its checkpoint names.
    let resumed = options.saving.resume.then(take_folder).transpose()?;
    let rules = match &resumed {
        Some((_, Some(checkpoint))) => Rules::from_notes(&checkpoint.notes)?,
        _ => Rules::default(),
    };
    let setup = Setup::new(options, instance, source, &data.train, rules)?;
    setup.introduce(instance);
    let mut trainer = prepare(options, instance, &setup, data)?;
    let (mut recovery, checkpoint) = resumed.map_or_else(take_folder, Ok)?;
    recovery.adjust(LEARNING_RATE, setup.rates.body);
    recovery.adjust(options::SCHEDULE, word(&setup.decay));
    recovery.announce();
    if let Some(checkpoint) = checkpoint {
        resume(&mut trainer, checkpoint)?;
    }
    Ok((setup, trainer, recovery))
}

fn introduce_data(instance: &Instance, data: &Splits) {
    let console = instance.console;
    console.note(format_args!("data   {}", data.train.describe()));
    let splits = [&data.train].into_iter().chain(&data.test);
    let warnings: std::collections::BTreeSet<_> =
        splits.flat_map(|split| split.warnings()).collect();
    warnings.iter().for_each(|warning| console.warn(warning));
}

fn prepare<'a>(
    options: &Options,
    instance: &'a Instance,
    Setup {
        model,
        rates,
        decay,
        rules,
        ..
    }: &Setup,
    data: &'a Splits,
) -> Result<Trainer<'a>> {
    ensure!(
        !options.saving.keep_best || data.test.is_some(),
        "--keep-best needs a test split to score, and this data has none: add --holdout 0.1"
    );
    let communicator = &instance.communicator;
    let treatment = Treatment {
        authored: &model.authored,
        new_head: &model.new_head,
        rates: *rates,
    };
    let objective = options
        .objective
        .objective(&model.graph, data.train.target(), &treatment)?;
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
    let scorer = data.test.as_ref().map(|test| {
        Scorer::of_logits(&model.graph, test, instance.unsplit_options(), communicator)
    });
    Ok(Trainer {
        instance,
        session,
        feed,
        scorer: scorer.transpose()?,
        schedule: Schedule {
            peak: rates.body,
            warmup_steps: options.warmup_steps,
            decay: *decay,
            total_steps,
        },
        last_step: total_steps.min(options.max_steps.unwrap_or(u64::MAX)),
        keep_best: options.saving.keep_best,
        history: History::new(*rules),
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
