//! A lost instance costs time, and nothing else.

use nix::sys::signal::{Signal, kill};

use crate::common::{BINARY, poprun};
use crate::harness::{SMALL, Sandbox, count, hash, watch};

fn line(launch: &str, options: &str) -> String {
    format!("--num-replicas 4 {launch} {SMALL} --epochs 6 --checkpoint-every 20 {options}")
}

#[test]
fn the_job_names_each_loss_and_carries_on_with_fewer() {
    let sandbox = Sandbox::new();
    sandbox.result(&format!("{SMALL} --max-steps 1 --seed 9 --output run"));
    // A restart must neither refuse the folder nor overwrite it again.
    let launch = "--num-instances 4 --max-restarts 3 --min-instances 2";
    let mut job = sandbox.start(&line(launch, "--output run --overwrite"));
    let mut saved = 0;
    for victim in [2, 0].map(|index| job.instance(index, 0)) {
        saved = sandbox.await_checkpoint(&mut job, "run", saved + 60);
        kill(victim, Signal::SIGKILL).unwrap();
    }
    let outcome = job.finish();
    let result = outcome.result();
    assert!(
        outcome.stderr.contains("instance 2") && outcome.stderr.contains("instance 0"),
        "{}",
        outcome.stderr
    );
    assert_eq!(
        [count(&result, "restarts"), count(&result, "instances")],
        [2, 2]
    );
    assert!(count(&result, "resumed_from_step") >= saved);
    assert_eq!(
        hash(&result),
        hash(&sandbox.result(&line("", "--output calm")))
    );
    assert_eq!(
        sandbox.metric("run", "loss"),
        sandbox.metric("calm", "loss")
    );
}

#[test]
fn a_job_with_no_output_recovers_too() {
    let sandbox = Sandbox::new();
    let job = sandbox.start(&line("--num-instances 2 --max-restarts 1", ""));
    let victim = job.instance(0, 0);
    job.wait_for_output("test accuracy", 1);
    kill(victim, Signal::SIGKILL).unwrap();
    let result = job.finish().succeeds().says("in place").result();
    assert_eq!(count(&result, "restarts"), 1);
    assert!(count(&result, "resumed_from_step") >= 60, "{result}");
    assert_eq!(hash(&result), hash(&sandbox.result(&line("", ""))));
}

#[test]
fn a_replacement_is_admitted_with_no_step_lost() {
    let sandbox = Sandbox::new();
    let endless = format!("{SMALL} --epochs 100000 --checkpoint-every 1000000");
    let script = format!(
        "while [ $POPDIST_RESTART_COUNT != 0 -a ! -e go ]; do sleep 0.01; done
        exec \"$0\" {endless} --output run"
    );
    let mut launcher = poprun("-n 2 --num-replicas 4 --max-restarts 1 sh -c");
    let mut job = sandbox.spawn(launcher.args([&script, BINARY]));
    let [survivor, victim] = [0, 1].map(|index| job.instance(index, 0));
    job.wait_for_output("test accuracy", 1);
    kill(victim, Signal::SIGKILL).unwrap();
    // With no checkpoint, the survivor takes the first epoch again.
    job.wait_for_output("epoch 1/100000  loss", 2);
    std::fs::write(sandbox.path("go"), "").unwrap();
    let admission = watch(&mut job, || {
        let last = sandbox.starts("run").pop();
        last.filter(|start| (start.restarts, start.instances) == (1, 2))
    });
    assert!(admission.unwrap().step > 90);
    assert!(job.processes().contains(&survivor));
    job.signal(Signal::SIGTERM);
    job.finish().exits_with(143).says("instance 1 is back");

    let end = format!("--max-steps {}", sandbox.saved_step("run") + 1);
    let [resumed, whole] = ["--output run --resume", ""]
        .map(|options| sandbox.result(&format!("--num-replicas 4 {endless} {end} {options}")));
    assert_eq!(hash(&resumed), hash(&whole));
}

#[test]
fn too_few_instances_end_the_job_and_leave_a_run_to_resume() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.start(&line(
        "--num-instances 3 --max-restarts 5 --min-instances 2",
        "--output run",
    ));
    let mut saved = 0;
    for victim in [1, 2].map(|index| job.instance(index, 0)) {
        saved = sandbox.await_checkpoint(&mut job, "run", saved + 60);
        kill(victim, Signal::SIGKILL).unwrap();
    }
    let outcome = job.finish();
    assert_eq!(outcome.status, 137, "{}", outcome.stderr);
    assert!(
        outcome.stderr.contains("--min-instances"),
        "{}",
        outcome.stderr
    );
    assert!(
        count(
            &sandbox.result(&line("", "--output run --resume")),
            "resumed_from_step"
        ) >= saved
    );
}

#[test]
fn a_second_job_is_refused_between_two_starts_and_not_after_the_launcher_is_killed() {
    let sandbox = Sandbox::new();
    let script = format!(
        "[ $POPDIST_RESTART_COUNT = 0 ] || exec sleep 600
        exec \"$0\" {SMALL} --epochs 100000 --checkpoint-every 20 --output run"
    );
    let mut job = sandbox.spawn(poprun("--max-restarts 1 sh -c").args([&script, BINARY]));
    let saved = sandbox.await_checkpoint(&mut job, "run", 20);
    kill(job.instance(0, 0), Signal::SIGKILL).unwrap();
    job.instance(0, 1);
    let second = format!("{SMALL} --max-steps 1 --output run --overwrite");
    sandbox
        .run(&second)
        .fails_once_with("another job is writing to run");
    assert!(sandbox.saved_step("run") >= saved);

    job.signal(Signal::SIGKILL);
    job.finish();
    sandbox.result(&second);
}

#[test]
fn a_lack_of_memory_is_worth_a_restart() {
    // The activations need 1.9 GB, and each start may map 1 GB.
    let script = "ulimit -v 1000000
        exec \"$0\" train --model cnn --resize 64 --batch-size 1400 --max-steps 1";
    Sandbox::new()
        .spawn(poprun("--max-restarts 1 sh -c").args([script, BINARY]))
        .finish()
        .exits_with(1)
        .says("cannot allocate")
        .says("restart 1 of 1");
}
