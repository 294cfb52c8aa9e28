//! The start of a run: who writes each folder, and which checkpoint everyone carries on from.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use popdist::Communicator;

use super::checkpoint::{self, Checkpoint, Manifest};
use super::folder::{Folder, Start};
use super::options::{Existing, RecoveryOptions};
use super::settings::differences;
use super::store::{self, Found};
use crate::console::Console;

/// Claims `root` if this instance is the one to write it, and deals with the run that is there.
pub fn claim(root: &Path, token: &str, options: &RecoveryOptions) -> Result<Option<Folder>> {
    let start = Start::from_environment();
    let Some(folder) = Folder::claim(root, token, start.as_ref())? else {
        return Ok(None);
    };
    let others = options.companions.iter().chain(options.products);
    let mut files = store::names(&folder)?;
    files.extend(
        others
            .filter(|name| root.join(name).exists())
            .map(|name| name.to_string()),
    );
    match options.existing {
        _ if folder.is_restart() => {}
        Existing::Resume => {}
        Existing::Overwrite => files.iter().try_for_each(|name| folder.remove(name))?,
        Existing::Refuse => ensure!(
            files.is_empty(),
            "{} already holds a run: carry on with --resume, replace it with --overwrite, or choose another folder",
            root.display()
        ),
    }
    folder.sign(start.as_ref())?;
    Ok(Some(folder))
}

/// Gives every instance, and every folder, the newest good checkpoint that any folder has.
pub fn restore(
    communicator: &Communicator,
    console: Console,
    folder: Option<&Folder>,
    options: &RecoveryOptions,
) -> Result<Option<(Manifest, Checkpoint)>> {
    let (found, warnings) = match folder {
        Some(folder) => inspect(folder, options)?,
        None => Default::default(),
    };
    let mine = found
        .as_ref()
        .map(|found| (found.manifest.step, found.manifest.checksum()));
    let offers = communicator.all_gather_values(&(mine, warnings))?;
    offers
        .iter()
        .flat_map(|(_, warnings)| warnings)
        .for_each(|warning| console.warn(warning));
    let Some(source) = newest_offer(offers.iter().map(|(offer, _)| offer.map(|(step, _)| step)))
    else {
        return Ok(None);
    };

    let sender = folder.filter(|_| source == communicator.index());
    let receiver = folder.filter(|_| mine != offers[source].0);
    // The companions go first, so that no folder has a checkpoint without them.
    for name in options.companions {
        let bytes = sender
            .map(|folder| folder.read(name))
            .transpose()?
            .flatten();
        if let (Some(bytes), Some(folder)) = (broadcast(communicator, bytes, source)?, receiver) {
            folder.publish_bytes(name, &bytes)?;
        }
    }
    let bytes =
        broadcast(communicator, found.map(|found| found.bytes), source)?.unwrap_or_default();
    let (manifest, checkpoint) = checkpoint::parse(&bytes)?;
    if let Some(folder) = receiver {
        store::add(folder, manifest.step, |file| file.write_all(&bytes))?;
    }
    Ok(Some((manifest, checkpoint)))
}

/// Finds the folder's newest good checkpoint, refuses another run's, and sets damaged ones aside.
fn inspect(folder: &Folder, options: &RecoveryOptions) -> Result<(Option<Found>, Vec<String>)> {
    let (found, damaged) = store::newest(folder)?;
    if let Some(Found { manifest, .. }) = &found {
        let differences = differences(&manifest.settings, &options.settings);
        if !differences.is_empty() {
            bail!(
                "cannot resume {}: {}. Use the run's own settings, or another folder",
                folder.path().display(),
                differences.join("; ")
            );
        }
    }
    let mut warnings = Vec::new();
    for store::Damaged { name, reason } in damaged {
        folder.rename(&name, &format!("{name}.damaged"))?;
        let path = folder.path().join(name);
        warnings.push(format!(
            "skipped the damaged checkpoint {}: {reason}",
            path.display()
        ));
    }
    Ok((found, warnings))
}

/// The first instance that has the latest step.
fn newest_offer(steps: impl Iterator<Item = Option<u64>>) -> Option<usize> {
    let offers = steps
        .enumerate()
        .filter_map(|(instance, step)| Some((instance, step?)));
    offers
        .min_by_key(|&(_, step)| std::cmp::Reverse(step))
        .map(|(instance, _)| instance)
}

/// Sends `source`'s bytes to everyone. Unlike a value, they may be of any size.
fn broadcast(
    communicator: &Communicator,
    bytes: Option<Vec<u8>>,
    source: usize,
) -> Result<Option<Vec<u8>>> {
    let mut length = [bytes.as_ref().map_or(-1, |bytes| bytes.len() as i64)];
    communicator.broadcast(&mut length, source)?;
    let Ok(length) = usize::try_from(length[0]) else {
        return Ok(None);
    };
    let mut bytes = bytes.unwrap_or_default();
    bytes.resize(length, 0);
    communicator.broadcast(&mut bytes, source)?;
    Ok(Some(bytes))
}

pub fn announce(console: Console, manifest: &Manifest, options: &RecoveryOptions) {
    console.note(format_args!("resuming from step {}", manifest.step));
    for change in differences(&manifest.adjustable_settings, &options.adjustable_settings) {
        console.note(format_args!("changed on resuming: {change}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_instance_with_the_latest_step_is_the_source() {
        assert_eq!(
            newest_offer([None, Some(4), Some(9), None, Some(9)].into_iter()),
            Some(2)
        );
        assert_eq!(newest_offer([None, Some(0)].into_iter()), Some(1));
        assert_eq!(newest_offer([None, None].into_iter()), None);
    }
}
