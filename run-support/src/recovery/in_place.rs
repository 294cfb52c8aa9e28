//! Saving for a loop whose instances keep their state from one generation to the next.
//!
//! A writer stays one for as long as it lives, so that a loss does not wait for a write.

use std::io::Write;
use std::time::Instant;

use anyhow::Result;
use popdist::Communicator;

use super::checkpoint::{self, Manifest};
use super::folder::Folder;
use super::lock::Start;
use super::writer::Writer;
use super::{Recovery, agreement, is_first_on_host, staging};
use crate::files::tensors::RawTensors;

impl Recovery {
    /// Moves to a new generation, and gives a writer to each folder that has lost its own.
    pub(crate) fn regroup(&mut self, communicator: &Communicator) -> Result<()> {
        self.communicator = communicator.clone();
        let Some(root) = self.options.root() else {
            return Ok(());
        };
        let own = self
            .writer
            .as_ref()
            .map(|it| it.folder().token().to_owned());
        let tokens = communicator.all_gather_values(&(own, agreement::draw_token()?))?;
        let mut in_use = tokens.iter().filter_map(|(in_use, _)| in_use.as_deref());
        if is_first_on_host(communicator) && !in_use.any(|token| staging::exists(&root, token)) {
            let start = Start::of(communicator);
            if let Some(folder) = Folder::claim(&root, &tokens[0].1, start.as_ref())? {
                folder.sign(start.as_ref())?;
                self.writer = Some(Writer::new(folder, self.options.companions));
            }
        }
        self.hold_across_restarts();
        Ok(())
    }

    /// Starts to write this checkpoint, if this instance has a folder that lacks it.
    ///
    /// `started` is when the loop paused for it.
    pub(crate) fn write(
        &mut self,
        manifest: &Manifest,
        state: &RawTensors,
        started: Instant,
    ) -> Result<()> {
        let (step, checksum) = (manifest.step, Some(manifest.checksum()));
        if let Some(writer) = self.writer.as_mut().filter(|it| it.newest != checksum) {
            // The last snapshot goes before this one is made.
            writer.wait()?;
            writer.newest = checksum;
            let snapshot = checkpoint::encode(manifest, state);
            writer.start(step, move |file| file.write_all(&snapshot))?;
        }
        self.note_save(step, started);
        Ok(())
    }
}
