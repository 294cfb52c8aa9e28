//! The agent runs the instances of one host for the launcher. When its connection closes or goes
//! silent, for whatever reason, it ends every process below it.

mod debugger;
mod environment;
mod error_file;
pub(crate) mod guard;
mod input;
mod instance;
mod lines;
mod local;
mod locks;
mod mpi;
mod pipes;
mod run;
mod survey;

use std::cell::OnceCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::mpsc;

pub(crate) use self::local::LocalAgent;
use self::pipes::LauncherOutbox;
use self::run::Run;
use crate::protocol::{self, FromAgent, Outbox, Ready, Setup, ToAgent};
use crate::route;
use crate::silence::{self, Silence};
use crate::sys::event_loop::block_on;
use crate::sys::signals::Signals;
use crate::sys::terminal::Size;
use crate::sys::{descendants, network, ports, spawn, title};

// The first argument with which the binary is run again as an agent or as a guard.
pub(crate) const LOCAL_AGENT_FLAG: &str = "--internal-local-agent";
pub(crate) const REMOTE_AGENT_FLAG: &str = "--internal-agent";
pub(crate) const GUARD_FLAG: &str = "--internal-guard";

/// The signal that an agent gets when its guard dies.
const ORPHANED: Signal = Signal::SIGPWR;

/// A scheduler sends its signals to every process of a job. The agent leaves them to the
/// launcher, or it would die before its instances have saved.
const CAUGHT: [Signal; 8] = [
    Signal::SIGCHLD,
    ORPHANED,
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The connection is a socket on standard output, and standard input is the user's.
    Local,
    /// The connection is standard input and output, as ssh provides them.
    Remote,
}

/// Why this host cannot run the job.
struct Refusal {
    reason: String,
    status: u8,
}

impl From<String> for Refusal {
    fn from(reason: String) -> Self {
        Self { reason, status: 1 }
    }
}

/// What stays the same from one start of the instances to the next.
struct Host {
    setup: Rc<Setup>,
    place: Place,
    /// The path of this binary. It is read once, because the kernel reports another path after the
    /// file has been replaced.
    binary: PathBuf,
    scratch: PathBuf,
    /// The socket that takes locks to keep, in a job that may restart.
    lock_keeper: OnceCell<String>,
    terminals: [Option<Size>; 2],
    to_launcher: Rc<LauncherOutbox>,
}

impl Host {
    /// Sets up what the instances of one start leave to the next, unless that is done.
    fn prepare_for_restarts(&self) -> Result<(), String> {
        if self.lock_keeper.get().is_none() {
            let name = locks::start_keeper()
                .map_err(|error| format!("cannot open the socket that keeps locks: {error}"))?;
            self.lock_keeper.get_or_init(|| name);
        }
        make_scratch(&self.scratch)
    }
}

pub(crate) fn scratch_folder(name: &str) -> PathBuf {
    let folder = std::env::temp_dir().join(format!("poprun-rs-{name}"));
    std::path::absolute(&folder).unwrap_or(folder)
}

/// Makes the folder for this user alone, or finds it as an earlier start left it.
fn make_scratch(folder: &Path) -> Result<(), String> {
    let owner = |path: &Path| path.symlink_metadata().ok().map(|file| file.uid());
    match std::fs::DirBuilder::new().mode(0o700).create(folder) {
        Err(_) if folder.is_dir() && owner(folder) == owner(Path::new("/proc/self/.")) => Ok(()),
        made => made.map_err(|error| {
            format!(
                "cannot make the scratch folder {}: {error}; set TMPDIR",
                folder.display()
            )
        }),
    }
}

/// Ends every descendant, then removes what they kept in the scratch folder.
fn clean_up(scratch: &Path) {
    descendants::sweep(|_| false);
    let _ = std::fs::remove_dir_all(scratch);
}

pub(crate) fn run(name: &str, place: Place) -> io::Result<()> {
    // Under a name of its own, the agent survives a `pkill -9` of the launcher or the program, and
    // can clean up after it.
    title::set(c"poprun-agent");
    descendants::adopt_orphans()?;
    spawn::raise_file_limit();
    let scratch = scratch_folder(name);
    let result = block_on(serve_launcher(&scratch, place));
    clean_up(&scratch);
    result
}

async fn serve_launcher(scratch: &Path, place: Place) -> io::Result<()> {
    let signals = Signals::catch(&CAUGHT)?;
    let mut writer = Sender::from_owned_fd_unchecked(non_blocking(io::stdout().as_fd())?)?;
    let reader = Receiver::from_owned_fd_unchecked(match place {
        Place::Local => non_blocking(io::stdout().as_fd())?,
        Place::Remote => non_blocking(io::stdin().as_fd())?,
    })?;
    protocol::greet(&mut writer).await?;
    let outbox = Outbox::new(writer);
    let mut reader = tokio::io::BufReader::new(reader);
    let mut inbox = protocol::inbox(async move || protocol::read(&mut reader).await);
    let Some(ToAgent::Setup(setup)) = inbox.recv().await else {
        return Ok(());
    };

    let setup = Rc::<Setup>::from(setup);
    // Finding the route can be slow, and the job may end meanwhile.
    tokio::task::spawn_local(report_readiness(Rc::clone(&setup), outbox.clone()));
    let host = Host {
        terminals: setup.terminals,
        setup,
        place,
        binary: std::env::current_exe()?,
        scratch: scratch.into(),
        lock_keeper: OnceCell::new(),
        to_launcher: Rc::new(LauncherOutbox::new(outbox)),
    };
    Agent {
        host,
        run: None,
        starts: 0,
        launcher: Silence::default(),
        paused: false,
    }
    .serve(inbox, signals)
    .await;
    Ok(())
}

fn non_blocking(descriptor: BorrowedFd) -> io::Result<OwnedFd> {
    fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    descriptor.try_clone_to_owned()
}

async fn report_readiness(setup: Rc<Setup>, outbox: Outbox<FromAgent>) {
    match prepare(&setup).await {
        Ok((ready, _reservation)) => {
            outbox.send(FromAgent::Ready(ready));
            // The port stays reserved for as long as the agent runs.
            std::future::pending().await
        }
        Err(Refusal { reason, status }) => outbox.send(FromAgent::Refused { reason, status }),
    }
}

async fn prepare(setup: &Setup) -> Result<(Ready, ports::Reservation), Refusal> {
    if let Some(folder) = &setup.folder {
        std::env::set_current_dir(folder).map_err(|error| {
            format!(
                "cannot enter the working folder {}: {error}",
                folder.display()
            )
        })?;
    }
    let address_in = |subnet| {
        network::address_in(subnet).ok_or(format!("it has no address in --host-subnet {subnet}"))
    };
    let subnet_address = setup.subnet.map(address_in).transpose()?;
    let route = match &setup.probe_target {
        Some(probe_target) => route::find_route(probe_target, setup.timeout / 2).await?,
        None => None,
    };
    let reservation = ports::reserve().map_err(|error| error.to_string())?;
    Ok((
        Ready {
            route,
            subnet_address,
            free_port: reservation.port,
            host_name: nix::unistd::gethostname()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
        },
        reservation,
    ))
}

struct Agent {
    host: Host,
    run: Option<Run>,
    /// How often the launcher has said `Start`.
    starts: u32,
    launcher: Silence,
    paused: bool,
}

impl Agent {
    async fn serve(mut self, mut inbox: mpsc::Receiver<ToAgent>, signals: Signals) {
        let mut ticker = silence::ticker(self.host.setup.timeout);
        loop {
            let deadline = self.run.as_ref().and_then(Run::deadline);
            tokio::select! {
                biased;
                received = signals.next() => match &mut self.run {
                    _ if received.signal == ORPHANED as i32 => return,
                    Some(run) if received.signal == libc::SIGCHLD => run.reap(received.from),
                    _ => {}
                },
                () = silence::until(deadline) => {}
                _ = ticker.tick() => if self.tick_finds_launcher_gone() { return },
                message = inbox.recv() => match message {
                    None | Some(ToAgent::Finish { .. }) => return,
                    Some(message) => self.obey(message).await,
                },
            }
            if self.run.as_mut().is_some_and(Run::wind_down) {
                self.run = None;
                let starts = self.starts;
                self.host.to_launcher.send(FromAgent::Drained { starts });
            }
        }
    }

    fn tick_finds_launcher_gone(&mut self) -> bool {
        let timeout = self.host.setup.timeout;
        self.host.to_launcher.send(FromAgent::Heartbeat);
        self.host.to_launcher.report_printing();
        if self.paused {
            return false;
        }
        if let Some(run) = &mut self.run {
            run.tick(timeout);
        }
        // A local launcher that dies always closes the connection, so only a remote one needs a
        // timeout.
        self.host.place == Place::Remote && self.launcher.tick(timeout)
    }

    async fn obey(&mut self, message: ToAgent) {
        self.launcher.reset();
        match (message, &mut self.run) {
            (ToAgent::Start(start), run) => {
                self.starts += 1;
                let run = run.get_or_insert_with(|| Run::new(&self.host));
                run.start(&self.host, &start).await;
            }
            (ToAgent::Written(bytes), _) => self.host.to_launcher.acknowledge(bytes),
            (ToAgent::Pause, _) => self.set_paused(true),
            (ToAgent::Resume, _) => self.set_paused(false),
            (ToAgent::Stop { signal, grace }, Some(run)) => run.stop(signal, grace),
            (ToAgent::Kill { instance }, Some(run)) => run.kill(instance),
            (ToAgent::Signal(signal), Some(run)) => run.pass_on(signal),
            (ToAgent::Input(bytes), Some(run)) => run.give_input(bytes),
            (ToAgent::Typed { instance, bytes }, Some(run)) => run.enter(instance, &bytes),
            (ToAgent::Mpi(reply), Some(run)) => run.mpi.hear(reply),
            (ToAgent::RecordStacks(only), Some(run)) => run.record_stacks(only).await,
            (ToAgent::Resize(sizes), run) => {
                self.host.terminals = sizes;
                run.iter().for_each(|run| run.resize(sizes));
            }
            (
                ToAgent::Survey {
                    number,
                    with_stacks,
                },
                run,
            ) => {
                let seen = run.as_ref().map(Run::outline).unwrap_or_default();
                let to_launcher = Rc::clone(&self.host.to_launcher);
                tokio::task::spawn_local(async move {
                    let instances = survey::complete(seen, with_stacks).await;
                    to_launcher.send(FromAgent::Surveyed { number, instances });
                });
            }
            _ => {}
        }
    }

    fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        if let Some(run) = &self.run {
            run.signal_everything(if paused { libc::SIGSTOP } else { libc::SIGCONT });
        }
    }
}
