//! Control messages: a little-endian `u32` length, then bincode.

use std::{io, net::IpAddr};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::call::Call;
use crate::{Failure, Transport};

/// Room for the roster of the largest job.
const FRAME_BYTES_MAX: usize = 16 << 20;

/// An instance's first message to the coordinator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub index: usize,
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
    /// The likeliest first.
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
    /// Equal for instances that can share memory.
    pub host: usize,
    pub cores: Cores,
}

/// How the instances of one machine fit its CPUs, which decides how they wait.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cores {
    /// There is one for each.
    Own,
    /// They take turns.
    Shared,
    /// They outnumber a CPU quota, which even yielding would use up.
    Rationed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    /// Makes the keys of channels differ from those of any other job.
    pub salt: [u8; 32],
    pub peers: Vec<Peer>,
}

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

pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let body = bincode::serde::encode_to_vec(message, bincode::config::standard())
        .expect("control messages are plain data");
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

/// The length of the body that follows `prefix`.
pub fn body_length(prefix: [u8; 4]) -> io::Result<usize> {
    match u32::from_le_bytes(prefix) as usize {
        length @ ..=FRAME_BYTES_MAX => Ok(length),
        length => Err(io::Error::other(format!("a frame of {length} bytes"))),
    }
}

pub fn parse<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    let config = bincode::config::standard().with_limit::<FRAME_BYTES_MAX>();
    match bincode::serde::decode_from_slice(body, config) {
        Ok((message, used)) if used == body.len() => Ok(message),
        Ok(_) => Err(io::Error::other("bytes are left over in a frame")),
        Err(problem) => Err(io::Error::other(problem)),
    }
}
