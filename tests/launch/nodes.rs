//! `--nnodes`: one launcher for each node, here all on loopback.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::common::{Run, Running};
use crate::{TIMEOUT, UP_AND_WAIT, free_port, occupy_port, shell};

fn node(port: u16, rank: u32, options: &str, script: &str) -> Command {
    shell(
        &format!(
            "--nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port} {options}"
        ),
        script,
    )
}

fn two_nodes(options: &str, script: &str) -> [Running; 2] {
    let port = free_port();
    [0, 1].map(|rank| node(port, rank, options, script).start())
}

#[test]
fn nodes_start_in_any_order_with_their_own_counts_and_commands() {
    let port = free_port();
    let script = "$GROUP_RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR:$MASTER_PORT";
    let second = node(port, 1, "--nproc_per_node 2", &format!("echo b {script}")).start();
    second.wait_for_output("waiting for node 0", 1);
    let first = node(port, 0, "--nproc_per_node 1", &format!("echo a {script}"))
        .run()
        .succeeds();
    let line = |start: &str| format!("{start} 3 127.0.0.1:{port}");
    assert_eq!(first.sorted_lines(), [line("[0] a 0 0")]);
    assert_eq!(
        second.finish().succeeds().sorted_lines(),
        [line("[1] b 1 0"), line("[2] b 1 1")]
    );
}

#[test]
fn options_are_checked_against_the_counts_of_all_nodes() {
    let run = |options: &str| {
        let port = free_port();
        let start = |(rank, count)| {
            let options = format!("--nproc-per-node {count} {options}");
            node(port, rank, &options, "echo $RANK").start()
        };
        [(0, 3), (1, 1)].map(start).map(Running::finish)
    };
    let fitting = "--num-replicas 4 --min-instances 4 --only-output-from-instance 3 \
        --instance-mpi-local-args=3:";
    let [first, second] = run(fitting).map(|job| job.succeeds().stdout);
    assert_eq!([first, second], ["", "[3] 3\n"]);
    for job in run("--min-instances 5") {
        job.exits_with(2).says("the job has 4 instances");
    }
}

#[test]
fn a_failure_on_one_node_is_reported_on_all() {
    for job in two_nodes("", "[ $RANK = 1 ] && { echo why >&2; exit 6; }; sleep 600") {
        job.finish()
            .exits_with(6)
            .says("instance 1 (host node 1")
            .says("| why");
    }
}

#[test]
fn nodes_restart_together() {
    for job in two_nodes(
        "--max-restarts 1",
        "[ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ]",
    ) {
        job.finish().succeeds().says("restart 1 of 1");
    }
}

#[test]
fn a_signal_to_any_node_reaches_every_instance() {
    let jobs = two_nodes("", &format!("trap 'echo got; exit 0' TERM; {UP_AND_WAIT}"));
    jobs.iter().for_each(|job| job.wait_for_output("up", 1));
    jobs[1].signal(Signal::SIGTERM);
    assert!(
        jobs.map(|job| job.finish().succeeds())
            .iter()
            .all(|job| job.stdout.contains("got"))
    );
}

#[test]
fn a_node_that_dies_or_goes_silent_is_named_by_the_other() {
    std::thread::scope(|scope| {
        for (victim, signal) in [
            (0, Signal::SIGKILL),
            (1, Signal::SIGKILL),
            (0, Signal::SIGSTOP),
            (1, Signal::SIGSTOP),
        ] {
            scope.spawn(move || {
                let mut jobs = Vec::from(two_nodes(&format!("--timeout {TIMEOUT}"), UP_AND_WAIT));
                jobs.iter().for_each(|job| job.wait_for_output("up", 1));
                jobs[victim].signal(signal);
                jobs.remove(1 - victim)
                    .finish()
                    .exits_with(1)
                    .says(&format!("node {victim} "));
            });
        }
    });
}

#[test]
fn a_node_that_never_comes_is_named() {
    node(free_port(), 0, "--timeout 0.3", "true")
        .run()
        .exits_with(1)
        .says("node 1 did not join");
    node(free_port(), 1, "--timeout 0.3", "true")
        .run()
        .exits_with(1)
        .says("cannot join node 0");
}

#[test]
fn a_node_with_another_secret_is_turned_away_and_the_job_waits_on() {
    let port = free_port();
    let with_secret = |rank, secret: &[u8]| {
        node(port, rank, "", "true")
            .env("POPDIST_SECRET", OsStr::from_bytes(secret))
            .start()
    };
    let first = with_secret(0, b"ours\xff");
    for other in [&b"theirs\xff"[..], b""] {
        with_secret(1, other)
            .finish()
            .exits_with(2)
            .says("POPDIST_SECRET");
    }
    with_secret(1, b"ours\xff\n").finish().succeeds();
    first.finish().succeeds();
}

#[test]
fn a_taken_master_port_is_named() {
    let (_listener, port) = occupy_port();
    node(port, 0, "", "true")
        .run()
        .fails_once_with(&format!("port {port} is already in use"));
}
