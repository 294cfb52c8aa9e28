//! Seeded faults in real processes. Each trial must end with the undisturbed run's weights, resume
//! from no earlier than the last checkpoint before the fault, and leave no process.
//!
//! A trial runs once. Its job has no last step until the fault has struck, so however late the test
//! gets its turn, the job cannot finish first.
//!
//! `POPRUN_CHAOS_SEEDS=17..18 cargo test --test train chaos::many -- --ignored --nocapture` repeats one.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::common::{BINARY, Running, poprun, stat_fields, threads_of, wait_for};
use crate::harness::{SMALL, Sandbox, count, file_names, find_instance, hash, watch};
use crate::network::Network;

/// Where a job ends, unless it had come close to that when the fault struck.
const USUAL_STEPS: u64 = 150;
/// The file in which the test tells a restarted job its last step.
const LAST_STEP_FILE: &str = "last-step";
const PRECISIONS: [&str; 2] = ["--precision f32", "--precision f16 --stochastic-rounding"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    StartUp,
    Collective,
    CheckpointWrite,
    Restart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Instance(Signal, Moment),
    KilledLauncher,
    CutLink,
}

/// Seeds take these in turn. Only the last needs root.
const FAULTS: [Fault; 10] = [
    Fault::Instance(Signal::SIGKILL, Moment::StartUp),
    Fault::Instance(Signal::SIGKILL, Moment::Collective),
    Fault::Instance(Signal::SIGKILL, Moment::CheckpointWrite),
    Fault::Instance(Signal::SIGKILL, Moment::Restart),
    Fault::KilledLauncher,
    Fault::Instance(Signal::SIGSTOP, Moment::Collective),
    Fault::Instance(Signal::SIGSTOP, Moment::StartUp),
    Fault::Instance(Signal::SIGSTOP, Moment::CheckpointWrite),
    Fault::Instance(Signal::SIGSTOP, Moment::Restart),
    Fault::CutLink,
];

/// What came of a job that met its fault.
struct Outcome {
    result: Value,
    /// The newest checkpoint before the fault.
    saved: u64,
    last_step: u64,
}

#[derive(Debug)]
struct Trial {
    fault: Fault,
    precision: usize,
    transport: &'static str,
    instances: usize,
    /// Whether a restart leaves out what failed.
    shrinks: bool,
    victim: usize,
    /// The fault waits for this step's checkpoint, and then for the delay.
    step: u64,
    delay: Duration,
}

impl Trial {
    fn new(seed: u64) -> Self {
        let random = <[u8; 32]>::from(Sha256::digest(seed.to_le_bytes())).map(usize::from);
        let instances = 3 + random[0] % 2;
        Self {
            fault: FAULTS[seed as usize % FAULTS.len()],
            precision: random[1] % 2,
            transport: ["tcp", "shm"][random[2] % 2],
            instances,
            shrinks: random[3] % 3 > 0,
            victim: random[4] % instances,
            step: 10 * (1 + random[5] as u64 % 10),
            delay: Duration::from_micros(random[6] as u64 * 20),
        }
    }

    /// A job that goes on for ever, unless `--max-steps` is added.
    fn job(&self) -> String {
        let precision = PRECISIONS[self.precision];
        format!("{SMALL} {precision} --epochs 1000000 --checkpoint-every 10 --output run")
    }

    /// How many starts of the job a fault ends.
    fn faults(&self) -> u64 {
        1 + u64::from(matches!(self.fault, Fault::Instance(_, Moment::Restart)))
    }

    fn launch_options(&self) -> String {
        let Self {
            instances,
            transport,
            ..
        } = *self;
        let least = if self.shrinks { 1 } else { instances };
        // Silence is the only sign of a stopped process.
        let timeout = match self.fault {
            Fault::Instance(Signal::SIGSTOP, _) => 5,
            _ => 120,
        };
        format!(
            "--num-replicas 4 --num-instances {instances} --transport {transport} \
             --timeout {timeout} --max-restarts {} --min-instances {least}",
            self.faults()
        )
    }

    /// Starts the job through a script. After the last fault, that waits to be told the last step.
    fn start(&self, sandbox: &Sandbox, mut launcher: Command) -> Running {
        let script = format!(
            r#"if [ $POPDIST_RESTART_COUNT -ge {} ]; then
                until [ -s "$1" ]; do sleep 0.01; done
                read steps <"$1"
            fi
            exec "$0" {} ${{steps:+--max-steps $steps}}"#,
            self.faults(),
            self.job()
        );
        launcher.args(["--no-tags", "sh", "-c", &script, BINARY]);
        sandbox.spawn(launcher.arg(sandbox.path(LAST_STEP_FILE)))
    }

    fn run(&self) {
        let sandbox = Sandbox::new();
        let Outcome {
            result,
            saved,
            last_step,
        } = match self.fault {
            Fault::Instance(signal, moment) => self.lose_instance(&sandbox, signal, moment),
            Fault::KilledLauncher => self.lose_launcher(&sandbox),
            Fault::CutLink => self.lose_host(&sandbox),
        };
        assert_eq!(hash(&result), self.undisturbed_hash(last_step));
        assert!(
            count(&result, "resumed_from_step") >= saved,
            "step {saved} was saved: {result}"
        );
        sandbox.assert_each_step_once("run", last_step);
    }

    fn undisturbed_hash(&self, steps: u64) -> String {
        static HASHES: Mutex<BTreeMap<(usize, u64), String>> = Mutex::new(BTreeMap::new());
        let line = format!("--num-replicas 4 {} --max-steps {steps}", self.job());
        let mut hashes = HASHES.lock().unwrap();
        let known = hashes.entry((self.precision, steps));
        known
            .or_insert_with(|| hash(&Sandbox::new().result(&line)))
            .clone()
    }

    /// Waits for the trial's moment in the middle of training, and gives the step that is saved.
    fn mid_run(&self, sandbox: &Sandbox, job: &mut Running) -> u64 {
        sandbox.await_checkpoint(job, "run", self.step);
        std::thread::sleep(self.delay);
        sandbox.saved_step("run")
    }

    fn lose_instance(&self, sandbox: &Sandbox, signal: Signal, moment: Moment) -> Outcome {
        let mut job = self.start(sandbox, poprun(&self.launch_options()));
        let mut victim = instance(&mut job, self.victim, 0);
        let mut saved = 0;
        if moment != Moment::StartUp {
            saved = self.mid_run(sandbox, &mut job);
        }
        let mut stopped_writer = None;
        match moment {
            Moment::StartUp => std::thread::sleep(self.delay),
            // Within a step, every other instance is waiting for a stopped one in a collective.
            Moment::Collective => {
                kill(victim, Signal::SIGSTOP).unwrap();
                std::thread::sleep(self.delay);
            }
            Moment::CheckpointWrite => {
                let writer = instance(&mut job, 0, 0);
                watch(&mut job, || stop_in_a_write(sandbox, writer))
                    .unwrap_or_else(|| panic!("the job ended early:\n{}", job.stderr()));
                saved = sandbox.saved_step("run");
                stopped_writer = Some(writer).filter(|&writer| writer != victim);
            }
            Moment::Restart => {
                kill(victim, Signal::SIGKILL).unwrap();
                victim = instance(&mut job, self.victim / 2, 1);
                std::thread::sleep(self.delay);
            }
        }
        kill(victim, signal).unwrap();
        if let Some(writer) = stopped_writer {
            // The launcher may have ended it already.
            let _ = kill(writer, Signal::SIGCONT);
        }
        let last_step = set_last_step(sandbox);
        let result = job.finish().succeeds().result();
        assert_eq!(count(&result, "restarts"), self.faults(), "{result}");
        let left_out = if self.shrinks { self.faults() } else { 0 };
        assert_eq!(
            count(&result, "instances"),
            self.instances as u64 - left_out,
            "{result}"
        );
        Outcome {
            result,
            saved,
            last_step,
        }
    }

    fn lose_launcher(&self, sandbox: &Sandbox) -> Outcome {
        let mut job = sandbox.start(&format!("{} {}", self.launch_options(), self.job()));
        let saved = self.mid_run(sandbox, &mut job);
        job.signal(Signal::SIGKILL);
        job.child.wait().unwrap();
        let last_step = set_last_step(sandbox);
        // The old instances may not have gone yet.
        let layout = format!("--num-replicas 4 --num-instances {}", self.victim + 1);
        let line = format!("{layout} {} --max-steps {last_step} --resume", self.job());
        let result = sandbox.result(&line);
        job.finish().exits_with(-9);
        Outcome {
            result,
            saved,
            last_step,
        }
    }

    /// The host that is cut off still reaches the run folder, and may hold its lock.
    fn lose_host(&self, sandbox: &Sandbox) -> Outcome {
        let network = Network::new();
        // An instance may be found silent before its host is, which takes a second restart.
        let launcher = network.poprun(&format!(
            "--host a,b -n {} --num-replicas 4 --timeout 5 --max-restarts 2 --min-instances 1",
            self.instances
        ));
        fs::create_dir(sandbox.path("run")).unwrap();
        std::os::unix::fs::symlink(sandbox.path("run"), network.folder().join("run")).unwrap();
        let mut job = self.start(sandbox, launcher);
        let saved = self.mid_run(sandbox, &mut job);
        network.cut(["a", "b"][self.victim % 2]);
        let last_step = set_last_step(sandbox);
        // The launcher cannot wait for that host, which ends its own processes.
        wait_for("every host to clean up", || {
            job.processes().is_empty().then_some(())
        });
        let result = job.finish().succeeds().result();
        assert!(
            count(&result, "instances") < self.instances as u64,
            "{result}"
        );
        Outcome {
            result,
            saved,
            last_step,
        }
    }
}

#[track_caller]
fn instance(job: &mut Running, index: usize, restarts: usize) -> Pid {
    find_instance(job, index, restarts)
        .unwrap_or_else(|| panic!("the job ended early:\n{}", job.stderr()))
}

/// Picks a last step well beyond any that the struck job can have reached, and tells the restart.
fn set_last_step(sandbox: &Sandbox) -> u64 {
    let last_step = (sandbox.saved_step("run") + 30).next_multiple_of(USUAL_STEPS);
    fs::write(sandbox.path(LAST_STEP_FILE), format!("{last_step}\n")).unwrap();
    last_step
}

/// Leaves `writer` stopped if it has half written a checkpoint.
fn stop_in_a_write(sandbox: &Sandbox, writer: Pid) -> Option<()> {
    let checkpoints = sandbox.path("run/checkpoints");
    let is_writing = || {
        file_names(&checkpoints)
            .into_iter()
            .flat_map(|name| file_names(&checkpoints.join(name)))
            .any(|staged| staged.ends_with(".partial"))
    };
    is_writing().then_some(())?;
    kill(writer, Signal::SIGSTOP).unwrap();
    let is_stopped = |thread| stat_fields(thread).is_none_or(|fields| fields[0] == "T");
    wait_for("the writer to stop", || {
        threads_of(writer).all(is_stopped).then_some(())
    });
    if is_writing() {
        return Some(());
    }
    kill(writer, Signal::SIGCONT).unwrap();
    None
}

fn run_trials(seeds: Range<u64>) {
    let mut failed = Vec::new();
    for seed in seeds.clone() {
        let trial = Trial::new(seed);
        match std::panic::catch_unwind(|| trial.run()) {
            Ok(()) => println!("seed {seed} passed: {trial:?}"),
            Err(_) => {
                println!("seed {seed} FAILED: {trial:?}");
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "failed seeds: {failed:?}");
    println!("{0} of {0} trials passed", seeds.count());
}

#[test]
fn a_few_seeds() {
    run_trials(0..6);
}

#[test]
#[ignore = "needs root and sshd"]
fn many_seeds() {
    let seeds = std::env::var("POPRUN_CHAOS_SEEDS").unwrap_or("0..300".into());
    let (first, end) = seeds.split_once("..").expect("a range such as 0..300");
    run_trials(first.parse().unwrap()..end.parse().unwrap());
}
