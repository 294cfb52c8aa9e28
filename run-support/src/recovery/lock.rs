//! Keeps other jobs out of a run folder.
//!
//! The writer holds a `flock` on one file, and signs it with its job and start. A job that may
//! restart also has a shared `flock` on a second file, which the launcher's agent on each host
//! keeps. So the folder stays that job's while it has no instance, even if the writer's host is
//! lost. The kernel drops both locks however their holders end.

use std::fs::{self, File, TryLockError};
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use popdist::Communicator;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::{Deserialize, Serialize};

use super::staging::PRIVATE;

const WRITER_LOCK: &str = "lock";
const RESTART_LOCK: &str = "restart-lock";
/// Long enough for the instances of a launcher that was just killed to be gone.
const LOCK_WAIT: Duration = Duration::from_secs(2);

/// One generation of a job under our launcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    /// The job's identity, which stays the same when it restarts.
    pub job: String,
    /// The generation's number.
    pub restart: u64,
}

impl Start {
    pub fn of(communicator: &Communicator) -> Option<Self> {
        std::env::var_os("POPDIST_RESTART_COUNT")?;
        Some(Self {
            restart: communicator.generation().into(),
            job: std::env::var("POPRUN_JOB_ID").ok()?,
        })
    }
}

/// The writer's lock.
#[derive(Debug)]
pub struct Lock {
    file: File,
    /// Whether an earlier start of this job signed it.
    pub is_restart: bool,
}

impl Lock {
    /// Locks the run folder `root`, or returns `None` if it belongs to someone else.
    pub fn acquire(root: &Path, start: Option<&Start>) -> io::Result<Option<Self>> {
        let path = root.join(PRIVATE).join(WRITER_LOCK);
        let deadline = Instant::now() + LOCK_WAIT;
        loop {
            let mut file = open_or_create(&path)?;
            // Where the file system has no locks, the newer job fences off the older one instead.
            let is_held = is_held_by_another(&file);
            let mut signature = Vec::new();
            file.read_to_end(&mut signature)?;
            let last: Option<Start> = serde_json::from_slice(&signature).unwrap_or(None);
            let of_one_job = start
                .zip(last.as_ref())
                .filter(|(start, last)| start.job == last.job);
            let is_restart = of_one_job.is_some_and(|(start, last)| start.restart > last.restart);
            if of_one_job.is_some_and(|(start, last)| start.restart < last.restart) {
                return Ok(None);
            } else if !is_held && (of_one_job.is_some() || !awaits_restart(root)) {
                return Ok(Some(Self { file, is_restart }));
            } else if is_restart {
                // The holder is a straggler on a lost host: leave it the lock of a nameless file.
                let replacement = path.with_extension("new");
                fs::write(&replacement, &signature)?;
                fs::rename(&replacement, &path)?;
            } else if Instant::now() > deadline {
                return Ok(None);
            } else {
                drop(file);
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    pub fn sign(&self, start: Option<&Start>) -> io::Result<()> {
        let signature = serde_json::to_vec(&start)?;
        self.file.write_all_at(&signature, 0)?;
        self.file.set_len(signature.len() as u64)
    }
}

/// Has this host's agent keep other jobs out of `root` until this one ends, if it may restart.
pub fn hold_across_restarts(root: &Path) -> io::Result<()> {
    let Ok(keeper) = std::env::var("POPRUN_LOCK_KEEPER") else {
        return Ok(());
    };
    let file = open_or_create(&root.join(PRIVATE).join(RESTART_LOCK))?;
    // A file system with no locks has none to keep.
    if file.try_lock_shared().is_err() {
        return Ok(());
    }
    let keeper = UnixStream::connect_addr(&SocketAddr::from_abstract_name(keeper)?)?;
    let locks = [file.as_fd()];
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut room);
    attached.push(SendAncillaryMessage::ScmRights(&locks));
    let carrier = [IoSlice::new(&[0])];
    sendmsg(keeper, &carrier, &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn awaits_restart(root: &Path) -> bool {
    let path = root.join(PRIVATE).join(RESTART_LOCK);
    // NFS gives an exclusive lock only on a file that is open for writing.
    let file = File::options().write(true).open(path);
    file.is_ok_and(|file| is_held_by_another(&file))
}

/// If it is not, `file` now has the lock.
fn is_held_by_another(file: &File) -> bool {
    matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

fn open_or_create(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    options.open(path)
}
