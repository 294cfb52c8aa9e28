//! Works out what failed first in one start of the job.
//!
//! The first news is not always the first failure. A peer can notice a closed socket and exit
//! before the kernel has finished with the process that closed it.

use popdist::{Failure, FailureKind};

use super::report::Report;
use crate::protocol::Exit;
use crate::sys::ending::Ending;

/// Programs print these when they fail only because a peer did. They are compared in lower case.
const KNOCK_ON_PHRASES: [&str; 6] = [
    "connection closed by peer",
    "connection reset",
    "connection refused",
    "broken pipe",
    "connection was likely closed",
    "remote process exited",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// The instance exited with a status other than 0, or a signal killed it.
    Exit(u32),
    /// The instance was stopped for longer than the timeout.
    Stalled(u32),
    /// popdist's coordinator noticed the failure, or an instance reported it there.
    Reported(Failure),
    HostLost {
        host: usize,
        reason: String,
        ssh_stderr: String,
    },
    Refused {
        host: usize,
        reason: String,
        status: u8,
    },
    OutputClosed,
    /// Something went wrong in the launcher itself.
    Launcher(String),
    /// One step kills whoever runs it.
    DeadlyStep(Report),
    Mpi(u32, MpiFault),
    /// No instance has printed for `--output-timeout`.
    NoOutput,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum MpiFault {
    Aborted(i32),
    /// The text finishes "it …".
    Unserved(String),
    /// It has exited without this call.
    Deserted(&'static str),
    /// The others have waited for it in `MPI_Init` until the collective timeout.
    Late,
}

impl Cause {
    pub fn instance(&self) -> Option<u32> {
        match self {
            Cause::Exit(instance) | Cause::Stalled(instance) | Cause::Mpi(instance, _) => {
                Some(*instance)
            }
            Cause::Reported(failure) => Some(failure.instance as u32),
            _ => None,
        }
    }

    /// The instance, if it cannot be expected to answer a signal.
    pub fn unresponsive_instance(&self) -> Option<u32> {
        let is_silent =
            matches!(self, Cause::Reported(failure) if failure.kind == FailureKind::Silent);
        self.instance()
            .filter(|_| is_silent || matches!(self, Cause::Stalled(_)))
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Record {
    pub pid: Option<u32>,
    pub exit: Option<Exit>,
}

#[derive(Debug)]
pub(super) struct Blame {
    pub records: Vec<Record>,
    cause: Option<Cause>,
}

impl Blame {
    pub fn new(instances: u32) -> Self {
        Self {
            records: vec![Record::default(); instances as usize],
            cause: None,
        }
    }

    pub fn grow_to(&mut self, instances: u32) {
        self.records.resize(instances as usize, Record::default());
    }

    pub fn cause(&self) -> Option<&Cause> {
        self.cause.as_ref()
    }

    pub fn exit_of(&self, instance: u32) -> Option<&Exit> {
        self.records.get(instance as usize)?.exit.as_ref()
    }

    pub fn started(&mut self, instance: u32, pid: u32) {
        if let Some(record) = self.records.get_mut(instance as usize) {
            record.pid = Some(pid);
        }
    }

    /// The instance succeeded, stopped as the user asked, or is one that the job can do without.
    pub fn finished(&mut self, instance: u32, exit: Exit) {
        if let Some(record) = self.records.get_mut(instance as usize) {
            record.exit = Some(exit);
        }
    }

    /// The instance ended in any other way.
    pub fn exited(&mut self, instance: u32, exit: Exit) {
        let came_first = match &self.cause {
            None => true,
            Some(Cause::Exit(blamed)) => self
                .exit_of(*blamed)
                .is_some_and(|blamed| explains(&exit, blamed)),
            Some(_) => false,
        };
        let Some(record) = self.records.get_mut(instance as usize) else {
            return;
        };
        record.exit = Some(exit);
        if came_first {
            self.cause = Some(Cause::Exit(instance));
        }
    }

    pub fn failed(&mut self, cause: Cause) {
        // An instance's own account says more than its exit status, whichever arrives first.
        let is_its_account = match (&self.cause, &cause) {
            (Some(Cause::Exit(blamed)), Cause::Reported(failure)) => {
                failure.instance == *blamed as usize
                    && matches!(failure.kind, FailureKind::Error | FailureKind::BadInput)
            }
            (Some(Cause::Exit(blamed)), Cause::Mpi(instance, MpiFault::Aborted(_))) => {
                instance == blamed
            }
            _ => false,
        };
        if self.cause.is_none() || is_its_account {
            self.cause = Some(cause);
        }
    }

    /// Blames a lost host in place of an instance, if that instance was one of its `instances` and
    /// simply vanished, or failed only because it lost a peer.
    pub fn host_lost(&mut self, cause: Cause, instances: std::ops::Range<u32>) {
        let is_explained = |blamed: u32| match self.exit_of(blamed) {
            None => instances.contains(&blamed),
            Some(exit) => is_knock_on(exit),
        };
        if self
            .cause
            .as_ref()
            .is_none_or(|known| known.instance().is_some_and(is_explained))
        {
            self.cause = Some(cause);
        }
    }

    /// Whether a short wait before signalling the instances would tell us more.
    pub fn is_in_doubt(&self) -> bool {
        match &self.cause {
            Some(Cause::Exit(blamed)) => self.exit_of(*blamed).is_some_and(is_knock_on),
            // The blamed instance is about to exit, and SIGTERM would replace its own exit status.
            Some(Cause::Reported(failure)) => {
                matches!(
                    failure.kind,
                    FailureKind::Died | FailureKind::Error | FailureKind::BadInput
                ) && self.exit_of(failure.instance as u32).is_none()
            }
            _ => false,
        }
    }
}

/// Whether `later`, though heard of later, is the likelier cause of `earlier`.
fn explains(later: &Exit, earlier: &Exit) -> bool {
    // No peer's failure ends a process with SIGKILL.
    let was_killed = |exit: &Exit| exit.ending == Ending::Signal(libc::SIGKILL);
    !later.provoked
        && !was_killed(earlier)
        && (was_killed(later) || (is_knock_on(earlier) && !is_knock_on(later)))
}

/// Whether the program ended by an error or a crash of its own, and not by a signal from outside.
pub(super) fn is_own_error(exit: &Exit) -> bool {
    let from_outside = [
        libc::SIGKILL,
        libc::SIGTERM,
        libc::SIGINT,
        libc::SIGQUIT,
        libc::SIGHUP,
    ];
    // A shell passes on its child's signal as a status.
    let status = exit.ending.status();
    !exit.provoked
        && status != 0
        && !from_outside
            .iter()
            .any(|&signal| Ending::Signal(signal).status() == status)
}

fn is_knock_on(exit: &Exit) -> bool {
    let words = exit.stderr_tail.to_lowercase();
    match exit.ending {
        Ending::Signal(libc::SIGPIPE) => true,
        Ending::Signal(libc::SIGKILL) | Ending::Status(0) => false,
        _ => words
            .lines()
            .rev()
            .take(5)
            .any(|line| KNOCK_ON_PHRASES.iter().any(|phrase| line.contains(phrase))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KILLED: Ending = Ending::Signal(libc::SIGKILL);
    const FAILED: Ending = Ending::Status(1);

    fn exit(ending: Ending, provoked: bool, stderr_tail: &str) -> Exit {
        Exit {
            ending,
            provoked,
            stderr_tail: stderr_tail.into(),
            traceback: None,
            stacks: None,
        }
    }

    #[test]
    fn the_second_exit_is_blamed_only_when_it_explains_the_first() {
        let lost_peer = || exit(FAILED, false, "RuntimeError: Connection closed by peer");
        for (first, second, blamed) in [
            (
                exit(FAILED, false, ""),
                exit(Ending::Status(7), false, ""),
                0,
            ),
            (exit(FAILED, false, ""), exit(KILLED, false, ""), 1),
            (exit(FAILED, false, ""), exit(KILLED, true, ""), 0),
            (
                exit(KILLED, false, "broken pipe"),
                exit(KILLED, false, ""),
                0,
            ),
            (lost_peer(), exit(FAILED, false, "ValueError"), 1),
            (lost_peer(), lost_peer(), 0),
            (
                lost_peer(),
                exit(Ending::Signal(libc::SIGTERM), true, ""),
                0,
            ),
        ] {
            let mut blame = Blame::new(2);
            blame.exited(0, first);
            blame.exited(1, second);
            assert_eq!(blame.cause(), Some(&Cause::Exit(blamed)), "{blame:?}");
        }
    }

    #[test]
    fn an_instance_that_vanished_is_awaited_and_its_peers_are_not_blamed() {
        let vanished = Cause::Reported(Failure::new(FailureKind::Died, 1, ""));
        let mut blame = Blame::new(2);
        blame.failed(vanished.clone());
        blame.exited(0, exit(FAILED, false, ""));
        assert!(blame.is_in_doubt());
        blame.exited(1, exit(FAILED, false, ""));
        assert_eq!(
            (blame.is_in_doubt(), blame.cause()),
            (false, Some(&vanished))
        );
    }

    #[test]
    fn a_lost_host_explains_only_its_own_instances() {
        let lost = Cause::HostLost {
            host: 1,
            reason: String::new(),
            ssh_stderr: String::new(),
        };
        for (silent, expected_instance) in [(0, Some(0)), (1, None)] {
            let mut blame = Blame::new(2);
            blame.failed(Cause::Reported(Failure::new(
                FailureKind::Silent,
                silent,
                "",
            )));
            blame.host_lost(lost.clone(), 1..2);
            assert_eq!(blame.cause().unwrap().instance(), expected_instance);
        }
    }
}
