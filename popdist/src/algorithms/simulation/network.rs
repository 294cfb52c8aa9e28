//! An in-memory transport with small pipes, short reads and writes, and delays.

use std::{
    collections::{HashMap, VecDeque},
    io::IoSlice,
};

use crate::{
    algorithms::{Fault, Wire},
    random::Random,
};

pub struct Network {
    pub random: Random,
    /// The instance whose turn it is.
    pub me: usize,
    pub dead: Option<usize>,
    /// Whether anything was held back that could have gone through.
    pub has_delayed: bool,
    pub bytes_sent: Vec<usize>,
    capacity: usize,
    pipes: HashMap<(usize, usize), VecDeque<u8>>,
}

impl Network {
    pub fn new(random: Random, instances: usize, capacity: usize) -> Self {
        Self {
            random,
            me: 0,
            dead: None,
            has_delayed: false,
            bytes_sent: vec![0; instances],
            capacity,
            pipes: HashMap::new(),
        }
    }

    pub fn is_drained(&self) -> bool {
        self.pipes.values().all(VecDeque::is_empty)
    }

    /// All, some or none of `possible` bytes.
    fn shorten(&mut self, possible: usize) -> usize {
        let count = match self.random.below(4) {
            0 => self.random.below(possible + 1),
            _ => possible,
        };
        self.has_delayed |= count < possible;
        count
    }

    fn pipe(&mut self, from: usize, to: usize) -> &mut VecDeque<u8> {
        self.pipes.entry((from, to)).or_default()
    }
}

impl Wire for Network {
    fn send(&mut self, peer: usize, parts: &[IoSlice]) -> Result<usize, Fault> {
        if self.dead == Some(peer) {
            return Err(Fault::Closed { peer });
        }
        let room = self.capacity - self.pipe(self.me, peer).len();
        let count = self.shorten(room.min(parts.iter().map(|part| part.len()).sum()));
        let bytes = parts.iter().flat_map(|part| part.iter());
        self.pipe(self.me, peer).extend(bytes.take(count));
        self.bytes_sent[self.me] += count;
        Ok(count)
    }

    fn peek(&mut self, peer: usize, _wanted: usize) -> Result<&[u8], Fault> {
        let available = self.pipe(peer, self.me).as_slices().0.len();
        if available == 0 && self.dead == Some(peer) {
            return Err(Fault::Closed { peer });
        }
        let count = self.shorten(available);
        Ok(&self.pipe(peer, self.me).as_slices().0[..count])
    }

    fn consume(&mut self, peer: usize, bytes: usize) {
        self.pipe(peer, self.me).drain(..bytes);
    }
}
