//! Seeded faults in real processes. Each trial must end with the undisturbed run's weights, resume
//! from no earlier than the last checkpoint before the fault, and leave no process.
//!
//! `POPRUN_CHAOS_SEEDS=17..18 cargo test --test train chaos::many -- --ignored --nocapture` repeats one.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sha2::{Digest, Sha256};

use crate::common::{Run, Running, wait_for};
use crate::harness::{SMALL, Sandbox, count, file_names, find_instance, hash, watch};
use crate::network::Network;

const STEPS: u64 = 150;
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

    fn job(&self) -> String {
        let precision = PRECISIONS[self.precision];
        format!("{SMALL} {precision} --max-steps {STEPS} --checkpoint-every 10 --output run")
    }

    fn launch(&self) -> String {
        let Self {
            instances,
            transport,
            ..
        } = *self;
        let least = if self.shrinks { 1 } else { instances };
        // Silence is the only sign of a stopped process. On a busy machine a short timeout also
        // ends healthy instances, which the spare restarts absorb.
        let timeout = if matches!(self.fault, Fault::Instance(Signal::SIGSTOP, _)) {
            2
        } else {
            120
        };
        format!(
            "--num-replicas 4 --num-instances {instances} --transport {transport} --timeout {timeout} --max-restarts 8 --min-instances {least}"
        )
    }

    /// Gives `None` if the job ended before the fault could strike.
    fn run(&self) -> Option<()> {
        let sandbox = Sandbox::new();
        let (result, saved) = match self.fault {
            Fault::Instance(signal, moment) => self.lose_instance(&sandbox, signal, moment)?,
            Fault::KilledLauncher => self.lose_launcher(&sandbox)?,
            Fault::CutLink => self.lose_link(&sandbox)?,
        };
        assert_eq!(hash(&result), self.undisturbed_hash());
        assert!(
            count(&result, "resumed_from_step") >= saved,
            "step {saved} was saved: {result}"
        );
        sandbox.assert_each_step_once("run", STEPS);
        Some(())
    }

    fn undisturbed_hash(&self) -> &str {
        static HASHES: [OnceLock<String>; 2] = [const { OnceLock::new() }; 2];
        HASHES[self.precision].get_or_init(|| {
            hash(&Sandbox::new().result(&format!("--num-replicas 4 {}", self.job())))
        })
    }

    /// Waits for the trial's moment in the middle of training, and gives the step that is saved.
    fn mid_run(&self, sandbox: &Sandbox, job: &mut Running) -> u64 {
        sandbox.await_checkpoint(job, "run", self.step);
        std::thread::sleep(self.delay);
        sandbox.saved_step("run")
    }

    fn lose_instance(
        &self,
        sandbox: &Sandbox,
        signal: Signal,
        moment: Moment,
    ) -> Option<(serde_json::Value, u64)> {
        let mut job = sandbox.start(&format!("{} {}", self.launch(), self.job()));
        let mut victim = find_instance(&mut job, self.victim, 0)?;
        let mut saved = 0;
        if moment != Moment::StartUp {
            saved = self.mid_run(sandbox, &mut job);
        }
        match moment {
            Moment::StartUp => std::thread::sleep(self.delay),
            // Within a step, every other instance is waiting for a stopped one in a collective.
            Moment::Collective => {
                kill(victim, Signal::SIGSTOP).ok()?;
                std::thread::sleep(self.delay);
            }
            Moment::CheckpointWrite => {
                let writer = find_instance(&mut job, 0, 0)?;
                watch(&mut job, || stop_in_a_write(sandbox, writer))?;
                saved = sandbox.saved_step("run");
                if writer != victim {
                    kill(victim, signal).ok()?;
                    let _ = kill(writer, Signal::SIGCONT);
                }
            }
            Moment::Restart => {
                kill(victim, Signal::SIGKILL).ok()?;
                victim = find_instance(&mut job, self.victim / 2, 1)?;
                std::thread::sleep(self.delay);
            }
        }
        let _ = kill(victim, signal);
        let result = job.finish().succeeds().result();
        let restarts = count(&result, "restarts");
        if self.shrinks && restarts > 0 {
            assert!(
                count(&result, "instances") < self.instances as u64,
                "{result}"
            );
        }
        (restarts > u64::from(moment == Moment::Restart)).then_some((result, saved))
    }

    fn lose_launcher(&self, sandbox: &Sandbox) -> Option<(serde_json::Value, u64)> {
        let mut job = sandbox.start(&format!("{} {}", self.launch(), self.job()));
        let saved = self.mid_run(sandbox, &mut job);
        job.child.try_wait().unwrap().is_none().then_some(())?;
        job.signal(Signal::SIGKILL);
        // The old instances may not have gone yet.
        let layout = format!("--num-replicas 4 --num-instances {}", self.victim + 1);
        let result = sandbox.result(&format!("{layout} {} --resume", self.job()));
        (job.finish().status < 0).then_some((result, saved))
    }

    /// The host that is cut off still reaches the run folder, and may hold its lock.
    fn lose_link(&self, sandbox: &Sandbox) -> Option<(serde_json::Value, u64)> {
        let network = Network::new();
        let launch = format!(
            "--host a,b -n {} --num-replicas 4 --timeout 4",
            self.instances
        );
        let launch = format!("{launch} --max-restarts 8 --min-instances 1");
        std::fs::create_dir(sandbox.path("run")).unwrap();
        std::os::unix::fs::symlink(sandbox.path("run"), network.folder().join("run")).unwrap();
        let mut job = network.poprun(&format!("{launch} {}", self.job())).start();
        let saved = self.mid_run(sandbox, &mut job);
        network.cut(["a", "b"][self.victim % 2]);
        // The launcher cannot wait for that host, which ends its own processes.
        wait_for("every host to clean up", || {
            job.processes().is_empty().then_some(())
        });
        let result = job.finish().succeeds().result();
        (count(&result, "restarts") > 0).then_some(())?;
        assert!(
            count(&result, "instances") < self.instances as u64,
            "{result}"
        );
        Some((result, saved))
    }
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
    kill(writer, Signal::SIGSTOP).ok()?;
    std::thread::sleep(Duration::from_millis(5));
    if is_writing() {
        return Some(());
    }
    let _ = kill(writer, Signal::SIGCONT);
    None
}

fn run_trials(seeds: Range<u64>) {
    let mut failed = Vec::new();
    for seed in seeds.clone() {
        let trial = Trial::new(seed);
        let outcome = std::panic::catch_unwind(|| {
            (1..=20)
                .find(|_| trial.run().is_some())
                .expect("the job always ended before the fault")
        });
        match outcome {
            Ok(tries) => println!("seed {seed} passed (struck on try {tries}): {trial:?}"),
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
