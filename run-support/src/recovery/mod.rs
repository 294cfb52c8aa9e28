//! Checkpoints, restarts and pre-emption for any training loop.
//!
//! Open a [`Recovery`], load the checkpoint that it returns, call
//! [`after_step`](Recovery::after_step) after each step, and [`finish`](Recovery::finish) at the
//! end. All three are collective: every instance makes the same calls. The program in
//! `examples/recoverable_loop.rs` shows the whole of it.

mod agreement;
mod cadence;
pub(crate) mod checkpoint;
mod existing;
mod folder;
mod in_place;
mod lock;
mod options;
mod preemption;
pub(crate) mod restore;
mod settings;
mod staging;
mod stopped;
mod store;
mod writer;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use popdist::{Communicator, Reduction};

use crate::console::Console;
use crate::files::tensors;
use cadence::{Cadence, Votes};
pub use checkpoint::Checkpoint;
use checkpoint::Manifest;
#[doc(hidden)]
pub use checkpoint::Verified;
#[doc(hidden)]
pub use folder::Folder;
use lock::Start;
pub use options::{Existing, RecoveryOptions, Wording, scratch_folder};
#[doc(hidden)]
pub use preemption::Preemption;
pub use stopped::Stopped;
use writer::Writer;

/// A run that is being replaced goes at the new one's first checkpoint. A fixed interval may put
/// that far off, and the new run's metrics would stay out of sight, so it goes after this step.
const LAST_STEP_BESIDE_OLD_RUN: u64 = 100;

/// Saves a run as it goes, and catches SIGTERM, SIGINT and SIGHUP for as long as it lives.
pub struct Recovery {
    communicator: Communicator,
    options: RecoveryOptions,
    cadence: Cadence,
    votes: Votes,
    voted_at: Instant,
    /// One instance for each file system has one.
    writer: Option<Writer>,
    preemption: Arc<Preemption>,
    should_admit: bool,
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
        let (recovery, newest) = Self::open_undecoded(communicator, options)?;
        Ok((recovery, newest.map(Verified::decode).transpose()?))
    }

    pub(crate) fn open_undecoded(
        communicator: &Communicator,
        options: RecoveryOptions,
    ) -> Result<(Self, Option<Verified>)> {
        let options = with_replica_count(options, communicator);
        let console = Console::new(communicator.index() == 0, false);
        let token = agreement::on_start(communicator, &options)?;
        let root = options.root();
        if root.is_none() && options.every_steps.is_some() {
            console.warn(format_args!(
                "no checkpoints are written without {} or --max-restarts",
                options.wording.folder
            ));
        }
        let folder = match root.filter(|_| is_first_on_host(communicator)) {
            Some(root) => existing::claim(&root, &token, Start::of(communicator), &options)?,
            None => None,
        };
        let newest = restore::restore(communicator, console, folder.as_ref(), &options)?;
        let mut recovery = Self::without_folder(communicator, options)?;
        // Every folder is this job's by now, so hosts that share one with its writer lock it too.
        recovery.hold_across_restarts();
        recovery.resumed = newest.as_ref().map(|newest| newest.manifest.clone());
        recovery.saved_step = newest.as_ref().map(|newest| newest.manifest.step);
        recovery.writer = folder.map(|folder| Writer::new(folder, recovery.options.companions));
        if let Some(writer) = &mut recovery.writer {
            writer.newest = recovery.resumed.as_ref().map(Manifest::checksum);
        }
        Ok((recovery, newest))
    }

    /// It has met no peer, and writes nothing.
    pub(crate) fn without_folder(
        communicator: &Communicator,
        options: RecoveryOptions,
    ) -> Result<Self> {
        let cadence = match (options.root(), options.every_steps) {
            (None, _) => Cadence::Never,
            (Some(_), Some(steps)) => Cadence::EverySteps(steps.get()),
            (Some(_), None) => Cadence::ByCost,
        };
        Ok(Self {
            communicator: communicator.clone(),
            writer: None,
            options: with_replica_count(options, communicator),
            cadence,
            votes: Votes::default(),
            voted_at: Instant::now(),
            preemption: Preemption::watch()?,
            should_admit: false,
            resumed: None,
            saved_step: None,
            saved_at: Instant::now(),
            stall: Duration::ZERO,
        })
    }

    fn hold_across_restarts(&self) {
        let root = self.options.folder.as_ref();
        if let Some(root) = root.filter(|_| is_first_on_host(&self.communicator))
            && let Err(error) = lock::hold_across_restarts(root)
        {
            Console::new(true, false).warn(format_args!(
                "cannot keep other jobs out of {} during a restart: {error}",
                root.display()
            ));
        }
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
        let is_leaving = signal.is_some() || self.should_admit;
        if is_due || (is_leaving && self.cadence != Cadence::Never) {
            self.save(checkpoint)?;
        }
        if is_leaving {
            self.settle()?;
        }
        Ok(signal.map(|signal| self.stopped(signal, step)))
    }

    /// Whether the last [`after_step`](Self::after_step) has saved its step because the job's
    /// instances are to change, which only happens in a program that
    /// [heals](Communicator::start_healing). Drop this, call [`admit`](Communicator::admit), and open
    /// another: no step is lost.
    pub fn should_admit(&self) -> bool {
        self.should_admit
    }

    pub(crate) fn stopped(&self, signal: Signal, step: u64) -> Stopped {
        Stopped {
            signal,
            step,
            folder: self.options.folder.clone(),
            existing: self.options.existing,
            wording: self.options.wording,
        }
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
        self.shared_output().map(Arc::as_ref)
    }

    pub(crate) fn shared_output(&self) -> Option<&Arc<Folder>> {
        let writer = self.options.folder.as_ref().and(self.writer.as_ref());
        writer.map(Writer::folder)
    }

    fn awaits_first_fixed_checkpoint(&self) -> bool {
        self.saved_step.is_none() && matches!(self.cadence, Cadence::EverySteps(_))
    }

    /// Whether this instance is for a checkpoint after `step` steps.
    pub(crate) fn is_due(&mut self, step: u64) -> Result<bool> {
        let writing = self
            .writer
            .as_mut()
            .map_or(Ok(Some(Duration::ZERO)), Writer::poll)?;
        let cost = writing.map(|writing| writing + self.stall);
        Ok(self.cadence.is_due(step, self.saved_at.elapsed(), cost))
    }

    /// The number of the signal that is to stop the whole job, or 0.
    pub(crate) fn signal(&self) -> u8 {
        match self.preemption.signal() {
            1.. if self.communicator.ask_to_leave() => 0,
            signal => signal,
        }
    }

    /// Finds out whether all instances are ready for a checkpoint, and whether any got a signal.
    fn vote(&mut self, step: u64) -> Result<(bool, Option<Signal>)> {
        let mut ballot = [
            u8::from(!self.is_due(step)?),
            u8::from(self.voted_at.elapsed() > Votes::SPACING),
            self.signal(),
            u8::from(self.communicator.has_newcomer()),
        ];
        self.communicator.all_reduce(&mut ballot, Reduction::Max)?;
        let [not_due, late, signal, has_newcomer] = ballot;
        self.should_admit = has_newcomer == 1;
        self.votes.held(late == 1);
        self.voted_at = Instant::now();
        Ok((not_due == 0, Signal::try_from(i32::from(signal)).ok()))
    }

    fn save(&mut self, checkpoint: impl FnOnce() -> Result<Checkpoint>) -> Result<()> {
        let started = Instant::now();
        let checkpoint = checkpoint()?;
        let manifest = self.compare_across_instances(&checkpoint)?;
        let Checkpoint { step, state, .. } = checkpoint;
        if let Some(writer) = &mut self.writer {
            writer.start(step, move |file| {
                checkpoint::write(file, &manifest, &tensors::all_raw(&state))
            })?;
        }
        self.note_save(step, started);
        Ok(())
    }

    fn note_save(&mut self, step: u64, started: Instant) {
        self.saved_step = Some(step);
        self.saved_at = Instant::now();
        self.stall = self.saved_at - started;
    }

    /// Waits for every host's write.
    fn settle(&mut self) -> Result<()> {
        self.await_write()?;
        Ok(self.communicator.barrier()?)
    }

    pub(crate) fn await_write(&mut self) -> Result<()> {
        self.writer.as_mut().map_or(Ok(()), Writer::wait)
    }

    /// Fails on every instance unless all hold the same checkpoint.
    fn compare_across_instances(&self, checkpoint: &Checkpoint) -> Result<Manifest> {
        let state = tensors::all_raw(&checkpoint.state);
        let manifest = self.manifest(checkpoint.step, checkpoint.notes.clone(), &state);
        self.compare(&manifest).map(|()| manifest)
    }
}

fn with_replica_count(options: RecoveryOptions, communicator: &Communicator) -> RecoveryOptions {
    let replicas = communicator.topology().num_total_replicas();
    options.setting("replica count", replicas)
}

fn is_first_on_host(communicator: &Communicator) -> bool {
    communicator.topology().local_instance_index() == 0
}
