//! The process that serves PMIx for one start of a host's instances.
//!
//! PMIx has no stable wire format, so this loads the `libpmix` that the user's program has. That
//! starts threads and might crash, so it is kept out of the agent.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};

use nix::sys::signal::{SigSet, Signal};
use popdist::framing;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::libpmix::{Call, Completion, Server, Value};
use super::{Group, Reply, Request};
use crate::layout::Layout;
use crate::sys::{cpus, title};

pub(crate) const FLAG: &str = "--internal-pmix";
pub(crate) const SERVER_NAME: &str = "poprun-rs";

/// The first message from the agent. The answer is the server's port, or why it did not start.
#[derive(Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub libraries: Vec<PathBuf>,
    pub namespace: String,
    pub layout: Layout,
    pub host: usize,
    pub host_names: Vec<String>,
    pub folder: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToServer {
    /// The last request is on its way to the launcher, ahead of any news of an exit.
    Noted,
    Reply(Reply),
}

#[derive(Default)]
struct Pending {
    fences: HashMap<Group, Completion>,
    fetches: HashMap<u32, Vec<Completion>>,
}

/// Serves until the agent closes the socket, which is standard input.
pub(crate) fn serve() -> io::Result<()> {
    title::set(c"poprun-pmix");
    // A scheduler signals every process, and the instances still need this one to finish.
    use Signal::*;
    SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]).thread_block()?;
    let socket = Arc::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
    let assignment: Assignment = receive(&socket)?;
    let pending = Arc::<Mutex<Pending>>::default();
    let (noted, notes) = mpsc::channel();
    let host = {
        let (socket, pending, notes) = (socket.clone(), pending.clone(), Mutex::new(notes));
        move |call| {
            let notes = notes.lock().expect("nothing panics with it");
            let request = request_for(call, &mut pending.lock().expect("nor with this"));
            if (&*socket).write_all(&framing::frame(&request)).is_ok() {
                let _ = notes.recv();
            }
        }
    };
    let started = start(&assignment, host);
    let port = started.as_ref().map(|&(_, port)| port);
    (&*socket).write_all(&framing::frame(&port))?;
    let Ok((server, _)) = started else {
        return Ok(());
    };
    while let Ok(message) = receive(&socket) {
        match message {
            ToServer::Noted => drop(noted.send(())),
            ToServer::Reply(reply) => follow(reply, &server, &pending).map_err(io::Error::other)?,
        }
    }
    drop(noted);
    server.finalize();
    Ok(())
}

fn receive<M: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<M> {
    let mut prefix = [0; 4];
    socket.read_exact(&mut prefix)?;
    let mut body = vec![0; framing::body_length(prefix).map_err(io::Error::other)?];
    socket.read_exact(&mut body)?;
    framing::parse(&body).map_err(io::Error::other)
}

fn request_for(call: Call, pending: &mut Pending) -> Request {
    let unserved = |instance, what: &str| Request::Unserved {
        instance,
        what: what.into(),
    };
    match call {
        Call::Connected(instance) => Request::Initialized(instance),
        Call::Finalized(instance) => Request::Finalized(instance),
        Call::Aborted(instance, code) => Request::Aborted { instance, code },
        Call::Spawn(instance) => unserved(instance, super::NO_SPAWN),
        Call::Names(instance) => unserved(instance, super::NO_NAMES),
        Call::Fence(ranks, data, completion) => {
            pending
                .fences
                .insert(Group::Pmix(ranks.clone()), completion);
            Request::Fence(Group::Pmix(ranks), data)
        }
        Call::Fetch(instance, completion) => {
            pending
                .fetches
                .entry(instance)
                .or_default()
                .push(completion);
            Request::Fetch(instance)
        }
        Call::Fetched(instance, asker, data) => Request::Fetched {
            asker,
            instance,
            data,
        },
    }
}

fn follow(reply: Reply, server: &Server, pending: &Mutex<Pending>) -> Result<(), String> {
    let pending = || pending.lock().expect("nothing panics with it");
    let (completion, data) = match reply {
        Reply::Fetch { asker, instance } => return server.fetch(instance, asker),
        Reply::Fenced(group, data) => (pending().fences.remove(&group), Some(data)),
        Reply::Fetched { instance, data } => (
            pending().fetches.get_mut(&instance).and_then(Vec::pop),
            data,
        ),
    };
    completion
        .into_iter()
        .zip([data])
        .for_each(|(it, data)| it.complete(data));
    Ok(())
}

fn start(
    assignment: &Assignment,
    host: impl Fn(Call) + Send + Sync + 'static,
) -> Result<(Server, u16), String> {
    let text = |text: &str| Value::Text(text.into());
    let settings = vec![
        ("pmix.srv.nspace", text(SERVER_NAME)),
        ("pmix.srv.rank", Value::Rank(0)),
        ("pmix.hname", text(&assignment.host_names[assignment.host])),
        ("pmix.srvr.tmpdir", text(&assignment.folder)),
        ("pmix.sys.tmpdir", text(&assignment.folder)),
    ];
    let server = Server::start(&assignment.libraries, &assignment.namespace, settings, host)?;
    let ranks = assignment.layout.instances_on(assignment.host);
    server.register(ranks.clone(), facts(assignment))?;
    let variables = server.variables(ranks.start)?;
    let port = (variables.iter())
        .filter(|it| it.starts_with("PMIX_SERVER_URI"))
        .find_map(|it| it.split_once("tcp4://127.0.0.1:")?.1.parse().ok());
    Ok((
        server,
        port.ok_or("its server does not listen on 127.0.0.1")?,
    ))
}

/// What Open MPI looks up about the job, this host and each rank.
fn facts(assignment: &Assignment) -> Vec<(&'static str, Value)> {
    use Value::{Count, Flag, Rank, Short, Table, Text};
    let Assignment {
        layout, host_names, ..
    } = assignment;
    let (size, local) = (layout.instances(), layout.instances_on(assignment.host));
    let hosts = Vec::from_iter(layout.hosts_in_use());
    let ranks_on = |&host: &usize| {
        Vec::from_iter(layout.instances_on(host).map(|it| it.to_string())).join(",")
    };
    let names = Vec::from_iter(hosts.iter().map(|&host| host_names[host].as_str())).join(",");
    let ranks = Vec::from_iter(hosts.iter().map(ranks_on)).join(";");
    let mut facts = vec![
        ("pmix.jobid", Text(assignment.namespace.clone())),
        ("pmix.univ.size", Count(size)),
        ("pmix.job.size", Count(size)),
        ("pmix.max.size", Count(size)),
        ("pmix.app.size", Count(size)),
        ("pmix.job.napps", Count(1)),
        ("pmix.num.nodes", Count(hosts.len() as u32)),
        ("pmix.nmap", Text(format!("pmix[{names}]"))),
        ("pmix.pmap", Text(format!("pmix[{ranks}]"))),
        ("pmix.lpeers", Text(ranks_on(&assignment.host))),
        ("pmix.lldr", Rank(local.start)),
        ("pmix.local.size", Count(local.len() as u32)),
        ("pmix.node.size", Count(local.len() as u32)),
        ("pmix.tmpdir", Text(assignment.folder.clone())),
        ("pmix.nsdir", Text(assignment.folder.clone())),
        ("pmix.tdir.rmclean", Flag(true)),
    ];
    // Open MPI takes this key for true whatever its value, and then yields in every wait.
    if local.len() as u32 > cpus::available() {
        facts.push(("pmix.ndosub", Flag(true)));
    }
    for (node, &host) in (0..).zip(&hosts) {
        for (local_rank, rank) in (0..).zip(layout.instances_on(host)) {
            let own = vec![
                ("pmix.rank", Rank(rank)),
                ("pmix.grank", Rank(rank)),
                ("pmix.apprank", Rank(rank)),
                ("pmix.appnum", Count(0)),
                ("pmix.lrank", Short(local_rank)),
                ("pmix.nrank", Short(local_rank)),
                ("pmix.nodeid", Count(node)),
                ("pmix.hname", Text(host_names[host].clone())),
            ];
            facts.push(("pmix.pdata", Table(own)));
        }
    }
    facts
}
