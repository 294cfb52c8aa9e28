//! An asynchronous stream socket, TCP or Unix, that can be read and written at once.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    time::Duration,
};

use rustix::{
    io::Errno,
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, SocketAddrAny, SocketFlags, SocketType, sockopt,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{Interest, unix::AsyncFd};

use super::{Address, fork::CloseOnFork};
use crate::{
    config::random_bytes,
    framing,
    protocol::handshake::{self, Greeting, Key, Proof, Refusal, Role},
};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A non-blocking socket that no child process inherits.
pub struct Descriptor {
    _watch: CloseOnFork,
    owned: OwnedFd,
}

impl Descriptor {
    pub(super) fn new(owned: OwnedFd) -> Self {
        Self {
            _watch: CloseOnFork::new(owned.as_raw_fd()),
            owned,
        }
    }

    /// A socket that is to dial `address`, or to listen at it.
    pub(super) fn open(address: &SocketAddrAny) -> io::Result<Self> {
        let family = address.address_family();
        let descriptor = Self::new(net::socket_with(family, SocketType::STREAM, FLAGS, None)?);
        if SocketAddr::try_from(address.clone()).is_ok_and(|tcp| tcp.ip().is_loopback()) {
            descriptor.expect_no_congestion();
        }
        Ok(descriptor)
    }

    /// Chooses Reno as the congestion control of a connection within one host, where BBR's pacing
    /// would only slow it down. Any user may choose Reno. Call this before connecting if possible,
    /// since a socket that has used BBR stays paced.
    pub fn expect_no_congestion(&self) {
        sockopt::set_tcp_congestion(self, "reno").ok();
    }

    pub(super) fn register(self) -> io::Result<AsyncFd<Self>> {
        // SAFETY: a `Descriptor` owns its number, which never changes and stays open until the drop.
        Ok(unsafe { AsyncFd::register(self) }?)
    }

    /// `None` for a Unix socket.
    pub fn tcp_address(&self) -> Option<SocketAddr> {
        net::getsockname(self).ok()?.try_into().ok()
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owned.as_fd()
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.owned.as_raw_fd()
    }
}

pub struct Socket(AsyncFd<Descriptor>);

impl Socket {
    pub(super) fn new(descriptor: Descriptor) -> io::Result<Self> {
        if descriptor.tcp_address().is_some() {
            sockopt::set_tcp_nodelay(&descriptor, true)?;
        } else if sockopt::socket_peercred(&descriptor)?.uid != rustix::process::geteuid() {
            // Abstract sockets have no file permissions, and a job on one host may have no secret.
            let problem = "it belongs to another user";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
        }
        descriptor.register().map(Self)
    }

    pub(super) async fn connect(address: &Address) -> io::Result<Self> {
        let raw = address.to_raw()?;
        let descriptor = Descriptor::open(&raw)?;
        loop {
            match net::connect(&descriptor, &raw) {
                // A Unix listener's queue is full.
                Err(Errno::AGAIN) => tokio::time::sleep(Duration::from_millis(5)).await,
                Ok(()) | Err(Errno::INPROGRESS) => break,
                Err(error) => return Err(error.into()),
            }
        }
        let socket = Self::new(descriptor)?;
        socket.0.writable().await?.retain_ready();
        sockopt::socket_error(&socket.0)??;
        // Dialling a free local port can end in a connection to oneself.
        if net::getpeername(&socket.0)? == Some(net::getsockname(&socket.0)?) {
            return Err(Errno::CONNREFUSED.into());
        }
        Ok(socket)
    }

    pub fn tcp_address(&self) -> Option<SocketAddr> {
        self.0.get_ref().tcp_address()
    }

    pub fn into_descriptor(self) -> Descriptor {
        self.0.into_inner()
    }

    pub(super) async fn authenticate_as_dialler(&self, key: &Key) -> io::Result<()> {
        let theirs: Greeting = self.read_array().await?;
        handshake::check_greeting(&theirs).map_err(refused)?;
        let ours = handshake::greeting(random_bytes()?);
        let proof = key.prove(Role::Dialler, &theirs, &ours);
        self.write_all(&[ours, proof].concat()).await?;
        let proof: Proof = self.read_array().await?;
        key.verify(Role::Listener, &theirs, &ours, &proof)
            .map_err(refused)
    }

    pub(super) async fn authenticate_as_listener(&self, key: &Key) -> io::Result<()> {
        let ours = handshake::greeting(random_bytes()?);
        self.write_all(&ours).await?;
        let theirs: Greeting = self.read_array().await?;
        let proof: Proof = self.read_array().await?;
        let verdict = key.verify(Role::Dialler, &ours, &theirs, &proof);
        // A stranger gets zeros: a clear refusal, and nothing to guess the secret from.
        let proof = verdict.map(|()| key.prove(Role::Listener, &ours, &theirs));
        self.write_all(&proof.unwrap_or_default()).await?;
        verdict.map_err(refused)
    }

    pub async fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.write_all(&framing::frame(message)).await
    }

    /// Reads one message. Dropping the future halfway loses the bytes that it has read.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut body = vec![0; framing::body_length(self.read_array().await?)?];
        self.read_exact(&mut body).await?;
        framing::parse(&body)
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let send = |socket: &Descriptor| Ok(net::send(socket, bytes, SendFlags::NOSIGNAL)?);
            bytes = &bytes[self.0.async_io(Interest::WRITABLE, send).await?..];
        }
        Ok(())
    }

    /// Passes an open file over a Unix socket.
    pub async fn send_file(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        let send = |socket: &Descriptor| {
            let files = [file];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&files));
            let byte = [IoSlice::new(&[0])];
            net::sendmsg(socket, &byte, &mut control, SendFlags::NOSIGNAL)?;
            Ok(())
        };
        self.0.async_io(Interest::WRITABLE, send).await
    }

    pub async fn receive_file(&self) -> io::Result<OwnedFd> {
        let receive = |socket: &Descriptor| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let mut byte = [0];
            let buffers = &mut [IoSliceMut::new(&mut byte)];
            net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?;
            let file = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            file.ok_or_else(|| io::Error::other("no file arrived"))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }

    async fn read_array<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).await?;
        Ok(bytes)
    }

    async fn read_exact(&self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let read = |socket: &Descriptor| Ok(rustix::io::read(socket, &mut *bytes)?);
            match self.0.async_io(Interest::READABLE, read).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => bytes = &mut bytes[count..],
            }
        }
        Ok(())
    }
}

fn refused(refusal: Refusal) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, refusal)
}
