//! `--nnodes`: the user starts a launcher on each host, and no ssh is needed.
//!
//! Node 0 supervises the whole job. Each other launcher runs its own command line under its own
//! agent and prints its own output, and passes everything else between that agent and node 0.
//! So no node ever runs a command that it got from the network.

mod follower;
mod gathering;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::follower::follow;
pub(crate) use self::gathering::gather;
use crate::config::Config;

/// A connection that takes longer than this to introduce itself is not a launcher's.
const HANDSHAKE_WAIT: Duration = Duration::from_secs(5);
/// How long a launcher waits for another before it says so.
const NOTICE_AFTER: Duration = Duration::from_secs(5);

/// What node 0 answers on the master port: another port to join on, since the job's program will
/// need the master port for itself.
#[derive(Clone, Serialize, Deserialize)]
struct JoinOffer {
    port: u16,
    job_id: String,
}

#[derive(Serialize, Deserialize)]
struct JoinRequest {
    rank: u32,
    nodes: u32,
    instances: u32,
    proof: String,
}

/// As with torchrun, whoever can reach the master port can join, unless the user sets a secret.
pub(crate) fn shared_secret() -> String {
    // Read as popdist reads it. Bytes that are not UTF-8 must not count as no secret.
    let secret = std::env::var_os("POPDIST_SECRET").unwrap_or_default();
    secret.to_string_lossy().trim().into()
}

fn proof(job_id: &str, rank: u32) -> String {
    crate::secret::derive(&shared_secret(), &format!("node {rank} joins {job_id}"))
}

/// People start the launchers one by one, so the default is longer than that of `--timeout`.
fn join_timeout(config: &Config) -> Duration {
    config
        .options
        .timeout
        .unwrap_or(config.options.collective_timeout())
}
