//! What becomes of the run that a folder already holds.

use std::path::Path;

use anyhow::{Result, ensure};

use super::folder::Folder;
use super::lock::Start;
use super::options::{Existing, RecoveryOptions};
use super::store;

/// Claims `root` if this instance is the one to write it. It changes none of a run's files, since
/// another host may yet refuse the job.
pub fn claim(
    root: &Path,
    token: &str,
    start: Option<Start>,
    options: &RecoveryOptions,
) -> Result<Option<Folder>> {
    let Some(folder) = Folder::claim(root, token, start.as_ref())? else {
        return Ok(None);
    };
    let others = [options.companions, options.results, options.products].concat();
    let mut files = store::names(&folder)?;
    files.extend(present(&folder, &others).map(String::from));
    match options.existing {
        Existing::Resume => {}
        Existing::Refuse => ensure!(
            files.is_empty() || folder.is_restart(),
            "{} already holds a run: carry on with {}, replace it with {}, or choose another folder",
            root.display(),
            options.wording.resume,
            options.wording.overwrite
        ),
        Existing::Overwrite if folder.is_restart() && !folder.was_left_replacing() => {}
        Existing::Overwrite => {
            let has_nothing_to_lose = files.is_empty();
            files.push(store::HAS_SAVED.into());
            folder.begin_replacing(files)?;
            if has_nothing_to_lose {
                folder.end_old_run()?;
            }
        }
    }
    folder.sign(start.as_ref())?;
    Ok(Some(folder))
}

/// A file that training from the beginning would replace. Those of a run that was stopped before
/// its first checkpoint do not count: that run has nowhere else to carry on from.
pub fn file_at_stake(
    folder: &Folder,
    options: &RecoveryOptions,
    has_damaged_checkpoints: bool,
) -> Option<&'static str> {
    let has = |name: &str| folder.path().join(name).exists();
    let stopped_early = !has_damaged_checkpoints
        && !has(store::HAS_SAVED)
        && options.companions.first().is_some_and(|log| has(log));
    let unfinished_work = present(folder, options.companions).filter(|_| !stopped_early);
    present(folder, options.results)
        .next()
        .or(unfinished_work.last())
}

fn present<'a>(folder: &Folder, names: &[&'a str]) -> impl Iterator<Item = &'a str> {
    let exists = |name: &&str| folder.path().join(name).exists();
    names.iter().copied().filter(exists)
}
