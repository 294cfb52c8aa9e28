//! Jobs over a real sshd, and under other engines. `.ci/tier2/cluster.sh` runs these.

#[path = "../common/mod.rs"]
mod common;

mod encryption;
mod engines;
mod mpi;
#[allow(dead_code)]
mod network;
mod ssh;

use std::path::PathBuf;

use common::{Finished, Run, poprun};

const TRAINING: &str = "--num-replicas 4 train --epochs 1 --json";

#[track_caller]
fn assert_same_weights(job: Finished, instances: u32) {
    let (result, on_one_instance) = (
        job.succeeds().result(),
        poprun(TRAINING).run().succeeds().result(),
    );
    assert_eq!(result["instances"], instances);
    assert_eq!(
        result["weights_sha256"].as_str().unwrap(),
        on_one_instance["weights_sha256"]
    );
}

/// A program among those that `benches/setup.sh` installs.
fn peer(path: &str) -> PathBuf {
    PathBuf::from(
        std::env::var_os("POPRUN_PEERS").expect("POPRUN_PEERS is what benches/setup.sh prints"),
    )
    .join(path)
}

const TORCH_DDP: [&str; 3] = [
    concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/torch_ddp.py"),
    "--max-steps",
    "5",
];
