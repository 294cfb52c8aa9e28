//! The start of a run: which checkpoint everyone carries on from.

use std::io::Write;

use anyhow::{Result, bail};
use popdist::Communicator;

use super::checkpoint::{Manifest, Verified};
use super::existing;
use super::folder::Folder;
use super::options::RecoveryOptions;
use super::settings::differences;
use super::store::{self, Damaged};
use crate::console::Console;

/// Gives every instance, and every folder, the newest good checkpoint that any folder has.
pub fn restore(
    communicator: &Communicator,
    console: Console,
    folder: Option<&Folder>,
    options: &RecoveryOptions,
) -> Result<Option<Verified>> {
    let kept = folder.filter(|folder| !folder.is_replacing());
    let (found, damaged) = match kept {
        Some(folder) => inspect(folder, options)?,
        None => Default::default(),
    };
    let mine = found
        .as_ref()
        .map(|found| (found.manifest.step, found.manifest.checksum()));
    let objection = kept.and_then(|folder| objection_to_beginning(folder, options, &damaged));
    let offers = communicator.all_gather_values(&(mine, objection))?;
    let source = newest_offer(offers.iter().map(|(offer, _)| offer.map(|(step, _)| step)));
    let objection = offers.iter().find_map(|(_, objection)| objection.as_ref());
    if let (None, Some(objection)) = (source, objection) {
        bail!("{objection}");
    }

    let warnings = kept.map_or(Ok(Vec::new()), |folder| set_aside(folder, damaged))?;
    for warning in communicator.all_gather_values(&warnings)?.concat() {
        console.warn(warning);
    }
    let Some(source) = source else {
        kept.map(|folder| folder.remove(store::HAS_SAVED))
            .transpose()?;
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
    let newest = Verified::new(bytes)?;
    if let Some(folder) = receiver {
        store::add(folder, newest.manifest.step, |file| {
            file.write_all(&newest.bytes)
        })?;
    }
    Ok(Some(newest))
}

/// Finds the folder's newest good checkpoint and the damaged ones, and refuses another run's.
fn inspect(folder: &Folder, options: &RecoveryOptions) -> Result<(Option<Verified>, Vec<Damaged>)> {
    let (found, damaged) = store::newest(folder)?;
    if let Some(Verified { manifest, .. }) = &found {
        let differences = differences(&manifest.settings, &options.settings);
        if !differences.is_empty() {
            bail!(
                "cannot resume {}: {}. Use the run's own settings, or another folder",
                folder.path().display(),
                differences.join("; ")
            );
        }
    }
    Ok((found, damaged))
}

/// Why the run must not start from the beginning in `folder`, should no host have a checkpoint.
fn objection_to_beginning(
    folder: &Folder,
    options: &RecoveryOptions,
    damaged: &[Damaged],
) -> Option<String> {
    // The launcher's scratch folder holds nothing of the user's.
    options.folder.as_ref()?;
    let file = existing::file_at_stake(folder, options, !damaged.is_empty())?;
    let lack = match damaged.first() {
        Some(Damaged { name, reason }) => format!("every checkpoint is damaged ({name}: {reason})"),
        None => "it has no checkpoint".into(),
    };
    Some(format!(
        "cannot resume {}: {lack}, and training from the beginning would replace its {file}. Put a checkpoint back, choose another folder, or replace the run with {}",
        folder.path().display(),
        options.wording.overwrite
    ))
}

/// Renames the damaged checkpoints, and returns a warning for each.
fn set_aside(folder: &Folder, damaged: Vec<Damaged>) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for Damaged { name, reason } in damaged {
        folder.rename(&name, &format!("{name}.damaged"))?;
        let path = folder.path().join(name);
        warnings.push(format!(
            "skipped the damaged checkpoint {}: {reason}",
            path.display()
        ));
    }
    Ok(warnings)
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
pub fn broadcast(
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
