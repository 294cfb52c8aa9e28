//! Makes channels between instances, on demand, so that each holds only the few it needs.
//!
//! A *lane* is a set of channels with its own order of calls. Whichever end needs a channel first
//! dials. If both do, the connection from the higher instance is kept.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use rustix::io::Errno;
use tokio::task::JoinSet;

use super::Status;
use crate::{
    Config, Error, Result, Transport,
    config::random_bytes,
    coordinator::job_key,
    mutex::lock,
    net::{self, Address, Credentials, Listener, Socket, local_addresses, sleep_while_running},
    protocol::{
        handshake::Key,
        message::{Answer, Endpoint, Hello, Peer, Roster},
    },
    transport::{Channel, Mapping, SealedChannel, ShmChannel, TcpChannel},
};

/// What a channel between neighbours holds each way: a whole wave, with room to spare.
const RING_BYTES: usize = 512 << 10;
/// What all other channels of an instance hold each way together, so that memory stays bounded.
const OTHER_RINGS_BYTES: usize = 2 << 20;

pub struct Listeners {
    tcp: Listener,
    unix: Listener,
    endpoint: Endpoint,
}

impl Listeners {
    /// `control` is this end of the control connection: an address that is known to lead somewhere.
    pub fn bind(config: &Config, control: Option<SocketAddr>) -> Result<Self> {
        let (interface, addresses) = interfaces(config, control.map(|c| c.ip().to_canonical()))?;
        let bind = || {
            let socket = u64::from_le_bytes(random_bytes()?);
            let tcp = Listener::bind(&Address::Tcp((interface, 0).into()))?;
            let port = tcp.tcp_address().map_or(0, |address| address.port());
            Ok(Self {
                tcp,
                unix: Listener::bind(&unix_address(socket))?,
                endpoint: Endpoint {
                    addresses,
                    port,
                    socket,
                },
            })
        };
        bind().map_err(|cause: io::Error| Error::io(format!("listen on {interface}"), cause))
    }

    pub fn endpoint(&self) -> Endpoint {
        self.endpoint.clone()
    }
}

/// Returns the address to listen at, and the addresses at which peers should try to reach it.
fn interfaces(config: &Config, control: Option<IpAddr>) -> Result<(IpAddr, Vec<IpAddr>)> {
    let loopback = control.filter(IpAddr::is_loopback);
    let loopback = loopback.unwrap_or(Ipv4Addr::LOCALHOST.into());
    if !config.topology.spans_hosts() && !config.elasticity.is_open {
        return Ok((loopback, vec![loopback]));
    }
    let mut addresses = local_addresses();
    addresses.sort_by_key(|&address| Some(address) != control);
    addresses.push(loopback);
    let Some(subnet) = config.host_subnet else {
        return Ok((Ipv6Addr::UNSPECIFIED.into(), addresses));
    };
    match addresses
        .into_iter()
        .find(|&address| subnet.contains(address))
    {
        Some(address) => Ok((address, vec![address])),
        None => Err(Error::Config(format!(
            "the host of instance {} has no address in the subnet {subnet}",
            config.topology.instance_index()
        ))),
    }
}

fn unix_address(socket: u64) -> Address {
    Address::Unix(format!("popdist-link-{socket:016x}"))
}

enum Slot {
    Dialling,
    /// The peer's connection has won, and is being set up.
    Accepting,
    Settled(Result<Option<Box<Channel>>>),
    Taken,
}

pub struct Mesh {
    config: Config,
    peers: Vec<Peer>,
    key: Key,
    slots: Mutex<HashMap<(u64, usize), Slot>>,
    status: Arc<Status>,
    has_fallen_back: AtomicBool,
}

impl Mesh {
    /// `config` has the topology of the roster's generation. The listeners close when the tasks
    /// that this returns are dropped.
    pub fn start(
        config: &Config,
        roster: &Roster,
        listeners: Listeners,
        status: Arc<Status>,
    ) -> (Arc<Self>, JoinSet<()>) {
        let generation = roster.membership.generation.to_le_bytes();
        let mut tasks = JoinSet::new();
        let mesh = Arc::new(Self {
            config: config.clone(),
            peers: roster.peers.clone(),
            key: job_key(config).derive(&[&roster.salt[..], &generation].concat()),
            slots: Mutex::default(),
            status,
            has_fallen_back: AtomicBool::new(false),
        });
        for listener in [listeners.tcp, listeners.unix] {
            let ours = mesh.credentials_for(mesh.index());
            let (expected, mesh) = (mesh.peers.len(), mesh.clone());
            tasks.spawn(listener.serve(ours, expected, move |socket| {
                let mesh = mesh.clone();
                // A dialler that gets no answer tries TCP or reports the failure.
                async move { drop(mesh.accept(socket).await) }
            }));
        }
        (mesh, tasks)
    }

    pub fn has_fallen_back(&self) -> bool {
        self.has_fallen_back.load(Ordering::Relaxed)
    }

    pub fn is_settled(&self, lane: u64, peer: usize) -> bool {
        matches!(lock(&self.slots).get(&(lane, peer)), Some(Slot::Settled(_)))
    }

    pub fn take(&self, lane: u64, peer: usize) -> Option<Result<Option<Box<Channel>>>> {
        let mut slots = lock(&self.slots);
        let slot = slots.get_mut(&(lane, peer))?;
        match std::mem::replace(slot, Slot::Taken) {
            // Whoever asks again for a channel that could not be made gets the same answer.
            Slot::Settled(Ok(None)) => {
                *slot = Slot::Settled(Ok(None));
                return Some(Ok(None));
            }
            Slot::Settled(outcome) => return Some(outcome),
            unsettled => *slot = unsettled,
        }
        None
    }

    pub fn dial(self: &Arc<Self>, lane: u64, peer: usize, seat: usize) {
        match lock(&self.slots).entry((lane, peer)) {
            Entry::Vacant(slot) => slot.insert(Slot::Dialling),
            Entry::Occupied(_) => return,
        };
        let mesh = self.clone();
        tokio::spawn(async move {
            // This waits longer than the coordinator does, so that a stopped peer is reported as
            // silent and not as a failed connection.
            let patience = mesh.config.timeout.saturating_add(Duration::from_secs(2));
            let outcome = tokio::select! {
                outcome = mesh.connect(lane, peer) => outcome,
                () = sleep_while_running(patience) => Err(io::ErrorKind::TimedOut.into()),
            };
            let outcome = match outcome {
                Ok(channel) => Ok(Some(channel)),
                Err(error) if is_crossed(&error) => {
                    // The peer's connection settles the slot, unless the peer dies first.
                    sleep_while_running(patience).await;
                    Ok(None)
                }
                Err(error) if is_gone(&error) => Ok(None),
                // The limit that forbids shared memory would be the same after a restart.
                Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                    Err(Error::Config(error.to_string()))
                }
                Err(cause) => Err(Error::io(format!("connect to instance {seat}"), cause)),
            };
            mesh.settle(lane, peer, outcome, |slot| matches!(slot, Slot::Dialling));
        });
    }

    async fn connect(&self, lane: u64, peer: usize) -> io::Result<Box<Channel>> {
        let is_local = self.peers[peer].host == self.peers[self.index()].host;
        if is_local && self.config.transport != Transport::Tcp {
            match self.connect_by_memory(lane, peer).await {
                Err(error) if self.config.transport == Transport::Auto && !is_crossed(&error) => {}
                outcome => return outcome,
            }
        }
        let Endpoint {
            addresses, port, ..
        } = &self.peers[peer].endpoint;
        let mut addresses = addresses.clone();
        // An address that this host has too leads back here, so it is the last resort.
        let own = &self.peers[self.index()].endpoint.addresses;
        addresses.sort_by_key(|address| match is_local {
            true => !address.is_loopback(),
            false => own.contains(address),
        });
        if !is_local && addresses.len() > 1 {
            addresses.retain(|address| !address.is_loopback());
        }
        let addresses: Vec<_> = addresses
            .iter()
            .map(|&ip| Address::Tcp((ip, *port).into()))
            .collect();
        let socket = self.greet(&addresses, lane, peer).await?;
        await_answer(&socket).await?;
        Ok(self.tcp_channel(socket, peer))
    }

    async fn connect_by_memory(&self, lane: u64, peer: usize) -> io::Result<Box<Channel>> {
        let bytes = ShmChannel::memory_bytes(self.ring_bytes(peer));
        let (memory, file) = Mapping::create(bytes).map_err(|cause| {
            let problem = format!("no shared memory ({cause}): use transport auto or tcp");
            io::Error::new(cause.kind(), problem)
        })?;
        let address = unix_address(self.peers[peer].endpoint.socket);
        let socket = self.greet(&[address], lane, peer).await?;
        socket.send_file(file.as_fd()).await?;
        drop(file);
        await_answer(&socket).await?;
        let channel = ShmChannel::new(memory, socket.into_parts().0, true)?;
        Ok(Box::new(Channel::Shm(channel)))
    }

    async fn greet(&self, addresses: &[Address], lane: u64, peer: usize) -> io::Result<Socket> {
        let socket = net::dial(addresses, &self.credentials_for(peer)).await?;
        let from = self.index();
        socket.send(&Hello { from, lane }).await?;
        Ok(socket)
    }

    async fn accept(&self, socket: Socket) -> io::Result<()> {
        let Hello { from, lane } = socket.receive().await?;
        if from >= self.peers.len() {
            return Ok(());
        }
        let memory = match socket.tcp_address() {
            Some(_) => None,
            None => Some(Mapping::open(socket.receive_file().await?)?),
        };
        if !self.claim(lane, from) {
            return socket.send(&Answer::Crossed).await;
        }
        let channel = socket
            .send(&Answer::Accepted)
            .await
            .and_then(|()| match memory {
                None => Ok(self.tcp_channel(socket, from)),
                Some(memory) => {
                    let channel = ShmChannel::new(memory, socket.into_parts().0, false)?;
                    Ok(Box::new(Channel::Shm(channel)))
                }
            });
        self.settle(lane, from, Ok(channel.ok()), |_| true);
        Ok(())
    }

    /// Decides whether an incoming connection is the one to keep.
    fn claim(&self, lane: u64, from: usize) -> bool {
        let mut slots = lock(&self.slots);
        let wins = match slots.get(&(lane, from)) {
            None => true,
            Some(Slot::Dialling) => from > self.index(),
            Some(_) => false,
        };
        if wins {
            slots.insert((lane, from), Slot::Accepting);
        }
        wins
    }

    fn settle(
        &self,
        lane: u64,
        peer: usize,
        outcome: Result<Option<Box<Channel>>>,
        applies: fn(&Slot) -> bool,
    ) {
        if let Some(slot) = lock(&self.slots)
            .get_mut(&(lane, peer))
            .filter(|slot| applies(slot))
        {
            *slot = Slot::Settled(outcome);
        }
        self.status.update(|_| ());
    }

    fn tcp_channel(&self, socket: Socket, peer: usize) -> Box<Channel> {
        let is_local = self.peers[peer].host == self.peers[self.index()].host;
        if is_local && self.config.transport != Transport::Tcp {
            self.has_fallen_back.store(true, Ordering::Relaxed);
        }
        let (socket, cipher) = socket.into_parts();
        if is_local {
            // In a job on several hosts, the listener could not know beforehand that this
            // connection would be local.
            socket.expect_no_congestion();
        }
        Box::new(match cipher {
            Some(cipher) => Channel::Sealed(Box::new(SealedChannel::new(socket, cipher))),
            None => Channel::Tcp(TcpChannel::new(socket)),
        })
    }

    fn ring_bytes(&self, peer: usize) -> usize {
        let distance = peer.abs_diff(self.index());
        if distance == 1 || distance == self.peers.len() - 1 {
            return RING_BYTES;
        }
        let host = self.peers[peer].host;
        let neighbours = self.peers.iter().filter(|peer| peer.host == host).count();
        (OTHER_RINGS_BYTES / neighbours.next_power_of_two()).clamp(4 << 10, RING_BYTES)
    }

    /// Each instance listens with its own key, so a dial cannot end at the wrong one.
    fn credentials_for(&self, listener: usize) -> Credentials {
        Credentials {
            key: self.key.derive(&(listener as u64).to_le_bytes()),
            encryption: self.config.encryption,
        }
    }

    fn index(&self) -> usize {
        self.config.topology.instance_index()
    }
}

async fn await_answer(socket: &Socket) -> io::Result<()> {
    match socket.receive().await? {
        Answer::Accepted => Ok(()),
        Answer::Crossed => Err(io::ErrorKind::AlreadyExists.into()),
    }
}

fn is_crossed(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::AlreadyExists
}

fn is_gone(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    error.kind() == io::ErrorKind::UnexpectedEof
        || matches!(
            errno,
            Some(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE)
        )
}
