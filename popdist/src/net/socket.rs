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
    Encryption,
    config::random_bytes,
    framing,
    protocol::{
        handshake::{self, Handshake, Key, Refusal},
        records::{Cipher, HEAD_BYTES, PAYLOAD_BYTES_MAX, record_bytes},
    },
};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A non-blocking socket that no child process inherits.
pub struct Descriptor {
    _watch: CloseOnFork,
    owned: OwnedFd,
}

impl Descriptor {
    pub(crate) fn new(owned: OwnedFd) -> Self {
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

/// What one end brings to a handshake.
#[derive(Clone)]
pub struct Credentials {
    pub key: Key,
    pub encryption: Encryption,
}

pub struct Socket {
    io: AsyncFd<Descriptor>,
    cipher: Option<Cipher>,
}

impl Socket {
    pub(super) fn new(descriptor: Descriptor) -> io::Result<Self> {
        if descriptor.tcp_address().is_some() {
            sockopt::set_tcp_nodelay(&descriptor, true)?;
        } else if sockopt::socket_peercred(&descriptor)?.uid != rustix::process::geteuid() {
            // Abstract sockets have no file permissions, and a job on one host may have no secret.
            let problem = "it belongs to another user";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
        }
        descriptor.register().map(|io| Self { io, cipher: None })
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
        socket.io.writable().await?.retain_ready();
        sockopt::socket_error(&socket.io)??;
        // Dialling a free local port can end in a connection to oneself.
        if net::getpeername(&socket.io)? == Some(net::getsockname(&socket.io)?) {
            return Err(Errno::CONNREFUSED.into());
        }
        Ok(socket)
    }

    pub fn tcp_address(&self) -> Option<SocketAddr> {
        self.io.get_ref().tcp_address()
    }

    /// The address of the other end, over TCP.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        net::getpeername(&self.io).ok()??.try_into().ok()
    }

    pub(crate) fn into_parts(self) -> (Descriptor, Option<Cipher>) {
        (self.io.into_inner(), self.cipher)
    }

    /// Ends the connection, for whoever else holds this socket too.
    pub fn shut_down(&self) {
        net::shutdown(&self.io, net::Shutdown::Both).ok();
    }

    fn wants_encryption(&self, encryption: Encryption) -> bool {
        let Some(own) = self.tcp_address().map(|it| it.ip().to_canonical()) else {
            return false;
        };
        let peer = self.peer_address().map(|it| it.ip().to_canonical());
        match encryption {
            Encryption::Auto => !peer.is_some_and(|peer| peer.is_loopback() || peer == own),
            Encryption::On => true,
            Encryption::Off => false,
        }
    }

    pub(super) async fn authenticate_as_dialler(&mut self, ours: &Credentials) -> io::Result<()> {
        let (greeting, encrypts) = (
            self.read_array().await?,
            self.wants_encryption(ours.encryption),
        );
        let mut handshake = Handshake::of_dialler(&ours.key, &greeting, encrypts)?;
        self.write_all(&handshake.prove()?).await?;
        handshake.verify(&self.read_array().await?)?;
        self.cipher = handshake.finish();
        Ok(())
    }

    pub(super) async fn authenticate_as_listener(&mut self, ours: &Credentials) -> io::Result<()> {
        let greeting = handshake::greeting(random_bytes()?);
        self.write_all(&greeting).await?;
        let (proof, encrypts) = (
            self.read_array().await?,
            self.wants_encryption(ours.encryption),
        );
        let mut handshake = Handshake::of_listener(&ours.key, &greeting, encrypts);
        let answer = handshake.verify(&proof).and_then(|()| handshake.prove());
        self.write_all(&answer.unwrap_or(handshake::REFUSAL))
            .await?;
        answer?;
        self.cipher = handshake.finish();
        Ok(())
    }

    /// Only one task may send at a time.
    pub async fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_frame(&framing::frame(message)).await
    }

    pub async fn send_frame(&self, frame: &[u8]) -> io::Result<()> {
        let Some(cipher) = &self.cipher else {
            return self.write_all(frame).await;
        };
        for payload in frame.chunks(PAYLOAD_BYTES_MAX) {
            let mut record = vec![0; record_bytes(payload.len())];
            cipher.seal(payload, &mut record);
            self.write_all(&record).await?;
        }
        Ok(())
    }

    /// Reads one message. Dropping the future halfway loses the bytes that it has read.
    ///
    /// An error of the kind `InvalidData` means that bytes were changed on the way.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let Some(cipher) = &self.cipher else {
            let mut body = vec![0; framing::body_length(self.read_array().await?)?];
            self.read_exact(&mut body).await?;
            return framing::parse(&body);
        };
        let mut frame = Vec::new();
        loop {
            frame.extend(self.read_record(cipher).await?);
            if let Some((&prefix, body)) = frame.split_first_chunk()
                && body.len() >= framing::body_length(prefix)?
            {
                return framing::parse(body);
            }
        }
    }

    async fn read_record(&self, cipher: &Cipher) -> io::Result<Vec<u8>> {
        let tampered = |cause| io::Error::new(io::ErrorKind::InvalidData, cause);
        let head: [u8; HEAD_BYTES] = self.read_array().await?;
        let mut body = vec![0; cipher.open_head(&head).map_err(tampered)?];
        self.read_exact(&mut body).await?;
        let mut payload = vec![0; body.len()];
        let length = cipher.open(&body, &mut payload).map_err(tampered)?;
        payload.truncate(length);
        Ok(payload)
    }

    async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let send = |socket: &Descriptor| Ok(net::send(socket, bytes, SendFlags::NOSIGNAL)?);
            bytes = &bytes[self.io.async_io(Interest::WRITABLE, send).await?..];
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
        self.io.async_io(Interest::WRITABLE, send).await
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
        self.io.async_io(Interest::READABLE, receive).await
    }

    async fn read_array<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).await?;
        Ok(bytes)
    }

    async fn read_exact(&self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let read = |socket: &Descriptor| Ok(rustix::io::read(socket, &mut *bytes)?);
            match self.io.async_io(Interest::READABLE, read).await? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => bytes = &mut bytes[count..],
            }
        }
        Ok(())
    }
}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> Self {
        Self::new(io::ErrorKind::PermissionDenied, refusal)
    }
}
