//! One start of a host's instances, until the last process that came of them is gone.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use nix::sched::CpuSet;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::environment::Commands;
use super::pipes::{LauncherOutbox, Pipe};
use super::{Host, Place, Refusal, input};
use crate::protocol::{Exit, FromAgent, Start, Stream};
use crate::silence::Silence;
use crate::sys::descendants::{self, Change, Process};
use crate::sys::{cpus, ports, signals, spawn};

/// Starting many instances takes a while, so the agent pauses this often to send its messages. The
/// launcher would take a long silence for a failure.
const LONGEST_SILENCE: Duration = Duration::from_millis(10);
/// How long a child such as `tee` may run on undisturbed after the last instance.
const LINGER: Duration = Duration::from_millis(50);
/// A process that an instance left behind has this long between SIGTERM and SIGKILL.
const LEFTOVER_GRACE: Duration = Duration::from_millis(250);

pub(super) struct Run {
    instances: Vec<Instance>,
    to_launcher: Rc<LauncherOutbox>,
    input: Option<mpsc::UnboundedSender<Vec<u8>>>,
    phase: Phase,
    /// The end of the grace period, once the launcher has said to stop.
    kill_at: Option<Instant>,
}

#[derive(Clone, Copy)]
enum Phase {
    Running,
    /// The grace period is over, and the instances have had SIGKILL.
    Killed,
    /// The instances are gone, and what they left gets SIGTERM at this time.
    Lingering(Instant),
    /// What they left gets SIGKILL at this time.
    Clearing(Instant),
}

/// A started instance. It leads a process group, whose number is its pid.
struct Instance {
    index: u32,
    pid: Pid,
    is_running: bool,
    /// The last signal that its group got while it was running.
    told_to_stop: Option<i32>,
    stopped: Option<Silence>,
    stdout: Pipe,
    stderr: Pipe,
}

impl Run {
    pub fn new(host: &Host) -> Self {
        Self {
            instances: Vec::new(),
            to_launcher: Rc::clone(&host.to_launcher),
            input: None,
            phase: Phase::Running,
            kill_at: None,
        }
    }

    /// If an instance cannot start, the launcher is told why and the run holds those that did.
    pub async fn start(&mut self, host: &Host, start: &Start) {
        // The instance that a newcomer replaces may have been this host's last.
        self.phase = Phase::Running;
        if let Err(Refusal { reason, status }) = self.start_instances(host, start).await {
            self.to_launcher.send(FromAgent::Refused { reason, status });
        }
    }

    async fn start_instances(&mut self, host: &Host, start: &Start) -> Result<(), Refusal> {
        if start.check_master_port && ports::is_taken(start.master_port) {
            return Err(ports::taken_message(start.master_port).into());
        }
        if start.job.max_restarts > 0 {
            host.prepare_for_restarts()?;
        }
        let indices = start.job.layout.instances_on(start.host);
        let cpus = cpus::bind(host.setup.binding, indices.len())
            .map_err(|reason| Refusal { reason, status: 2 })?;
        let commands = Commands::new(host, start);
        let mut last_pause = Instant::now();
        let is_wanted =
            |&(_, index): &(usize, u32)| start.replaces.is_none_or(|only| only == index);
        for (local_index, index) in indices.enumerate().filter(is_wanted) {
            let command = commands.of(index);
            let cpus = cpus.as_ref().map(|cpus| cpus[local_index]);
            self.stdin_of(index, host.place)
                .and_then(|stdin| self.start_instance(index, &command, stdin, cpus))
                .map_err(|error| cannot_run(index, &command, &error))?;
            if last_pause.elapsed() >= LONGEST_SILENCE {
                tokio::task::yield_now().await;
                last_pause = Instant::now();
            }
        }
        Ok(())
    }

    /// The standard input of an instance. `None` means that it inherits the agent's, which on the
    /// launcher's host is the user's.
    fn stdin_of(&mut self, index: u32, place: Place) -> io::Result<Option<OwnedFd>> {
        Ok(match (index, place) {
            (0, Place::Local) => None,
            (0, Place::Remote) => {
                let (reader, writer) = io::pipe()?;
                self.input = Some(input::feed(writer, Rc::clone(&self.to_launcher))?);
                Some(reader.into())
            }
            _ => Some(File::open("/dev/null")?.into()),
        })
    }

    fn start_instance(
        &mut self,
        index: u32,
        command: &Command,
        stdin: Option<OwnedFd>,
        cpus: Option<CpuSet>,
    ) -> io::Result<()> {
        let (stdout, stdout_writer) = io::pipe()?;
        let (stderr, stderr_writer) = io::pipe()?;
        let stdout = Pipe::new(
            stdout.into(),
            index,
            Stream::Stdout,
            Rc::clone(&self.to_launcher),
        )?;
        let stderr = Pipe::new(
            stderr.into(),
            index,
            Stream::Stderr,
            Rc::clone(&self.to_launcher),
        )?;
        let streams = [
            stdin,
            Some(stdout_writer.into()),
            Some(stderr_writer.into()),
        ];
        let pid = spawn::Detached {
            streams,
            on_our_death: Some(Signal::SIGKILL),
            cpus,
            shares_our_session: true,
        }
        .start(command)?;
        self.instances.push(Instance {
            index,
            pid,
            is_running: true,
            told_to_stop: None,
            stopped: None,
            stdout,
            stderr,
        });
        self.to_launcher.send(FromAgent::Started {
            instance: index,
            pid: pid.as_raw() as u32,
        });
        Ok(())
    }

    /// Collects the children that have changed, beginning with `first`, whose SIGCHLD was received.
    /// The kernel returns the others oldest first, which says nothing about the order in which they
    /// failed.
    pub fn reap(&mut self, first: Pid) {
        let first = Some(first)
            .filter(|pid| pid.as_raw() > 0)
            .and_then(|pid| descendants::next_change(Some(pid)));
        for (pid, change) in first
            .into_iter()
            .chain(std::iter::from_fn(|| descendants::next_change(None)))
        {
            let is_it = |instance: &&mut Instance| instance.is_running && instance.pid == pid;
            let Some(instance) = self.instances.iter_mut().find(is_it) else {
                continue;
            };
            match change {
                Change::Stopped => instance.stopped = Some(Silence::default()),
                Change::Continued => instance.stopped = None,
                Change::Ended(ending) => {
                    (instance.is_running, instance.stopped) = (false, None);
                    instance.drain();
                    let provoked = instance.told_to_stop.is_some();
                    let exit = Exit {
                        ending,
                        provoked,
                        stderr_tail: instance.stderr.last_lines(),
                    };
                    self.to_launcher.send(FromAgent::Exited {
                        instance: instance.index,
                        exit,
                    });
                }
            }
        }
    }

    pub fn report_stalls(&mut self, timeout: Duration) {
        for instance in &mut self.instances {
            if instance
                .stopped
                .take_if(|stopped| stopped.tick(timeout))
                .is_some()
            {
                self.to_launcher.send(FromAgent::Stalled {
                    instance: instance.index,
                });
            }
        }
    }

    pub fn stop(&mut self, signal: i32, grace: Duration) {
        let kill_at = Instant::now() + grace;
        self.kill_at = Some(self.kill_at.map_or(kill_at, |earlier| earlier.min(kill_at)));
        // Look at all before signalling any, as one's death can bring down another.
        for instance in self
            .instances
            .iter_mut()
            .filter(|instance| instance.is_running)
        {
            if Process::read(instance.pid).is_none_or(|process| !process.is_exiting) {
                instance.told_to_stop = Some(signal);
            }
        }
        for instance in self.running() {
            signals::send_to_group(instance.pid, signal);
            signals::send_to_group(instance.pid, libc::SIGCONT);
        }
    }

    pub fn kill(&mut self, index: u32) {
        self.instances.retain_mut(|instance| {
            if instance.index != index {
                return true;
            }
            instance.told_to_stop = Some(libc::SIGKILL);
            signals::send_to_group(instance.pid, libc::SIGKILL);
            instance.is_running
        });
    }

    /// The instances' children are left out: SIGUSR1 would kill a data loader's workers.
    pub fn pass_on(&self, signal: i32) {
        self.running()
            .for_each(|instance| signals::send(instance.pid, signal));
    }

    pub fn signal_everything(&self, signal: i32) {
        self.running()
            .for_each(|instance| signals::send_to_group(instance.pid, signal));
        descendants::all()
            .into_iter()
            .for_each(|process| signals::send(process.pid, signal));
    }

    pub fn give_input(&self, bytes: Vec<u8>) {
        if let Some(input) = &self.input {
            let _ = input.send(bytes);
        }
    }

    /// When [`Self::wind_down`] next has something to do, if nothing happens before.
    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Running => self.kill_at,
            Phase::Killed => None,
            Phase::Lingering(then) | Phase::Clearing(then) => {
                Some(self.kill_at.map_or(then, |kill_at| kill_at.min(then)))
            }
        }
    }

    /// Takes the next step towards the end of the run, and says whether it is over.
    pub fn wind_down(&mut self) -> bool {
        let now = Instant::now();
        let is_out_of_grace = self.kill_at.is_some_and(|kill_at| now >= kill_at);
        if self.running().next().is_some() {
            if is_out_of_grace {
                self.running()
                    .for_each(|instance| signals::send_to_group(instance.pid, libc::SIGKILL));
                self.phase = Phase::Killed;
            }
            return false;
        }
        let next = match self.phase {
            _ if is_out_of_grace || !descendants::exist() => None,
            Phase::Running if self.kill_at.is_none() => Some(Phase::Lingering(now + LINGER)),
            Phase::Lingering(then) if now < then && self.kill_at.is_none() => Some(self.phase),
            Phase::Running | Phase::Lingering(_) => {
                Some(Phase::Clearing(self.terminate_leftovers(now)))
            }
            Phase::Clearing(then) if now < then => Some(self.phase),
            Phase::Clearing(_) | Phase::Killed => None,
        };
        match next {
            Some(phase) => self.phase = phase,
            None => {
                descendants::sweep(|_| false);
                self.instances.iter().for_each(Instance::drain);
            }
        }
        next.is_none()
    }

    /// Sends SIGTERM to the processes that the instances left behind, and returns when to kill
    /// them. A program whose wrapper script died of the launcher's signal still gets the whole
    /// grace period.
    fn terminate_leftovers(&self, now: Instant) -> Instant {
        let mut kill_at = now + LEFTOVER_GRACE;
        for process in descendants::all() {
            let leader = self
                .instances
                .iter()
                .find(|instance| instance.pid == process.group);
            let signal = leader.and_then(|instance| instance.told_to_stop);
            if signal.is_some() {
                kill_at = self.kill_at.unwrap_or(kill_at);
            }
            if signal != Some(libc::SIGTERM) {
                signals::send(process.pid, libc::SIGTERM);
            }
        }
        kill_at
    }

    fn running(&self) -> impl Iterator<Item = &Instance> {
        self.instances.iter().filter(|instance| instance.is_running)
    }
}

impl Instance {
    fn drain(&self) {
        self.stdout.drain();
        self.stderr.drain();
    }
}

/// Explains why a program did not start, with the exit status that a shell would give.
fn cannot_run(instance: u32, command: &Command, error: &io::Error) -> Refusal {
    let program = command.get_program().display();
    let (why, status) = match error.raw_os_error() {
        Some(libc::ENOENT) => (
            "not found (or the interpreter on its #! line is not)".into(),
            127,
        ),
        Some(libc::EMFILE) => (format!("{error}; raise the limit with ulimit -n"), 1),
        Some(libc::EACCES | libc::ENOEXEC | libc::ENOTDIR) => (error.to_string(), 126),
        _ => (error.to_string(), 1),
    };
    Refusal {
        reason: format!("instance {instance} cannot run {program}: {why}"),
        status,
    }
}
