//! What only real processes can show. Each is this test binary again, running `instance`.

use std::{
    io::{BufRead, BufReader, Read},
    process::{Child, ChildStdout, Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::{
        resource::{Resource, setrlimit},
        signal::{Signal, kill},
    },
    unistd::Pid,
};
use popdist::{Communicator, Config, Reduction, Transport};

use crate::support::*;

const ROLE: &str = "POPDIST_TEST_ROLE";

#[test]
#[ignore = "the body of the processes that other tests start"]
fn instance() {
    let Ok(role) = std::env::var(ROLE) else {
        return;
    };
    setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap();
    let communicator = popdist::init().unwrap();
    if let Err(error) = play(&role, &communicator) {
        communicator.report_error(&error.to_string());
        std::process::exit(1);
    }
    // Not dropping the communicator is no death.
    std::process::exit(0);
}

fn play(role: &str, communicator: &Communicator) -> popdist::Result<()> {
    let sum = |length| {
        let mut ones = vec![1; length];
        communicator.all_reduce(&mut ones, Reduction::Sum)?;
        assert!(ones.iter().all(|&sum| sum as usize == communicator.size()));
        popdist::Result::Ok(())
    };
    match role {
        "sum" => sum(1).and_then(|()| sum(10_000)),
        "loop" => {
            sum(1).and_then(|()| sum(100_000))?;
            fork_a_bystander(communicator);
            println!("\nlooping");
            loop {
                sum(1).and_then(|()| sum(100_000))?;
            }
        }
        "bad input" => {
            communicator.report_bad_input("no such file");
            std::process::exit(2)
        }
        "no shared memory" => {
            setrlimit(Resource::RLIMIT_FSIZE, 4096, 4096).unwrap();
            sum(100_000).map(|()| eprintln!("{}", communicator.transport_name()))
        }
        _ => crate::resources::play(role, communicator),
    }
}

/// A child that never executes anything, and lives until the test closes its standard input.
fn fork_a_bystander(communicator: &Communicator) {
    // SAFETY: the child calls only the allocator, which glibc makes safe, and system calls.
    unsafe {
        if libc::fork() == 0 {
            assert!(communicator.barrier().is_err());
            libc::close(1);
            libc::close(2);
            libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    }
}

pub struct Process {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Process {
    fn await_line(&mut self, wanted: &str) {
        let mut lines = self.stdout.by_ref().lines();
        assert!(lines.any(|line| line.unwrap() == wanted));
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// The exit status and standard error.
    pub fn finish(&mut self) -> (Option<i32>, String) {
        let mut errors = String::new();
        self.child
            .stderr
            .take()
            .unwrap()
            .read_to_string(&mut errors)
            .unwrap();
        (self.child.wait().unwrap().code(), errors)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn command(config: &Config, role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["processes::instance", "--exact", "--ignored", "--nocapture"]);
    command.envs(config.variables()).env(ROLE, role);
    command
}

pub fn start(configs: &[Config], role: &str) -> Vec<Process> {
    let spawn = |config| {
        let mut command = command(config, role);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Process { child, stdout }
    };
    // Instance 0 comes last, so the others have to wait for it.
    let mut processes: Vec<_> = configs.iter().rev().map(spawn).collect();
    processes.reverse();
    processes
}

fn looping(configs: &[Config]) -> Vec<Process> {
    let mut processes = start(configs, "loop");
    processes.iter_mut().for_each(|p| p.await_line("looping"));
    processes
}

fn assert_all_fail_with(processes: &mut [Process], text: &str) {
    for (status, errors) in processes.iter_mut().map(Process::finish) {
        assert!(
            status == Some(1) && errors.contains(text),
            "{status:?}: {errors}"
        );
    }
}

#[test]
fn every_survivor_names_a_killed_instance_whose_child_lives_on() {
    for (transport, victim) in TRANSPORTS.into_iter().flat_map(|t| [(t, 0), (t, 3)]) {
        let mut processes = looping(&configs(5, 5, transport));
        let killed = processes.remove(victim);
        killed.signal(Signal::SIGKILL);
        // Had only a timeout noticed, the error would call the instance silent.
        assert_all_fail_with(&mut processes, &format!("instance {victim} died"));
    }
}

#[test]
fn a_stopped_instance_is_named_but_a_stopped_job_carries_on() {
    let stop = |victim| {
        let mut configs = configs(3, 3, Transport::Auto);
        configs
            .iter_mut()
            .for_each(|c| c.timeout = Duration::from_secs(5));
        let mut processes = looping(&configs);
        processes.iter().for_each(|p| p.signal(Signal::SIGSTOP));
        // The pause has to outlast the timeout by the clock. A longer one does no harm.
        std::thread::sleep(Duration::from_millis(5500));
        let _stopped = processes.remove(victim);
        let since = Instant::now();
        processes.iter().for_each(|p| p.signal(Signal::SIGCONT));
        assert_all_fail_with(
            &mut processes,
            &format!("instance {victim} has been silent"),
        );
        assert!(
            since.elapsed() > Duration::from_secs(1),
            "the pause counted"
        );
    };
    std::thread::scope(|scope| {
        scope.spawn(|| stop(0));
        stop(2);
    });
}

#[test]
fn an_error_that_all_share_is_printed_once() {
    let mut processes = start(&configs(4, 4, Transport::Auto), "bad input");
    let errors: String = processes.iter_mut().map(|p| p.finish().1).collect();
    assert_eq!(errors, "error: no such file\n");
}

#[test]
fn short_shared_memory_means_tcp_or_a_clear_error() {
    for mut process in start(&configs(2, 2, Transport::Auto), "no shared memory") {
        assert_eq!(process.finish(), (Some(0), "tcp\n".into()));
    }
    let mut processes = start(&configs(2, 2, Transport::Shm), "no shared memory");
    let (statuses, errors): (Vec<_>, String) = processes.iter_mut().map(Process::finish).unzip();
    assert_eq!(statuses, [Some(1); 2]);
    assert_eq!(errors.matches("no shared memory").count(), 1, "{errors}");
}

#[test]
fn a_job_of_256_fits_1024_open_files() {
    let spawn = |config| {
        command(config, "sum")
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    let children: Vec<_> = configs(256, 256, Transport::Auto)
        .iter()
        .map(spawn)
        .collect();
    let statuses: Vec<_> = children
        .into_iter()
        .map(|mut c| c.wait().unwrap())
        .collect();
    assert!(statuses.iter().all(|status| status.success()));
}
