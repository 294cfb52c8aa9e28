//! Finds the user's launchers on this host, and asks them.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use nix::unistd::Pid;
use tokio::io::BufReader;
use tokio::net::UnixStream;

use super::{SOCKET_PREFIX, table};
use crate::error::status_of;
use crate::protocol;
use crate::snapshot::Snapshot;
use crate::sys::descendants::Process;
use crate::sys::event_loop::block_on;

const PATIENCE: Duration = Duration::from_secs(10);

/// Show what the instances of a running job are doing
#[derive(Args, Clone, Debug)]
pub struct StatusOptions {
    /// The job's launcher, or any process below it [default: each of your jobs on this host]
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,

    /// Add the Python stacks
    #[arg(long)]
    stacks: bool,

    /// Print one line of JSON for each job
    #[arg(long)]
    json: bool,
}

/// Prints the status of the jobs that `options` choose.
pub fn show_status(options: &StatusOptions) -> ExitCode {
    status_of(block_on(show(options))).into()
}

async fn show(options: &StatusOptions) -> io::Result<u8> {
    let mut status = 0;
    for launcher in choose(options.pid, launchers()?).map_err(io::Error::other)? {
        let pid = launcher.pid;
        let text = match tokio::time::timeout(PATIENCE, ask(launcher, options.stacks)).await {
            Ok(Ok(snapshot)) if options.json => Ok(serde_json::to_string(&snapshot)? + "\n"),
            Ok(Ok(snapshot)) => Ok(table::render(&snapshot)),
            Ok(Err(reason)) => Err(reason),
            Err(_) => Err("it is stopped, or still waits for its other nodes".into()),
        };
        match text.map(|text| io::stdout().write_all(text.as_bytes())) {
            Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error),
            Ok(_) => {}
            Err(reason) => {
                status = status_of(Err(io::Error::other(format!(
                    "job {pid} did not answer: {reason}"
                ))));
            }
        }
    }
    Ok(status)
}

struct Launcher {
    pid: Pid,
    is_own: bool,
    socket: UnixStream,
}

fn launchers() -> io::Result<Vec<Launcher>> {
    let sockets = std::fs::read("/proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets
        .lines()
        .filter_map(|line| Some(line.split_once(" @")?.1));
    let connect = |name| {
        let address = SocketAddr::from_abstract_name(name).ok()?;
        let socket = std::os::unix::net::UnixStream::connect_addr(&address).ok()?;
        socket.set_nonblocking(true).ok()?;
        let socket = UnixStream::from_std(socket).ok()?;
        let owner = socket.peer_cred().ok()?;
        Some(Launcher {
            pid: Pid::from_raw(owner.pid()?),
            is_own: owner.uid() == rustix::process::geteuid().as_raw(),
            socket,
        })
    };
    let names = BTreeSet::from_iter(names.filter(|name| name.starts_with(SOCKET_PREFIX)));
    let mut launchers = Vec::from_iter(names.into_iter().filter_map(connect));
    launchers.sort_by_key(|it| it.pid);
    Ok(launchers)
}

fn choose(pid: Option<i32>, mut launchers: Vec<Launcher>) -> Result<Vec<Launcher>, String> {
    let Some(pid) = pid else {
        launchers.retain(|it| it.is_own);
        return Some(launchers).filter(|it| !it.is_empty()).ok_or_else(|| {
            "you have no job whose launcher is on this host: ask where poprun-rs was started".into()
        });
    };
    let parent = |&pid: &Pid| Some(Process::read(pid)?.parent);
    let mut ancestors = std::iter::successors(Some(Pid::from_raw(pid)), parent);
    match ancestors.find_map(|pid| launchers.iter().position(|it| it.pid == pid)) {
        Some(place) if launchers[place].is_own => Ok(vec![launchers.swap_remove(place)]),
        Some(_) => Err(format!(
            "process {pid} is in another user's job, which answers only them"
        )),
        None => Err(format!(
            "process {pid} is in no job whose launcher is on this host"
        )),
    }
}

async fn ask(launcher: Launcher, with_stacks: bool) -> Result<Snapshot, String> {
    let mut socket = BufReader::new(launcher.socket);
    protocol::expect_greeting(&mut socket).await?;
    let exchange = async {
        protocol::write(&mut socket, &with_stacks).await?;
        protocol::read(&mut socket).await
    };
    exchange
        .await
        .map_err(|_| "it has just ended or restarted".into())
}
