//! The checkpoints in one folder.

use std::fs::{self, File};
use std::io::{self, ErrorKind};

use anyhow::{Context, Result, bail, ensure};

use super::checkpoint::{NewerVersion, Verified};
use super::folder::Folder;

pub const SUBFOLDER: &str = "checkpoints";
/// Tells a run whose checkpoints were removed from one that never had any.
pub const HAS_SAVED: &str = ".writer/has-saved";
const KEPT: usize = 2;

/// A checkpoint whose checksums are wrong.
pub struct Damaged {
    pub name: String,
    pub reason: String,
}

pub fn name(step: u64) -> String {
    format!("{SUBFOLDER}/step-{step:09}.safetensors")
}

/// The checkpoints' names, newest first.
pub fn names(folder: &Folder) -> Result<Vec<String>> {
    let path = folder.path().join(SUBFOLDER);
    let files = fs::read_dir(&path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let files: Vec<_> = match files {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            ensure!(
                !path.is_symlink(),
                "{} is a link to a folder that does not exist: make that folder, or remove the link",
                path.display()
            );
            Vec::new()
        }
        files => files.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let numbered = |file: &str| {
        let step = file.strip_prefix("step-")?.strip_suffix(".safetensors")?;
        Some((step.parse::<u64>().ok()?, format!("{SUBFOLDER}/{file}")))
    };
    let mut names: Vec<_> = files
        .iter()
        .filter_map(|file| numbered(file.to_str()?))
        .collect();
    names.sort();
    Ok(names.into_iter().rev().map(|(_, name)| name).collect())
}

/// The newest good checkpoint, and the damaged ones after it.
pub fn newest(folder: &Folder) -> Result<(Option<Verified>, Vec<Damaged>)> {
    let mut damaged = Vec::new();
    for name in names(folder)? {
        let bytes = folder.read(&name)?.unwrap_or_default();
        match Verified::new(bytes) {
            Ok(found) => return Ok((Some(found), damaged)),
            Err(error) if error.is::<NewerVersion>() => {
                bail!(
                    "cannot resume from {}: {error}",
                    folder.path().join(name).display()
                )
            }
            Err(error) => damaged.push(Damaged {
                name,
                reason: format!("{error:#}"),
            }),
        }
    }
    Ok((None, damaged))
}

/// Adds a checkpoint, and only then removes all but the last two.
pub fn add(
    folder: &Folder,
    step: u64,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<()> {
    folder.publish_checkpoint(&name(step), write)?;
    if !folder.path().join(HAS_SAVED).exists() {
        folder.publish_bytes(HAS_SAVED, b"")?;
    }
    names(folder)?
        .iter()
        .skip(KEPT)
        .try_for_each(|name| folder.remove(name))
}
