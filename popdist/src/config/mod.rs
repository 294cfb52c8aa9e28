//! The settings of one instance, and the environment variables that carry them.

mod ancestors;
mod scheduler;
mod subnet;
#[cfg(test)]
mod tests;
mod variables;

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

pub(crate) use self::variables::is_local;
pub use self::{scheduler::Scheduler, subnet::Subnet};
use crate::{Error, Result, Topology};

/// All that an instance needs to join its job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The job's layout and this instance's place in it.
    pub topology: Topology,
    /// Where the coordinator listens: `host:port`, or `@name` for an abstract Unix socket.
    /// Of several addresses joined by commas, the first to prove the secret is used.
    pub rendezvous: Option<String>,
    /// What every connection must prove that it knows. A job on one host may go without.
    pub secret: Option<Secret>,
    /// The generation with which the job last started. Instances of another start cannot join.
    pub generation: u32,
    /// How data travels between instances.
    pub transport: Transport,
    /// Which connections are encrypted.
    pub encryption: Encryption,
    /// An instance that sends no heartbeat for this long has failed.
    pub timeout: Duration,
    /// The longest wait for a live instance, in the rendezvous or in a collective.
    pub collective_timeout: Duration,
    /// The network to use between hosts.
    pub host_subnet: Option<Subnet>,
    /// Whether a launcher holds the coordinator. If not, instance 0 does.
    #[doc(hidden)]
    pub launched: bool,
    /// The seat for which the launcher started this process, if it did so in a job under way.
    #[doc(hidden)]
    pub replaces: Option<usize>,
    /// What holds if hosts come and go.
    #[doc(hidden)]
    pub elasticity: Elasticity,
    /// Asked about ten times a second by a thread that waits for other instances. If it returns
    /// true, the call ends with [`Error::Interrupted`] and the job fails.
    pub interrupt: Option<fn() -> bool>,
}

impl Config {
    /// The default settings for an instance of `topology`.
    pub fn new(topology: Topology) -> Self {
        Self {
            topology,
            rendezvous: None,
            secret: None,
            generation: 0,
            transport: Transport::Auto,
            encryption: Encryption::Auto,
            timeout: Duration::from_secs(30),
            collective_timeout: Duration::from_secs(600),
            host_subnet: None,
            launched: false,
            replaces: None,
            elasticity: Elasticity::default(),
            interrupt: None,
        }
    }

    /// The index by which the launcher and every message name this process. Its index among its
    /// peers is lower while an instance before it is missing.
    pub(crate) fn seat(&self) -> usize {
        self.replaces.unwrap_or(self.topology.instance_index())
    }
}

/// What a launcher tells the instances of a job whose hosts come and go.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Elasticity {
    /// Whether peers may be on other hosts, even if none is yet.
    pub is_open: bool,
    /// The replica count for a program that heals, if the topology has only one for each instance.
    pub healing_replicas: Option<usize>,
    /// Whether the job can go on after this instance's host was told to stop.
    pub may_leave: bool,
}

/// How data travels between instances.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory within a host, and TCP between hosts or when memory is short.
    #[default]
    Auto,
    /// TCP everywhere.
    Tcp,
    /// Shared memory everywhere, so all instances must be on one host.
    Shm,
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "tcp" => Ok(Self::Tcp),
            "shm" => Ok(Self::Shm),
            _ => Err(Error::Config("expected auto, tcp or shm".into())),
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Auto => "auto",
            Self::Tcp => "tcp",
            Self::Shm => "shm",
        })
    }
}

/// Which TCP connections are encrypted. One is if either of its ends says so. Shared memory and
/// Unix sockets never are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Encryption {
    /// Those that leave the host.
    #[default]
    Auto,
    /// All, on loopback too.
    On,
    /// None. Each still begins by proving the secret.
    Off,
}

impl FromStr for Encryption {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "on" => Ok(Self::On),
            "off" => Ok(Self::Off),
            _ => Err(Error::Config("expected auto, on or off".into())),
        }
    }
}

impl fmt::Display for Encryption {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Auto => "auto",
            Self::On => "on",
            Self::Off => "off",
        })
    }
}

/// A job's secret. It never crosses a connection of this crate, and `Debug` hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Wraps a secret that was chosen elsewhere.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// Draws 256 bits from the operating system.
    pub fn random() -> Result<Self> {
        let bytes: [u8; 32] = random_bytes().map_err(|cause| Error::io("draw a secret", cause))?;
        Ok(Self(hex::encode(bytes)))
    }

    /// The secret as text, for handing it to an instance.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

pub(crate) fn random_bytes<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}
