//! The names of a run's TensorBoard event files, and how a new one replaces the old.

use std::fs::{self, File};

use anyhow::{Context, Result};

use crate::recovery::Folder;

/// TensorBoard reads every file with `tfevents` in its name. This is a folder's first, and the
/// later ones add a number.
pub const FILE: &str = "events.out.tfevents.0.poprun-rs";

/// Makes `events` the contents of a new file, and returns its name and its open end.
///
/// A TensorBoard that is running never goes back in a file, so each start needs one with a later
/// name. The earlier ones are emptied, and not removed: its Python reader would wait for ever for
/// a file that is gone.
pub fn publish(folder: &Folder, events: &[u8]) -> Result<(String, File)> {
    let earlier = numbers_in_use(folder)?;
    let next = earlier.iter().max().map_or(0, |&last| u64::from(last) + 1);
    let file = folder.publish_bytes(&name(next), events)?;
    for name in earlier.into_iter().map(|number| name(number.into())) {
        if fs::metadata(folder.path().join(&name)).is_ok_and(|file| file.len() > 0) {
            folder.publish_bytes(&name, b"")?;
        }
    }
    Ok((name(next), file))
}

fn name(number: u64) -> String {
    match number {
        0 => FILE.into(),
        _ => format!("{FILE}.{number:06}"),
    }
}

fn numbers_in_use(folder: &Folder) -> Result<Vec<u32>> {
    let number = |name: &str| match name.strip_prefix(FILE)? {
        "" => Some(0),
        suffix => suffix.strip_prefix('.')?.parse().ok(),
    };
    let entries = fs::read_dir(folder.path())
        .with_context(|| format!("cannot read {}", folder.path().display()))?;
    Ok(entries
        .filter_map(|entry| number(entry.ok()?.file_name().to_str()?))
        .collect())
}
