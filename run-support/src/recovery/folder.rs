//! Sole write access to a run folder. [`Lock`] keeps out other jobs, and [`Staging`] the
//! stragglers of this one.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};

use super::lock::{Lock, Start};
use super::staging::Staging;
use crate::files::folder_of;

/// Tells a restart that the folder's files are still those of the run that is to be replaced.
const REPLACING: &str = ".writer/replacing";

/// A run folder that only this process may write.
#[derive(Debug)]
pub struct Folder {
    root: PathBuf,
    token: String,
    staging: Staging,
    lock: Lock,
    replacement: Mutex<Option<Replacement>>,
}

/// A new run whose files wait out of sight, so that an early failure leaves the old run whole.
#[derive(Debug)]
struct Replacement {
    old: Vec<String>,
    waiting: BTreeSet<String>,
}

impl Folder {
    /// Becomes the writer of `root`. `None` means that another instance with this token did.
    pub fn claim(root: &Path, token: &str, start: Option<&Start>) -> Result<Option<Self>> {
        let unwritable = || unwritable(root);
        let Some(staging) = Staging::create(root, token).with_context(unwritable)? else {
            return Ok(None);
        };
        let Some(lock) = Lock::acquire(root, start).with_context(unwritable)? else {
            bail!(
                "another job is writing to {}: wait for it to end, or choose another folder",
                root.display()
            );
        };
        staging.fence_off_others(root).with_context(unwritable)?;
        Ok(Some(Self {
            root: root.to_owned(),
            token: token.into(),
            staging,
            lock,
            replacement: Mutex::default(),
        }))
    }

    /// Whether an earlier start of this job signed the folder.
    pub fn is_restart(&self) -> bool {
        self.lock.is_restart
    }

    /// Marks the folder as this job's, so that its restarts resume from it.
    pub fn sign(&self, start: Option<&Start>) -> Result<()> {
        self.lock
            .sign(start)
            .with_context(|| unwritable(&self.root))
    }

    /// The token with which this process claimed the folder.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Leaves the files `old` as they are, and holds back new ones, until [`Self::end_old_run`].
    pub fn begin_replacing(&self, old: Vec<String>) -> Result<()> {
        self.publish_bytes(REPLACING, b"")?;
        let waiting = BTreeSet::new();
        *self.replacement() = Some(Replacement { old, waiting });
        Ok(())
    }

    /// Whether an old run is waiting to be replaced.
    pub fn is_replacing(&self) -> bool {
        self.replacement().is_some()
    }

    /// Whether the last writer to begin a replacement did not end it.
    pub fn was_left_replacing(&self) -> bool {
        self.root.join(REPLACING).exists()
    }

    /// Puts the files that wait in the place of the old run's, if one is being replaced.
    pub fn end_old_run(&self) -> Result<()> {
        let mut replacement = self.replacement();
        let Some(Replacement { old, waiting }) = replacement.take() else {
            return Ok(());
        };
        for name in old.iter().filter(|&name| !waiting.contains(name)) {
            self.remove(name)?;
        }
        for name in &waiting {
            rename_durably(&self.staging.waiting_place(name), &self.root.join(name))
                .with_context(|| self.cannot("write", name))?;
        }
        self.remove(REPLACING)
    }

    /// Makes or replaces the file `name`, whole or not at all, and returns it open at its end.
    pub fn publish(
        &self,
        name: &str,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<File> {
        self.stage(name, write, |staged| match &mut *self.replacement() {
            Some(replacement) => {
                replacement.waiting.insert(name.into());
                fs::rename(staged, self.staging.waiting_place(name))
            }
            None => rename_durably(staged, &self.root.join(name)),
        })
    }

    /// Makes `bytes` appear, whole, as the file `name`.
    pub fn publish_bytes(&self, name: &str, bytes: &[u8]) -> Result<File> {
        self.publish(name, |file| file.write_all(bytes))
    }

    /// Publishes a checkpoint. A run that is being replaced goes once that is safe on the disk.
    pub fn publish_checkpoint(
        &self,
        name: &str,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<()> {
        let place = |staged: &Path| {
            self.end_old_run().map_err(io::Error::other)?;
            rename_durably(staged, &self.root.join(name))
        };
        self.stage(name, write, place).map(drop)
    }

    fn stage(
        &self,
        name: &str,
        write: impl FnOnce(&mut File) -> io::Result<()>,
        place: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<File> {
        let published = self.staging.through(name, "partial", |staged| {
            let mut file = File::create(staged)?;
            write(&mut file)?;
            file.sync_all()?;
            place(staged).map(|()| file)
        });
        published.with_context(|| self.cannot("write", name))
    }

    /// The contents of the file `name`, if this run has one.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match fs::read(self.place_of(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).with_context(|| self.cannot("read", name)),
        }
    }

    /// Waits until what was appended to the file `name` is on the disk, if this run has one.
    pub fn sync(&self, name: &str) -> Result<()> {
        File::open(self.place_of(name))
            .map_or(Ok(()), |file| file.sync_all())
            .with_context(|| self.cannot("write", name))
    }

    /// Gives a file of the folder another name.
    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        let rename = |staged: &Path| {
            fs::rename(self.root.join(from), staged)?;
            fs::rename(staged, self.root.join(to))
        };
        self.staging
            .through(from, "renamed", rename)
            .with_context(|| self.cannot("rename", from))
    }

    /// Removes the file `name`, if there is one.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.root.join(name);
        if path.symlink_metadata().is_err() {
            return Ok(());
        }
        let remove = |staged: &Path| {
            fs::rename(&path, staged)?;
            fs::remove_file(staged)
        };
        self.staging
            .through(name, "removed", remove)
            .with_context(|| self.cannot("remove", name))
    }

    fn place_of(&self, name: &str) -> PathBuf {
        match self.is_replacing() {
            true => self.staging.waiting_place(name),
            false => self.root.join(name),
        }
    }

    fn replacement(&self) -> MutexGuard<'_, Option<Replacement>> {
        self.replacement
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn cannot(&self, verb: &str, name: &str) -> String {
        format!("cannot {verb} {}", self.root.join(name).display())
    }
}

fn unwritable(root: &Path) -> String {
    format!("cannot write to the run folder {}", root.display())
}

fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    File::open(folder_of(to))?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(root: &Path, job: &str, restart: u64) -> Result<Option<Folder>> {
        let start = Start {
            job: job.into(),
            restart,
        };
        let folder = Folder::claim(root, &format!("{job}{restart}"), Some(&start))?;
        folder
            .iter()
            .try_for_each(|folder| folder.sign(Some(&start)))?;
        Ok(folder)
    }

    #[test]
    fn instances_of_one_start_elect_one_writer() {
        let root = tempfile::tempdir().unwrap();
        let writers: Vec<_> = std::thread::scope(|scope| {
            let claims = [(); 8].map(|()| scope.spawn(|| claim(root.path(), "a", 0).unwrap()));
            claims
                .into_iter()
                .filter_map(|claim| claim.join().unwrap())
                .collect()
        });
        assert_eq!(writers.len(), 1);
    }

    #[test]
    fn another_job_is_refused_until_the_writer_is_gone() {
        let root = tempfile::tempdir().unwrap();
        let first = claim(root.path(), "a", 0).unwrap().unwrap();
        let error = claim(root.path(), "b", 1).unwrap_err();
        assert!(
            error.to_string().contains("another job is writing"),
            "{error}"
        );
        first.publish_bytes("file", b"still the writer").unwrap();
        drop(first);
        assert!(!claim(root.path(), "b", 1).unwrap().unwrap().is_restart());
    }

    #[test]
    fn a_restart_fences_off_a_straggler_in_the_middle_of_a_write() {
        for name in ["file", "checkpoints/file"] {
            let root = tempfile::tempdir().unwrap();
            let straggler = claim(root.path(), "a", 0).unwrap().unwrap();
            let late_write = straggler.publish(name, |file| {
                let restart = claim(root.path(), "a", 1).unwrap().unwrap();
                assert!(restart.is_restart());
                restart.publish_bytes(name, b"new").unwrap();
                file.write_all(b"stale")
            });
            assert!(late_write.is_err());
            assert!(straggler.publish_bytes(name, b"stale").is_err());
            assert!(straggler.remove(name).is_err());
            assert!(claim(root.path(), "a", 0).is_err());
            assert_eq!(fs::read(root.path().join(name)).unwrap(), b"new");
        }
    }

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let root = tempfile::tempdir().unwrap();
        let folder = claim(root.path(), "a", 0).unwrap().unwrap();
        folder.publish_bytes("file", b"old").unwrap();
        let full = |file: &mut File| {
            file.write_all(b"half")?;
            Err(ErrorKind::StorageFull.into())
        };
        assert!(folder.publish("file", full).is_err());
        assert_eq!(folder.read("file").unwrap().unwrap(), b"old");
        let staged = fs::read_dir(root.path().join(".writer/a0")).unwrap();
        assert_eq!(staged.count(), 0);
    }
}
