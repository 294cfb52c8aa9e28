//! A signal saves the run and stops it; a folder has one writer.

use nix::sys::signal::{Signal, kill};

use crate::harness::{SMALL, Sandbox, count, hash};

fn line(options: &str) -> String {
    format!("--num-instances 3 --num-replicas 4 {SMALL} --epochs 100000 {options}")
}

#[test]
fn a_signal_saves_the_step_that_all_instances_agree_on() {
    let sandbox = Sandbox::new();
    // One command line serves for the first start and for each requeue.
    let requeued = format!(
        "--max-restarts 2 {}",
        line("--checkpoint-every 1000000 --output run --resume")
    );
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let before = sandbox.saved_step("run");
        let job = sandbox.start(&requeued);
        job.wait_for_output("test accuracy", 1);
        job.signal(signal);
        let outcome = job.finish();
        let step = sandbox.saved_step("run");
        assert_eq!(outcome.status, 128 + signal as i32, "{}", outcome.stderr);
        let last_line = outcome.stderr.lines().last().unwrap();
        assert!(
            last_line.contains(&format!("after step {step} ")) && last_line.contains("--resume"),
            "{}",
            outcome.stderr
        );
        assert_eq!(outcome.stderr.matches("--resume").count(), 1);
        assert!(step > before);
        sandbox.assert_each_step_once("run", step);
    }
    let step = sandbox.saved_step("run");
    let end = format!("--max-steps {}", step + 5);
    let resumed = sandbox.result(&format!("{requeued} {end}"));
    assert_eq!(count(&resumed, "resumed_from_step"), step);
    assert_eq!(hash(&resumed), hash(&sandbox.result(&line(&end))));
}

#[test]
fn a_signal_to_one_instance_saves_the_run_too() {
    let sandbox = Sandbox::new();
    let job = sandbox.start(&line("--checkpoint-every 1000000 --output run"));
    job.wait_for_output("test accuracy", 1);
    kill(job.instance(2, 0), Signal::SIGTERM).unwrap();
    let outcome = job.finish();
    assert_eq!(outcome.status, 143);
    assert!(outcome.stderr.contains("--resume"), "{}", outcome.stderr);
    sandbox.assert_each_step_once("run", sandbox.saved_step("run"));
}

#[test]
fn a_job_with_no_output_says_that_nothing_was_kept() {
    let sandbox = Sandbox::new();
    let job = sandbox.start(&line(""));
    job.wait_for_output("test accuracy", 1);
    job.signal(Signal::SIGINT);
    let outcome = job.finish();
    assert_eq!(outcome.status, 130);
    assert!(
        outcome.stderr.contains("nothing was kept"),
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_second_job_is_refused_and_a_killed_one_leaves_no_lock() {
    let sandbox = Sandbox::new();
    // With no --checkpoint-every, checkpoints come by themselves.
    let mut first = sandbox.start(&line("--output run"));
    sandbox.await_checkpoint(&mut first, "run", 1);
    let pause = first.instance(1, 0);
    kill(pause, Signal::SIGSTOP).unwrap();
    sandbox
        .run(&line("--output run --overwrite"))
        .fails_once_with("another job is writing to run");

    first.signal(Signal::SIGKILL);
    first.finish();
    let step = sandbox.saved_step("run");
    let result = sandbox.result(&line(&format!(
        "--output run --resume --max-steps {}",
        step + 1
    )));
    assert_eq!(count(&result, "resumed_from_step"), step);
    sandbox.assert_each_step_once("run", step + 1);
}
