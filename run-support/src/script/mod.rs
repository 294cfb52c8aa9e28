//! The run folder of a loop that another language drives, such as `popdist.torch.Job`.
//!
//! That loop does the voting, and repeats a call here if a lost instance interrupts it.

mod journal;

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use popdist::Communicator;
use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};

use self::journal::Journal;
use crate::console::Console;
use crate::files::tensors::{self, Metadata, RawTensors};
use crate::folder::metrics::{self, Author};
use crate::folder::{INFO, Info, REPORT, RESULT, WEIGHTS, tensorboard};
use crate::progress::{Progress, Status};
use crate::recovery::checkpoint::Manifest;
use crate::recovery::{Existing, Recovery, RecoveryOptions, Verified, Wording};

pub type Texts = BTreeMap<String, String>;

/// What makes a run this one, and where it goes.
#[derive(Clone, Debug)]
pub struct Description {
    pub model: String,
    pub output: Option<PathBuf>,
    /// Tells the job's loops apart, if they have no `output`.
    pub identity: String,
    pub checkpoint_every: Option<NonZeroU64>,
    pub settings: Texts,
    pub adjustable_settings: Texts,
    pub epochs: u64,
    pub last_step: u64,
}

impl Description {
    fn options(&self) -> RecoveryOptions {
        let identity = crc32fast::hash(self.identity.as_bytes());
        let mut options = RecoveryOptions::default()
            .wording(Wording {
                resume: "",
                overwrite: "a new one by removing the folder",
                folder: "an output folder",
            })
            .scratch_name(format!("run-{identity:08x}"))
            .every(self.checkpoint_every)
            .files(
                &[metrics::FILE],
                &[WEIGHTS, RESULT],
                &[INFO, REPORT, tensorboard::FILE],
            );
        for (name, value) in &self.settings {
            options = options.setting(name, value);
        }
        for (name, value) in &self.adjustable_settings {
            options = options.adjustable_setting(name, value);
        }
        match &self.output {
            Some(folder) => options.folder(folder, Existing::Resume),
            None => options,
        }
    }
}

/// The keys of a script's `run.json`.
#[derive(Serialize)]
struct ScriptInfo<'a> {
    author: Author,
    model: &'a str,
}

impl Info for ScriptInfo<'_> {}

#[derive(Debug)]
pub struct Run {
    // It flushes when it is dropped, while `recovery` still holds the folder.
    journal: Journal,
    recovery: Recovery,
    communicator: Communicator,
    description: Description,
    progress: Progress,
    /// The samples and seconds of the steps that this process has logged.
    work: (u64, f64),
    /// That of the state last described, and when the loop paused for it.
    described: Option<(Manifest, Instant)>,
}

impl Run {
    /// Takes the folder with all instances, and returns the checkpoint to carry on from.
    pub fn open(
        communicator: &Communicator,
        description: Description,
    ) -> Result<(Self, Option<Verified>)> {
        let (mut recovery, newest) = Recovery::open_undecoded(communicator, description.options())?;
        recovery.announce();
        let steps = newest.as_ref().map_or(0, |newest| newest.manifest.step);
        let mut run = Self::around(recovery, communicator, description, steps);
        if let Some(folder) = run.recovery.shared_output() {
            run.journal.open(folder, None, steps)?;
            run.journal.await_opening()?;
        }
        run.publish_info()?;
        Ok((run, newest))
    }

    /// The run of a newcomer, which must [`regroup`](Self::regroup) before anything else.
    pub fn join(communicator: &Communicator, description: Description) -> Result<Self> {
        let recovery = Recovery::without_folder(communicator, description.options())?;
        Ok(Self::around(recovery, communicator, description, 0))
    }

    fn around(
        recovery: Recovery,
        communicator: &Communicator,
        description: Description,
        steps: u64,
    ) -> Self {
        Self {
            journal: Journal::default(),
            recovery,
            communicator: communicator.clone(),
            description,
            progress: Progress::new(console_of(communicator), steps),
            work: (0, 0.0),
            described: None,
        }
    }

    /// Moves to a new generation, with all its members. This instance has logged `steps` steps.
    pub fn regroup(&mut self, communicator: &Communicator, steps: u64) -> Result<()> {
        self.communicator = communicator.clone();
        self.progress = Progress::new(console_of(communicator), steps);
        let had_folder = self.recovery.output().is_some();
        self.recovery.regroup(communicator)?;
        if !had_folder {
            self.publish_info()?;
        }
        let folder = self.recovery.shared_output();
        self.journal.regroup(communicator, folder, steps)
    }

    fn publish_info(&self) -> Result<()> {
        let info = ScriptInfo {
            author: Author::Script,
            model: &self.description.model,
        };
        (self.recovery.output()).map_or(Ok(()), |folder| info.publish(folder))
    }

    /// Whether this instance is for a checkpoint after `step` steps, and the signal that it got.
    pub fn ballot(&mut self, step: u64) -> Result<(bool, u8)> {
        Ok((self.recovery.is_due(step)?, self.recovery.signal()))
    }

    /// Takes a step's line of `metrics.jsonl`.
    pub fn log(&mut self, line: String) -> Result<()> {
        let record = Author::Script.parse(line.as_bytes())?;
        self.work = (self.work.0 + record.samples, self.work.1 + record.seconds);
        self.progress.update(&Status {
            epoch: record.epoch,
            epochs: self.description.epochs,
            step: record.step,
            steps: self.description.last_step,
            loss: record.loss,
            samples_per_second: self.work.0 as f64 / self.work.1,
        });
        self.journal.append(line, record)
    }

    /// Takes the checksums that the next calls compare and write.
    pub fn describe(&mut self, step: u64, notes: Texts, state: &RawTensors) {
        let started = Instant::now();
        self.described = Some((self.recovery.manifest(step, notes, state), started));
    }

    /// Fails on every instance unless all have described the same state.
    pub fn compare(&self) -> Result<()> {
        self.recovery.compare(&self.described()?.0)
    }

    /// Starts to write the described `state`, on the instances whose folder lacks it.
    pub fn write(&mut self, state: &RawTensors) -> Result<()> {
        let (manifest, started) = self.described()?.clone();
        // A checkpoint must not be ahead of the metrics that lead up to it.
        self.journal.await_opening()?;
        self.recovery.write(&manifest, state, started)
    }

    pub fn await_write(&mut self) -> Result<()> {
        self.journal.flush()?;
        self.recovery.await_write()
    }

    /// Writes the final files, on the instances that have a folder, and says so on the leader.
    pub fn publish(&self, steps: u64, weights: &RawTensors) -> Result<()> {
        let (console, folder) = (console_of(&self.communicator), self.recovery.output());
        if folder.is_none() && !console.speaks() {
            return Ok(());
        }
        // Hugging Face's loader wants to be told which framework laid the tensors out.
        let metadata = Metadata::from([("format".into(), "pt".into())]);
        let mut hash = Sha256::new();
        tensors::write_raw(&mut hash, weights, &metadata)?;
        let hash = format!("{:x}", hash.finalize());
        let mut place = String::new();
        if let Some(folder) = folder {
            folder.publish(WEIGHTS, |file| tensors::write_raw(file, weights, &metadata))?;
            let result = json!({
                "steps": steps,
                "weights_sha256": hash,
                "restarts": self.communicator.restarts(),
                "instances": self.communicator.size(),
            });
            folder.publish_bytes(RESULT, format!("{result}\n").as_bytes())?;
            place = format!(", saved in {}", folder.path().display());
        }
        console.note(format_args!(
            "trained {steps} steps{place}; weights_sha256 {hash}"
        ));
        Ok(())
    }

    /// Says on the leader that `signal` has stopped the run, and how to carry on.
    pub fn announce_stop(&self, signal: u8, step: u64) -> Result<()> {
        let signal = Signal::try_from(i32::from(signal))?;
        self.note(&self.recovery.stopped(signal, step).to_string());
        Ok(())
    }

    /// A line on the leader's standard error, which does not run into the progress bar.
    pub fn note(&self, text: &str) {
        console_of(&self.communicator).note(text);
    }

    fn described(&self) -> Result<&(Manifest, Instant)> {
        self.described.as_ref().context("no state was described")
    }
}

fn console_of(communicator: &Communicator) -> Console {
    Console::new(communicator.index() == 0, false)
}
