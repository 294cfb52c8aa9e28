//! Signals, received as events.

use std::io;
use std::os::fd::AsFd;

use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use tokio::net::unix::pipe::Receiver;

pub(crate) struct Signals {
    descriptor: SignalFd,
    /// A copy of the descriptor, through which the runtime waits for it.
    readiness: Receiver,
}

pub(crate) struct Received {
    pub signal: i32,
    /// For SIGCHLD, the first child to change since the last one was received.
    pub from: Pid,
}

impl Signals {
    /// Call this before any thread starts: threads inherit the mask that keeps these signals
    /// from their default action.
    pub fn catch(signals: &[Signal]) -> io::Result<Self> {
        let set = block(signals)?;
        let descriptor =
            SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let readiness =
            Receiver::from_owned_fd_unchecked(descriptor.as_fd().try_clone_to_owned()?)?;
        Ok(Self {
            descriptor,
            readiness,
        })
    }

    /// Catches the signals that a launcher acts on. SIGTTIN is caught only so that reading the
    /// terminal from the background does not stop the launcher.
    pub fn catch_for_launcher() -> io::Result<Self> {
        use Signal::*;
        let mut signals = vec![
            SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGTTIN, SIGWINCH,
        ];
        signals.extend((!is_ignored(SIGHUP)).then_some(SIGHUP));
        Self::catch(&signals)
    }

    /// Waits for a signal that ends a job, dropping any other.
    pub async fn next_ending(&self) -> i32 {
        loop {
            let signal = self.next().await.signal;
            if ends_a_job(signal) {
                return signal;
            }
        }
    }

    pub async fn next(&self) -> Received {
        loop {
            self.readiness
                .readable()
                .await
                .expect("the runtime outlives its tasks");
            let read = || {
                self.descriptor
                    .read_signal()?
                    .ok_or(io::ErrorKind::WouldBlock.into())
            };
            if let Ok(info) = self.readiness.try_io(read) {
                return Received {
                    signal: info.ssi_signo as i32,
                    from: Pid::from_raw(info.ssi_pid as i32),
                };
            }
        }
    }
}

pub(crate) fn ends_a_job(signal: i32) -> bool {
    matches!(
        signal,
        libc::SIGINT | libc::SIGQUIT | libc::SIGTERM | libc::SIGHUP
    )
}

pub(crate) fn block(signals: &[Signal]) -> io::Result<SigSet> {
    // With SIGCHLD ignored, as a parent may leave it, the kernel discards exit statuses.
    restore_default(Signal::SIGCHLD);
    let set = SigSet::from_iter(signals.iter().copied());
    set.thread_block()?;
    Ok(set)
}

/// Safe to call in a child before `exec`.
pub(crate) fn restore_default(signal: Signal) {
    // SAFETY: the default action runs no code of ours.
    let _ = unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) };
}

/// Whether this process was started with `signal` ignored, as `nohup` does for SIGHUP.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Signals a process, which may be gone already.
pub(crate) fn send(pid: Pid, signal: i32) {
    if let Ok(signal) = Signal::try_from(signal) {
        let _ = nix::sys::signal::kill(pid, signal);
    }
}

pub(crate) fn send_to_group(leader: Pid, signal: i32) {
    send(Pid::from_raw(-leader.as_raw()), signal);
}

pub(crate) fn name(signal: i32) -> String {
    Signal::try_from(signal).map_or(format!("signal {signal}"), |known| {
        format!("{known} (signal {signal})")
    })
}
