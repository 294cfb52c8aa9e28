//! Finding, reaping and ending the processes below this one.
//!
//! A child subreaper inherits every orphan below it, so nothing escapes by forking twice or
//! by calling `setsid`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::ending::Ending;

/// A process in an uninterruptible sleep, or one of another user's, may never die.
const SWEEP_PATIENCE: Duration = Duration::from_secs(3);
/// The kernel's `PF_EXITING`.
const EXITING_FLAG: u64 = 4;

pub(crate) struct Process {
    pub pid: Pid,
    pub name: String,
    pub parent: Pid,
    pub group: Pid,
    pub is_exiting: bool,
    /// The letter that `ps` shows.
    pub state: char,
    pub cpu_seconds: f64,
    pub memory_bytes: u64,
}

impl Process {
    pub fn read(pid: Pid) -> Option<Self> {
        let (name, fields) = stat(pid)?;
        let fields: Vec<&str> = fields.split(' ').take(22).collect();
        let pid_at = |index: usize| fields.get(index)?.parse().ok().map(Pid::from_raw);
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        let ticks = number(11)? + number(12)?;
        Some(Self {
            pid,
            name,
            parent: pid_at(1)?,
            group: pid_at(2)?,
            is_exiting: number(6)? & EXITING_FLAG != 0,
            state: fields[0].chars().next()?,
            cpu_seconds: ticks as f64 / rustix::param::clock_ticks_per_second() as f64,
            memory_bytes: number(21)? * rustix::param::page_size() as u64,
        })
    }
}

/// The name in `/proc/PID/stat`, which may hold anything, and the fields from the third on.
pub(super) fn stat(process: impl Display) -> Option<(String, String)> {
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
    Some((name.into(), fields.into()))
}

/// The files that a process has loaded, each with the address of its start.
pub(crate) fn mapped_files(pid: Pid) -> Vec<(PathBuf, u64)> {
    let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let file_on = |line: &[u8]| {
        let (fields, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
        let mut fields = std::str::from_utf8(fields).ok()?.split(' ');
        let (start, _) = fields.next()?.split_once('-')?;
        let start = u64::from_str_radix(start, 16).ok()?;
        let offset = u64::from_str_radix(fields.nth(1)?, 16).ok()?;
        (offset == 0).then(|| (OsStr::from_bytes(path).into(), start))
    };
    maps.split(|&byte| byte == b'\n')
        .filter_map(file_on)
        .collect()
}

pub(crate) enum Change {
    Ended(Ending),
    Stopped,
    Continued,
}

pub(crate) fn adopt_orphans() -> std::io::Result<()> {
    nix::sys::prctl::set_child_subreaper(true).map_err(|cause| {
        std::io::Error::other(format!(
            "cannot become a child subreaper ({cause}), which cleaning up after a job needs: \
             if an emulator such as qemu-user runs this, use a native build"
        ))
    })
}

/// The next change in the child `pid`, or in any child. nix's `waitpid` would lose a child
/// that a real-time signal killed.
pub(crate) fn next_change(pid: Option<Pid>) -> Option<(Pid, Change)> {
    let mut status = 0;
    let options = libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED;
    // SAFETY: `status` is a valid place for the one integer that the call writes.
    let changed = unsafe { libc::waitpid(pid.map_or(-1, Pid::as_raw), &mut status, options) };
    let change = if libc::WIFEXITED(status) {
        Change::Ended(Ending::Status(libc::WEXITSTATUS(status) as u8))
    } else if libc::WIFSIGNALED(status) {
        Change::Ended(Ending::Signal(libc::WTERMSIG(status)))
    } else if libc::WIFSTOPPED(status) {
        Change::Stopped
    } else {
        Change::Continued
    };
    (changed > 0).then(|| (Pid::from_raw(changed), change))
}

pub(crate) fn exist() -> bool {
    use nix::sys::wait::{Id, WaitPidFlag as Flag, waitid};
    waitid(Id::All, Flag::WEXITED | Flag::WNOHANG | Flag::WNOWAIT) != Err(nix::errno::Errno::ECHILD)
}

/// Every process below this one, parents before their children.
pub(crate) fn all() -> Vec<Process> {
    if !exist() {
        return Vec::new();
    }
    let mut by_parent: HashMap<Pid, Vec<Process>> = HashMap::new();
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry
            .file_name()
            .to_str()
            .and_then(|name| name.parse().ok())
            .map(Pid::from_raw);
        if let Some(process) = pid.and_then(Process::read) {
            by_parent.entry(process.parent).or_default().push(process);
        }
    }
    let mut found = by_parent.remove(&Pid::this()).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(by_parent.remove(&parent.pid).unwrap_or_default());
        next += 1;
    }
    found
}

/// Kills and reaps every descendant, but for the children that `spare` picks and theirs.
pub(crate) fn sweep(spare: impl Fn(&Process) -> bool) {
    let started = Instant::now();
    while started.elapsed() < SWEEP_PATIENCE {
        let mut doomed = std::collections::HashSet::new();
        for process in all() {
            if doomed.contains(&process.parent)
                || (process.parent == Pid::this() && !spare(&process))
            {
                super::signals::send(process.pid, libc::SIGKILL);
                doomed.insert(process.pid);
            }
        }
        if doomed.is_empty() {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
        for pid in doomed {
            next_change(Some(pid));
        }
    }
}
