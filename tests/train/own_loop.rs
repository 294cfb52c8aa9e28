//! The public API, as a program with its own loop uses it.

use std::path::{Path, PathBuf};

use ndarray::arr1;
use nix::sys::signal::{Signal, kill};
use popdist::{Communicator, Config, Topology};
use poprun_worker::recovery::{Checkpoint, Existing, Recovery, RecoveryOptions};

use crate::common::{BINARY, Running, poprun};
use crate::harness::Sandbox;

/// A plain `cargo test` builds the examples; one that names a test does not.
fn example(name: &str) -> PathBuf {
    let path = Path::new(BINARY).with_file_name("examples").join(name);
    assert!(path.exists(), "run `cargo build --examples` first");
    path
}

fn start(sandbox: &Sandbox, launch: &str, name: &str, arguments: &str) -> Running {
    let mut command = poprun(&format!("--num-replicas 4 {launch}"));
    sandbox.spawn(
        command
            .arg(example(name))
            .args(arguments.split_whitespace()),
    )
}

#[test]
fn the_example_loop_finds_the_same_line_on_any_layout() {
    let sandbox = Sandbox::new();
    let [one, three] = ["", "--num-instances 3"]
        .map(|launch| start(&sandbox, launch, "training_loop", "").finish().stdout);
    let numbers = |text: &str| {
        text.split_whitespace()
            .filter_map(|word| word.parse().ok())
            .collect::<Vec<f32>>()
    };
    assert_eq!(numbers(&one), numbers(&three));
    let [slope, intercept] = numbers(&one)[..] else {
        panic!("{one}")
    };
    assert!(
        (slope - 3.0).abs() < 0.05 && (intercept + 1.0).abs() < 0.05,
        "{one}"
    );
}

#[test]
fn the_recoverable_example_survives_a_kill_and_a_signal() {
    let sandbox = Sandbox::new();
    let launch = "--num-instances 3 --max-restarts 1 --min-instances 2";
    let mut job = start(&sandbox, launch, "recoverable_loop", "run 1000000000");
    let killed_at = sandbox.await_checkpoint(&mut job, "run", 1);
    kill(job.instance(0, 0), Signal::SIGKILL).unwrap();
    job.wait_for_output("resuming from step", 1);
    sandbox.await_checkpoint(&mut job, "run", sandbox.saved_step("run") + 1);
    job.signal(Signal::SIGTERM);
    job.finish().exits_with(143).says("stopped after step");

    let stopped_at = sandbox.saved_step("run");
    assert!(stopped_at > killed_at);
    let end = stopped_at + 10;
    let [resumed, whole] = ["run", "whole"]
        .map(|run| start(&sandbox, "", "recoverable_loop", &format!("{run} {end}")).finish());
    assert!(
        resumed
            .stderr
            .contains(&format!("resuming from step {stopped_at}")),
        "{}",
        resumed.stderr
    );
    assert!(resumed.stdout.contains("median") && resumed.stdout == whole.stdout);
}

#[test]
fn the_healing_example_ends_with_the_weight_of_a_plain_loop_after_a_kill() {
    let steps = 2_000_000;
    let mut weight = 0.0;
    for step in 1..=steps {
        let row = |replica: u64| weight - ((step * 37 + replica * 11) % 101) as f64 / 10.0;
        weight -= 0.001 * (0..4).map(row).sum::<f64>() / 4.0;
    }
    let sandbox = Sandbox::new();
    let launch = "--num-instances 2 --max-restarts 1 --min-instances 1 --no-tags";
    let job = start(&sandbox, launch, "healing_loop", &steps.to_string());
    let victim = job.instance(0, 0);
    job.wait_for_output("past step", 1);
    kill(victim, Signal::SIGKILL).unwrap();
    let healed = job.finish().succeeds().says("in place");
    let printed: f64 = healed.stdout.trim()["weight ".len()..].parse().unwrap();
    assert!((printed - weight).abs() < 1e-9, "{printed}, not {weight}");
}

#[test]
fn replicas_that_have_diverged_stop_the_job_and_are_not_saved() {
    let sandbox = Sandbox::new();
    let instance = |index| {
        let mut config = Config::new(Topology::new(3, 3, index).unwrap());
        config.rendezvous = Some(format!("@poprun-divergence-{}", std::process::id()));
        let communicator = Communicator::connect(config).unwrap();
        let options = RecoveryOptions::default()
            .folder(sandbox.path("run"), Existing::Refuse)
            .every(1.try_into().ok());
        let (mut recovery, _) = Recovery::open(&communicator, options).unwrap();
        let mut save = |step, w: f32| {
            let state = [
                ("a".into(), arr1(&[1f32]).into()),
                ("w".into(), arr1(&[w]).into()),
            ];
            recovery.after_step(step, || Ok(Checkpoint::new(step, state.into())))
        };
        save(1, 1.0).unwrap();
        save(2, if index == 2 { 1f32.next_up() } else { 1.0 })
            .unwrap_err()
            .to_string()
    };
    for error in std::thread::scope(|scope| {
        [0, 1, 2]
            .map(|index| scope.spawn(move || instance(index)))
            .map(|it| it.join().unwrap())
    }) {
        assert!(
            error.contains("tensor w differs between instance 0 and instance 2"),
            "{error}"
        );
    }
    assert_eq!(sandbox.checkpoints("run"), [1]);
}
