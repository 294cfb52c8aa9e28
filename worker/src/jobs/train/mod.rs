//! The `train` job.

mod ahead;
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
pub mod rates;
pub mod rules;
mod schedule;
mod setup;
mod timing;
mod trace;
mod trainer;

use std::sync::Arc;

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
use poprun_run::recovery::{Checkpoint, Preemption, Recovery, RecoveryOptions};
use rules::Rules;
use schedule::Schedule;
use setup::Setup;
use timing::Timing;
use trainer::Trainer;

pub fn run(options: &Options, instance: &mut Instance) -> Result<()> {
    instance.move_to(instance.communicator.prepare_to_heal()?);
    instance.is_bf16 = options.objective.is_bf16();
    options.check_output_spares_model()?;
    let source = Source::open(&options.model, options.using)?;
    let data = options.load_data(&source.needs_for(options), instance.threads)?;
    introduce_data(instance, &data);
    let mut run = Run {
        saving: options.recovery(&source.identity()?, &data),
        options,
        source: &source,
        data: &data,
        setup: None,
        signals: None,
    };
    if instance.communicator.is_newcomer() {
        // Once they have admitted this instance, the others would have to wait for this.
        if !options.saving.resume {
            run.set_up(instance, Rules::default())?;
        }
        run.start_healing(instance)?;
        instance.move_to(instance.communicator.rejoin(None)?);
    }
    loop {
        match run.generation(instance) {
            Ok(Some(outcome)) => {
                outcome.print(instance.console, options.saving.output.as_deref());
                return Ok(());
            }
            Err(error) if !error.chain().any(is_regrouping) => return Err(error),
            // Each generation begins from a checkpoint, so any of them can take in a newcomer.
            _ => instance.move_to(instance.communicator.admit(0)?),
        }
    }
}

fn is_regrouping(cause: &(dyn std::error::Error + 'static)) -> bool {
    matches!(cause.downcast_ref(), Some(popdist::Error::Regrouping(_)))
}

/// What an instance keeps from one generation to the next.
struct Run<'a> {
    options: &'a Options,
    source: &'a Source,
    data: &'a Splits,
    saving: RecoveryOptions,
    setup: Option<Setup>,
    /// Set once this instance heals, so that a signal between two generations is not lost.
    signals: Option<Arc<Preemption>>,
}

impl<'a> Run<'a> {
    /// Trains from the last checkpoint. It ends with no outcome when the layout is to change.
    fn generation(&mut self, instance: &Instance) -> Result<Option<Outcome>> {
        let (mut trainer, mut recovery) = self.start(instance)?;
        self.start_healing(instance)?;
        let setup = self.setup.as_ref().expect("the start has made it");
        let model = &setup.model;
        if let Some(folder) = recovery.output() {
            model.info.publish(folder)?;
        }

        let start = Start {
            restarts: restarts(instance),
            instances: instance.communicator.size(),
        };
        let resumed_from_step = trainer.session.steps();
        let Some(totals) = trainer.run(&mut recovery, start)? else {
            return Ok(None);
        };
        let weights = trainer.session.weights()?;
        let final_metrics = totals.metrics.clone();
        let outcome = Outcome::new(&trainer, totals, &weights, start, resumed_from_step)?;
        if let Some(folder) = recovery.output() {
            outcome.publish(folder, model, &weights)?;
        }
        if trainer.session.steps() > 0 {
            let (metrics, rate) = (final_metrics.as_ref(), setup.rates.body);
            let train = &self.data.train;
            collapse::check(instance, &model.graph, &weights, train, metrics, rate)?;
        }
        // The result is printed only once every host has its files.
        instance.communicator.finish_healing()?;
        Ok(Some(outcome))
    }

    /// Prepares the model, takes the run folder, and loads its checkpoint if it has one.
    fn start<'b>(&mut self, instance: &'b Instance) -> Result<(Trainer<'b>, Recovery)>
    where
        'a: 'b,
    {
        let (options, data, saving) = (self.options, self.data, self.saving.clone());
        let take_folder = || Recovery::open_silently(&instance.communicator, saving.clone());
        // The folder comes last, so that a mistake in the model leaves none behind. But a run that
        // is resumed has rules of its own, which its checkpoint names.
        let resumed = options.saving.resume.then(take_folder).transpose()?;
        let rules = match &resumed {
            Some((_, Some(checkpoint))) => Rules::from_notes(&checkpoint.notes)?,
            _ => Rules::default(),
        };
        let setup = self.set_up(instance, rules)?;
        let mut trainer = prepare(options, instance, setup, data)?;
        let (mut recovery, checkpoint) = resumed.map_or_else(take_folder, Ok)?;
        recovery.adjust(LEARNING_RATE, setup.rates.body);
        recovery.adjust(options::SCHEDULE, word(&setup.decay));
        recovery.announce();
        if let Some(checkpoint) = checkpoint {
            resume(&mut trainer, checkpoint)?;
        }
        Ok((trainer, recovery))
    }

    fn set_up(&mut self, instance: &Instance, rules: Rules) -> Result<&Setup> {
        if self.setup.is_none() {
            let setup = Setup::new(self.options, instance, self.source, &self.data.train, rules)?;
            setup.introduce(instance);
            self.setup = Some(setup);
        }
        Ok(self.setup.as_ref().expect("it was just made"))
    }

    fn start_healing(&mut self, instance: &Instance) -> Result<()> {
        let communicator = &instance.communicator;
        communicator.start_healing(self.saving.all_settings());
        // A newcomer has nothing to save, so a signal may simply end it.
        if !communicator.is_newcomer() {
            self.signals = Some(Preemption::watch()?);
        }
        Ok(())
    }
}

fn introduce_data(instance: &Instance, data: &Splits) {
    let console = instance.console;
    console.note(format_args!("data   {}", data.train.describe()));
    for note in data.train.notes() {
        console.note(format_args!("       {note}"));
    }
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

/// torchrun sets this variable, and our launcher's goes stale when the job heals.
fn restarts(instance: &Instance) -> u64 {
    let count = std::env::var("TORCHELASTIC_RESTART_COUNT").ok();
    let at_start = count.and_then(|count| count.parse().ok()).unwrap_or(0);
    u64::from(instance.communicator.restarts()).max(at_start)
}
