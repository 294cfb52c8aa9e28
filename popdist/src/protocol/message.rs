//! The control messages. Each travels as one frame of [`crate::framing`].
//!
//! They name an instance by its *seat*, which is the index with which the launcher started it.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::call::Call;
use crate::{Failure, Transport};

/// An instance's first message to the coordinator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub index: usize,
    /// The first seat of its host, as the launcher laid them out.
    pub first_on_host: usize,
    pub settings: Settings,
    pub endpoint: Endpoint,
    pub machine: Machine,
}

/// What must be equal on all instances.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub instances: usize,
    pub replicas: usize,
    pub transport: Transport,
}

/// Where an instance accepts channels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The addresses of its host, beginning with the one most likely to be reachable.
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    /// Names its abstract Unix socket.
    pub socket: u64,
}

/// What an instance runs on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub boot_id: String,
    pub network_namespace: u64,
    /// The affinity mask, 64 CPUs a word.
    pub cpus: Vec<u64>,
    /// The CPU quota in cores, where it is tighter than the mask.
    pub quota: Option<usize>,
}

/// One line of the roster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub endpoint: Endpoint,
    /// A number that is the same for all instances that can share memory.
    pub host: usize,
    pub cores: Cores,
}

/// How the instances of one machine fit its CPUs, which decides how they wait.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cores {
    /// Each instance has a CPU of its own.
    Own,
    /// There are more instances than CPUs, so they take turns.
    Shared,
    /// There are more instances than a CPU quota allows for, so even yielding would use up time
    /// that another needs.
    Rationed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    /// Makes the keys of channels differ from those of any other job.
    pub salt: [u8; 32],
    pub peers: Vec<Peer>,
    pub membership: Membership,
}

/// Who makes up one generation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub generation: u32,
    pub restarts: u32,
    /// In the order of their seats.
    pub members: Vec<Member>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub seat: usize,
    pub first_on_host: usize,
    pub standing: Standing,
    /// How many it holds.
    pub replicas: usize,
}

/// What an instance brings to a new generation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Standing {
    /// It has none of the job's state.
    Empty,
    /// It has finished this many operations.
    Holds(u64),
    /// It has finished this many operations, and is at a point where it can pass its state on.
    Admits(u64),
}

impl Standing {
    pub fn finished(self) -> Option<u64> {
        match self {
            Self::Empty => None,
            Self::Holds(finished) | Self::Admits(finished) => Some(finished),
        }
    }
}

/// What an instance must have in common with the others, by the names that users know.
pub type Traits = BTreeMap<String, String>;

/// A call that makes no progress.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub lane: u64,
    pub call: Call,
    /// The instances that take part, or `None` for all.
    pub members: Option<Vec<usize>>,
    /// The instance whose bytes, or room for bytes, would end the wait.
    pub peer: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToCoordinator {
    /// The heartbeat.
    Ping(u64),
    Waiting(Wait),
    Resumed {
        lane: u64,
    },
    Fail(Failure),
    Goodbye,
    /// The step that the instance has begun.
    Step(u64),
    /// The instance can heal from here on.
    Heals(Traits),
    Rejoin(Endpoint, Standing),
    /// The instance needs no more healing.
    Finish,
    /// The instance cannot heal what has happened, for this reason.
    Abandon(String),
    /// The program is going to heal, and takes the replica count of one that does.
    WillHeal,
    /// The time that its replicas have taken over this many steps, since it last said so.
    Worked(Duration, u32),
    /// The instance has had a signal to stop.
    WantsToLeave,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToInstance {
    Roster(Roster),
    Refused(String),
    Pong(u64),
    /// This instance's control connection closed without a goodbye.
    Lost(usize),
    Abort(Failure),
    /// Instance 0 has finished, and takes the coordinator with it.
    Goodbye,
    /// The job is under way, so this instance has to ask to be admitted.
    Newcomer,
    /// This generation has ended, for this reason.
    Regroup(String),
    /// The members or their shares are to change, so all should meet between two steps.
    Awaited,
    /// Every member has sent `Finish`.
    Finished,
    /// The job goes on without this instance, as was asked.
    Left,
    /// The whole job has been told to stop.
    Stopping,
}

/// The dialler's first message on a channel between instances.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub from: usize,
    pub lane: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Accepted,
    /// Both ends dialled, and the other connection is the one to keep.
    Crossed,
}
