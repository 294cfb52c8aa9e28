//! The data path: byte streams between two instances, driven by the calling thread.

mod courier;
mod mapping;
mod shm;
mod tcp;

use std::io::IoSlice;

use rustix::event::{PollFd, PollFlags};

pub use self::{mapping::Mapping, shm::ShmLink, tcp::TcpLink};
use crate::schedule::{Fault, Wire};

/// The other end is gone.
pub struct Closed;

pub enum Link {
    Tcp(TcpLink),
    Shm(ShmLink),
}

impl Link {
    /// Says whether this end is about to sleep, and so needs waking.
    pub fn set_sleeping(&mut self, sleeping: bool) {
        if let Self::Shm(link) = self {
            link.set_sleeping(sleeping);
        }
    }

    /// What to poll in order to wake once `interest` may be met.
    pub fn poll_fd(&self, interest: PollFlags) -> PollFd<'_> {
        match self {
            Self::Tcp(link) => PollFd::new(link.socket(), interest),
            Self::Shm(link) => PollFd::new(link.doorbell(), PollFlags::IN),
        }
    }

    /// To be called when polling found the descriptor ready.
    pub fn woken(&mut self) {
        if let Self::Shm(link) = self {
            link.answer_doorbell();
        }
    }
}

/// The links of one lane, by peer.
pub struct Links(pub Vec<Option<Box<Link>>>);

impl Links {
    pub fn get(&self, peer: usize) -> &Link {
        self.0[peer].as_ref().expect("linked before the plan runs")
    }

    pub fn get_mut(&mut self, peer: usize) -> &mut Link {
        self.0[peer].as_mut().expect("linked before the plan runs")
    }
}

impl Wire for Links {
    fn send(&mut self, peer: usize, parts: &[IoSlice]) -> Result<usize, Fault> {
        match self.get_mut(peer) {
            Link::Tcp(link) => link.send(parts),
            Link::Shm(link) => link.send(parts),
        }
        .map_err(|Closed| Fault::Closed { peer })
    }

    fn peek(&mut self, peer: usize, wanted: usize) -> Result<&[u8], Fault> {
        match self.get_mut(peer) {
            Link::Tcp(link) => link.peek(wanted),
            Link::Shm(link) => link.peek(),
        }
        .map_err(|Closed| Fault::Closed { peer })
    }

    fn consume(&mut self, peer: usize, bytes: usize) {
        match self.get_mut(peer) {
            Link::Tcp(link) => link.consume(bytes),
            Link::Shm(link) => link.consume(bytes),
        }
    }

    fn read_directly(
        &mut self,
        peer: usize,
        target: &mut [u8],
        origin: usize,
    ) -> Option<Result<usize, Fault>> {
        match self.get_mut(peer) {
            Link::Tcp(link) if link.should_bypass_buffer(target.len(), origin) => {
                Some(link.read(target).map_err(|Closed| Fault::Closed { peer }))
            }
            _ => None,
        }
    }
}
