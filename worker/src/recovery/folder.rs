//! Sole write access to a run folder.
//!
//! Every start of a job has a token. The instance that creates the folder `.writer/TOKEN` is that
//! start's writer, so hosts that share a file system elect one without talking. The writer holds a
//! `flock` against other jobs, which the kernel drops however the process ends.
//!
//! Each change is a rename into or out of the token's folder, and a new writer removes the folders
//! of older tokens. So a straggler's writes fail, even if it was stopped in the middle of one.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

const PRIVATE: &str = ".writer";
const LOCK: &str = "lock";
/// Long enough for the instances of a launcher that was just killed to be gone.
const LOCK_WAIT: Duration = Duration::from_secs(2);

/// One start of a job under our launcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    /// The same over restarts.
    pub job: String,
    pub restart: u64,
}

impl Start {
    pub fn from_environment() -> Option<Self> {
        Some(Self {
            restart: std::env::var("POPDIST_RESTART_COUNT").ok()?.parse().ok()?,
            job: std::env::var("TORCHELASTIC_RUN_ID").ok()?,
        })
    }

    fn follows(&self, other: &Start) -> bool {
        self.job == other.job && self.restart > other.restart
    }
}

/// A run folder that only this process may write.
#[derive(Debug)]
pub struct Folder {
    root: PathBuf,
    staging: Staging,
    lock: File,
    is_restart: bool,
}

/// The token's folder, which goes when its writer does.
#[derive(Debug)]
struct Staging(PathBuf);

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl Folder {
    /// Becomes the writer of `root`. `None` means that another instance with this token did.
    pub fn claim(root: &Path, token: &str, start: Option<&Start>) -> Result<Option<Self>> {
        let unwritable = || format!("cannot write to the run folder {}", root.display());
        let private = root.join(PRIVATE);
        fs::create_dir_all(&private).with_context(unwritable)?;
        let staging = private.join(token);
        let staging = match fs::create_dir(&staging) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            created => created
                .map(|()| Staging(staging))
                .with_context(unwritable)?,
        };
        let Some((lock, last)) = acquire(&private.join(LOCK), start).with_context(unwritable)?
        else {
            bail!(
                "another job is writing to {}: wait for it to end, or choose another folder",
                root.display()
            );
        };
        fence_off_others(&private, &staging.0).with_context(unwritable)?;
        Ok(Some(Self {
            root: root.to_owned(),
            staging,
            lock,
            is_restart: follows(start, last.as_ref()),
        }))
    }

    /// Whether an earlier start of this job signed the folder.
    pub fn is_restart(&self) -> bool {
        self.is_restart
    }

    /// Marks the folder's contents as this job's, so that its restarts resume from them.
    pub fn sign(&self, start: Option<&Start>) -> Result<()> {
        let signature = serde_json::to_vec(&start)?;
        self.lock
            .write_all_at(&signature, 0)
            .and_then(|()| self.lock.set_len(signature.len() as u64))
            .with_context(|| format!("cannot write to the run folder {}", self.root.display()))
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Makes or replaces the file `name`, whole or not at all, and returns it open at its end.
    pub fn publish(
        &self,
        name: &str,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<File> {
        let (staged, target) = (self.staged(name), self.root.join(name));
        let parent = target.parent().unwrap_or(&self.root);
        let published = File::create(&staged).and_then(|mut file| {
            write(&mut file)?;
            file.sync_all()?;
            fs::create_dir_all(parent)?;
            fs::rename(&staged, &target)?;
            File::open(parent)?.sync_all()?;
            Ok(file)
        });
        published
            .inspect_err(|_| drop(fs::remove_file(&staged)))
            .with_context(|| format!("cannot write {}", target.display()))
    }

    pub fn publish_bytes(&self, name: &str, bytes: &[u8]) -> Result<File> {
        self.publish(name, |file| file.write_all(bytes))
    }

    /// The contents of the file `name`, if there is one.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let path = self.root.join(name);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read
                .map(Some)
                .with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        let (path, staged) = (self.root.join(from), self.staged(from));
        fs::rename(&path, &staged)
            .and_then(|()| fs::rename(&staged, self.root.join(to)))
            .with_context(|| format!("cannot rename {}", path.display()))
    }

    /// Removes the file `name`, if there is one.
    pub fn remove(&self, name: &str) -> Result<()> {
        let (path, staged) = (self.root.join(name), self.staged(name));
        if path.symlink_metadata().is_err() {
            return Ok(());
        }
        fs::rename(&path, &staged)
            .and_then(|()| fs::remove_file(&staged))
            .with_context(|| format!("cannot remove {}", path.display()))
    }

    /// The suffix keeps a search for `*.safetensors` from finding half a file.
    fn staged(&self, name: &str) -> PathBuf {
        self.staging.0.join(name.replace('/', "-") + ".partial")
    }
}

fn follows(later: Option<&Start>, earlier: Option<&Start>) -> bool {
    later
        .zip(earlier)
        .is_some_and(|(later, earlier)| later.follows(earlier))
}

/// Locks `path` and returns it with its last signature, or `None` if it belongs to someone else.
fn acquire(path: &Path, start: Option<&Start>) -> io::Result<Option<(File, Option<Start>)>> {
    let deadline = Instant::now() + LOCK_WAIT;
    loop {
        let mut options = File::options();
        let mut file = options
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)?;
        // Where the file system has no locks, the newer job fences off the older one instead.
        let held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        let mut signature = Vec::new();
        file.read_to_end(&mut signature)?;
        let last: Option<Start> = serde_json::from_slice(&signature).unwrap_or(None);
        if follows(last.as_ref(), start) {
            return Ok(None);
        } else if !held {
            return Ok(Some((file, last)));
        } else if follows(start, last.as_ref()) {
            // The holder is a straggler on a lost host: leave it the lock of a nameless file.
            let replacement = path.with_extension("new");
            fs::write(&replacement, &signature)?;
            fs::rename(&replacement, path)?;
        } else if Instant::now() > deadline {
            return Ok(None);
        } else {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn fence_off_others(private: &Path, staging: &Path) -> io::Result<()> {
    for entry in fs::read_dir(private)? {
        let path = entry?.path();
        if path.is_dir() && path != staging {
            // The rename is the fence. Removal may fail while a straggler has a file open on NFS.
            let fenced = path.with_extension("old");
            match fs::rename(&path, &fenced) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => drop(fs::remove_dir_all(&fenced)),
            }
        }
    }
    // The last holder of the lock may have removed ours while we waited.
    fs::create_dir_all(staging)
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
        let root = tempfile::tempdir().unwrap();
        let straggler = claim(root.path(), "a", 0).unwrap().unwrap();
        let late_write = straggler.publish("file", |file| {
            let restart = claim(root.path(), "a", 1).unwrap().unwrap();
            assert!(restart.is_restart());
            restart.publish_bytes("file", b"new").unwrap();
            file.write_all(b"stale")
        });
        assert!(late_write.is_err());
        assert!(straggler.remove("file").is_err());
        assert!(claim(root.path(), "a", 0).is_err());
        assert_eq!(fs::read(root.path().join("file")).unwrap(), b"new");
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
        assert_eq!(fs::read_dir(&folder.staging.0).unwrap().count(), 0);
    }
}
