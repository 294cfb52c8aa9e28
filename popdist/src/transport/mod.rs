//! The data path: byte streams between two instances, driven by the calling thread.

mod mapping;
mod packet_writer;
mod sealed;
mod shm;
mod tcp;

use std::io::IoSlice;

use rustix::event::{PollFd, PollFlags};

pub use self::{mapping::Mapping, sealed::SealedChannel, shm::ShmChannel, tcp::TcpChannel};
use crate::{
    algorithms::{Fault, Wire},
    protocol::records::Tampered,
};

/// The other end is gone.
pub struct Closed;

/// Why an encrypted channel is of no more use.
#[derive(Debug, PartialEq)]
pub enum Broken {
    Closed,
    Tampered,
}

impl From<Closed> for Broken {
    fn from(_: Closed) -> Self {
        Self::Closed
    }
}

impl From<Tampered> for Broken {
    fn from(_: Tampered) -> Self {
        Self::Tampered
    }
}

impl Broken {
    fn with(self, peer: usize) -> Fault {
        match self {
            Self::Closed => Fault::Closed { peer },
            Self::Tampered => Fault::Tampered { peer },
        }
    }
}

pub enum Channel {
    Tcp(TcpChannel),
    Sealed(Box<SealedChannel>),
    Shm(ShmChannel),
}

impl Channel {
    /// Says whether this end is about to sleep, and so needs waking.
    pub fn set_sleeping(&mut self, sleeping: bool) {
        if let Self::Shm(channel) = self {
            channel.set_sleeping(sleeping);
        }
    }

    /// What to poll in order to wake once `interest` may be met.
    pub fn poll_fd(&self, interest: PollFlags) -> PollFd<'_> {
        match self {
            Self::Tcp(channel) => PollFd::new(channel.socket(), interest),
            Self::Sealed(channel) => PollFd::new(channel.socket(), interest),
            Self::Shm(channel) => PollFd::new(channel.wake_socket(), PollFlags::IN),
        }
    }

    /// To be called when polling found the descriptor ready.
    pub fn woken(&mut self) {
        if let Self::Shm(channel) = self {
            channel.drain_wakeups();
        }
    }
}

/// The channels of one lane, by peer.
pub struct Channels(pub Vec<Option<Box<Channel>>>);

impl Channels {
    pub fn get(&self, peer: usize) -> &Channel {
        self.0[peer]
            .as_ref()
            .expect("connected before the plan runs")
    }

    pub fn get_mut(&mut self, peer: usize) -> &mut Channel {
        self.0[peer]
            .as_mut()
            .expect("connected before the plan runs")
    }
}

impl Wire for Channels {
    fn send(&mut self, peer: usize, parts: &[IoSlice]) -> Result<usize, Fault> {
        match self.get_mut(peer) {
            Channel::Tcp(channel) => channel.send(parts),
            Channel::Sealed(channel) => return channel.send(parts).map_err(|it| it.with(peer)),
            Channel::Shm(channel) => channel.send(parts),
        }
        .map_err(|Closed| Fault::Closed { peer })
    }

    fn peek(&mut self, peer: usize, wanted: usize) -> Result<&[u8], Fault> {
        match self.get_mut(peer) {
            Channel::Tcp(channel) => channel.peek(wanted),
            Channel::Sealed(channel) => return channel.peek().map_err(|it| it.with(peer)),
            Channel::Shm(channel) => channel.peek(),
        }
        .map_err(|Closed| Fault::Closed { peer })
    }

    fn consume(&mut self, peer: usize, bytes: usize) {
        match self.get_mut(peer) {
            Channel::Tcp(channel) => channel.consume(bytes),
            Channel::Sealed(channel) => channel.consume(bytes),
            Channel::Shm(channel) => channel.consume(bytes),
        }
    }

    fn read_directly(
        &mut self,
        peer: usize,
        target: &mut [u8],
        origin: usize,
    ) -> Option<Result<usize, Fault>> {
        match self.get_mut(peer) {
            Channel::Tcp(channel) if channel.should_bypass_buffer(target.len(), origin) => Some(
                channel
                    .read(target)
                    .map_err(|Closed| Fault::Closed { peer }),
            ),
            _ => None,
        }
    }
}
