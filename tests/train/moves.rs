//! `train` and a `Job` go from one host to three, and to two and back in every way, on namespaces.
//! `.ci/tier2/training.sh` runs these.

use std::fs;

use nix::sys::signal::{Signal, kill};

use crate::common::{BINARY, Run, Running, poprun, wait_for};
use crate::elastic::{ENDLESS, finish_with};
use crate::harness::{SMALL, Sandbox, fixture, hash};
use crate::network::Network;

/// Every host sees the sandbox's run folder, so one that is cut off could still write there.
struct Cluster {
    network: Network,
    sandbox: Sandbox,
    is_job: bool,
}

impl Cluster {
    fn new(is_job: bool) -> Self {
        let (network, sandbox) = (Network::new(), Sandbox::new());
        fs::create_dir(sandbox.path("run")).unwrap();
        std::os::unix::fs::symlink(sandbox.path("run"), network.folder().join("run")).unwrap();
        Self {
            network,
            sandbox,
            is_job,
        }
    }

    fn start(&self, host: &str, options: &str) -> Running {
        let mut launcher = self
            .network
            .on(host, BINARY, &format!("--timeout 5 {options}"));
        match self.is_job {
            true => launcher.arg(fixture("endless_job.py")),
            false => launcher.args(format!("{SMALL} {ENDLESS}").split(' ')),
        };
        launcher.start()
    }

    /// Does something, and waits until the job trains on `hosts`.
    #[track_caller]
    fn after<T>(&self, job: &mut Running, hosts: usize, action: impl FnOnce(&Running) -> T) -> T {
        self.sandbox.after(job, hosts, action).0
    }

    fn assert_ends_as_quiet_run(&self, job: Running) {
        self.sandbox.assert_ends_as_quiet_run(job, |sandbox, step| {
            if !self.is_job {
                return finish_with(3)(sandbox, step);
            }
            let mut launcher = poprun("--num-replicas 3");
            launcher
                .arg(fixture("endless_job.py"))
                .arg(step.to_string());
            sandbox.spawn(&mut launcher).finish().succeeds();
            hash(
                &serde_json::from_slice(&fs::read(sandbox.path("run/result.json")).unwrap())
                    .unwrap(),
            )
        });
    }
}

fn with_a_launcher_on_each(cluster: Cluster) {
    let line = "--nnodes 1:3 --rdzv-backend c10d --rdzv-endpoint front:29400 --rdzv-id moves --max-restarts 2";
    let node = |host| cluster.start(host, line);
    let mut job = node("front");
    cluster.sandbox.await_layout(&mut job, 1);
    let founder = job.instance(0, 0);
    let [a, b] = cluster.after(&mut job, 3, |_| ["a", "b"].map(node));
    cluster.after(&mut job, 2, |_| b.signal(Signal::SIGTERM));
    b.finish().exits_with(143);
    let b = cluster.after(&mut job, 3, |_| node("b"));
    cluster.after(&mut job, 2, |_| a.signal(Signal::SIGKILL));
    a.finish();
    let a = cluster.after(&mut job, 3, |_| node("a"));
    cluster.after(&mut job, 2, |_| cluster.network.cut("b"));
    cluster.after(&mut job, 3, |_| cluster.network.mend("b"));
    assert!(job.processes().contains(&founder), "{}", job.stderr());
    cluster.assert_ends_as_quiet_run(job);
    a.finish().exits_with(143);
    b.finish().exits_with(143).says("to join again");
}

fn over_ssh(cluster: Cluster) {
    let network = &cluster.network;
    network.cut("a");
    network.cut("b");
    let mut job = cluster.start(
        "front",
        "--host a,b,front -n 3 --min-instances 1 --max-restarts 4",
    );
    cluster.sandbox.await_layout(&mut job, 1);
    cluster.after(&mut job, 3, |_| ["a", "b"].map(|host| network.mend(host)));
    let on = |job: &Running, host| {
        Vec::from_iter(
            job.processes()
                .into_iter()
                .filter(|&it| network.is_on(host, it)),
        )
    };
    cluster.after(&mut job, 3, |job| {
        // The oldest is the guard, which takes the others with it.
        kill(on(job, "a")[0], Signal::SIGKILL).unwrap();
        job.wait_for_output("has joined the job", 3);
    });

    // These keep their old state until their host is back in the job.
    let stale = on(&job, "b");
    cluster.after(&mut job, 2, |_| {
        network.cut("b");
        stale
            .iter()
            .for_each(|&it| kill(it, Signal::SIGSTOP).unwrap());
    });
    cluster.after(&mut job, 3, |_| network.mend("b"));
    let generations = cluster.sandbox.starts("run").len();
    stale
        .iter()
        .rev()
        .for_each(|&it| kill(it, Signal::SIGCONT).unwrap());
    wait_for("the stale processes to end", || {
        on(&job, "b")
            .iter()
            .all(|it| !stale.contains(it))
            .then_some(())
    });
    assert_eq!(cluster.sandbox.starts("run").len(), generations);
    cluster.assert_ends_as_quiet_run(job);
}

#[test]
#[ignore = "needs root"]
fn train_with_a_launcher_on_each_host() {
    with_a_launcher_on_each(Cluster::new(false));
}

#[test]
#[ignore = "needs root, and the wheel in the Python on PATH"]
fn a_job_with_a_launcher_on_each_host() {
    with_a_launcher_on_each(Cluster::new(true));
}

#[test]
#[ignore = "needs root and sshd"]
fn train_over_ssh() {
    over_ssh(Cluster::new(false));
}

#[test]
#[ignore = "needs root, sshd, and the wheel in the Python on PATH"]
fn a_job_over_ssh() {
    over_ssh(Cluster::new(true));
}
