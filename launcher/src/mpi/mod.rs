//! What an MPI library asks of its launcher: its rank, and an exchange of addresses with its peers.
//! The library moves its data itself, and none is linked here.
//!
//! MPICH and its relatives speak PMI-1, and Open MPI speaks PMIx. Agents serve their own instances,
//! and the launcher passes on what has to reach other hosts.

mod libpmix;
pub(crate) mod pmi;
pub(crate) mod pmix;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum Protocols {
    /// Whichever the program asks for
    Auto,
    /// PMI-1, for MPICH and Intel MPI
    Pmi,
    /// PMIx, for Open MPI
    Pmix,
    /// Neither: each instance is an MPI job of its own
    None,
}

/// Who takes part in a fence, which is a barrier that also gathers each host's data.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Group {
    /// Every instance, in a barrier of PMI-1.
    Pmi,
    /// These instances, or all if none is listed.
    Pmix(Vec<u32>),
}

/// From a host to the launcher.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Initialized(u32),
    Finalized(u32),
    Aborted {
        instance: u32,
        code: i32,
    },
    /// The instance wants something that is not offered. The text finishes "it …".
    Unserved {
        instance: u32,
        what: String,
    },
    /// All of the group that are on this host have arrived.
    Fence(Group, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Asks for what an instance on another host has published.
    Fetch(u32),
    /// The answer to a `Reply::Fetch` from the host `asker`.
    Fetched {
        asker: usize,
        instance: u32,
        data: Option<Vec<u8>>,
    },
}

/// From the launcher to a host.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// With the data of every host, joined.
    Fenced(Group, #[serde(with = "serde_bytes")] Vec<u8>),
    Fetch {
        asker: usize,
        instance: u32,
    },
    Fetched {
        instance: u32,
        data: Option<Vec<u8>>,
    },
}

const NO_SPAWN: &str = "calls MPI_Comm_spawn, and this launcher starts no further processes: \
    start all of them with --num-instances";
const NO_NAMES: &str = "uses MPI's name service, which this launcher does not have";
