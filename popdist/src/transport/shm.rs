//! A channel through shared memory.
//!
//! Each direction has a ring of *cells* and a ring of *bulk* bytes. A packet is one cell, which
//! holds its number, its lengths and its first bytes, plus a stretch of bulk. So a small message
//! moves only a few cache lines that are always warm, and a large one is added straight from the ring.
//! The Unix socket over which the memory was passed wakes a sleeper, and tells of a death.

use std::{
    io::{self, IoSlice},
    ops::Range,
    sync::atomic::{Ordering, fence},
};

use rustix::{
    io::Errno,
    net::{self, SendFlags},
};

use super::{Closed, Mapping, packet_writer::PacketWriter};
use crate::{copy::prefetch, net::Descriptor};

const LINE: usize = 64;
const CELL_BYTES: usize = 6 * LINE;
const INLINE_BYTES: usize = CELL_BYTES - 8;
/// The bits of a cell's first word that count its inline bytes.
const INLINE_BITS: u32 = 10;
/// With this many, the bulk starts on a page.
const CELLS: usize = 74;

// These are the offsets within the memory of one direction. The first two words each get two cache
// lines, because CPUs fetch lines in pairs.
/// Written by the reader: the packets it has finished, and the bulk bytes they covered.
const RELEASED_AT: usize = 0;
/// Written by the reader: whether it needs waking, for either direction.
const SLEEPING_AT: usize = 2 * LINE;
const CELLS_AT: usize = 4 * LINE;
const BULK_AT: usize = CELLS_AT + CELLS * CELL_BYTES;

/// Small enough that the reader works on one packet while the writer fills the next.
const PACKET_BYTES_MAX: usize = 64 << 10;

/// How far one end has come in one direction.
#[derive(Clone, Copy, Default)]
struct Position {
    packets: u64,
    bulk: u64,
}

impl Position {
    fn cell(self) -> usize {
        CELLS_AT + (self.packets % CELLS as u64) as usize * CELL_BYTES
    }

    fn after(self, bulk_bytes: usize) -> Self {
        Self {
            packets: self.packets + 1,
            bulk: self.bulk + bulk_bytes.next_multiple_of(LINE) as u64,
        }
    }

    /// Packs the low 32 bits of both counts into one word, which is enough to tell how far apart
    /// the two ends are.
    fn pack(self) -> u64 {
        (self.packets << 32) | u64::from(self.bulk as u32)
    }

    /// The packets and bulk bytes by which this is ahead of a packed position.
    fn lead(self, packed: u64) -> (usize, usize) {
        let packets = (self.packets as u32).wrapping_sub((packed >> 32) as u32);
        let bulk = (self.bulk as u32).wrapping_sub(packed as u32);
        (packets as usize, bulk as usize)
    }
}

pub struct ShmChannel {
    memory: Mapping,
    wake_socket: Descriptor,
    is_closed: bool,
    /// The bulk bytes of one direction: a power of two.
    capacity: usize,
    /// Where the two directions start in `memory`.
    outbound: usize,
    inbound: usize,
    writer: PacketWriter,
    written: Position,
    /// The reader's packed position when we last looked, since looking costs a cache miss.
    released: u64,
    /// The position that follows the packet being read.
    read: Position,
    /// What is left of that packet's inline and bulk bytes.
    unread: [Range<usize>; 2],
}

impl ShmChannel {
    /// The memory for a channel that holds `capacity` bytes each way.
    pub fn memory_bytes(capacity: usize) -> usize {
        2 * (BULK_AT + capacity.next_power_of_two())
    }

    pub fn new(memory: Mapping, wake_socket: Descriptor, is_dialler: bool) -> io::Result<Self> {
        let half = memory.len() / 2;
        let capacity = half.saturating_sub(BULK_AT);
        if !capacity.is_power_of_two() || capacity < LINE {
            return Err(io::Error::other("shared memory of the wrong size"));
        }
        let (outbound, inbound) = if is_dialler { (0, half) } else { (half, 0) };
        Ok(Self {
            memory,
            wake_socket,
            is_closed: false,
            capacity,
            outbound,
            inbound,
            writer: PacketWriter::new(),
            written: Position::default(),
            released: 0,
            read: Position::default(),
            unread: [0..0, 0..0],
        })
    }

    pub fn wake_socket(&self) -> &Descriptor {
        &self.wake_socket
    }

    /// Writes one packet.
    pub fn send(&mut self, parts: &[IoSlice]) -> Result<usize, Closed> {
        if self.is_closed {
            return Err(Closed);
        }
        let wanted = parts.iter().map(|part| part.len()).sum();
        let Some(room) = self.bulk_room(wanted) else {
            return Ok(0);
        };
        let cell = self.outbound + self.written.cell();
        let bulk_at = self.outbound + self.bulk_offset(self.written);
        let mut inline = [0; INLINE_BYTES];
        let (mut inline_len, mut bulk_len) = (0, 0);
        for part in parts {
            if bulk_len == 0 && inline_len + part.len() <= INLINE_BYTES {
                inline[inline_len..][..part.len()].copy_from_slice(part);
                inline_len += part.len();
            } else {
                let taken = &part[..part.len().min(room - bulk_len)];
                // SAFETY: `bulk_room` found that the reader has released these bytes.
                let target = unsafe { self.memory.bytes_mut(bulk_at + bulk_len, taken.len()) };
                self.writer.write(target, taken, wanted);
                bulk_len += taken.len();
            }
        }
        // SAFETY: `bulk_room` found that the reader has released the cell.
        let target = unsafe { self.memory.bytes_mut(cell + 8, INLINE_BYTES) };
        // The reader polls the first line, so that is written last and in one go.
        let (first, rest) = (..LINE - 8, LINE - 8..inline_len.max(LINE - 8));
        target[rest.clone()].copy_from_slice(&inline[rest]);
        target[first].copy_from_slice(&inline[first]);
        self.written = self.written.after(bulk_len);
        let word = (self.written.packets << 32) | ((bulk_len << INLINE_BITS) | inline_len) as u64;
        self.memory.word(cell).store(word, Ordering::Release);
        self.wake_peer();
        Ok(inline_len + bulk_len)
    }

    pub fn peek(&mut self) -> Result<&[u8], Closed> {
        if self.is_between_packets() && !self.open_packet() {
            return if self.is_closed { Err(Closed) } else { Ok(&[]) };
        }
        let bytes = &self.unread[usize::from(self.unread[0].is_empty())];
        // SAFETY: the writer has published these bytes, and leaves them until we release them.
        Ok(unsafe { self.memory.bytes(bytes.start, bytes.len()) })
    }

    pub fn consume(&mut self, bytes: usize) {
        self.unread[usize::from(self.unread[0].is_empty())].start += bytes;
        if bytes > 0 && self.is_between_packets() {
            let released = self.memory.word(self.inbound + RELEASED_AT);
            released.store(self.read.pack(), Ordering::Release);
            self.wake_peer();
        }
    }

    /// Tells the peer whether this end needs waking. After setting it, try the channel once more
    /// before sleeping, since the peer may have acted just before it could see the flag.
    pub fn set_sleeping(&mut self, sleeping: bool) {
        let flag = self.memory.word(self.inbound + SLEEPING_AT);
        flag.store(sleeping.into(), Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn drain_wakeups(&mut self) {
        match rustix::io::read(&self.wake_socket, &mut [0; 64]) {
            Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => self.is_closed = true,
        }
    }

    /// Wakes the peer if it sleeps. The fences here and in `set_sleeping` ensure that either the
    /// peer sees our change or we see its flag.
    fn wake_peer(&self) {
        fence(Ordering::SeqCst);
        let flag = self.memory.word(self.outbound + SLEEPING_AT);
        if flag.load(Ordering::Relaxed) != 0 && flag.swap(0, Ordering::Relaxed) != 0 {
            net::send(&self.wake_socket, &[0], SendFlags::NOSIGNAL).ok();
        }
    }

    /// The bulk bytes that the next packet may take, if there is room for one.
    fn bulk_room(&mut self, wanted: usize) -> Option<usize> {
        let until_wrap = BULK_AT + self.capacity - self.bulk_offset(self.written);
        let wanted = wanted
            .min(until_wrap)
            .min(PACKET_BYTES_MAX.min(self.capacity / 2));
        let fits = |released| {
            let (packets, bulk) = self.written.lead(released);
            packets < CELLS && bulk + wanted <= self.capacity
        };
        if !fits(self.released) {
            let released = self.memory.word(self.outbound + RELEASED_AT);
            self.released = released.load(Ordering::Acquire);
        }
        fits(self.released).then_some(wanted)
    }

    fn open_packet(&mut self) -> bool {
        let cell = self.inbound + self.read.cell();
        let word = self.memory.word(cell).load(Ordering::Acquire);
        if (word >> 32) as u32 != (self.read.packets + 1) as u32 {
            return false;
        }
        let lengths = word as u32 as usize;
        let (inline_len, bulk_len) = (lengths % (1 << INLINE_BITS), lengths >> INLINE_BITS);
        let bulk_at = self.inbound + self.bulk_offset(self.read);
        self.unread = [cell + 8..cell + 8 + inline_len, bulk_at..bulk_at + bulk_len];
        // SAFETY: the writer has published these bytes, and leaves them until we release them.
        prefetch(unsafe { self.memory.bytes(cell, 8 + inline_len) });
        self.read = self.read.after(bulk_len);
        true
    }

    fn is_between_packets(&self) -> bool {
        self.unread.iter().all(Range::is_empty)
    }

    fn bulk_offset(&self, position: Position) -> usize {
        BULK_AT + (position.bulk as usize & (self.capacity - 1))
    }
}
