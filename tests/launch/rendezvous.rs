//! Programs that use popdist, under this launcher and under other schedulers' variables.

use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::common::{Finished, Run, Running, poprun, threads_of, wait_for};
use crate::{TIMEOUT, free_port, from_shell, outlast_the_timeout, shell, state_of};

const SHORT_TRAINING: &str = "train --max-steps 3 --json";

fn endless_training(options: &str) -> Running {
    let job = poprun(&format!("{options} train --epochs 1000000")).start();
    job.wait_for_output("epoch", 2);
    job
}

/// Runs `script` as a job in which `program` is the calling test, run again. As an instance,
/// that makes `$SUMS` all-reduces, or one, and exits.
fn job_of_this_test(mut launcher: Command, script: &str) -> Finished {
    if popdist::Scheduler::detect() == Some(popdist::Scheduler::Poprun) {
        std::process::exit(all_reduce().map_or(9, |()| 0));
    }
    let test = std::thread::current().name().unwrap().to_owned();
    launcher.env("TESTS", std::env::current_exe().unwrap());
    let program = format!(r#"program() {{ exec "$TESTS" --exact {test} --nocapture; }}"#);
    crate::in_shell(launcher, &format!("{program}; {script}")).run()
}

fn all_reduce() -> popdist::Result<()> {
    let communicator = popdist::init()?;
    for _ in 0..std::env::var("SUMS").map_or(1, |count| count.parse().unwrap()) {
        let mut sum = [communicator.index() as f32];
        communicator.all_reduce(&mut sum, popdist::Reduction::Sum)?;
        println!("sum {}", sum[0]);
    }
    Ok(())
}

#[test]
fn an_instance_that_exits_with_0_before_the_rendezvous_fails_the_job() {
    let job = job_of_this_test(poprun("-n 3"), "[ $RANK = 2 ] || program");
    job.exits_with(1)
        .fails_once_with("instance 2 ")
        .says("while its peers were waiting");
}

#[test]
fn an_instance_that_exits_with_0_before_a_collective_fails_the_job() {
    let job = job_of_this_test(poprun("-n 2"), "export SUMS=$((2 - RANK)); program");
    job.exits_with(1)
        .fails_once_with("instance 1 ")
        .says("while its peers were waiting");
}

#[test]
fn an_instance_that_never_joins_is_named_after_the_collective_timeout() {
    let job = job_of_this_test(
        poprun("-n 2 --collective-timeout 1"),
        "[ $RANK = 1 ] && exec sleep 600; program",
    );
    job.exits_with(1).says("poprun-rs: instance 1 ");
}

#[test]
fn the_peers_of_a_killed_instance_say_nothing() {
    let job = endless_training("-n 3");
    kill(job.instance(1, 0), Signal::SIGKILL).unwrap();
    let job = job.finish().exits_with(137).fails_once_with("instance 1 ");
    assert!(!job.stderr.contains("error"), "{}", job.stderr);
}

#[test]
fn a_program_that_is_stopped_below_a_wrapper_is_named() {
    let job = shell(
        &format!("-n 2 --timeout {TIMEOUT}"),
        "$POPRUN train --epochs 1000000; true",
    )
    .start();
    job.wait_for_output("epoch", 2);
    kill(
        *job.processes_with(&["RANK=1"]).last().unwrap(),
        Signal::SIGSTOP,
    )
    .unwrap();
    job.finish().exits_with(1).says("poprun-rs: instance 1 ");
}

#[test]
fn a_suspended_training_job_resumes_without_a_timeout() {
    let job = endless_training(&format!(
        "-n 2 --timeout {TIMEOUT} --collective-timeout {TIMEOUT}"
    ));
    job.signal(Signal::SIGTSTP);
    wait_for("it to stop", || {
        (state_of(job.pid()) == Some('T')).then_some(())
    });
    outlast_the_timeout();
    let epochs = (job.stdout() + &job.stderr()).matches("epoch").count();
    job.signal(Signal::SIGCONT);
    job.wait_for_output("epoch", epochs + 10);
    assert!(!job.stderr().contains("failed"), "{}", job.stderr());
}

#[test]
fn training_is_saved_though_ctrl_c_also_ends_the_reader_of_its_output() {
    let folder = tempfile::tempdir().unwrap();
    let (reader, writer) = std::io::pipe().unwrap();
    let mut launcher = poprun("-n 2 train --epochs 1000000 --output run");
    let job = launcher.current_dir(&folder).stdout(writer).start();
    job.wait_for_output("epoch", 1);
    // The launcher looks for a closed pipe on each tick. Holding the agent back keeps the job
    // from ending before one has come.
    let agent = crate::parent_of(job.instance(1, 0));
    kill(agent, Signal::SIGSTOP).unwrap();
    job.signal(Signal::SIGINT);
    drop(reader);
    outlast_the_timeout();
    kill(agent, Signal::SIGCONT).unwrap();
    job.finish().exits_with(130).says("--resume");
}

#[test]
fn bad_input_is_reported_once_and_not_retried() {
    let job = poprun("-n 3 --max-restarts 3 train --data /no/such/data")
        .run()
        .fails_once_with("/no/such/data");
    assert!(!job.stderr.contains("restart"), "{}", job.stderr);
}

#[test]
fn shared_memory_that_a_limit_forbids_is_named_and_not_retried() {
    let options = "-n 2 --transport shm --max-restarts 3";
    let script = format!(r#"ulimit -f 1000; exec "$0" {options} {SHORT_TRAINING}"#);
    let job = from_shell(&script)
        .run()
        .fails_once_with("no shared memory (the file size limit is too low)");
    assert!(!job.stderr.contains("restart"), "{}", job.stderr);
}

#[test]
fn many_instances_all_reduce_under_the_usual_limit_of_open_files() {
    let launcher = from_shell(r#"ulimit -n 1024; exec "$0" -n 256 --timeout 100 "$@""#);
    let job = job_of_this_test(launcher, "program").succeeds();
    assert_eq!(
        job.stdout
            .matches(&format!("sum {}\n", 255 * 256 / 2))
            .count(),
        256
    );
}

fn has_thread(pid: Pid, name: &str) -> bool {
    let is_named = |thread| {
        std::fs::read_to_string(format!("/proc/{thread}/comm")).is_ok_and(|own| own.trim() == name)
    };
    threads_of(pid).any(is_named)
}

#[test]
fn the_pods_of_an_indexed_job_start_in_any_order_and_reach_the_same_weights() {
    let expected = poprun(&format!("--num-replicas 4 {SHORT_TRAINING}"))
        .run()
        .succeeds()
        .result();
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let rendezvous = format!(
        "{}:{}",
        if has_ipv6 { "[::1]" } else { "127.0.0.1" },
        free_port()
    );
    let pod = |index: u32| {
        let mut pod: Command = poprun(&format!("--num-replicas 4 {SHORT_TRAINING}"));
        pod.env("JOB_COMPLETION_INDEX", index.to_string())
            .env("POPDIST_NUM_INSTANCES", "3");
        pod.env("POPDIST_RENDEZVOUS", &rendezvous)
            .env("POPDIST_SECRET", "ours");
        let pod = pod.start();
        // Instance 0, which holds the rendezvous, starts once the others are looking for it.
        wait_for("the pod to look for its peers", || {
            (index == 0 || has_thread(pod.pid(), "popdist-control")).then_some(())
        });
        pod
    };
    let [third, second, first] = [2, 1, 0].map(pod).map(|pod| pod.finish().succeeds());
    assert_eq!(first.result()["instances"], 3);
    assert_eq!(first.result()["weights_sha256"], expected["weights_sha256"]);
    assert_eq!(second.stdout + &third.stdout, "");
}

#[test]
fn under_a_scheduler_only_num_instances_brings_in_the_launcher() {
    let in_step = |options: &str| {
        let variables = [
            ("SLURM_PROCID", "0"),
            ("SLURM_STEP_ID", "0"),
            ("SLURM_NTASKS", "1"),
            ("SLURM_NNODES", "1"),
        ];
        poprun(&format!("{options} --max-restarts 1 {SHORT_TRAINING}"))
            .envs(variables)
            .run()
            .succeeds()
    };
    let job = in_step("--rsh false --local-ranks-filter 0");
    assert_eq!(job.result()["instances"], 1);
    job.says("--max-restarts without --num-instances")
        .says("--rsh without")
        .says("--local-ranks-filter without");
    assert_eq!(in_step("--num-instances 2").result()["instances"], 2);
}
