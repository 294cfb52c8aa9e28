//! Writes checkpoints off the training thread, one at a time.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};

use super::folder::Folder;
use super::store;

#[derive(Debug)]
pub struct Writer {
    folder: Arc<Folder>,
    companions: &'static [&'static str],
    in_flight: Option<JoinHandle<Result<Duration>>>,
    last_duration: Duration,
    /// The checksum of the newest manifest that the folder has, or is being given.
    pub newest: Option<u32>,
}

impl Writer {
    pub fn new(folder: Folder, companions: &'static [&'static str]) -> Self {
        Self {
            folder: Arc::new(folder),
            companions,
            in_flight: None,
            last_duration: Duration::ZERO,
            newest: None,
        }
    }

    pub fn folder(&self) -> &Arc<Folder> {
        &self.folder
    }

    /// Starts a write, once the one before it has ended.
    pub fn start(
        &mut self,
        step: u64,
        fill: impl FnOnce(&mut File) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        self.wait()?;
        let (folder, companions) = (self.folder.clone(), self.companions);
        let write = move || {
            let started = Instant::now();
            // Passing `ulimit -f` is then an error, in a user's own program too.
            SigSet::from(Signal::SIGXFSZ).thread_block()?;
            // After a power cut, a checkpoint must not be ahead of the metrics that lead up to it.
            companions.iter().try_for_each(|name| folder.sync(name))?;
            store::add(&folder, step, fill)?;
            Ok(started.elapsed())
        };
        let thread = std::thread::Builder::new()
            .name("checkpoint".into())
            .spawn(write);
        self.in_flight = Some(thread.context("cannot start the thread that writes a checkpoint")?);
        Ok(())
    }

    /// How long the last write took, or `None` while it goes on.
    pub fn poll(&mut self) -> Result<Option<Duration>> {
        if self
            .in_flight
            .as_ref()
            .is_some_and(|thread| !thread.is_finished())
        {
            return Ok(None);
        }
        self.wait().map(|()| Some(self.last_duration))
    }

    pub fn wait(&mut self) -> Result<()> {
        if let Some(thread) = self.in_flight.take() {
            self.last_duration = thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        Ok(())
    }
}

impl Drop for Writer {
    /// A job that is failing still finishes its write: the restart will have less to do again.
    fn drop(&mut self) {
        self.in_flight.take().map(JoinHandle::join);
    }
}
