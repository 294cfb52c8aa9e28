//! Helpers for tests that run the real binary.

// Each test binary uses a part of this module.
#![allow(dead_code)]

use std::ffi::OsStr;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::sys::socket::sockopt::ReuseAddr;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, setsockopt, socket};
use nix::unistd::Pid;

pub const BINARY: &str = env!("CARGO_BIN_EXE_poprun-rs");

/// Generous, since tests share the machine. Nothing that works takes this long.
const PATIENCE: Duration = Duration::from_secs(120);
/// Every process of a job inherits this, which is how they are found.
const MARK: &str = "POPRUN_TEST_JOB";

/// The binary with the words of `line`, which are split at spaces. Add paths with `.arg`.
pub fn poprun(line: &str) -> Command {
    command(BINARY, line)
}

/// Any program, with no input, captured output, and no variable that would change a job.
pub fn command(program: impl AsRef<OsStr>, line: &str) -> Command {
    let mut command = Command::new(program);
    command.args(line.split_whitespace());
    for name in [
        "OMP_NUM_THREADS",
        "PYTHONUNBUFFERED",
        "RANK",
        "SLURM_PROCID",
        "JOB_COMPLETION_INDEX",
    ] {
        command.env_remove(name);
    }
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

pub trait Run {
    /// Starts it in a process group of its own.
    fn start(&mut self) -> Running;

    fn run(&mut self) -> Finished {
        self.start().finish()
    }
}

impl Run for Command {
    fn start(&mut self) -> Running {
        static JOBS: AtomicU32 = AtomicU32::new(0);
        let mark = format!(
            "{}-{}",
            std::process::id(),
            JOBS.fetch_add(1, Ordering::Relaxed)
        );
        // SAFETY: the closure only calls `signal`, which a forked child may do.
        unsafe { self.pre_exec(heed_terminal_signals) };
        let mut child = self
            .env(MARK, &mark)
            .process_group(0)
            .spawn()
            .expect("the program starts");
        let (stdout, stderr) = (
            Capture::of(child.stdout.take()),
            Capture::of(child.stderr.take()),
        );
        Running {
            child,
            stdout,
            stderr,
            mark: format!("{MARK}={mark}"),
        }
    }
}

/// Tests that run under `nohup` or in a script's background would pass on that these are ignored.
fn heed_terminal_signals() -> std::io::Result<()> {
    for ignored in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT] {
        // SAFETY: the default action runs no code of ours.
        unsafe { signal(ignored, SigHandler::SigDfl) }?;
    }
    Ok(())
}

/// Polls until `check` gives a value, and panics with `what` if it never does.
#[track_caller]
pub fn wait_for<T>(what: &str, check: impl FnMut() -> Option<T>) -> T {
    poll(check).unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

fn poll<T>(mut check: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        if let Some(value) = check() {
            return Some(value);
        }
        std::thread::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(50)),
        );
    }
    None
}

/// A port below those that the system and the launcher pick from, which no other test gets.
pub fn free_port() -> u16 {
    static HANDED_OUT: AtomicU32 = AtomicU32::new(0);
    loop {
        let turn = HANDED_OUT.fetch_add(1, Ordering::Relaxed);
        let port = 10_000 + ((std::process::id() % 250 * 32 + turn) % 9000) as u16;
        // It must not listen: a child that another thread is starting holds a copy for a while.
        let probe = socket(
            AddressFamily::Inet,
            SockType::Stream,
            SockFlag::SOCK_CLOEXEC,
            None,
        )
        .unwrap();
        setsockopt(&probe, ReuseAddr, &true).unwrap();
        if bind(probe.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, port)).is_ok() {
            return port;
        }
    }
}

pub fn all_processes() -> impl Iterator<Item = Pid> {
    ids_in(std::fs::read_dir("/proc").expect("/proc is mounted"))
}

/// The ids of a process's threads, or none if it has gone.
pub fn threads_of(pid: Pid) -> impl Iterator<Item = Pid> {
    std::fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flat_map(ids_in)
}

fn ids_in(folder: std::fs::ReadDir) -> impl Iterator<Item = Pid> {
    let entries = folder.flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw))
}

/// A process in the middle of `exec` shows no environment, so this waits for that to end.
fn environment_of(pid: Pid) -> Vec<u8> {
    for _ in 0..500 {
        match std::fs::read(format!("/proc/{pid}/environ")) {
            Ok(environment) if environment.is_empty() => {}
            outcome => return outcome.unwrap_or_default(),
        }
        let Some(stat) = stat_fields(pid) else { break };
        let is_busy = matches!(stat[0].as_str(), "R" | "D");
        let field = |index: usize| stat[index].parse::<u64>().unwrap_or(0);
        let [memory, start, end] = [20, 47, 48].map(field);
        // Zombies and kernel threads have no memory, and a process may be started with no variable.
        if memory == 0 || (start == end && !is_busy) {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Vec::new()
}

/// The fields of `/proc/PID/stat` that follow the name.
pub fn stat_fields(pid: Pid) -> Option<Vec<String>> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let (_, fields) = stat.rsplit_once(") ")?;
    Some(fields.split(' ').map(String::from).collect())
}

/// A running job. Dropping it kills whatever is left of it.
pub struct Running {
    pub child: Child,
    stdout: Capture,
    stderr: Capture,
    mark: String,
}

impl Running {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).expect("the launcher is there");
    }

    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits until `text` has been printed `times` times, on either stream.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str, times: usize) {
        let is_there =
            || ((self.stdout() + &self.stderr()).matches(text).count() >= times).then_some(());
        assert!(
            poll(is_there).is_some(),
            "no {times} × {text:?} in:\n{}{}",
            self.stdout(),
            self.stderr()
        );
    }

    /// Every live process of the job, wherever it has been reparented to.
    pub fn processes(&self) -> Vec<Pid> {
        self.processes_with(&[])
    }

    /// Those whose environment has each `NAME=VALUE` of `variables`, oldest first.
    pub fn processes_with(&self, variables: &[&str]) -> Vec<Pid> {
        let matches = |pid: &Pid| {
            let environment = environment_of(*pid);
            let has = |variable: &str| {
                environment
                    .split(|&byte| byte == 0)
                    .any(|entry| entry == variable.as_bytes())
            };
            has(&self.mark) && variables.iter().copied().all(has)
        };
        let mut pids: Vec<Pid> = all_processes().filter(matches).collect();
        // Pids wrap around.
        pids.sort_by_key(|pid| (pid.as_raw() < self.pid().as_raw(), *pid));
        pids
    }

    /// Waits for instance `index` of the start that follows `restarts` restarts.
    #[track_caller]
    pub fn instance(&self, index: usize, restarts: usize) -> Pid {
        let variables = [
            format!("POPDIST_INSTANCE_INDEX={index}"),
            format!("POPDIST_RESTART_COUNT={restarts}"),
        ];
        wait_for(&variables.join(" "), || {
            self.processes_with(&[&variables[0], &variables[1]])
                .first()
                .copied()
        })
    }

    /// Waits for the launcher to exit, and checks that no process of the job outlives it.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let Some(status) = poll(|| self.child.try_wait().expect("it is our child")) else {
            panic!("the job did not end:\n{}{}", self.stdout(), self.stderr());
        };
        // Only a launcher that was killed may leave the cleaning up to its agents.
        if status.signal().is_some() {
            poll(|| self.processes().is_empty().then_some(()));
        }
        assert_eq!(
            self.processes(),
            [],
            "processes outlived the job:\n{}",
            self.stderr()
        );
        let raw_stdout = self.stdout.finish();
        Finished {
            status: status
                .code()
                .unwrap_or_else(|| -status.signal().expect("it has no code")),
            stdout: String::from_utf8_lossy(&raw_stdout).into(),
            stderr: String::from_utf8_lossy(&self.stderr.finish()).into(),
            raw_stdout,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        for pid in self.processes() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Default)]
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Capture {
    fn of(pipe: Option<impl Read + Send + 'static>) -> Self {
        let Some(mut pipe) = pipe else {
            return Self::default();
        };
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let filled = Arc::clone(&bytes);
        let reader = std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                filled.lock().unwrap().extend_from_slice(&buffer[..count]);
            }
        });
        Self {
            bytes,
            reader: Some(reader),
        }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into()
    }

    fn finish(&mut self) -> Vec<u8> {
        if let Some(reader) = self.reader.take() {
            reader.join().unwrap();
        }
        std::mem::take(&mut self.bytes.lock().unwrap())
    }
}

pub struct Finished {
    /// The exit status, or minus the signal that killed the launcher.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    pub raw_stdout: Vec<u8>,
}

impl Finished {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits_with(0)
    }

    #[track_caller]
    pub fn exits_with(self, status: i32) -> Self {
        assert_eq!(
            self.status, status,
            "the exit status, after:\n{}",
            self.stderr
        );
        self
    }

    /// Checks that it failed, and said `message` exactly once.
    #[track_caller]
    pub fn fails_once_with(self, message: &str) -> Self {
        assert_ne!(self.status, 0, "it succeeded:\n{}", self.stderr);
        assert_eq!(
            self.stderr.matches(message).count(),
            1,
            "how often {message:?} is in:\n{}",
            self.stderr
        );
        self
    }

    /// Checks that standard error has `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text),
            "no {text:?} in:\n{}",
            self.stderr
        );
        self
    }

    /// The last line of a job that ran with `--json`.
    #[track_caller]
    pub fn result(&self) -> serde_json::Value {
        let line = self.stdout.lines().last().unwrap_or_default();
        serde_json::from_str(line)
            .unwrap_or_else(|error| panic!("{line:?} is not JSON ({error}):\n{}", self.stderr))
    }

    /// The lines of standard output, sorted, since instances print in any order.
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}
