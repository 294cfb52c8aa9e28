//! What the launcher and an agent say to each other. Any change needs a new version in `wire`.

mod wire;

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use popdist::{Elasticity, Encryption, Subnet, Transport};
use serde::{Deserialize, Serialize};

pub(crate) use self::wire::{Outbox, expect_greeting, greet, inbox, read, write};
use crate::layout::Layout;
use crate::mpi::{Protocols, Reply, Request};
use crate::program::Program;
use crate::route::{ProbeTarget, Route};
use crate::snapshot::{self, Snapshot};
use crate::stacks::Stacks;
use crate::sys::cpus::Binding;
use crate::sys::ending::Ending;
use crate::sys::terminal::Size;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToAgent {
    /// The first message, answered by `Ready` or `Refused`.
    Setup(Box<Setup>),
    Start(Box<Start>),
    /// Sends `signal` to the instances, and kills what is left after `grace`.
    Stop {
        signal: i32,
        grace: Duration,
    },
    /// Kills one instance with its process group, or what is left of that group.
    Kill {
        instance: u32,
    },
    /// Passes on a signal that does not end the job.
    Signal(i32),
    Pause,
    Resume,
    /// This many bytes of output have been written.
    Written(usize),
    /// The answer to `WantInput`; empty at the end of the input.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    Heartbeat,
    /// A line for the user, shown by the launcher of another node.
    Note(String),
    /// The job is over. The launcher of another node exits with this status.
    Finish {
        status: u8,
    },
    Mpi(Reply),
    /// Asks what the instances are doing, which `Surveyed` answers.
    Survey {
        number: u32,
        with_stacks: bool,
    },
    /// Reads the stacks of this instance, or of all, to be sent with the news of their exits.
    RecordStacks(Option<u32>),
    /// The answer to `WantStatus`.
    Status(Snapshot),
    /// A line from the keyboard; empty for Ctrl-D.
    Typed {
        instance: u32,
        bytes: Vec<u8>,
    },
    /// The terminals have these sizes now.
    Resize([Option<Size>; 2]),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FromAgent {
    Ready(Ready),
    /// The host cannot run the job, and trying again would not help.
    Refused {
        reason: String,
        status: u8,
    },
    Started {
        instance: u32,
        pid: u32,
    },
    /// Whole lines, or a part of a line that should not wait.
    Output {
        instance: u32,
        stream: Stream,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Exited {
        instance: u32,
        exit: Exit,
    },
    /// The instance has been stopped by a signal for longer than the timeout.
    Stalled {
        instance: u32,
    },
    /// Every process of the first `starts` messages `Start` is gone, and all its output has been
    /// sent.
    Drained {
        starts: u32,
    },
    WantInput,
    Heartbeat,
    /// The launcher of another node got this signal.
    Signalled(i32),
    Mpi(Request),
    Surveyed {
        number: u32,
        instances: Vec<snapshot::Instance>,
    },
    /// The launcher of another node was asked for the job's status.
    WantStatus {
        with_stacks: bool,
    },
    /// An instance has printed since the last heartbeat, or its output is still being written.
    Printed,
    /// A debugger waits for a line.
    Prompt {
        instance: u32,
        prompt: String,
        /// Whether it reads the user's terminal itself.
        is_direct: bool,
    },
    /// The debugger lets its program run again.
    Resumed {
        instance: u32,
    },
    /// Instance 0 is on another host than the user's terminal, and gets its lines as `Typed`.
    WantKeyboard,
}

/// What holds for a host through the whole job.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub program: Program,
    /// The working folder, where that is not the agent's own.
    pub folder: Option<OsString>,
    /// Set only for an agent on the host that has this folder.
    pub log_dir: Option<PathBuf>,
    pub mpi: Protocols,
    pub poses_as_mpirun: bool,
    pub is_torchrun_line: bool,
    pub role: String,
    pub has_virtual_local_ranks: bool,
    /// For standard output and error, if instances are to see a terminal there.
    pub terminals: [Option<Size>; 2],
    /// Whether the launcher's standard input is a terminal, on which debuggers can be used.
    pub has_keyboard: bool,
    pub exports: Vec<Export>,
    pub job_secret: String,
    pub encryption: Encryption,
    pub threads: Option<u32>,
    pub binding: Binding,
    pub timeout: Duration,
    pub subnet: Option<Subnet>,
    /// Where to try reaching the launcher. Only a host behind `--rsh` gets one.
    pub probe_target: Option<ProbeTarget>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Export {
    pub name: OsString,
    pub value: OsString,
    pub only_instance: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Ready {
    /// How the host reaches the launcher, or `None` if both have the same network stack.
    pub route: Option<Route>,
    /// The host's address in `--host-subnet`.
    pub subnet_address: Option<IpAddr>,
    /// A port that is free and stays so, to be `MASTER_PORT`.
    pub free_port: u16,
    pub host_name: String,
}

/// What one start of the job has in common on every host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    pub id: String,
    /// `--rdzv-id`, or the id.
    pub run_id: String,
    pub layout: Layout,
    /// What MPI calls each host that is in use. No two are alike.
    pub host_names: Vec<String>,
    /// The number of this start's first generation.
    pub generation: u32,
    pub restart_count: u32,
    pub max_restarts: u32,
    /// Whether a later start or generation may need what this one saves.
    pub may_change: bool,
    /// `may_leave` does not hold for host 0.
    pub elasticity: Elasticity,
    /// A random value from which, together with the job's secret, the secret of this start is
    /// derived.
    pub nonce: String,
    pub ipus_per_replica: u32,
    pub transport: Transport,
    pub timeout: Duration,
    pub collective_timeout: Duration,
    pub subnet: Option<Subnet>,
}

impl Job {
    pub fn settings_of(&self, instance: u32, job_secret: &str) -> popdist::Config {
        let topology = self
            .layout
            .topology(instance)
            .with_ipus_per_replica(self.ipus_per_replica as usize);
        let mut settings = popdist::Config::new(topology.expect("the option is at least 1"));
        settings.secret = Some(popdist::Secret::new(crate::secret::derive(
            job_secret,
            &self.nonce,
        )));
        settings.generation = self.generation;
        settings.transport = self.transport;
        settings.timeout = self.timeout;
        settings.collective_timeout = self.collective_timeout;
        settings.host_subnet = self.subnet;
        settings.launched = true;
        settings.elasticity = self.elasticity;
        settings.elasticity.may_leave &= self.layout.host_of(instance) != 0;
        settings
    }
}

/// One start of a host's instances, or of a newcomer beside them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Start {
    pub job: Job,
    pub host: usize,
    /// If set, the only process to start is a newcomer with this index.
    pub replaces: Option<u32>,
    pub rendezvous: std::net::SocketAddr,
    /// Where other hosts reach this one, when there are others.
    pub address: Option<IpAddr>,
    pub master_host: String,
    pub master_port: u16,
    /// The user chose `master_port`, so it may be taken.
    pub check_master_port: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub fn name(self) -> &'static str {
        match self {
            Stream::Stdout => "stdout",
            Stream::Stderr => "stderr",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Exit {
    pub ending: Ending,
    /// Whether the instance was still running when its agent signalled it. If so, it may have ended
    /// only because of that signal.
    pub provoked: bool,
    /// Its last lines of standard error.
    pub stderr_tail: String,
    /// The traceback that PyTorch's `@record` left.
    pub traceback: Option<String>,
    /// Where it was, if the launcher had that recorded.
    pub stacks: Option<Stacks>,
}
