//! Runs the binary in a folder of its own, and watches its run folders.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde_json::Value;

use crate::common::{Finished, Run, Running, poprun};

/// A run of 90 short steps an epoch, with small checkpoints.
pub const SMALL: &str = "train --json --model cnn --batch-size 4";
const PATIENCE: Duration = Duration::from_secs(240);

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/train/fixtures")
        .join(name)
}

#[derive(Debug)]
pub struct Start {
    pub step: u64,
    pub restarts: u64,
    pub instances: usize,
    time: f64,
}

/// The working folder of a test's jobs.
pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn spawn(&self, command: &mut Command) -> Running {
        command.current_dir(&self.0).start()
    }

    pub fn start(&self, line: &str) -> Running {
        self.spawn(&mut poprun(line))
    }

    pub fn run(&self, line: &str) -> Finished {
        self.start(line).finish()
    }

    /// The result of a job that must succeed.
    #[track_caller]
    pub fn result(&self, line: &str) -> Value {
        self.run(line).succeeds().result()
    }

    /// Waits for a checkpoint of `step` or later, and gives its step.
    #[track_caller]
    pub fn await_checkpoint(&self, job: &mut Running, run: &str, step: u64) -> u64 {
        let probe = || Some(self.saved_step(run)).filter(|&saved| saved >= step);
        let saved = watch(job, probe).or_else(probe);
        saved.unwrap_or_else(|| panic!("the job ended early:\n{}", job.stderr()))
    }

    /// The steps of the checkpoints in the run folder `run`, oldest first.
    pub fn checkpoints(&self, run: &str) -> Vec<u64> {
        let names = file_names(&self.path(run).join("checkpoints"));
        let step = |name: &String| {
            name.strip_prefix("step-")?
                .strip_suffix(".safetensors")?
                .parse()
                .ok()
        };
        names.iter().filter_map(step).collect()
    }

    pub fn checkpoint_path(&self, run: &str, step: u64) -> PathBuf {
        self.path(&format!("{run}/checkpoints/step-{step:09}.safetensors"))
    }

    /// The step of the newest checkpoint, or 0.
    pub fn saved_step(&self, run: &str) -> u64 {
        self.checkpoints(run).pop().unwrap_or(0)
    }

    /// The name and the bytes of each file that a user sees in the run folder `run`.
    pub fn contents(&self, run: &str) -> Vec<(String, Vec<u8>)> {
        let files_in = |folder: PathBuf| {
            let names = file_names(&folder).into_iter();
            names.filter_map(move |name| Some((name.clone(), fs::read(folder.join(name)).ok()?)))
        };
        let folders = [self.path(run), self.path(run).join("checkpoints")];
        folders.into_iter().flat_map(files_in).collect()
    }

    /// One field of each line of `metrics.jsonl`.
    pub fn metric(&self, run: &str, field: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap();
        text.lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()[field].take())
            .collect()
    }

    /// The first step of each start or generation, in a run that may still go on.
    pub fn starts(&self, run: &str) -> Vec<Start> {
        let text = fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap_or_default();
        let start = |line: &str| {
            let line: Value = serde_json::from_str(line).ok()?;
            Some(Start {
                step: line["step"].as_u64()?,
                restarts: line["start"]["restarts"].as_u64()?,
                instances: line["start"]["instances"].as_u64()? as usize,
                time: line["time"].as_f64()?,
            })
        };
        let marked = text.lines().filter(|line| line.contains("\"start\""));
        marked.filter_map(start).collect()
    }

    /// Waits until the job takes steps on `instances`.
    #[track_caller]
    pub fn await_layout(&self, job: &mut Running, instances: usize) -> Start {
        self.await_start(job, |start| start.instances == instances)
    }

    /// Does something, and waits until a later generation takes steps on `instances`.
    #[track_caller]
    pub fn after<T>(
        &self,
        job: &mut Running,
        instances: usize,
        action: impl FnOnce(&Running) -> T,
    ) -> (T, Start) {
        let before = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let result = action(job);
        (
            result,
            self.await_start(job, |it| it.instances == instances && it.time > before),
        )
    }

    #[track_caller]
    fn await_start(&self, job: &mut Running, is_it: impl Fn(&Start) -> bool) -> Start {
        let latest = || {
            // Reading a long log takes time from the job.
            std::thread::sleep(Duration::from_millis(20));
            self.starts("run").pop().filter(&is_it)
        };
        watch(job, latest).unwrap_or_else(|| panic!("the job ended early:\n{}", job.stderr()))
    }

    /// Stops a job with no last step, and checks that its run ends as an undisturbed one does.
    /// `finish` runs the same training up to a step, and returns its hash.
    #[track_caller]
    pub fn assert_ends_as_quiet_run(&self, job: Running, finish: impl Fn(&Self, u64) -> String) {
        job.signal(Signal::SIGTERM);
        job.finish().exits_with(143);
        let last_step = self.saved_step("run") + 3;
        assert_eq!(finish(self, last_step), finish(&Self::new(), last_step));
        self.assert_each_step_once("run", last_step);
    }

    #[track_caller]
    pub fn assert_each_step_once(&self, run: &str, steps: u64) {
        assert_eq!(self.metric(run, "step"), (1..=steps).collect::<Vec<_>>());
    }
}

/// The sorted names in `folder`, if it exists.
pub fn file_names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries
        .map(|entry| entry.file_name().to_string_lossy().into())
        .collect();
    names.sort();
    names
}

/// Polls `probe` for as long as the job runs, often enough to catch a moment within a step.
pub fn watch<T>(job: &mut Running, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    while job.child.try_wait().unwrap().is_none() {
        if let Some(found) = probe() {
            return Some(found);
        }
        assert!(
            started.elapsed() < PATIENCE,
            "the job hangs:\n{}",
            job.stderr()
        );
        std::thread::sleep(Duration::from_micros(500));
    }
    None
}

/// The process of instance `index` after `restarts` restarts, unless the job ends first.
pub fn find_instance(job: &mut Running, index: usize, restarts: usize) -> Option<Pid> {
    let variables = [
        format!("POPDIST_INSTANCE_INDEX={index}"),
        format!("POPDIST_RESTART_COUNT={restarts}"),
    ];
    loop {
        let found = job
            .processes_with(&[&variables[0], &variables[1]])
            .first()
            .copied();
        if found.is_some() || job.child.try_wait().unwrap().is_some() {
            return found;
        }
        std::thread::sleep(Duration::from_micros(500));
    }
}

#[track_caller]
pub fn hash(result: &Value) -> String {
    result["weights_sha256"].as_str().expect("a hash").into()
}

#[track_caller]
pub fn count(result: &Value, key: &str) -> u64 {
    result[key].as_u64().expect(key)
}
