//! Checks that the instances have the same run, and the same state.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use popdist::Communicator;

use super::Recovery;
use super::checkpoint::{self, Manifest};
use super::options::RecoveryOptions;
use super::settings::Settings;
use crate::files::tensors::RawTensors;

/// Checks that all instances were given the same run, and returns a token for this start of it.
pub fn on_start(communicator: &Communicator, options: &RecoveryOptions) -> Result<String> {
    let mine = options.all_settings();
    let (token, first) = communicator.broadcast_value(Some(&(draw_token()?, mine.clone())), 0)?;
    if let Some(name) = checkpoint::first_difference(&first, &mine) {
        let value = |settings: &Settings| settings.get(name).cloned().unwrap_or("none".into());
        bail!(
            "instance {} does not have the {name} of instance 0 (it has {}, not {}): every host needs the same options and files",
            communicator.index(),
            value(&mine),
            value(&first),
        );
    }
    Ok(token)
}

pub fn draw_token() -> Result<String> {
    let secret = popdist::Secret::random()?;
    Ok(secret.expose().chars().take(16).collect())
}

impl Recovery {
    pub(crate) fn manifest(
        &self,
        step: u64,
        notes: BTreeMap<String, String>,
        state: &RawTensors,
    ) -> Manifest {
        Manifest {
            step,
            settings: self.options.settings.clone(),
            adjustable_settings: self.options.adjustable_settings.clone(),
            notes,
            checksums: checkpoint::checksums(state),
        }
    }

    /// Fails on every instance unless all have this manifest.
    pub(crate) fn compare(&self, manifest: &Manifest) -> Result<()> {
        let hashes = self.communicator.all_gather_values(&manifest.checksum())?;
        let Some(odd) = hashes.iter().position(|&hash| hash != hashes[0]) else {
            return Ok(());
        };
        let [first, other] = [0, odd].map(|root| {
            self.communicator
                .broadcast_value::<Manifest>(Some(manifest), root)
        });
        let (first, other) = (first?, other?);
        let tensor = checkpoint::first_difference(&first.checksums, &other.checksums);
        let note = checkpoint::first_difference(&first.notes, &other.notes);
        let place = match (tensor, note) {
            (Some(name), _) => format!("tensor {name}"),
            (_, Some(name)) => name.clone(),
            _ => "the step".into(),
        };
        bail!(
            "the replicas have diverged by step {}: {place} differs between instance 0 and instance {odd}, so this state was not saved",
            manifest.step
        )
    }
}
