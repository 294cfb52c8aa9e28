//! Carries out a plan over channels that never block.

use std::io::IoSlice;

use super::{
    memory::Memory,
    plan::{Plan, Receive, Send, Step},
};
use crate::{
    copy::copy,
    element::{Kernel, Left},
    protocol::call::{Call, HEADER_BYTES, Header},
};

/// How many adjacent sends to one peer can leave in one system call.
const PARTS_MAX: usize = 16;

/// Ordered byte streams to and from each peer. No method blocks: a count of zero bytes means that
/// the caller has to try again later.
pub trait Wire {
    fn send(&mut self, peer: usize, parts: &[IoSlice]) -> Result<usize, Fault>;

    /// Borrows the bytes that have arrived, without copying them. `wanted` is how many the caller
    /// could use.
    fn peek(&mut self, peer: usize, wanted: usize) -> Result<&[u8], Fault>;

    fn consume(&mut self, peer: usize, bytes: usize);

    /// Reads straight into `target` if that saves a copy, and otherwise returns `None` so that the
    /// caller uses `peek`. `origin` is the address at which the message would begin if its header
    /// were stored just before its payload.
    fn read_directly(
        &mut self,
        _peer: usize,
        _target: &mut [u8],
        _origin: usize,
    ) -> Option<Result<usize, Fault>> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Closed { peer: usize },
    Tampered { peer: usize },
    Mismatch { peer: usize, theirs: Header },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    Done,
    Moved,
    /// Nothing can happen until `to` has room or `from` has bytes.
    Blocked {
        to: Option<usize>,
        from: Option<usize>,
    },
}

pub struct Executor<'a> {
    plan: &'a Plan,
    header: Header,
    kernel: Kernel,
    sends_done: usize,
    steps_done: usize,
    /// The bytes of the current send that have left, its header included.
    sent: usize,
    /// The bytes of the current receive that have arrived, its header included.
    received: usize,
    /// Collects a header or an element that arrives in parts.
    partial: Header,
}

impl<'a> Executor<'a> {
    pub fn new(plan: &'a Plan, call: &Call) -> Self {
        Self {
            plan,
            header: call.encode(),
            kernel: call.kernel(),
            sends_done: 0,
            steps_done: 0,
            sent: 0,
            received: 0,
            partial: [0; HEADER_BYTES],
        }
    }

    /// Sends what can be sent and then takes the steps that can be taken, without blocking.
    pub fn advance(
        &mut self,
        memory: &mut Memory,
        wire: &mut impl Wire,
    ) -> Result<Progress, Fault> {
        let before = self.position();
        self.send(memory, wire)?;
        self.step(memory, wire)?;
        let step = self.plan.steps.get(self.steps_done);
        if step.is_none() && self.sends_done == self.plan.sends.len() {
            return Ok(Progress::Done);
        }
        if self.position() != before {
            return Ok(Progress::Moved);
        }
        Ok(Progress::Blocked {
            to: self.ready_sends().next().map(|send| send.peer),
            from: match step {
                Some(Step::Receive(receive)) if self.received < self.receivable(receive) => {
                    Some(receive.peer)
                }
                _ => None,
            },
        })
    }

    fn position(&self) -> [usize; 4] {
        [self.sends_done, self.sent, self.steps_done, self.received]
    }

    fn ready_sends(&self) -> impl Iterator<Item = &'a Send> + use<'a> {
        let steps_done = self.steps_done;
        let waiting = self.plan.sends[self.sends_done..].iter();
        waiting.take_while(move |send| send.after_steps <= steps_done)
    }

    fn send(&mut self, memory: &Memory, wire: &mut impl Wire) -> Result<(), Fault> {
        let Some(&Send { peer, .. }) = self.ready_sends().next() else {
            return Ok(());
        };
        let mut parts = [IoSlice::new(&[]); PARTS_MAX + 1];
        let mut count = 0;
        let batch = self.ready_sends().take_while(|send| send.peer == peer);
        for send in batch.take(PARTS_MAX) {
            if send.header {
                parts[count] = IoSlice::new(&self.header);
                count += 1;
            }
            parts[count] = IoSlice::new(memory.read(send.source));
            count += 1;
        }
        let mut unsent = &mut parts[..count];
        IoSlice::advance_slices(&mut unsent, self.sent);
        self.sent += wire.send(peer, unsent)?;
        for send in self.ready_sends() {
            let bytes = header_bytes(send.header) + send.source.len;
            if self.sent < bytes {
                break;
            }
            self.sent -= bytes;
            self.sends_done += 1;
        }
        Ok(())
    }

    /// Takes steps until one must wait, or until a send has become ready.
    fn step(&mut self, memory: &mut Memory, wire: &mut impl Wire) -> Result<(), Fault> {
        while let Some(step) = self.plan.steps.get(self.steps_done) {
            match *step {
                Step::Receive(receive) if !self.receive(receive, memory, wire)? => break,
                Step::AwaitSends(count) if self.sends_done < count => break,
                Step::Local(work) => memory.apply(work, self.kernel),
                Step::Receive(_) | Step::AwaitSends(_) => {}
            }
            self.steps_done += 1;
            self.received = 0;
            if self.ready_sends().next().is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether all of it has arrived.
    fn receive(
        &mut self,
        receive: Receive,
        memory: &mut Memory,
        wire: &mut impl Wire,
    ) -> Result<bool, Fault> {
        let header = header_bytes(receive.header);
        let receivable = self.receivable(&receive);
        let target = &mut memory.write(receive.target)[..receivable - header];
        let origin = target.as_ptr().addr().wrapping_sub(header);
        while self.received < receivable {
            let count = match (self.received.checked_sub(header), receive.combine) {
                (None, _) => self.receive_header(receive, wire)?,
                (Some(done), None) => read(wire, receive.peer, &mut target[done..], origin)?,
                (Some(done), Some(left)) => {
                    let bytes = wire.peek(receive.peer, target.len() - done)?;
                    let count = self.combine(target, done, bytes, left);
                    wire.consume(receive.peer, count);
                    count
                }
            };
            if count == 0 {
                return Ok(false);
            }
            self.received += count;
        }
        Ok(target.len() == receive.target.len)
    }

    /// How many bytes of `receive` may be taken for now, its header included. A receive must not
    /// overwrite bytes that an unfinished send has yet to read.
    ///
    /// This cannot leave two peers waiting for each other, however little a channel holds: the one
    /// that has sent more is always free to receive what the other has sent.
    fn receivable(&self, receive: &Receive) -> usize {
        let free = match receive.trails {
            Some(index) if index > self.sends_done => 0,
            Some(index) if index == self.sends_done => {
                let send = &self.plan.sends[index];
                let taken = send.source.start + self.sent.saturating_sub(header_bytes(send.header));
                taken.saturating_sub(receive.target.start)
            }
            _ => usize::MAX,
        };
        header_bytes(receive.header) + free.min(receive.target.len)
    }

    fn receive_header(&mut self, receive: Receive, wire: &mut impl Wire) -> Result<usize, Fault> {
        let peer = receive.peer;
        let missing = &mut self.partial[self.received..];
        // Bytes that will be combined pass through the channel's buffer anyway.
        let following = receive.combine.map_or(0, |_| receive.target.len);
        let wanted = missing.len() + following;
        let count = copy_out(wire, peer, missing, wanted)?;
        if count == missing.len() && self.partial != self.header {
            let theirs = self.partial;
            return Err(Fault::Mismatch { peer, theirs });
        }
        Ok(count)
    }

    /// Combines a prefix of `bytes` into `target` at `done`, and returns its length.
    fn combine(&mut self, target: &mut [u8], done: usize, bytes: &[u8], left: Left) -> usize {
        let size = self.kernel.data_type.size();
        let bytes = &bytes[..bytes.len().min(target.len() - done)];
        // Element sizes are powers of two.
        let (held, whole) = (done & (size - 1), bytes.len() & !(size - 1));
        if held == 0 && whole > 0 {
            let target = &mut target[done..done + whole];
            self.kernel.combine(target, &bytes[..whole], left);
            return whole;
        }
        let count = bytes.len().min(size - held);
        self.partial[held..held + count].copy_from_slice(&bytes[..count]);
        if held + count == size {
            let target = &mut target[done - held..][..size];
            self.kernel.combine(target, &self.partial[..size], left);
        }
        count
    }
}

fn read(
    wire: &mut impl Wire,
    peer: usize,
    target: &mut [u8],
    origin: usize,
) -> Result<usize, Fault> {
    let wanted = target.len();
    wire.read_directly(peer, target, origin)
        .unwrap_or_else(|| copy_out(wire, peer, target, wanted))
}

fn copy_out(
    wire: &mut impl Wire,
    peer: usize,
    target: &mut [u8],
    wanted: usize,
) -> Result<usize, Fault> {
    let bytes = wire.peek(peer, wanted)?;
    let count = bytes.len().min(target.len());
    copy(&mut target[..count], &bytes[..count]);
    wire.consume(peer, count);
    Ok(count)
}

fn header_bytes(has_header: bool) -> usize {
    if has_header { HEADER_BYTES } else { 0 }
}
