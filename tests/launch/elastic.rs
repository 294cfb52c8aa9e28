//! Hosts that come and go, under a program that does not heal. `tests/train` has one that does.

use std::process::Command;

use nix::sys::signal::{Signal, kill};

use crate::common::{Run, Running, free_port};
use crate::hosts::over_with;
use crate::{in_shell, parent_of, shell};

const REPORT_AND_WAIT: &str = r#"
    echo "rank $RANK of $WORLD_SIZE, $POPDIST_NUM_TOTAL_REPLICAS replicas, restart $TORCHELASTIC_RESTART_COUNT"
    exec sleep 600"#;

fn node(port: u16, options: &str, script: &str) -> Command {
    let rendezvous = format!(
        "--rdzv-backend c10d --rdzv-endpoint localhost:{port} --rdzv-id job \
         --rdzv-conf last_call_timeout=0,start_up_time=0"
    );
    shell(&format!("{rendezvous} {options}"), script)
}

fn stop(job: Running) {
    job.signal(Signal::SIGTERM);
    job.finish().exits_with(143);
}

#[test]
fn the_same_line_on_every_node_makes_one_job() {
    let (port, script) = (
        free_port(),
        "echo $RANK/$WORLD_SIZE $GROUP_RANK $TORCHELASTIC_RUN_ID",
    );
    let nodes =
        [(); 2].map(|()| node(port, "--nnodes 2 --nproc-per-node 2 --no-tags", script).start());
    let jobs = nodes.map(|it| it.finish().succeeds());
    let mut lines = jobs.each_ref().map(|it| it.sorted_lines());
    lines.sort();
    assert_eq!(
        lines,
        [["0/4 0 job", "1/4 0 job"], ["2/4 1 job", "3/4 1 job"]]
    );
}

#[test]
fn arrivals_and_departures_use_up_no_restart() {
    let port = free_port();
    let start = |count: u32| {
        node(
            port,
            &format!("--nnodes 1:2 --nproc-per-node {count}"),
            REPORT_AND_WAIT,
        )
        .start()
    };
    let first = start(1);
    first.wait_for_output("rank 0 of 1, 1 replicas, restart 0", 1);
    let second = start(2);
    second.wait_for_output("rank 2 of 3, 3 replicas, restart 0", 1);
    let spare = start(1);
    spare.wait_for_output("node 2 waits as a spare", 1);
    stop(second);
    spare.wait_for_output("rank 1 of 2, 2 replicas, restart 0", 1);
    stop(first);
    assert_eq!(spare.finish().exits_with(143).sorted_lines().len(), 1);
}

#[test]
fn a_failure_in_the_place_of_a_node_that_left_is_a_failure() {
    let port = free_port();
    let start = |script| node(port, "--nnodes 1:2", script).start();
    let first = start(REPORT_AND_WAIT);
    first.wait_for_output("rank 0 of 1", 1);
    let second = start(REPORT_AND_WAIT);
    second.wait_for_output("rank 1 of 2", 1);
    let spare = start("exit 7");
    spare.wait_for_output("waits as a spare", 1);
    stop(second);
    first.finish().exits_with(7);
}

#[test]
fn instances_beyond_the_replicas_are_spares() {
    let port = free_port();
    let start = || {
        node(
            port,
            "--nnodes 1:3 --nproc-per-node 2 --num-replicas 3",
            REPORT_AND_WAIT,
        )
        .start()
    };
    let first = start();
    first.wait_for_output("of 2, 3 replicas", 2);
    let second = start();
    second.wait_for_output("rank 2 of 3, 3 replicas", 1);
    let third = start();
    first.wait_for_output("node 2 has arrived", 1);
    second.signal(Signal::SIGINT);
    assert_eq!(second.finish().exits_with(130).sorted_lines().len(), 1);
    third.wait_for_output("rank 2 of 3, 3 replicas", 1);
    stop(first);
    assert_eq!(third.finish().sorted_lines().len(), 1);
}

#[test]
fn below_the_minimum_the_job_waits_for_the_stated_time() {
    let alone = node(
        free_port(),
        "--nnodes 2:3 --rdzv-conf join_timeout=0.3",
        "true",
    )
    .run();
    alone
        .exits_with(1)
        .says("for up to 0.3 s")
        .says("has 1 node and needs 2");

    let port = free_port();
    let start = || node(port, "--nnodes 2 --max-restarts 1", REPORT_AND_WAIT).start();
    let first = start();
    first.wait_for_output("so it waits", 1);
    let second = start();
    second.wait_for_output("rank 1 of 2", 1);
    second.signal(Signal::SIGKILL);
    first.wait_for_output("so it waits", 2);
    let third = start();
    third.wait_for_output("rank 1 of 2, 2 replicas, restart 1", 1);
    first.signal(Signal::SIGKILL);
    third.finish().exits_with(1).says("node 0 has gone");
}

#[test]
fn a_node_of_another_job_is_told_why_and_disturbs_nothing() {
    let port = free_port();
    let start = |options: &str, secret: &str| {
        let options = format!("--nnodes 1:2 {options}");
        node(port, &options, REPORT_AND_WAIT)
            .env("POPDIST_SECRET", secret)
            .start()
    };
    let job = start("", "ours");
    job.wait_for_output("rank 0 of 1", 1);
    for (options, secret, reason) in [
        ("", "theirs", "another POPDIST_SECRET"),
        (
            "--rdzv-id other",
            "ours",
            r#"its --rdzv-id is "other", and the job's is "job""#,
        ),
        (
            "--nnodes 1:3",
            "ours",
            "it has --nnodes 1:3, and node 0 has 1:2",
        ),
    ] {
        start(options, secret).finish().exits_with(2).says(reason);
    }
    job.signal(Signal::SIGTERM);
    assert_eq!(job.finish().exits_with(143).sorted_lines().len(), 1);
}

#[test]
fn a_host_that_never_answers_is_named_and_left_out() {
    let launcher = over_with(
        "[ $1 = a ] || { echo no route >&2; exit 255; }",
        "a,b",
        "-n 2 --max-restarts 1 --min-instances 1",
    );
    let job = in_shell(launcher, REPORT_AND_WAIT).start();
    job.wait_for_output(
        "host b keeps failing, so it is left out until it answers: no route",
        1,
    );
    job.signal(Signal::SIGTERM);
    assert_eq!(
        job.finish().sorted_lines(),
        ["[0] rank 0 of 1, 2 replicas, restart 1"]
    );
}

#[test]
fn a_lost_host_comes_back() {
    let launcher = over_with("", "a,b", "-n 2 --max-restarts 1 --min-instances 1");
    let job = in_shell(launcher, REPORT_AND_WAIT).start();
    job.wait_for_output("of 2, 2 replicas, restart 0", 2);
    kill(parent_of(job.instance(1, 0)), Signal::SIGKILL).unwrap();
    job.wait_for_output("rank 0 of 1, 2 replicas, restart 1", 1);
    job.wait_for_output("of 2, 2 replicas, restart 1", 2);
    stop(job);
}
