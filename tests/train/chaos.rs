//! Seeded faults in real processes. Each trial must end with the undisturbed run's weights, carry on
//! from no earlier than the last checkpoint before the fault, and leave no process.
//!
//! A trial runs once. Its job has no last step, so however late the test gets its turn, the job
//! cannot finish first. Once it has recovered, a signal stops it and another job finishes the run.
//!
//! `POPRUN_CHAOS_SEEDS=17..18 cargo test --test train chaos::many -- --ignored --nocapture` repeats one.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sha2::{Digest, Sha256};

use crate::common::{Running, free_port, stat_fields, threads_of, wait_for};
use crate::harness::{SMALL, Sandbox, count, file_names, find_instance, hash, watch};
use crate::network::Network;

/// Where a job ends, unless it had come close to that when the fault struck.
const USUAL_STEPS: u64 = 150;
const PRECISIONS: [&str; 2] = ["--precision f32", "--precision f16 --stochastic-rounding"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    StartUp,
    Collective,
    CheckpointWrite,
    /// A second fault follows a first, while the job heals.
    Healing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Instance(Signal, Moment),
    KilledLauncher,
    /// Nodes arrive, leave and are killed, none waiting for the move before to be over.
    Churn,
    CutLink,
}

/// Seeds take these in turn. Only the last needs root.
const FAULTS: [Fault; 11] = [
    Fault::Instance(Signal::SIGKILL, Moment::StartUp),
    Fault::Instance(Signal::SIGKILL, Moment::Collective),
    Fault::Instance(Signal::SIGKILL, Moment::CheckpointWrite),
    Fault::Instance(Signal::SIGKILL, Moment::Healing),
    Fault::KilledLauncher,
    Fault::Instance(Signal::SIGSTOP, Moment::Collective),
    Fault::Instance(Signal::SIGSTOP, Moment::StartUp),
    Fault::Instance(Signal::SIGSTOP, Moment::CheckpointWrite),
    Fault::Instance(Signal::SIGSTOP, Moment::Healing),
    Fault::Churn,
    Fault::CutLink,
];

#[derive(Debug)]
struct Trial {
    fault: Fault,
    precision: usize,
    transport: &'static str,
    instances: usize,
    /// Whether what failed is left out.
    shrinks: bool,
    victim: usize,
    /// The fault waits for this step's checkpoint, and then for the delay.
    step: u64,
    delay: Duration,
    random: [usize; 32],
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
            random,
        }
    }

    /// A job that goes on for ever, unless `--max-steps` is added.
    fn job(&self) -> String {
        let precision = PRECISIONS[self.precision];
        format!("{SMALL} {precision} --epochs 1000000 --checkpoint-every 10 --output run")
    }

    /// How many instances a fault takes.
    fn faults(&self) -> usize {
        1 + usize::from(matches!(self.fault, Fault::Instance(_, Moment::Healing)))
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

    fn run(&self) {
        let sandbox = Sandbox::new();
        let job = match self.fault {
            Fault::Instance(signal, moment) => self.lose_instance(&sandbox, signal, moment),
            Fault::KilledLauncher => self.lose_launcher(&sandbox),
            Fault::Churn => self.churn(&sandbox),
            Fault::CutLink => self.lose_host(&sandbox),
        };
        let saved = sandbox.saved_step("run");
        let last_step = (saved + 30).next_multiple_of(USUAL_STEPS);
        // The instances of a killed launcher may not have gone yet.
        let layout = format!("--num-replicas 4 --num-instances {}", self.victim + 1);
        let line = format!("{layout} {} --max-steps {last_step} --resume", self.job());
        let result = sandbox.result(&line);
        if let Some(job) = job {
            job.finish().exits_with(-9);
        }
        assert_eq!(hash(&result), self.undisturbed_hash(last_step));
        assert!(count(&result, "resumed_from_step") >= saved, "{result}");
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

    fn lose_instance(&self, sandbox: &Sandbox, signal: Signal, moment: Moment) -> Option<Running> {
        let mut job = sandbox.start(&format!("{} {}", self.launch_options(), self.job()));
        let mut victims = vec![instance(&mut job, self.victim, 0)];
        let (mut saved, mut survivors) = (0, Vec::new());
        if moment != Moment::StartUp {
            saved = self.mid_run(sandbox, &mut job);
            survivors.extend((0..self.instances).map(|index| instance(&mut job, index, 0)));
        }
        let mut stopped_writer = None;
        match moment {
            Moment::StartUp => {}
            // Within a step, every other instance is waiting for a stopped one in a collective.
            Moment::Collective => kill(victims[0], Signal::SIGSTOP).unwrap(),
            Moment::CheckpointWrite => {
                watch(&mut job, || stop_in_a_write(sandbox, survivors[0]))
                    .unwrap_or_else(|| panic!("the job ended early:\n{}", job.stderr()));
                saved = sandbox.saved_step("run");
                stopped_writer = Some(survivors[0]).filter(|&writer| writer != victims[0]);
            }
            Moment::Healing => {
                kill(victims[0], Signal::SIGKILL).unwrap();
                victims.push(match self.shrinks || self.victim == 0 {
                    true => survivors[(self.victim + 1) % self.instances],
                    false => instance(&mut job, self.victim, 1),
                });
            }
        }
        std::thread::sleep(self.delay);
        kill(*victims.last().unwrap(), signal).unwrap();
        if let Some(writer) = stopped_writer {
            kill(writer, Signal::SIGCONT).unwrap();
        }
        wait_for("the victims to be gone", || {
            let processes = job.processes();
            (!victims.iter().any(|it| processes.contains(it))).then_some(())
        });
        let left_out = if self.shrinks { self.faults() } else { 0 };
        await_recovery(sandbox, &mut job, saved, |it| {
            it == self.instances - left_out
        });
        survivors.retain(|it| !victims.contains(it));
        let processes = job.processes();
        let have_stayed = survivors.iter().all(|it| processes.contains(it));
        assert!(have_stayed, "a survivor was ended:\n{}", job.stderr());
        job.signal(Signal::SIGTERM);
        job.finish().exits_with(143);
        None
    }

    fn lose_launcher(&self, sandbox: &Sandbox) -> Option<Running> {
        let mut job = sandbox.start(&format!("{} {}", self.launch_options(), self.job()));
        self.mid_run(sandbox, &mut job);
        job.signal(Signal::SIGKILL);
        job.child.wait().unwrap();
        Some(job)
    }

    fn churn(&self, sandbox: &Sandbox) -> Option<Running> {
        let line = format!(
            "--nnodes 1:3 --rdzv-endpoint localhost:{} --rdzv-conf last_call_timeout=0 --nproc-per-node {} \
             --num-replicas 4 --transport {} --encrypt on --balance --timeout 120 --max-restarts 20 {}",
            free_port(),
            self.instances - 2,
            self.transport.replace("shm", "auto"),
            self.job()
        );
        let mut job = sandbox.start(&line);
        let saved = self.mid_run(sandbox, &mut job);
        let (founder, mut nodes, mut gone) = (instance(&mut job, 0, 0), Vec::new(), Vec::new());
        for &[choice, delay] in self.random[8..].as_chunks().0 {
            if nodes.is_empty() || (choice % 2 == 0 && nodes.len() < 3) {
                nodes.push(sandbox.start(&line));
            } else {
                let node = nodes.swap_remove(choice % nodes.len());
                node.signal([Signal::SIGTERM, Signal::SIGKILL][choice / 8 % 2]);
                gone.push(node);
            }
            std::thread::sleep(Duration::from_millis(delay as u64));
        }
        gone.into_iter().for_each(|node| drop(node.finish()));
        let instances = 4.min((nodes.len() + 1).min(3) * (self.instances - 2));
        sandbox.await_checkpoint(&mut job, "run", sandbox.saved_step("run") + 30);
        sandbox.await_layout(&mut job, instances);
        assert!(sandbox.starts("run")[1..].iter().all(|it| it.step > saved));
        assert!(job.processes().contains(&founder), "{}", job.stderr());
        job.signal(Signal::SIGTERM);
        job.finish().exits_with(143);
        nodes.into_iter().for_each(|node| drop(node.finish()));
        None
    }

    /// The host that is cut off still reaches the run folder, and may hold its lock.
    fn lose_host(&self, sandbox: &Sandbox) -> Option<Running> {
        let network = Network::new();
        // An instance may be found silent before its host is, which takes a second restart.
        let mut launcher = network.poprun(&format!(
            "--host a,b -n {} --num-replicas 4 --timeout 5 --max-restarts 2 --min-instances 1 {}",
            self.instances,
            self.job()
        ));
        fs::create_dir(sandbox.path("run")).unwrap();
        std::os::unix::fs::symlink(sandbox.path("run"), network.folder().join("run")).unwrap();
        let mut job = sandbox.spawn(&mut launcher);
        let saved = self.mid_run(sandbox, &mut job);
        let host = ["a", "b"][self.victim % 2];
        network.cut(host);
        await_recovery(sandbox, &mut job, saved, |it| it < self.instances);
        if self.shrinks {
            network.mend(host);
            await_recovery(sandbox, &mut job, saved, |it| it == self.instances);
        }
        job.signal(Signal::SIGTERM);
        // The launcher cannot wait for that host, which ends its own processes.
        wait_for("every host to clean up", || {
            job.processes().is_empty().then_some(())
        });
        job.finish().exits_with(143);
        None
    }
}

#[track_caller]
fn instance(job: &mut Running, index: usize, restarts: usize) -> Pid {
    find_instance(job, index, restarts)
        .unwrap_or_else(|| panic!("the job ended early:\n{}", job.stderr()))
}

/// Waits until the job trains again on an expected number of instances, and has kept step `saved`.
fn await_recovery(
    sandbox: &Sandbox,
    job: &mut Running,
    saved: u64,
    expected: impl Fn(usize) -> bool,
) {
    sandbox.await_checkpoint(job, "run", sandbox.saved_step("run") + 30);
    let starts = watch(job, || {
        let starts = sandbox.starts("run");
        let last = starts.last()?;
        (last.restarts > 0 && expected(last.instances)).then_some(starts)
    });
    let starts = starts.unwrap_or_else(|| panic!("the job ended early:\n{}", job.stderr()));
    let mut later = starts.iter().filter(|start| start.restarts > 0);
    assert!(later.all(|start| start.step > saved), "{starts:?}");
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
