//! Checkpoints, restarts and pre-emption for any training loop.
//!
//! Open a [`Recovery`], load the checkpoint that it returns, call
//! [`after_step`](Recovery::after_step) after each step, and [`finish`](Recovery::finish) at the
//! end. All three are collective: every instance makes the same calls. The program in
//! `examples/recoverable_loop.rs` shows the whole of it.

mod cadence;
mod checkpoint;
mod existing;
mod folder;
mod lock;
mod options;
mod preemption;
mod restore;
mod settings;
mod staging;
mod store;
mod writer;

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::sys::signal::Signal;
use popdist::{Communicator, Reduction};

use crate::console::Console;
use cadence::{Cadence, Votes};
pub use checkpoint::Checkpoint;
use checkpoint::Manifest;
#[doc(hidden)]
pub use folder::Folder;
pub use options::{Existing, RecoveryOptions, Wording};
use preemption::Preemption;
use writer::Writer;

/// A run that is being replaced goes at the new one's first checkpoint. A fixed interval may put
/// that far off, and the new run's metrics would stay out of sight, so it goes after this step.
const LAST_STEP_BESIDE_OLD_RUN: u64 = 100;

/// A signal stopped the run, at the same step on every instance. Its text says how to resume.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Stopped {
    signal: Signal,
    step: u64,
    folder: Option<PathBuf>,
    existing: Existing,
    wording: Wording,
}

impl Stopped {
    /// The status to exit with: 128 and the signal's number, so that a scheduler runs the job again.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(128 + self.signal as u8)
    }
}

impl fmt::Display for Stopped {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "stopped by {} after step {}", self.signal, self.step)?;
        let Wording {
            resume,
            overwrite,
            folder: a_folder,
        } = self.wording;
        let Some(folder) = &self.folder else {
            return write!(
                out,
                "; nothing was kept: a run needs {a_folder} to resume from"
            );
        };
        let how = match self.existing {
            Existing::Overwrite => format!("{resume} in place of {overwrite}"),
            _ => resume.into(),
        };
        write!(
            out,
            " and saved in {}; to carry on, run the same command with {how}",
            folder.display()
        )
    }
}

/// Saves a run as it goes, and catches SIGTERM, SIGINT and SIGHUP for as long as it lives.
pub struct Recovery {
    communicator: Communicator,
    options: RecoveryOptions,
    cadence: Cadence,
    votes: Votes,
    voted_at: Instant,
    /// One instance for each file system has one.
    writer: Option<Writer>,
    preemption: Preemption,
    /// The checkpoint that the run carries on from, until that is announced.
    resumed: Option<Manifest>,
    saved_step: Option<u64>,
    saved_at: Instant,
    /// How long the last checkpoint kept this thread from training.
    stall: Duration,
}

impl fmt::Debug for Recovery {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut recovery = out.debug_struct("Recovery");
        recovery
            .field("options", &self.options)
            .field("saved_step", &self.saved_step)
            .finish_non_exhaustive()
    }
}

impl Recovery {
    /// Takes the folder for this job, and returns the checkpoint to carry on from, if any.
    pub fn open(
        communicator: &Communicator,
        options: RecoveryOptions,
    ) -> Result<(Self, Option<Checkpoint>)> {
        let (mut recovery, checkpoint) = Self::open_silently(communicator, options)?;
        recovery.announce();
        Ok((recovery, checkpoint))
    }

    /// Sets an adjustable setting whose value depends on the checkpoint.
    #[doc(hidden)]
    pub fn adjust(&mut self, name: &str, value: impl fmt::Display) {
        self.options = std::mem::take(&mut self.options).adjustable_setting(name, value);
    }

    /// Says where the run carries on from, and which settings have changed.
    #[doc(hidden)]
    pub fn announce(&mut self) {
        if let Some(manifest) = self.resumed.take() {
            let console = Console::new(self.communicator.index() == 0, false);
            restore::announce(console, &manifest, &self.options);
        }
    }

    /// [`open`](Self::open) for a caller that will [`announce`](Self::announce) the start itself.
    #[doc(hidden)]
    pub fn open_silently(
        communicator: &Communicator,
        options: RecoveryOptions,
    ) -> Result<(Self, Option<Checkpoint>)> {
        let topology = communicator.topology();
        let options = options.setting("replica count", topology.num_total_replicas());
        let console = Console::new(communicator.index() == 0, false);
        let token = agree_on_start(communicator, &options)?;
        let scratch = scratch_folder().map(|path| path.join("run"));
        let root = options.folder.clone().or(scratch);
        let cadence = match (&root, options.every_steps) {
            (None, _) => Cadence::Never,
            (Some(_), Some(steps)) => Cadence::EverySteps(steps.get()),
            (Some(_), None) => Cadence::ByCost,
        };
        if root.is_none() && options.every_steps.is_some() {
            console.warn(format_args!(
                "no checkpoints are written without {} or --max-restarts",
                options.wording.folder
            ));
        }
        let is_first_on_host = topology.local_instance_index() == 0;
        let folder = match root.filter(|_| is_first_on_host) {
            Some(root) => existing::claim(&root, &token, &options)?,
            None => None,
        };
        let (resumed, checkpoint) =
            restore::restore(communicator, console, folder.as_ref(), &options)?.unzip();
        // Every folder is this job's by now, so hosts that share one with its writer lock it too.
        if let Some(root) = options.folder.as_ref().filter(|_| is_first_on_host)
            && let Err(error) = lock::hold_across_restarts(root)
        {
            Console::new(true, false).warn(format_args!(
                "cannot keep other jobs out of {} during a restart: {error}",
                root.display()
            ));
        }
        let recovery = Self {
            communicator: communicator.clone(),
            writer: folder.map(|folder| Writer::new(folder, options.companions)),
            options,
            cadence,
            votes: Votes::default(),
            voted_at: Instant::now(),
            preemption: Preemption::watch()?,
            resumed,
            saved_step: checkpoint.as_ref().map(|checkpoint| checkpoint.step),
            saved_at: Instant::now(),
            stall: Duration::ZERO,
        };
        Ok((recovery, checkpoint))
    }

    /// Saves the result of `checkpoint` if one is due after `step` steps, or if any instance got a
    /// signal. In that case it returns [`Stopped`], and the program should exit.
    pub fn after_step(
        &mut self,
        step: u64,
        checkpoint: impl FnOnce() -> Result<Checkpoint>,
    ) -> Result<Option<Stopped>> {
        if step == LAST_STEP_BESIDE_OLD_RUN && self.awaits_first_fixed_checkpoint() {
            self.output().map(Folder::end_old_run).transpose()?;
        }
        if !self.votes.is_due_after_this_step() && !self.cadence.is_fixed_at(step) {
            return Ok(None);
        }
        let (is_due, signal) = self.vote(step)?;
        if is_due || (signal.is_some() && self.cadence != Cadence::Never) {
            self.save(checkpoint)?;
        }
        let Some(signal) = signal else {
            return Ok(None);
        };
        self.settle()?;
        Ok(Some(Stopped {
            signal,
            step,
            folder: self.options.folder.clone(),
            existing: self.options.existing,
            wording: self.options.wording,
        }))
    }

    /// Saves the last checkpoint, from which the run can be extended, and waits until it is on disk.
    pub fn finish(&mut self, checkpoint: Checkpoint) -> Result<()> {
        if self.options.folder.is_some() && self.saved_step != Some(checkpoint.step) {
            self.save(|| Ok(checkpoint))?;
        } else {
            self.compare_across_instances(&checkpoint)?;
        }
        self.settle()
    }

    /// The user's run folder, on the instances that write it.
    #[doc(hidden)]
    pub fn output(&self) -> Option<&Folder> {
        self.options
            .folder
            .as_ref()
            .and(self.writer.as_ref())
            .map(Writer::folder)
    }

    fn awaits_first_fixed_checkpoint(&self) -> bool {
        self.saved_step.is_none() && matches!(self.cadence, Cadence::EverySteps(_))
    }

    /// Finds out whether all instances are ready for a checkpoint, and whether any got a signal.
    fn vote(&mut self, step: u64) -> Result<(bool, Option<Signal>)> {
        let writing = self
            .writer
            .as_mut()
            .map_or(Ok(Some(Duration::ZERO)), Writer::poll)?;
        let cost = writing.map(|writing| writing + self.stall);
        let mut ballot = [
            u8::from(!self.cadence.is_due(step, self.saved_at.elapsed(), cost)),
            u8::from(self.voted_at.elapsed() > Votes::SPACING),
            self.preemption.signal(),
        ];
        self.communicator.all_reduce(&mut ballot, Reduction::Max)?;
        let [not_due, late, signal] = ballot;
        self.votes.held(late == 1);
        self.voted_at = Instant::now();
        Ok((not_due == 0, Signal::try_from(i32::from(signal)).ok()))
    }

    fn save(&mut self, checkpoint: impl FnOnce() -> Result<Checkpoint>) -> Result<()> {
        let started = Instant::now();
        let checkpoint = checkpoint()?;
        let manifest = self.compare_across_instances(&checkpoint)?;
        if let Some(writer) = &mut self.writer {
            writer.start(manifest, checkpoint.state)?;
        }
        self.saved_step = Some(checkpoint.step);
        self.saved_at = Instant::now();
        self.stall = self.saved_at - started;
        Ok(())
    }

    /// Waits for every host's write.
    fn settle(&mut self) -> Result<()> {
        self.writer.as_mut().map(Writer::wait).transpose()?;
        Ok(self.communicator.barrier()?)
    }

    /// Fails on every instance unless all hold the same checkpoint.
    fn compare_across_instances(&self, checkpoint: &Checkpoint) -> Result<Manifest> {
        let manifest = Manifest {
            step: checkpoint.step,
            settings: self.options.settings.clone(),
            adjustable_settings: self.options.adjustable_settings.clone(),
            notes: checkpoint.notes.clone(),
            checksums: checkpoint::checksums(&checkpoint.state),
        };
        let hashes = self.communicator.all_gather_values(&manifest.checksum())?;
        let Some(odd) = hashes.iter().position(|&hash| hash != hashes[0]) else {
            return Ok(manifest);
        };
        let [first, other] = [0, odd].map(|root| {
            self.communicator
                .broadcast_value(Some(&manifest.checksums), root)
        });
        let place = match checkpoint::first_difference(&first?, &other?) {
            Some(name) => format!("tensor {name}"),
            None => "the step or a note".into(),
        };
        bail!(
            "the replicas have diverged by step {}: {place} differs between instance 0 and instance {odd}, so this state was not saved",
            checkpoint.step
        )
    }
}

/// The launcher's folder on this host, which lasts through the job's restarts, if it may have any.
#[doc(hidden)]
pub fn scratch_folder() -> Option<PathBuf> {
    std::env::var_os("POPRUN_SCRATCH").map(PathBuf::from)
}

/// Checks that all instances were given the same run, and returns a token for this start of it.
fn agree_on_start(communicator: &Communicator, options: &RecoveryOptions) -> Result<String> {
    let mut mine = options.settings.clone();
    mine.extend(options.adjustable_settings.clone());
    let token = popdist::Secret::random()?
        .expose()
        .chars()
        .take(16)
        .collect::<String>();
    let (token, first) = communicator.broadcast_value(Some(&(token, mine.clone())), 0)?;
    if let Some(name) = checkpoint::first_difference(&first, &mine) {
        bail!(
            "instance {} does not have the {name} of instance 0: every host needs the same options and files",
            communicator.index()
        );
    }
    Ok(token)
}
