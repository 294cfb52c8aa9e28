//! `--trace`: a few steps of every instance, op by op, in Chrome's trace event format.

use std::io::{ErrorKind, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use poprun_runtime::{Phase, Span, TrainingSession};
use serde_json::{Value, json};

use super::timing::host_name;
use crate::jobs::instance::{Instance, describe};
use poprun_run::console::Console;
use poprun_run::files::whole;
use poprun_run::folder::metrics::Record;

const STEPS: u64 = 5;
/// The first steps touch fresh memory, so they are passed over where the run has enough.
const WARM_UP_STEPS: u64 = 3;
/// Steps have a track of their own, and IPU k has track k + 1.
const STEP_TRACK: usize = 0;
/// Between hosts, the exchange and the update run beside the ops, and one track cannot show both.
const EXCHANGE_TRACK: usize = 9_999;

pub struct Trace {
    path: PathBuf,
    steps: RangeInclusive<u64>,
    /// The time that all instances call zero, each by its own clock, so that skew does not show.
    origin: SystemTime,
    events: Vec<Value>,
}

impl Trace {
    /// Plans the trace of a run that has done `steps_done` steps, and ends at `last_step`.
    pub fn new(path: PathBuf, steps_done: u64, last_step: u64) -> Self {
        let last = last_step.min(steps_done + WARM_UP_STEPS + STEPS);
        let steps = last.saturating_sub(STEPS).max(steps_done) + 1..=last;
        Self {
            path,
            steps,
            origin: SystemTime::UNIX_EPOCH,
            events: Vec::new(),
        }
    }

    pub fn before_step(
        &mut self,
        step: u64,
        session: &mut TrainingSession,
        instance: &Instance,
    ) -> Result<()> {
        if step == *self.steps.start() {
            instance.communicator.barrier()?;
            self.origin = SystemTime::now();
            session.start_trace();
        }
        Ok(())
    }

    pub fn after_step(
        &mut self,
        record: &Record,
        session: &mut TrainingSession,
        instance: &Instance,
    ) -> Result<()> {
        if !self.steps.contains(&record.step) {
            return Ok(());
        }
        let (index, duration) = (
            instance.communicator.index(),
            Duration::from_secs_f64(record.seconds),
        );
        let start = SystemTime::UNIX_EPOCH + Duration::from_secs_f64(record.time) - duration;
        self.events.push(self.slice(
            &format!("step {}", record.step),
            index,
            STEP_TRACK,
            start,
            duration,
        ));
        if record.step < *self.steps.end() {
            return Ok(());
        }
        for span in session.finish_trace() {
            self.events.push(self.op(instance, span));
        }
        self.name_tracks(instance);
        if let Some(all) = instance.communicator.gather_values(&self.events, 0)? {
            let text = json!({"traceEvents": all.concat()}).to_string();
            self.write(&text, instance.console)?;
        }
        Ok(())
    }

    /// A wrong path is the user's to correct. A fault of the disk is not worth the training.
    fn write(&self, text: &str, console: Console) -> Result<()> {
        use ErrorKind::{
            IsADirectory, NotADirectory, NotFound, PermissionDenied, ReadOnlyFilesystem,
        };
        let Err(error) = whole::write(&self.path, |file| file.write_all(text.as_bytes())) else {
            return Ok(());
        };
        let is_wrong_path = matches!(
            error.kind(),
            NotFound | NotADirectory | IsADirectory | PermissionDenied | ReadOnlyFilesystem
        );
        let error = anyhow::Error::new(error)
            .context(format!("cannot write the trace {}", self.path.display()));
        if is_wrong_path {
            return Err(error);
        }
        console.warn(format_args!(
            "{}; the job goes on without it",
            describe(&error)
        ));
        Ok(())
    }

    fn slice(
        &self,
        name: &str,
        instance: usize,
        track: usize,
        start: SystemTime,
        duration: Duration,
    ) -> Value {
        let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
        let start = microseconds(start.duration_since(self.origin).unwrap_or_default());
        let (pid, tid) = ids(instance, track);
        json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": start, "dur": microseconds(duration)})
    }

    fn op(&self, instance: &Instance, span: Span) -> Value {
        let communicator = &instance.communicator;
        let track = match span.phase {
            Phase::Communication | Phase::Update if communicator.spans_hosts() => EXCHANGE_TRACK,
            _ => span.ipu + 1,
        };
        let mut event = self.slice(
            span.name,
            communicator.index(),
            track,
            span.start,
            span.duration,
        );
        event["cat"] = format!("{:?}", span.phase).to_lowercase().into();
        event["args"] = json!({"tensor": span.tensor});
        event
    }

    fn name_tracks(&mut self, instance: &Instance) {
        let index = instance.communicator.index();
        let label = |kind, track, name| {
            let (pid, tid) = ids(index, track);
            json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}})
        };
        let ipus = 0..instance.communicator.topology().num_ipus_per_replica();
        self.events
            .extend(ipus.map(|ipu| label("thread_name", ipu + 1, format!("IPU {ipu}"))));
        if instance.communicator.spans_hosts() {
            self.events
                .push(label("thread_name", EXCHANGE_TRACK, "exchange".into()));
        }
        self.events
            .push(label("thread_name", STEP_TRACK, "steps".into()));
        self.events.push(label(
            "process_name",
            STEP_TRACK,
            format!("instance {index} on {}", host_name()),
        ));
    }
}

/// Viewers take these for the kernel's ids, where 0 is the idle task and no two threads share one.
fn ids(instance: usize, track: usize) -> (usize, usize) {
    (instance + 1, (instance + 1) * 10_000 + track)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_run_gives_up_the_warm_up_first() {
        let steps = |done, last| Trace::new(PathBuf::new(), done, last).steps;
        assert_eq!(
            [steps(0, 100), steps(50, 100), steps(0, 6), steps(9, 11)],
            [4..=8, 54..=58, 2..=6, 10..=11]
        );
    }
}
