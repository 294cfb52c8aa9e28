//! One process that the agent has started, with its streams.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;

use nix::sched::CpuSet;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::debugger::Watch;
use super::pipes::Pipe;
use super::{Host, error_file};
use crate::protocol::{Exit, Stream};
use crate::silence::Silence;
use crate::snapshot::{self, State};
use crate::stacks::Stacks;
use crate::sys::ending::Ending;
use crate::sys::spawn;

/// A system has only a few thousand pseudo-terminals, so a host's further instances get none.
pub(super) const MAX_ON_TERMINALS: usize = 256;

/// What an instance gets besides its command.
#[derive(Default)]
pub(super) struct Outfit {
    /// `None` is the agent's own, which on the launcher's host is the user's.
    pub stdin: Option<OwnedFd>,
    pub watch: Option<Watch>,
    pub may_have_terminals: bool,
    pub pmi_socket: Option<OwnedFd>,
    pub error_file: Option<PathBuf>,
    pub cpus: Option<CpuSet>,
}

/// It leads a process group, whose number is its pid.
pub(super) struct Instance {
    pub index: u32,
    pub pid: Pid,
    pub is_running: bool,
    /// The last signal that its group got while it was running.
    pub told_to_stop: Option<i32>,
    pub stopped: Option<Silence>,
    pub watch: Option<Watch>,
    pub stacks: Option<Stacks>,
    /// Standard output and error.
    pub pipes: [Pipe; 2],
    error_file: Option<PathBuf>,
}

impl Instance {
    pub fn start(host: &Host, index: u32, command: &Command, outfit: Outfit) -> io::Result<Self> {
        let open = |stream: Stream| {
            let size = host.terminals[stream as usize].filter(|_| outfit.may_have_terminals);
            Pipe::open(index, stream, size, &host.to_launcher)
        };
        let (stdout, stdout_writer) = open(Stream::Stdout)?;
        let (stderr, stderr_writer) = open(Stream::Stderr)?;
        let process = spawn::Detached {
            streams: [outfit.stdin, Some(stdout_writer), Some(stderr_writer)],
            inherited: outfit.pmi_socket,
            on_our_death: Some(Signal::SIGKILL),
            cpus: outfit.cpus,
            shares_our_session: true,
        };
        Ok(Self {
            index,
            pid: process.start(command)?,
            is_running: true,
            told_to_stop: None,
            stopped: None,
            watch: outfit.watch,
            stacks: None,
            pipes: [stdout, stderr],
            error_file: outfit.error_file,
        })
    }

    pub fn end(&mut self, ending: Ending) -> Exit {
        (self.is_running, self.stopped, self.watch) = (false, None, None);
        self.drain();
        Exit {
            ending,
            provoked: self.told_to_stop.is_some(),
            stderr_tail: self.pipes[Stream::Stderr as usize].last_lines(),
            traceback: self.error_file.as_deref().and_then(error_file::traceback),
            stacks: self.stacks.take(),
        }
    }

    pub fn drain(&self) {
        self.pipes.iter().for_each(Pipe::drain);
    }

    /// Its status, as far as the agent knows without a look at its processes.
    pub fn outline(&self) -> snapshot::Instance {
        let latest = self
            .pipes
            .iter()
            .filter_map(|pipe| Some((pipe.last_read()?, pipe)));
        let latest = latest.max_by_key(|&(at, _)| at);
        let is_debugged = self.watch.as_ref().is_some_and(Watch::is_open);
        snapshot::Instance {
            instance: self.index,
            pid: self.is_running.then_some(self.pid.as_raw() as u32),
            state: if is_debugged {
                State::Debugging
            } else {
                State::Running
            },
            last_output: latest.and_then(|(_, it)| Some(it.last_lines().lines().last()?.into())),
            seconds_since_output: latest.map(|(at, _)| at.elapsed().as_secs_f64()),
            ..Default::default()
        }
    }
}
