//! The training loop. A step allocates nothing, unless it ends an epoch or saves a checkpoint.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use poprun_runtime::{NamedTensors, Tensor, TrainingSession};

use super::feed::Feed;
use super::history::History;
use super::schedule::Schedule;
use super::timing::Timing;
use super::trace::Trace;
use crate::jobs::instance::Instance;
use crate::scoring::Scorer;
use crate::scoring::metrics::Metrics;
use poprun_run::folder::metrics::{MetricsLog, Record, Start};
use poprun_run::folder::{self as run_folder, BEST_WEIGHTS};
use poprun_run::progress::{Progress, Status};
use poprun_run::recovery::{Checkpoint, Recovery};

const DIVERGED: &str = "lower --learning-rate, add --clip-norm, or check the data for huge values";

pub struct Trainer<'a> {
    pub instance: &'a Instance,
    pub session: TrainingSession,
    pub feed: Feed<'a>,
    pub scorer: Option<Scorer<'a>>,
    pub schedule: Schedule,
    pub last_step: u64,
    pub keep_best: bool,
    pub history: History,
    pub timing: Timing,
    pub trace: Option<PathBuf>,
}

/// What the steps of this generation came to.
#[derive(Default)]
pub struct Totals {
    samples: u64,
    time: Duration,
    /// The score of the final weights, if there is a test split.
    pub metrics: Option<Metrics>,
}

impl Totals {
    pub fn samples_per_second(&self) -> f64 {
        self.samples as f64 / self.time.as_secs_f64().max(f64::MIN_POSITIVE)
    }
}

impl Trainer<'_> {
    /// Trains up to the last step and saves it. A signal ends this early with a `Stopped` error, and
    /// a change of layout with no totals.
    pub fn run(&mut self, recovery: &mut Recovery, start: Start) -> Result<Option<Totals>> {
        let first_step = self.session.steps();
        let mut log = recovery
            .output()
            .map(|folder| MetricsLog::open(folder, first_step))
            .transpose()?;
        let mut progress = Progress::new(self.instance.console, first_step);
        let mut totals = Totals::default();
        let mut trace = self
            .trace
            .take()
            .map(|path| Trace::new(path, first_step, self.last_step));
        for step in first_step + 1..=self.last_step {
            let mut record = self.traced_step(step, trace.as_mut())?;
            record.start = (step == first_step + 1).then_some(start);
            totals.samples += record.samples;
            totals.time += Duration::from_secs_f64(record.seconds);
            progress.update(&self.status(&record, &totals));
            if self.ends_epoch(step) || step == self.last_step {
                totals.metrics = self.end_epoch(&mut record, &totals, recovery)?;
            }
            log.as_mut().map(|log| log.append(&record)).transpose()?;
            if let Some(stopped) = recovery.after_step(step, || self.checkpoint())? {
                log.as_mut().map(MetricsLog::flush).transpose()?;
                self.instance.communicator.finish_healing()?;
                return Err(stopped.into());
            }
            if recovery.should_admit() && step < self.last_step {
                return Ok(None);
            }
        }
        log.as_mut().map(MetricsLog::flush).transpose()?;
        if first_step == self.last_step {
            totals.metrics = self.score()?;
            if trace.is_some() {
                self.instance
                    .console
                    .warn("no step was left to take, so no trace was written");
            }
        }
        recovery.finish(self.checkpoint()?)?;
        Ok(Some(totals))
    }

    fn traced_step(&mut self, step: u64, trace: Option<&mut Trace>) -> Result<Record> {
        let Some(trace) = trace else {
            return self.step(step);
        };
        trace.before_step(step, &mut self.session, self.instance)?;
        let record = self.step(step)?;
        trace.after_step(&record, &mut self.session, self.instance)?;
        Ok(record)
    }

    /// Takes step number `step`, counted from 1.
    fn step(&mut self, step: u64) -> Result<Record> {
        let (started, steps_done) = (Instant::now(), step - 1);
        let learning_rate = self.schedule.rate(steps_done);
        self.feed.load(&mut self.session, steps_done)?;
        let loading = started.elapsed();
        self.session.set_learning_rate(learning_rate)?;
        let link_before = self.session.communication_time();
        self.session.run()?;
        let whole = started.elapsed();
        let link = self.session.communication_time() - link_before;
        (self.instance.communicator).record_work(whole.saturating_sub(link));
        self.timing.link += link;
        self.timing.data += loading;
        self.timing.session += whole - loading;

        let loss = f64::from(self.session.loss());
        ensure!(
            loss.is_finite(),
            "the loss turned NaN or infinite at step {step}: {DIVERGED}"
        );
        let samples = self.feed.order.samples_in_step(steps_done);
        if self.ends_epoch(steps_done) {
            self.history.start_epoch();
        }
        self.history.add_step(loss, samples);
        Ok(Record {
            step,
            epoch: self.feed.order.epoch_of(steps_done) + 1,
            loss,
            learning_rate,
            samples: samples as u64,
            seconds: whole.as_secs_f64(),
            time: SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_secs_f64(),
            ..Record::default()
        })
    }

    fn ends_epoch(&self, step: u64) -> bool {
        step.is_multiple_of(self.feed.order.steps_per_epoch())
    }

    fn epochs(&self) -> u64 {
        self.last_step.div_ceil(self.feed.order.steps_per_epoch())
    }

    fn status(&self, record: &Record, totals: &Totals) -> Status {
        Status {
            epoch: record.epoch,
            epochs: self.epochs(),
            step: record.step,
            steps: self.last_step,
            loss: self.history.epoch_loss().unwrap_or(record.loss),
            samples_per_second: totals.samples_per_second(),
        }
    }

    fn end_epoch(
        &mut self,
        record: &mut Record,
        totals: &Totals,
        recovery: &Recovery,
    ) -> Result<Option<Metrics>> {
        record.instance_seconds = self.timing.gather(&self.instance.communicator)?;
        let metrics = self.score()?;
        let Status {
            epoch,
            epochs,
            loss,
            samples_per_second,
            ..
        } = self.status(record, totals);
        let score = metrics.as_ref().map_or(String::new(), |metrics| {
            format!("  test {}", metrics.summary())
        });
        self.instance.console.note(format_args!(
            "epoch {epoch}/{epochs}  loss {loss:.4}  {samples_per_second:.0} samples/s{score}"
        ));
        let Some(metrics) = metrics else {
            return Ok(None);
        };
        (record.accuracy, record.test_loss) = (metrics.accuracy, Some(metrics.loss));
        // Part of an epoch counts only while no whole one has, so that stopping changes nothing.
        let is_best = self.keep_best
            && if self.ends_epoch(record.step) {
                self.history.improves(&metrics)
            } else {
                epoch == 1
            };
        if let Some(folder) = recovery.output().filter(|_| is_best) {
            run_folder::publish_weights(folder, BEST_WEIGHTS, &self.session.weights()?)?;
        }
        Ok(Some(metrics))
    }

    fn score(&mut self) -> Result<Option<Metrics>> {
        let Some(scorer) = &mut self.scorer else {
            return Ok(None);
        };
        let weights = self.session.weights()?;
        ensure_no_nan(&weights, self.session.steps())?;
        scorer.set_weights(&weights)?;
        let step = self.session.steps();
        scorer
            .score(&self.instance.communicator)
            .map(Some)
            .with_context(|| format!("cannot score the test split after step {step}"))
    }

    fn checkpoint(&mut self) -> Result<Checkpoint> {
        let state = self.session.state()?;
        ensure_no_nan(&state, self.session.steps())?;
        let mut checkpoint = Checkpoint::new(self.session.steps(), state);
        checkpoint.notes = self.history.to_notes();
        Ok(checkpoint)
    }
}

/// The loss comes before an update, so it cannot show that the last one went wrong. An
/// infinity passes, since an imported mask may hold some.
fn ensure_no_nan(tensors: &NamedTensors, step: u64) -> Result<()> {
    // With no early exit, the loops vectorise.
    let has_nan = |tensor: &Tensor| match tensor {
        Tensor::F32(values) => values.fold(false, |found, value| found | value.is_nan()),
        Tensor::F16(values) => values.fold(false, |found, value| found | value.is_nan()),
        _ => false,
    };
    match tensors.iter().find(|(_, tensor)| has_nan(tensor)) {
        Some((name, _)) => bail!("{name} turned NaN by step {step}: {DIVERGED}"),
        None => Ok(()),
    }
}
