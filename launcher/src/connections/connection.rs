//! The launcher's end of the connection to one agent: on this host, behind ssh, or behind the
//! launcher of another node.

use std::cell::RefCell;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use popdist::net::Socket;
use tokio::io::{AsyncRead, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::mpsc;

use crate::agent::{GUARD_FLAG, LocalAgent};
use crate::config::Config;
use crate::mpi::Protocols;
use crate::output::Tail;
use crate::protocol::{self, Export, FromAgent, Outbox, Setup, ToAgent};
use crate::route::ProbeTarget;
use crate::sys::spawn::{self, Child};
use crate::sys::terminal::Size;

/// Another host gets these without being asked, as with poprun.
const FORWARDED: [&str; 4] = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "OMP_NUM_THREADS"];
/// And these, if its instances are to see a terminal.
const TERMINAL_TYPE: [&str; 3] = ["TERM", "COLORTERM", "NO_COLOR"];
const FORWARDED_PREFIXES: [&str; 4] = ["POPRUN_", "POPDIST_", "OMPI_MCA_", "MPIR_CVAR_"];
/// How long ssh gets to explain itself after its output has closed.
const SSH_STDERR_WAIT: Duration = Duration::from_millis(200);

pub(crate) enum AgentEvent {
    Message(FromAgent),
    /// The connection has closed, for this reason.
    End(String),
}

/// Passes a connection's events to the main loop. The serial number tells them from those of an
/// earlier connection to the same host.
#[derive(Clone)]
pub(crate) struct EventSender {
    pub serial: u32,
    pub queue: mpsc::UnboundedSender<(u32, AgentEvent)>,
}

/// A connection to one agent. Dropping it kills the local agent or the ssh process behind it, if
/// there is one.
pub(crate) struct Connection {
    pub outbox: Outbox<ToAgent>,
    child: Option<Child>,
    /// The end of ssh's standard error.
    ssh_stderr: Rc<RefCell<Tail>>,
}

impl Connection {
    pub fn local(agent: LocalAgent, events: EventSender) -> io::Result<Self> {
        let LocalAgent {
            socket: ours,
            child,
        } = agent;
        ours.set_nonblocking(true)?;
        let (reader, writer) = UnixStream::from_std(ours)?.into_split();
        tokio::task::spawn_local(async move { events.end(events.listen(reader).await) });
        Ok(Self {
            outbox: Outbox::new(writer),
            child: Some(child),
            ssh_stderr: Rc::default(),
        })
    }

    pub fn remote(
        config: &Config,
        host: &str,
        name: &str,
        events: EventSender,
    ) -> io::Result<Self> {
        let mut command = Command::new(&config.rsh[0]);
        command.args(&config.rsh[1..]).arg(host).arg(remote_command(
            config.options.remote_binary.as_deref(),
            name,
        )?);
        let ((stdin, writer), (reader, stdout), (stderr, stderr_writer)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        let writer = Sender::from_owned_fd(writer.into())?;
        let reader = Receiver::from_owned_fd(reader.into())?;
        let mut stderr = Receiver::from_owned_fd(stderr.into())?;
        let streams = [
            Some(stdin.into()),
            Some(stdout.into()),
            Some(stderr_writer.into()),
        ];
        let rsh = spawn::Detached {
            streams,
            on_our_death: Some(Signal::SIGKILL),
            ..Default::default()
        };
        let child = rsh.start(&command).map_err(|error| {
            io::Error::other(format!("cannot run {} (see --rsh): {error}", config.rsh[0]))
        })?;

        let ssh_stderr = Rc::<RefCell<Tail>>::default();
        let tail = Rc::clone(&ssh_stderr);
        let reading_stderr = tokio::task::spawn_local(async move {
            let mut buffer = [0; 1024];
            while let Ok(count @ 1..) = stderr.read(&mut buffer).await {
                tail.borrow_mut().push(&buffer[..count]);
            }
        });
        tokio::task::spawn_local(async move {
            let reason = events.listen(reader).await;
            let _ = tokio::time::timeout(SSH_STDERR_WAIT, reading_stderr).await;
            events.end(reason);
        });
        Ok(Self {
            outbox: Outbox::new(writer),
            child: Some(Child(child)),
            ssh_stderr,
        })
    }

    /// The launcher of another node has set up its own agent, and speaks for it.
    pub fn node(socket: Socket, events: EventSender) -> Self {
        let socket = Rc::new(socket);
        let outbox = Outbox::over(Rc::clone(&socket));
        tokio::task::spawn_local(async move {
            events.end(events.pass_on(async || socket.receive().await).await);
        });
        Self {
            outbox,
            child: None,
            ssh_stderr: Rc::default(),
        }
    }

    pub fn pid(&self) -> Option<Pid> {
        self.child.as_ref().map(|child| child.0)
    }

    pub fn ssh_stderr(&self) -> String {
        self.ssh_stderr.borrow().text()
    }
}

impl EventSender {
    /// Returns why the connection ended.
    async fn listen(&self, reader: impl AsyncRead + Unpin) -> String {
        let mut reader = BufReader::new(reader);
        match protocol::expect_greeting(&mut reader).await {
            Ok(()) => {
                self.pass_on(async || protocol::read(&mut reader).await)
                    .await
            }
            Err(reason) => reason,
        }
    }

    async fn pass_on(&self, mut receive: impl AsyncFnMut() -> io::Result<FromAgent>) -> String {
        loop {
            match receive().await {
                Ok(message) => drop(self.queue.send((self.serial, AgentEvent::Message(message)))),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    return error.to_string();
                }
                Err(_) => return "the connection to its agent closed".into(),
            }
        }
    }

    fn end(&self, reason: String) {
        let _ = self.queue.send((self.serial, AgentEvent::End(reason)));
    }
}

/// The first message to an agent. An agent on another host, which is one that gets a
/// `probe_target`, inherits nothing from this process. So it is also sent the working folder and
/// some variables.
pub(crate) fn setup(
    config: &Config,
    job_secret: &str,
    probe_target: Option<ProbeTarget>,
) -> io::Result<ToAgent> {
    let mut variables = Vec::new();
    let (options, terminals) = (&config.options, config.terminals());
    let (wdir, is_remote) = (options.mpirun.wdir.as_deref(), probe_target.is_some());
    let mut folder: Option<OsString> = None;
    if is_remote {
        let has_terminal = terminals.iter().any(Option::is_some);
        let is_wanted =
            |name: &str| is_forwarded(name) || (has_terminal && TERMINAL_TYPE.contains(&name));
        variables
            .extend(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_wanted)));
    }
    if is_remote || wdir.is_some() {
        let mut path = PathBuf::from(working_folder()?);
        path.extend(wdir);
        variables.push(("PWD".into(), folder.insert(path.into()).clone()));
    }
    if let Some(size) = Size::of(io::stderr()) {
        let columns = if size.columns == 0 { 80 } else { size.columns };
        variables.push(("POPRUN_TERMINAL_COLUMNS".into(), columns.to_string().into()));
    }
    let exports = variables.into_iter().map(|(name, value)| Export {
        name,
        value,
        only_instance: None,
    });
    Ok(ToAgent::Setup(Box::new(Setup {
        program: config.program.clone(),
        folder,
        log_dir: (config.log_dir.as_ref().filter(|_| !is_remote))
            .and_then(|it| std::path::absolute(it).ok()),
        mpi: options.mpirun.mpi.unwrap_or(Protocols::Auto),
        poses_as_mpirun: options.mpirun.poses_as_mpirun(),
        is_torchrun_line: config.is_torchrun_line,
        role: options.torchrun.role().into(),
        has_virtual_local_ranks: options.torchrun.virtual_local_rank,
        terminals,
        has_keyboard: io::stdin().is_terminal() && !config.program.is_built_in(),
        exports: exports.chain(config.exports.iter().cloned()).collect(),
        job_secret: job_secret.into(),
        encryption: options.encrypt.unwrap_or_default(),
        threads: config.options.threads,
        binding: config.binding,
        timeout: config.options.timeout(),
        subnet: config.subnet(),
        probe_target,
    })))
}

fn is_forwarded(name: &str) -> bool {
    FORWARDED.contains(&name)
        || FORWARDED_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix))
}

/// The working folder as the user typed it. It is not resolved, because a symbolic link such as
/// `/home` can lead to a different place on each host.
fn working_folder() -> io::Result<OsString> {
    let real = std::env::current_dir()?;
    let as_typed = std::env::var_os("PWD").filter(|path| {
        Path::new(path).is_absolute()
            && Path::new(path)
                .canonicalize()
                .is_ok_and(|path| path == real)
    });
    Ok(as_typed.unwrap_or(real.into()))
}

/// The only text that a remote shell sees. The program, its arguments and the secret follow
/// over the connection.
fn remote_command(chosen: Option<&Path>, name: &str) -> io::Result<OsString> {
    let own = std::env::current_exe()?;
    let fallback = if chosen.is_some() {
        ""
    } else {
        r#"[ -x "$0" ] || exec poprun-rs "$@"; "#
    };
    // The login shell may be csh or fish, which agree with sh on little but single quotes.
    let mut command = format!(r#"exec sh -c '{fallback}exec "$0" "$@"' '"#).into_bytes();
    for &byte in chosen.unwrap_or(&own).as_os_str().as_bytes() {
        command.extend_from_slice(if byte == b'\'' {
            br"'\''"
        } else {
            std::slice::from_ref(&byte)
        });
    }
    command.extend_from_slice(format!("' {GUARD_FLAG} {name}").as_bytes());
    Ok(OsString::from_vec(command))
}
