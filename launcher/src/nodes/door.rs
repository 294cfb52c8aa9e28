//! Where node 0 lets the launchers of other nodes in.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::time::Duration;

use popdist::net::{Address, Listener, Socket};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{HANDSHAKE_WAIT, JoinOffer, JoinRequest, Terms};
use crate::config::Config;
use crate::connections::Joined;
use crate::options::MAX_INSTANCES;
use crate::output::Console;
use crate::protocol::{self, ToAgent};
use crate::route::Route;
use crate::sys::{network, ports};

/// How many connections to the master port are answered at once.
const OFFERS_MAX: usize = 256;

/// The master port, which only one launcher of a host can hold.
pub(crate) struct Entrance(std::net::TcpListener);

pub(crate) struct Door {
    /// Whether other hosts can reach it.
    pub is_open: bool,
    visits: mpsc::UnboundedReceiver<Result<Joined, String>>,
    tasks: JoinSet<()>,
}

impl Entrance {
    /// `None` if another launcher is node 0.
    pub fn claim(config: &Config) -> io::Result<Option<Self>> {
        let torchrun = &config.options.torchrun;
        let (host, port) = (torchrun.master_host(), torchrun.meeting_port());
        let is_host = match &config.elastic {
            Some(elastic) => elastic.is_host,
            None => Some(config.node_rank == Some(0)),
        };
        if !is_host.unwrap_or_else(|| host.is_none_or(is_this_host)) {
            return Ok(None);
        }
        let problem = match listen(host, port) {
            Ok(listener) => return Ok(Some(Self(listener))),
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                format!("cannot listen on port {port}, where the nodes meet: {error}")
            }
            Err(_) if is_host.is_none() => return Ok(None),
            Err(_) => ports::taken_message(port),
        };
        Err(io::Error::other(problem))
    }
}

fn is_this_host(name: &str) -> bool {
    let own_name = nix::unistd::gethostname().unwrap_or_default();
    let is_own = |ip: IpAddr| ip.is_loopback() || network::interface_with(ip).is_some();
    match (name, 0).to_socket_addrs() {
        Ok(mut addresses) => own_name == name || addresses.any(|it| is_own(it.ip())),
        // The name of a pod resolves only some time after it has started.
        Err(_) => [name.split('.').next(), Some(name)].contains(&own_name.to_str()),
    }
}

/// Listens on loopback only if the master address is `localhost` or a loopback address. Any other
/// name could resolve to 127.0.1.1 here and to the real address elsewhere.
fn listen(master: Option<&str>, port: u16) -> io::Result<std::net::TcpListener> {
    let master = master.filter(|&host| host != "localhost");
    match master.map_or(Ok(Ipv4Addr::LOCALHOST.into()), str::parse::<IpAddr>) {
        Ok(address) if address.is_loopback() => std::net::TcpListener::bind((address, port)),
        _ => network::listen_everywhere(port),
    }
}

impl Door {
    pub fn open(
        Entrance(master): Entrance,
        config: &Config,
        console: &Console,
    ) -> io::Result<Self> {
        let address = master.local_addr()?;
        let is_open = !address.ip().is_loopback();
        if is_open && super::shared_secret().is_empty() {
            console.note(format!(
                "warning: anyone who reaches port {} may join this job. To prevent that, set the \
                 same POPDIST_SECRET on every node",
                address.port()
            ));
        }
        let interface = if is_open {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            address.ip()
        };
        let joining = Listener::bind(&Address::Tcp((interface, 0).into()))?;
        let port = joining.tcp_address().map_or(0, |it| it.port());
        let (visitor, visits) = mpsc::unbounded_channel();
        let (terms, mut tasks) = (Terms::of(config), JoinSet::new());
        let expected = terms.nodes.most as usize;
        tasks.spawn(make_offers(network::register(master)?, JoinOffer { port }));
        tasks.spawn(
            joining.serve(super::credentials(config), expected, move |socket| {
                let (terms, visitor) = (terms.clone(), visitor.clone());
                async move {
                    if let Ok(Some(visit)) = timeout(HANDSHAKE_WAIT, hear(socket, &terms)).await {
                        let _ = visitor.send(visit);
                    }
                }
            }),
        );
        Ok(Self {
            is_open,
            visits,
            tasks,
        })
    }

    /// The next node whose terms are the job's, or why one was turned away. Cancel safe.
    pub async fn next(&mut self) -> Result<Joined, String> {
        self.visits.recv().await.expect("the listener has a sender")
    }

    /// The master port is free again on return.
    pub async fn close(mut self) {
        self.tasks.shutdown().await;
    }
}

async fn make_offers(master: TcpListener, offer: JoinOffer) {
    let mut offers = JoinSet::new();
    loop {
        tokio::select! {
            accepted = master.accept(), if offers.len() < OFFERS_MAX => match accepted {
                Ok((stream, _)) => drop(offers.spawn(timeout(HANDSHAKE_WAIT, send_offer(stream, offer)))),
                // Descriptors have run out.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            },
            Some(_) = offers.join_next() => {}
        }
    }
}

async fn send_offer(mut stream: TcpStream, offer: JoinOffer) -> io::Result<()> {
    protocol::greet(&mut stream).await?;
    protocol::write(&mut stream, &offer).await?;
    // Wait for the other end to close. The end that closes first stays in TIME_WAIT, which would
    // keep the program from binding the master port.
    stream.read_u8().await.map(drop)
}

async fn hear(socket: Socket, terms: &Terms) -> Option<Result<Joined, String>> {
    let request: JoinRequest = socket.receive().await.ok()?;
    let node = Joined {
        rank: request.rank,
        instances: request.instances,
        route: Route {
            launcher: socket.tcp_address()?.ip().to_canonical(),
            host: socket.peer_address()?.ip().to_canonical(),
        },
        socket,
    };
    Some(match objection(&request, terms) {
        Some(reason) => Err(turn_away(node, &reason).await),
        None => Ok(node),
    })
}

fn objection(request: &JoinRequest, ours: &Terms) -> Option<String> {
    let theirs = &request.terms;
    let named = |terms: &Terms| {
        terms
            .run_id
            .as_ref()
            .map_or("none".into(), |id| format!("{id:?}"))
    };
    Some(if theirs.nodes != ours.nodes {
        format!(
            "it has --nnodes {}, and node 0 has {}",
            theirs.nodes, ours.nodes
        )
    } else if theirs.is_elastic != ours.is_elastic {
        "give --node-rank on every node, or on none".into()
    } else if theirs.run_id != ours.run_id {
        format!(
            "its --rdzv-id is {}, and the job's is {}",
            named(theirs),
            named(ours)
        )
    } else if !(1..=MAX_INSTANCES).contains(&request.instances) {
        format!("it asks for {} instances", request.instances)
    } else {
        return None;
    })
}

/// Tells the node why it cannot join, and returns the same sentence.
pub(super) async fn turn_away(node: Joined, reason: &str) -> String {
    let objection = match node.rank {
        Some(rank) => format!("node {rank} cannot join: {reason}"),
        None => format!("the node at {} cannot join: {reason}", node.route.host),
    };
    for message in [
        ToAgent::Note(format!("error: {objection}")),
        ToAgent::Finish { status: 2 },
    ] {
        let _ = node.socket.send(&message).await;
    }
    objection
}
