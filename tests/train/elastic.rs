//! `train` on nodes that come and go, and on instances of unequal speed. All are on loopback.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};

use crate::common::{BINARY, Running, free_port, poprun};
use crate::harness::{SMALL, Sandbox, count, hash};

pub const ENDLESS: &str = "--epochs 1000000 --output run";

/// Ends the run of [`ENDLESS`] on one instance.
pub fn finish_with(replicas: u32) -> impl Fn(&Sandbox, u64) -> String {
    move |sandbox, step| {
        hash(&sandbox.result(&format!(
            "--num-replicas {replicas} {SMALL} {ENDLESS} --resume --max-steps {step}"
        )))
    }
}

struct Nodes {
    sandbox: Sandbox,
    line: String,
}

impl Nodes {
    fn new(options: &str) -> Self {
        let rendezvous = format!(
            "--rdzv-endpoint localhost:{} --rdzv-conf last_call_timeout=0",
            free_port()
        );
        Self {
            sandbox: Sandbox::new(),
            line: format!("{rendezvous} {options} {SMALL} {ENDLESS}"),
        }
    }

    fn start(&self) -> Running {
        self.sandbox.start(&self.line)
    }
}

#[test]
fn nodes_join_and_leave_with_no_restart_and_no_lost_step() {
    let nodes = Nodes::new("--nnodes 1:2 --nproc-per-node 2");
    let mut job = nodes.start();
    nodes.sandbox.await_layout(&mut job, 2);
    let founders = [0, 1].map(|index| job.instance(index, 0));
    let (second, _) = nodes.sandbox.after(&mut job, 4, |_| nodes.start());
    let spare = nodes.start();
    spare.wait_for_output("waits as a spare", 1);
    nodes.sandbox.after(&mut job, 4, |_| {
        second.signal(Signal::SIGTERM);
        second.finish().exits_with(143).says("has left the job");
        spare.wait_for_output("has joined the job", 2);
    });
    // A machine that shuts down signals every process.
    let ((), last) = nodes.sandbox.after(&mut job, 2, |_| {
        let processes = spare.processes().into_iter().rev();
        processes.for_each(|it| kill(it, Signal::SIGTERM).unwrap());
    });
    spare.finish().exits_with(143);
    assert!(last.restarts == 0 && founders.iter().all(|it| job.processes().contains(it)));
    nodes.sandbox.assert_ends_as_quiet_run(job, finish_with(4));
}

#[test]
fn below_the_minimum_the_others_wait_in_place() {
    let nodes = Nodes::new("--nnodes 2:3 --num-replicas 3 --max-restarts 1");
    let mut job = nodes.start();
    job.wait_for_output("so it waits", 1);
    let (mut other, _) = nodes.sandbox.after(&mut job, 2, |_| nodes.start());
    let founder = job.instance(0, 0);
    for (waits, signal, restarts) in [(2, Signal::SIGTERM, 0), (3, Signal::SIGKILL, 1)] {
        other.signal(signal);
        other.finish();
        job.wait_for_output("so it waits", waits);
        let outcome = nodes.sandbox.after(&mut job, 2, |_| nodes.start());
        assert!(outcome.1.restarts == restarts && job.processes().contains(&founder));
        other = outcome.0;
    }
    nodes.sandbox.assert_ends_as_quiet_run(job, finish_with(3));
}

#[test]
fn a_job_that_waits_in_vain_has_saved_its_last_step() {
    let nodes = Nodes::new("--nnodes 2 --rdzv-conf join_timeout=3");
    let mut job = nodes.start();
    job.wait_for_output("so it waits", 1);
    let (other, _) = nodes.sandbox.after(&mut job, 2, |_| nodes.start());
    other.signal(Signal::SIGTERM);
    job.finish()
        .exits_with(1)
        .says("has 1 node and needs 2, after a wait of 3 s");
    nodes
        .sandbox
        .assert_each_step_once("run", nodes.sandbox.saved_step("run"));
}

#[test]
fn a_node_that_cannot_do_the_same_work_is_turned_away() {
    let nodes = Nodes::new("--nnodes 1:2");
    let mut job = nodes.start();
    nodes.sandbox.await_layout(&mut job, 1);
    nodes
        .sandbox
        .result(&format!("{SMALL} --max-steps 1 --output old"));
    for (change, reason) in [
        (("--model cnn", "--model mlp"), "its model is"),
        (("--json", "--data missing.csv"), "missing.csv"),
        (("--output run", "--output old"), "old already holds a run"),
    ] {
        let node = nodes.sandbox.run(&nodes.line.replace(change.0, change.1));
        node.exits_with(1)
            .says("this node was turned away")
            .says(reason);
    }
    nodes.sandbox.assert_ends_as_quiet_run(job, finish_with(2));
}

#[test]
fn a_program_that_turns_out_to_heal_gets_the_replicas_of_the_range() {
    let (sandbox, port) = (Sandbox::new(), free_port());
    let node = |count: u32| {
        let launch =
            format!("--nnodes 2 --rdzv-endpoint localhost:{port} --nproc-per-node {count}");
        let mut launcher = poprun(&format!("{launch} --no-tags env"));
        sandbox.spawn(
            launcher
                .arg(BINARY)
                .args(format!("{SMALL} --max-steps 9").split(' ')),
        )
    };
    let first = node(1);
    first.wait_for_output("so it waits", 1);
    node(3).finish().succeeds();
    let quiet = sandbox.result(&format!("--num-replicas 2 {SMALL} --max-steps 9"));
    assert_eq!(hash(&first.finish().succeeds().result()), hash(&quiet));
}

#[test]
fn a_run_is_resumed_under_the_same_rendezvous_name() {
    let sandbox = Sandbox::new();
    let line = |nodes: &str| {
        format!(
            "{nodes} --rdzv-id same --num-replicas 2 --max-restarts 1 {SMALL} {ENDLESS} --resume"
        )
    };
    let mut job = sandbox.start(&line("-n 2"));
    sandbox.await_layout(&mut job, 2);
    kill(job.instance(1, 0), Signal::SIGKILL).unwrap();
    job.wait_for_output("is back in the job", 1);
    job.signal(Signal::SIGTERM);
    job.finish();
    let last_step = sandbox.saved_step("run") + 1;
    let result = sandbox.result(&format!("{} --max-steps {last_step}", line("")));
    assert_eq!(count(&result, "steps"), last_step);
}

#[test]
fn replicas_move_off_a_slow_instance() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.start(&format!(
        "-n 2 --num-replicas 8 --balance {SMALL} {ENDLESS}"
    ));
    sandbox.await_layout(&mut job, 2);
    let (slow, has_moved) = (job.instance(1, 0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !has_moved.load(Ordering::Relaxed) && kill(slow, Signal::SIGSTOP).is_ok() {
                std::thread::sleep(Duration::from_millis(40));
                let _ = kill(slow, Signal::SIGCONT);
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            job.wait_for_output("on instance 0, 1 on instance 1", 1)
        }));
        has_moved.store(true, Ordering::Relaxed);
        waited.unwrap();
    });
    sandbox.await_checkpoint(&mut job, "run", sandbox.saved_step("run") + 1);
    sandbox.assert_ends_as_quiet_run(job, finish_with(8));
}
