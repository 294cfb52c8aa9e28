//! The built-in jobs under other launchers, and other programs under this one.

use std::path::{Path, PathBuf};

use crate::common::{BINARY, Run, command, poprun};
use crate::network::Network;
use crate::{TORCH_DDP, TRAINING, assert_same_weights, peer};

#[test]
#[ignore = "needs root and Open MPI"]
fn mpirun_gives_the_same_weights() {
    let network = Network::new();
    for mpirun in ["mpirun.openmpi".into(), peer("ompi5/bin/mpirun")] {
        let mut job = network.on("front", mpirun, "--allow-run-as-root --oversubscribe -n 3");
        assert_same_weights(job.arg(BINARY).args(TRAINING.split(' ')).run(), 3);
    }
}

#[test]
#[ignore = "needs root and PyTorch"]
fn torchrun_gives_the_same_weights() {
    let network = Network::new();
    let mut job = network.on(
        "front",
        peer("env/bin/torchrun"),
        "--nproc-per-node 2 --no-python",
    );
    assert_same_weights(job.arg(BINARY).args(TRAINING.split(' ')).run(), 2);
}

#[test]
#[ignore = "needs root and PyTorch"]
fn a_torchrun_line_runs_with_only_its_first_word_changed() {
    let network = Network::new();
    let path = format!(
        "{}:{}",
        peer("env/bin").display(),
        std::env::var("PATH").unwrap()
    );
    let weights = |program: &str| {
        let mut job = network.on("front", program, "--standalone --nproc_per_node 2");
        let stdout = job
            .args(TORCH_DDP)
            .env("PATH", &path)
            .run()
            .succeeds()
            .stdout;
        stdout
            .split_once("weights_sha256")
            .expect("the script prints it")
            .1
            .to_owned()
    };
    assert_eq!(weights(BINARY), weights("torchrun"));
}

#[test]
#[ignore = "needs root and PyTorch"]
fn a_pytorch_rank_that_raises_is_blamed_and_not_its_peer() {
    let script = "import torch.distributed as dist
dist.init_process_group('gloo')
dist.barrier()
if dist.get_rank() == 1:
    raise ValueError('the cause')
dist.barrier()";
    let network = Network::new();
    let job = network
        .poprun("-n 2")
        .arg(peer("env/bin/python"))
        .args(["-c", script])
        .run()
        .says("poprun-rs: instance 1 ");
    assert!(
        job.stderr
            .split_once("failed first")
            .unwrap()
            .1
            .contains("ValueError: the cause")
    );
}

#[test]
#[ignore = "needs Python"]
fn pythons_output_is_not_held_back() {
    let script = "import time; print('early'); time.sleep(600)";
    poprun("")
        .arg(peer("env/bin/python"))
        .args(["-c", script])
        .start()
        .wait_for_output("[0] early\n", 1);
}

#[test]
#[ignore = "needs root and a cgroup CPU controller"]
fn thread_counts_respect_the_cpu_quota() {
    let group = OneCpu::new();
    let script =
        r#"echo $$ >"$1/cgroup.procs" && exec "$0" sh -c 'echo $OMP_NUM_THREADS $POPRUN_THREADS'"#;
    assert_eq!(
        command("sh", "-c")
            .args([script, BINARY])
            .arg(&group.0)
            .run()
            .succeeds()
            .stdout,
        "[0] 1 1\n"
    );
}

/// A new cgroup with the quota of one CPU, in version 1 or 2.
struct OneCpu(PathBuf);

impl OneCpu {
    fn new() -> Self {
        let (root, file) = match Path::new("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").exists() {
            true => ("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us"),
            false => ("/sys/fs/cgroup", "cpu.max"),
        };
        let group = Self(Path::new(root).join(format!("poprun-test-{}", std::process::id())));
        std::fs::create_dir(&group.0).unwrap();
        std::fs::write(group.0.join(file), "100000").unwrap();
        group
    }
}

impl Drop for OneCpu {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.0);
    }
}
