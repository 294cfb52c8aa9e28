//! The port at which instances find PMIx. The server behind it starts when the first one connects,
//! with that process's own `libpmix`. So a job without Open MPI pays for no server, and neither a
//! wrapper script nor a late `import` can hide Open MPI from the launcher.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::net::{Ipv4Addr, Shutdown};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::Pid;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, mpsc};
use tokio::task::JoinSet;

use crate::agent::pipes::LauncherOutbox;
use crate::agent::{Host, make_scratch};
use crate::mpi::pmix::{self, Assignment, ToServer};
use crate::mpi::{Protocols, Reply, Request};
use crate::protocol::{self, FromAgent, Start};
use crate::sys::spawn::{self, Child};
use crate::sys::{cpus, descendants};

/// The server has this long to remove its clients' shared memory.
const EXIT_WAIT: Duration = Duration::from_secs(1);
/// The server hands data over in messages, and keeps none in files.
const DATA_STORE: &str = "hash";

pub(super) struct Gateway {
    shared: Rc<Shared>,
    variables: Vec<(&'static str, String)>,
    /// Those that the user's own settings override.
    defaults: Vec<(&'static str, &'static str)>,
}

struct Shared {
    start: Start,
    /// Only the job's own processes know it, and the server admits no other.
    namespace: String,
    /// If not, the port only catches a library that would make a job of one without it.
    is_offered: bool,
    binary: PathBuf,
    scratch: PathBuf,
    to_launcher: Rc<LauncherOutbox>,
    to_server: mpsc::UnboundedSender<ToServer>,
    /// Replies wait here until the server has started.
    for_server: RefCell<Option<mpsc::UnboundedReceiver<ToServer>>>,
    server_port: OnceCell<Option<u16>>,
    server: RefCell<Option<(UnixStream, Child)>>,
    tasks: RefCell<JoinSet<io::Result<()>>>,
}

impl Gateway {
    pub fn open(host: &Host, start: &Start) -> io::Result<Self> {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let address = format!("{}.0;tcp4://{}", pmix::SERVER_NAME, listener.local_addr()?);
        let (to_server, for_server) = mpsc::unbounded_channel();
        let shared = Rc::new(Shared {
            start: start.clone(),
            namespace: format!("poprun-{}", start.job.nonce),
            is_offered: host.setup.mpi != Protocols::Pmi,
            binary: host.binary.clone(),
            scratch: host.scratch.clone(),
            to_launcher: Rc::clone(&host.to_launcher),
            to_server,
            for_server: Some(for_server).into(),
            server_port: OnceCell::new(),
            server: RefCell::default(),
            tasks: RefCell::default(),
        });
        shared.spawn(Rc::clone(&shared).accept(TcpListener::from_std(listener)?));

        let mut variables = vec![
            ("PMIX_NAMESPACE", shared.namespace.clone()),
            ("PMIX_HOSTNAME", start.job.host_names[start.host].clone()),
            ("PMIX_SECURITY_MODE", "native".into()),
            ("PMIX_GDS_MODULE", DATA_STORE.into()),
        ];
        // The name tells a client the server's version, which will be its own.
        let names = [
            "PMIX_SERVER_URI21",
            "PMIX_SERVER_URI3",
            "PMIX_SERVER_URI4",
            "PMIX_SERVER_URI41",
        ];
        variables.extend(names.map(|name| (name, address.clone())));
        // Open MPI 4 would otherwise run alone, since it knows neither this launcher nor, in a batch
        // script, a step of Slurm's. MPICH would refuse to choose between the two protocols.
        let mut defaults = vec![("OMPI_MCA_schizo", "ompi"), ("MPIR_CVAR_PMI_VERSION", "1")];
        if start.job.layout.per_host[start.host] > cpus::available() {
            defaults.push(("OMPI_MCA_mpi_oversubscribe", "1"));
        }
        let is_exported = |name: &str| host.setup.exports.iter().any(|it| it.name == name);
        defaults.retain(|(name, _)| std::env::var_os(name).is_none() && !is_exported(name));
        Ok(Self {
            shared,
            variables,
            defaults,
        })
    }

    pub fn equip(&self, command: &mut Command, instance: u32) {
        command
            .envs(self.variables.iter().cloned())
            .envs(self.defaults.iter().copied());
        command.env("PMIX_RANK", instance.to_string());
        // With this, Open MPI 4 prefers PMIx to a scheduler's own protocol.
        command.env("PMIX_ID", format!("{}.{instance}", self.shared.namespace));
    }

    pub fn has_server(&self) -> bool {
        self.shared.server.borrow().is_some()
    }

    pub fn pass_on(&self, reply: Reply) {
        let _ = self.shared.to_server.send(ToServer::Reply(reply));
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.shared.tasks.take();
        if let Some((mut socket, _process)) = self.shared.server.take() {
            let _ = (socket.shutdown(Shutdown::Write))
                .and_then(|()| socket.set_nonblocking(false))
                .and_then(|()| socket.set_read_timeout(Some(EXIT_WAIT)))
                .and_then(|()| socket.read_to_end(&mut Vec::new()));
        }
    }
}

impl Shared {
    fn spawn(&self, task: impl Future<Output = io::Result<()>> + 'static) {
        self.tasks.borrow_mut().spawn_local(task);
    }

    async fn accept(self: Rc<Self>, listener: TcpListener) -> io::Result<()> {
        loop {
            match listener.accept().await {
                Ok((client, _)) => self.spawn(Rc::clone(&self).relay(client)),
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    async fn relay(self: Rc<Self>, mut client: TcpStream) -> io::Result<()> {
        let (mut greeting, name) = ([0; 512], self.namespace.as_bytes());
        let length = client.peek(&mut greeting).await?;
        if !greeting[..length].windows(name.len()).any(|it| it == name) {
            return Ok(());
        }
        let start = || async {
            let client = Client::find(&self.namespace);
            let started = match self.is_offered {
                true => self.start_server(&client).await.map_err(|reason| {
                    format!("uses PMIx, as Open MPI does, and no server for it starts: {reason}")
                }),
                false => Err("asks for PMIx, as Open MPI does: leave out --mpi pmi".into()),
            };
            if started.is_err() {
                self.forget_server();
            }
            started
                .map_err(|what| self.give_up(client.instance, what))
                .ok()
        };
        let Some(port) = *self.server_port.get_or_init(start).await else {
            // If the connection closed, the library would go on as a job of one.
            return std::future::pending().await;
        };
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        tokio::io::copy_bidirectional(&mut client, &mut server)
            .await
            .map(drop)
    }

    /// The agent reaps a server that ends by itself, whose pid may then become another's.
    fn forget_server(&self) {
        std::mem::forget(self.server.take().map(|(_, process)| process));
    }

    fn give_up(&self, instance: Option<u32>, what: String) {
        let first = self.start.job.layout.instances_on(self.start.host).start;
        let instance = instance.unwrap_or(first);
        (self.to_launcher).send(FromAgent::Mpi(Request::Unserved { instance, what }));
    }

    async fn start_server(self: &Rc<Self>, client: &Client) -> Result<u16, String> {
        make_scratch(&self.scratch)?;
        let job = &self.start.job;
        let folder = self.scratch.join(format!("mpi-{}", job.generation));
        make_scratch(&folder)?;
        let assignment = Assignment {
            libraries: client.libraries.clone(),
            namespace: self.namespace.clone(),
            layout: job.layout.clone(),
            host: self.start.host,
            host_names: job.host_names.clone(),
            folder: folder.to_string_lossy().into(),
        };
        let launch = async {
            let mut socket = self.spawn_server(client)?;
            protocol::write(&mut socket, &assignment).await?;
            let port: Result<u16, String> = protocol::read(&mut socket).await?;
            io::Result::Ok((socket, port))
        };
        let (socket, port) = launch.await.map_err(|error| format!("it ended: {error}"))?;
        let port = port?;
        let (mut reader, mut writer) = socket.into_split();
        let mut for_server = self.for_server.take().expect("the server starts once");
        self.spawn(async move {
            while let Some(message) = for_server.recv().await {
                protocol::write(&mut writer, &message).await?;
            }
            Ok(())
        });
        let (shared, instance) = (Rc::clone(self), client.instance);
        self.spawn(async move {
            while let Ok(request) = protocol::read(&mut reader).await {
                shared.to_launcher.send(FromAgent::Mpi(request));
                let _ = shared.to_server.send(ToServer::Noted);
            }
            shared.forget_server();
            shared.give_up(instance, "lost its PMIx server, which has died".into());
            Ok(())
        });
        Ok(port)
    }

    fn spawn_server(&self, client: &Client) -> io::Result<tokio::net::UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(&self.binary);
        command
            .args([pmix::FLAG, "server"])
            .envs(client.variables.iter().cloned());
        command.env("PMIX_MCA_gds", DATA_STORE);
        let nothing = std::fs::File::options().write(true).open("/dev/null")?;
        let server = spawn::Detached {
            streams: [Some(theirs.into()), Some(nothing.into()), None],
            shares_our_session: true,
            ..Default::default()
        };
        let process = Child(server.start(&command)?);
        ours.set_nonblocking(true)?;
        self.server.replace(Some((ours.try_clone()?, process)));
        tokio::net::UnixStream::from_std(ours)
    }
}

/// A process of the job that has loaded PMIx.
struct Client {
    instance: Option<u32>,
    libraries: Vec<PathBuf>,
    /// Those of its variables through which the libraries find their own parts.
    variables: Vec<(OsString, OsString)>,
}

impl Client {
    /// A program that was linked statically may still get on with the system's library.
    fn find(namespace: &str) -> Self {
        let mut processes = descendants::all().into_iter();
        processes
            .find_map(|it| Self::of(it.pid, namespace))
            .unwrap_or(Self {
                instance: None,
                libraries: vec!["libpmix.so.2".into()],
                variables: Vec::new(),
            })
    }

    fn of(pid: Pid, namespace: &str) -> Option<Self> {
        let files = descendants::mapped_files(pid);
        let named = |prefixes: &[&str]| {
            let has_prefix = |path: &Path| {
                let name = path.file_name().unwrap_or_default().as_bytes();
                prefixes.iter().any(|it| name.starts_with(it.as_bytes()))
            };
            files
                .iter()
                .map(|(path, _)| path.clone())
                .find(|it| has_prefix(it))
        };
        // Open MPI 4 may have PMIx built into one of its plug-ins.
        let built_in = || Some(vec![named(&["libopen-pal"])?, named(&["mca_pmix_pmix"])?]);
        let libraries = (named(&["libpmix.", "libpmix-"]).map(|it| vec![it])).or_else(built_in)?;
        let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
        let pairs = environment.split(|&byte| byte == 0).filter_map(|entry| {
            let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
            Some((
                std::str::from_utf8(name).ok()?,
                OsStr::from_bytes(&value[1..]),
            ))
        });
        let value_of = |wanted| pairs.clone().find(|&(name, _)| name == wanted)?.1.to_str();
        let is_needed = |name: &str| {
            name == "LD_LIBRARY_PATH" || name.ends_with("_PREFIX") || name.starts_with("PMIX_MCA_")
        };
        let needed = pairs.clone().filter(|(name, _)| is_needed(name));
        (value_of("PMIX_NAMESPACE") == Some(namespace)).then(|| Self {
            instance: value_of("PMIX_RANK").and_then(|rank| rank.parse().ok()),
            libraries,
            variables: needed
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        })
    }
}
