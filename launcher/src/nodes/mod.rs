//! `--nnodes`: the user starts a launcher on each host, and no ssh is needed.
//!
//! Node 0 supervises the whole job. Each other launcher runs its own command line under its own
//! agent and prints its own output, and passes everything else between that agent and node 0.
//! So no node ever runs a command that it got from the network.
//!
//! Where nodes have no rank, node 0 is the first launcher on the endpoint's host.

mod door;
mod follower;
mod gathering;
mod joining;

use std::time::Duration;

use popdist::net::{Credentials, Key};
use serde::{Deserialize, Serialize};

pub(crate) use self::door::{Door, Entrance};
pub(crate) use self::follower::follow;
pub(crate) use self::gathering::gather;
use crate::config::Config;
use crate::options::NodeRange;

/// A connection that takes longer than this to introduce itself is not a launcher's.
const HANDSHAKE_WAIT: Duration = Duration::from_secs(5);
/// How long a launcher waits for another before it says so.
const NOTICE_AFTER: Duration = Duration::from_secs(5);

/// What node 0 answers on the master port, after its version and in the clear: another port to join
/// on, since the job's program may need the master port for itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct JoinOffer {
    port: u16,
}

#[derive(Serialize, Deserialize)]
struct JoinRequest {
    terms: Terms,
    rank: Option<u32>,
    instances: u32,
}

/// What the command lines of all nodes must agree on.
#[derive(Clone, Serialize, Deserialize)]
struct Terms {
    nodes: NodeRange,
    is_elastic: bool,
    run_id: Option<String>,
}

impl Terms {
    fn of(config: &Config) -> Self {
        let (torchrun, is_elastic) = (&config.options.torchrun, config.elastic.is_some());
        Self {
            nodes: torchrun.nnodes,
            is_elastic,
            // torchrun compares the names only where nodes have no rank.
            run_id: torchrun.rdzv_id.clone().filter(|_| is_elastic),
        }
    }
}

/// As with torchrun, whoever can reach the master port can join, unless the user sets a secret.
pub(crate) fn shared_secret() -> String {
    // Read as popdist reads it. Bytes that are not UTF-8 must not count as no secret.
    let secret = std::env::var_os("POPDIST_SECRET").unwrap_or_default();
    secret.to_string_lossy().trim().into()
}

fn credentials(config: &Config) -> Credentials {
    Credentials {
        key: Key::new(shared_secret().as_bytes()).derive(b"nodes"),
        encryption: config.options.encrypt.unwrap_or_default(),
    }
}
