//! Writes packets to shared memory, and chooses between two ways of doing so by timing both.
//!
//! An ordinary copy is faster if the reader's core has a cache in common with the writer's.
//! Otherwise it is faster to *stream* the bytes straight to memory. Which case holds cannot be
//! looked up, because threads move and a virtual machine hides where its cores are.

use std::time::Instant;

use crate::copy::{copy, stream};

/// Smaller packets always go through the cache.
const TIMED_FROM_BYTES: usize = 32 << 10;
/// A send with this much left is always streamed, since a buffer of that size is not in the cache
/// anyway. Two smaller ones fit a last-level cache of 32 MiB, where streaming would only slow them.
const STREAM_FROM_BYTES: usize = 12 << 20;
/// One timed packet in this many takes the way that seems slower, to keep its cost up to date.
const PROBE_EVERY: u32 = 31;
/// Streaming costs the reader time too, so it has to be this much faster for the writer.
const LEAST_GAIN: f32 = 1.4;
/// One packet can raise a recorded cost by at most this factor, since an interrupt can make any
/// packet slow. A cost may fall by any amount.
const MOST_RISE: f32 = 1.125;

pub struct PacketWriter {
    packets: u32,
    /// The recent cost of a byte in seconds, first for copying and then for streaming.
    costs: [f32; 2],
}

impl PacketWriter {
    pub fn new() -> Self {
        Self {
            packets: 0,
            costs: [f32::INFINITY; 2],
        }
    }

    /// Writes one packet. `unsent` is how many bytes of the whole send are left, this packet
    /// included.
    pub fn write(&mut self, target: &mut [u8], packet: &[u8], unsent: usize) {
        if unsent >= STREAM_FROM_BYTES {
            return stream(target, packet);
        } else if packet.len() < TIMED_FROM_BYTES {
            return copy(target, packet);
        }
        let (streams, start) = (self.streams_next(), Instant::now());
        match streams {
            true => stream(target, packet),
            false => copy(target, packet),
        }
        self.note(streams, start.elapsed().as_secs_f32() / packet.len() as f32);
    }

    fn streams_next(&mut self) -> bool {
        self.packets = (self.packets + 1) % PROBE_EVERY;
        let [copying, streaming] = self.costs;
        (copying > LEAST_GAIN * streaming) != (self.packets == 0)
    }

    fn note(&mut self, streamed: bool, cost: f32) {
        let known = &mut self.costs[usize::from(streamed)];
        // A coarse clock can measure zero, and a cost of zero could never rise again.
        if cost > 0.0 {
            *known = cost.min(*known * MOST_RISE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `packets` are streamed, if copying costs this and streaming 1.
    fn streamed(writer: &mut PacketWriter, packets: u32, copying: f32) -> u32 {
        let send = |_| {
            let streams = writer.streams_next();
            writer.note(streams, if streams { 1.0 } else { copying });
            u32::from(streams)
        };
        (0..packets).map(send).sum()
    }

    #[test]
    fn it_follows_a_reader_that_moves_away_and_back() {
        let mut writer = PacketWriter::new();
        for (copying, expected) in [(0.6, 1), (2.5, PROBE_EVERY - 1), (1.1, 1)] {
            streamed(&mut writer, PROBE_EVERY, copying);
            assert_eq!(streamed(&mut writer, PROBE_EVERY, copying), expected);
        }
    }

    #[test]
    fn one_interrupted_packet_changes_nothing() {
        let mut writer = PacketWriter::new();
        streamed(&mut writer, PROBE_EVERY, 1.0);
        streamed(&mut writer, 1, 1000.0);
        assert_eq!(streamed(&mut writer, PROBE_EVERY, 1.0), 1);
    }
}
