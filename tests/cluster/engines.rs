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
#[ignore = "needs root, MPI and PyTorch"]
fn another_launcher_makes_one_job_of_a_built_in_job_or_any_program() {
    let network = Network::new();
    for (launcher, options) in [
        (peer("mpich/bin/mpiexec"), "-n 3"),
        (
            peer("ompi5/bin/mpirun"),
            "--allow-run-as-root --oversubscribe -n 3",
        ),
        (peer("env/bin/torchrun"), "--nproc-per-node 3 --no-python"),
    ] {
        // `env` stands for any program that uses popdist.
        let mut job = network.on("front", launcher, options);
        assert_same_weights(
            job.args([BINARY, "env", BINARY])
                .args(TRAINING.split(' '))
                .run(),
            3,
        );
    }
    let mut job = network.on("front", peer("mpich/bin/mpiexec"), "-n 3");
    assert_same_weights(job.arg(BINARY).args(TRAINING.split(' ')).run(), 3);
}

#[test]
#[ignore = "needs root"]
fn a_job_tells_its_status_only_to_its_own_user() {
    let job = poprun("sleep 600").start();
    job.instance(0, 0);
    // This client skips the check that `status` makes on its own side.
    let script = "import os, socket, struct, sys
names = [it.split('@')[1].strip() for it in open('/proc/net/unix') if '@poprun-rs/status/' in it]
def answers(user):
    for name in names:
        client = socket.socket(socket.AF_UNIX)
        os.seteuid(user)
        failed = client.connect_ex('\\0' + name)
        os.seteuid(0)
        owner = failed or struct.unpack('3i', client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        if owner == int(sys.argv[1]):
            return client.recv(9) != b''
print(answers(0), answers(65534))";
    let mut asker = command(peer("env/bin/python"), "-c");
    let answers = asker
        .args([script, &job.pid().to_string()])
        .run()
        .succeeds();
    assert_eq!(answers.stdout, "True False\n");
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
