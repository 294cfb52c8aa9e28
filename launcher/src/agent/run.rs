//! One start of a host's instances, until the last process that came of them is gone.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::Pid;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::debugger::Watch;
use super::environment::Commands;
use super::instance::{Instance, MAX_ON_TERMINALS, Outfit};
use super::mpi::Mpi;
use super::pipes::{LauncherOutbox, Pipe};
use super::{Host, Place, Refusal, error_file, input, survey};
use crate::protocol::{FromAgent, Start};
use crate::silence::Silence;
use crate::snapshot;
use crate::sys::descendants::{self, Change, Process};
use crate::sys::terminal::Size;
use crate::sys::{cpus, ports, signals};

/// Starting many instances takes a while, so the agent pauses this often to send its messages. The
/// launcher would take a long silence for a failure.
const LONGEST_SILENCE: Duration = Duration::from_millis(10);
/// How long a child such as `tee` may run on undisturbed after the last instance.
const LINGER: Duration = Duration::from_millis(50);
/// A process that an instance left behind has this long between SIGTERM and SIGKILL.
const LEFTOVER_GRACE: Duration = Duration::from_millis(250);

pub(super) struct Run {
    instances: Vec<Instance>,
    pub mpi: Mpi,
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

impl Run {
    pub fn new(host: &Host) -> Self {
        Self {
            instances: Vec::new(),
            mpi: Mpi::default(),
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
        if start.job.may_change {
            host.prepare_for_restarts()?;
        }
        let indices = start.job.layout.instances_on(start.host);
        let cpus = cpus::bind(host.setup.binding, indices.len())
            .map_err(|reason| Refusal { reason, status: 2 })?;
        if start.replaces.is_none() || self.mpi.is_absent() {
            self.mpi = Mpi::new(host, start).map_err(|error| {
                format!("cannot offer MPI's start-up: {error}; give --mpi none")
            })?;
        }
        let (commands, error_folder) = (Commands::new(host, start), error_file::folder(host));
        let mut last_pause = Instant::now();
        let is_wanted =
            |&(_, index): &(usize, u32)| start.replaces.is_none_or(|only| only == index);
        for (local_index, index) in indices.enumerate().filter(is_wanted) {
            let outfit = Outfit {
                may_have_terminals: local_index < MAX_ON_TERMINALS,
                error_file: error_folder
                    .as_deref()
                    .map(|it| error_file::clear(it, index)),
                cpus: cpus.as_ref().map(|cpus| cpus[local_index]),
                ..Outfit::default()
            };
            let mut command = commands.of(index, outfit.error_file.as_deref())?;
            self.start_instance(host, start, index, &mut command, outfit)
                .map_err(|error| cannot_run(index, &command, &error))?;
            if last_pause.elapsed() >= LONGEST_SILENCE {
                tokio::task::yield_now().await;
                last_pause = Instant::now();
            }
        }
        Ok(())
    }

    fn start_instance(
        &mut self,
        host: &Host,
        start: &Start,
        index: u32,
        command: &mut Command,
        mut outfit: Outfit,
    ) -> io::Result<()> {
        outfit.pmi_socket = self.mpi.equip(command, host, start, index)?;
        let is_watched = host.setup.has_keyboard && outfit.may_have_terminals;
        (outfit.watch, outfit.stdin) = self.stdin_of(index, host.place, is_watched)?;
        let instance = Instance::start(host, index, command, outfit)?;
        self.to_launcher.send(FromAgent::Started {
            instance: index,
            pid: instance.pid.as_raw() as u32,
        });
        self.instances.push(instance);
        Ok(())
    }

    fn stdin_of(
        &mut self,
        index: u32,
        place: Place,
        is_watched: bool,
    ) -> io::Result<(Option<Watch>, Option<OwnedFd>)> {
        let is_direct = (index, place) == (0, Place::Local);
        if let Some(Ok((watch, stdin))) = is_watched.then(|| Watch::new(index, is_direct)) {
            if index == 0 && !is_direct {
                self.to_launcher.send(FromAgent::WantKeyboard);
            }
            return Ok((Some(watch), stdin));
        }
        let stdin = match index {
            _ if is_direct => None,
            0 => {
                let (reader, writer) = io::pipe()?;
                self.input = Some(input::feed(writer, Rc::clone(&self.to_launcher))?);
                Some(reader.into())
            }
            _ => Some(File::open("/dev/null")?.into()),
        };
        Ok((None, stdin))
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
                    let exit = instance.end(ending);
                    self.to_launcher.send(FromAgent::Exited {
                        instance: instance.index,
                        exit,
                    });
                }
            }
        }
    }

    /// Reports the instances that have been stopped for `timeout`, and those that wait in a debugger.
    pub fn tick(&mut self, timeout: Duration) {
        for instance in &mut self.instances {
            let last_output = || instance.pipes.each_ref().map(Pipe::last_lines);
            if let Some(news) = instance.watch.as_mut().and_then(|it| it.tick(last_output)) {
                self.to_launcher.send(news);
            }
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

    pub fn enter(&mut self, index: u32, line: &[u8]) {
        let instances = self.instances.iter_mut().filter(|it| it.index == index);
        instances
            .flat_map(|it| &mut it.watch)
            .for_each(|it| it.enter(line));
    }

    pub fn resize(&self, sizes: [Option<Size>; 2]) {
        for instance in self.running() {
            instance
                .pipes
                .iter()
                .zip(sizes)
                .for_each(|(pipe, size)| pipe.resize(size));
            signals::send_to_group(instance.pid, libc::SIGWINCH);
        }
    }

    pub fn outline(&self) -> Vec<snapshot::Instance> {
        self.instances.iter().map(Instance::outline).collect()
    }

    pub async fn record_stacks(&mut self, only: Option<u32>) {
        let is_wanted =
            |it: &&mut Instance| it.is_running && only.is_none_or(|only| only == it.index);
        let wanted = Vec::from_iter(self.instances.iter_mut().filter(is_wanted));
        let stacks = survey::stacks_of(&Vec::from_iter(wanted.iter().map(|it| it.pid))).await;
        wanted
            .into_iter()
            .zip(stacks)
            .for_each(|(it, stacks)| it.stacks = Some(stacks));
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
        self.mpi.end_server();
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
