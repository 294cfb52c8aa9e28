//! A whole step of `train` allocates nothing: data, session, collectives, progress and metrics.

use std::process::ExitCode;

use clap::Parser;

use crate::common::{Run, poprun};
use crate::harness::Sandbox;

#[derive(Parser)]
struct Line {
    #[command(subcommand)]
    job: poprun_worker::Job,
}

/// Alone, this is a job of one instance. The next test makes it each instance of a larger one.
#[test]
fn as_one_instance() {
    let sandbox = Sandbox::new();
    let allocations = |steps: u32| {
        let options =
            "poprun-rs train --model cnn --batch-size 1 --checkpoint-every 1000 --max-steps";
        let last = [
            steps.to_string(),
            "--output".into(),
            sandbox.path(&format!("run{steps}")).display().to_string(),
        ];
        let job = Line::parse_from(options.split(' ').map(String::from).chain(last)).job;
        let run = || assert_eq!(poprun_worker::run(job), ExitCode::SUCCESS);
        allocation_counter::measure(run).count_total
    };
    // What is done once, such as scoring, varies by a few allocations with the weights.
    let (short, long) = (allocations(100), allocations(600));
    assert!(
        long < short + 20,
        "100 steps made {short} allocations, and 600 made {long}"
    );
}

#[test]
fn across_instances() {
    for transport in ["tcp", "shm"] {
        let mut command = poprun(&format!("--num-instances 2 --transport {transport}"));
        command.arg(std::env::current_exe().unwrap()).args([
            "--exact",
            "allocation::as_one_instance",
            "--nocapture",
        ]);
        let job = command.run().succeeds();
        assert_eq!(job.stdout.matches("1 passed").count(), 2, "{}", job.stdout);
    }
}
