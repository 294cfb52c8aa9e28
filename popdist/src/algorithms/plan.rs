//! One instance's part in a collective, as two queues.
//!
//! *Sends* leave in order and *steps* (receives and local work) happen in order, but the queues
//! advance independently, so that a full channel never stops the draining of another. An entry can
//! wait for a prefix of the other queue. All offsets are in bytes.

use std::ops::Range;

use crate::{Result, element::Left};

/// A plan this long is run before more is planned, so its size does not grow with the buffer.
const ENTRIES_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// The caller's read-only buffer.
    Input,
    /// The caller's writable buffer.
    Output,
    Scratch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub region: Region,
    pub start: usize,
    pub len: usize,
}

impl Region {
    pub fn span(self, range: Range<usize>) -> Span {
        Span {
            region: self,
            start: range.start,
            len: range.len(),
        }
    }
}

impl Span {
    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }

    pub fn shifted(self, by: usize) -> Self {
        Self {
            start: self.start + by,
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Send {
    pub peer: usize,
    /// The call's header goes ahead of the first bytes on each channel.
    pub header: bool,
    pub source: Span,
    pub after_steps: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub peer: usize,
    pub header: bool,
    pub target: Span,
    /// Says which side is the left operand if the bytes are combined with the target. With `None`,
    /// they overwrite it.
    pub combine: Option<Left>,
    /// The index of a send that reads the same bytes. None of them is overwritten until that send
    /// has taken it.
    pub trails: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Receive(Receive),
    /// Holds the later steps back until this many sends have left.
    AwaitSends(usize),
    Local(Local),
}

#[derive(Clone, Copy, Debug)]
pub enum Local {
    Copy {
        source: Span,
        target: Span,
    },
    /// `target = source op target`.
    Combine {
        source: Span,
        target: Span,
    },
    /// Combines `first` into the next row, that into the one after it, and so on for `rows` rows.
    Accumulate {
        first: Span,
        pitch: usize,
        rows: usize,
    },
    /// Combines `first` and the rows after it, `rows` in all, into `target`, which is the left
    /// operand. The rows stay as they are.
    Absorb {
        first: Span,
        pitch: usize,
        rows: usize,
        target: Span,
    },
    /// Copies `source` to `first` and the rows after it, `rows` in all.
    Replicate {
        source: Span,
        first: Span,
        pitch: usize,
        rows: usize,
    },
    /// Reduces the first `rows` rows of the scratch buffer, each as long as `target`.
    Fold {
        rows: usize,
        target: Span,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub sends: Vec<Send>,
    pub steps: Vec<Step>,
    /// The peers that this part of the call is the first to use.
    pub new_peers: Vec<usize>,
    pub scratch_bytes: usize,
}

/// What planning keeps between calls, so that a call allocates nothing.
pub struct Workspace {
    plan: Plan,
    calls: u64,
    /// For each peer, the last call that sent it a header, and the last that expected one.
    headers: Vec<[u64; 2]>,
}

impl Workspace {
    pub fn new(peers: usize) -> Self {
        Self {
            plan: Plan::default(),
            calls: 0,
            headers: vec![[0; 2]; peers],
        }
    }

    /// Starts a call. `run` gets its plan, in one part or several.
    pub fn planner<'a>(&'a mut self, run: &'a mut dyn FnMut(&Plan) -> Result<()>) -> Planner<'a> {
        self.calls += 1;
        self.clear();
        Planner { space: self, run }
    }

    fn clear(&mut self) {
        self.plan.sends.clear();
        self.plan.steps.clear();
        self.plan.new_peers.clear();
        self.plan.scratch_bytes = 0;
    }
}

pub struct Planner<'a> {
    space: &'a mut Workspace,
    run: &'a mut dyn FnMut(&Plan) -> Result<()>,
}

impl Planner<'_> {
    /// Sends `source` once all steps planned so far are done.
    pub fn send(&mut self, peer: usize, source: Span) {
        self.send_after(self.space.plan.steps.len(), peer, source);
    }

    /// Sends without waiting for any step, which is right only for bytes that no step writes.
    pub fn send_at_once(&mut self, peer: usize, source: Span) {
        self.send_after(0, peer, source);
    }

    pub fn receive(&mut self, peer: usize, target: Span, combine: Option<Left>) {
        self.receive_trailing(None, peer, target, combine);
    }

    /// Combines received bytes into a buffer that the latest send is still reading from.
    pub fn combine_behind_send(&mut self, peer: usize, target: Span, left: Left) {
        let send = self.space.plan.sends.len().checked_sub(1);
        self.receive_trailing(send, peer, target, Some(left));
    }

    pub fn await_sends(&mut self) {
        let plan = &mut self.space.plan;
        plan.steps.push(Step::AwaitSends(plan.sends.len()));
    }

    pub fn local(&mut self, work: Local) {
        self.space.plan.steps.push(Step::Local(work));
    }

    pub fn copy(&mut self, source: Span, target: Span) {
        self.local(Local::Copy { source, target });
    }

    pub fn reserve_scratch(&mut self, bytes: usize) {
        let reserved = &mut self.space.plan.scratch_bytes;
        *reserved = bytes.max(*reserved);
    }

    /// Marks a point that every member can reach without anything that is planned later. A plan
    /// that has grown long is run here.
    pub fn end_wave(&mut self) -> Result<()> {
        if self.space.plan.sends.len() + self.space.plan.steps.len() >= ENTRIES_MAX {
            (self.run)(&self.space.plan)?;
            self.space.clear();
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        (self.run)(&self.space.plan)
    }

    fn send_after(&mut self, after_steps: usize, peer: usize, source: Span) {
        let header = self.needs_header(peer, 0);
        if header || source.len > 0 {
            self.space.plan.sends.push(Send {
                peer,
                header,
                source,
                after_steps,
            });
        }
    }

    fn receive_trailing(
        &mut self,
        trails: Option<usize>,
        peer: usize,
        target: Span,
        combine: Option<Left>,
    ) {
        let header = self.needs_header(peer, 1);
        if header || target.len > 0 {
            self.space.plan.steps.push(Step::Receive(Receive {
                peer,
                header,
                target,
                combine,
                trails,
            }));
        }
    }

    fn needs_header(&mut self, peer: usize, direction: usize) -> bool {
        let call = self.space.calls;
        let last = &mut self.space.headers[peer];
        if !last.contains(&call) {
            self.space.plan.new_peers.push(peer);
        }
        std::mem::replace(&mut last[direction], call) != call
    }
}
