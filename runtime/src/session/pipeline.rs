//! Runs the micro-batches of one batch through the stages, each stage on its own thread.

use crate::cpu::threads::{Pool, lock};
use crate::error::{Error, Result};
use crate::program::{Context, Instruction, Memory};
use std::ops::Range;
use std::sync::{Condvar, Mutex, PoisonError};

/// Instructions in a row that share a stage: its forward pass, or its backward pass.
struct Segment {
    stage: usize,
    instructions: Range<usize>,
}

#[derive(Default)]
struct Progress {
    /// The micro-batches that each segment has finished.
    done: Vec<usize>,
    stopped: bool,
    failure: Option<(usize, Error)>,
}

pub(super) struct Pipeline {
    pub(super) body: Vec<Instruction>,
    segments: Vec<Segment>,
    slots: usize,
    /// With one stage, these threads run its kernels; with several, each runs one stage. Between
    /// batches, the update uses them.
    pub(super) pool: Pool,
    /// The threads that run each stage's kernels. It is empty if there is only one stage.
    stage_pools: Vec<Pool>,
    progress: Mutex<Progress>,
    changed: Condvar,
}

impl Pipeline {
    /// The micro-batches in flight: one for each stage, and a spare to absorb uneven timing.
    pub(super) fn slots(stages: usize, micro_batches: usize) -> usize {
        if stages == 1 {
            1
        } else {
            micro_batches.min(stages + 1)
        }
    }

    pub(super) fn new(
        body: Vec<Instruction>,
        stage_of: impl Fn(usize) -> usize,
        stages: usize,
        slots: usize,
        threads: usize,
    ) -> Result<Self> {
        let mut segments: Vec<Segment> = Vec::new();
        for (index, stage) in body
            .iter()
            .map(|instruction| stage_of(instruction.node))
            .enumerate()
        {
            match segments.last_mut() {
                Some(last) if last.stage == stage => last.instructions.end += 1,
                _ => segments.push(Segment {
                    stage,
                    instructions: index..index + 1,
                }),
            }
        }
        let own_pools = if stages > 1 { stages } else { 0 };
        Ok(Self {
            progress: Mutex::new(Progress {
                done: vec![0; segments.len()],
                ..Progress::default()
            }),
            changed: Condvar::new(),
            pool: Pool::new(threads.max(stages))?,
            stage_pools: (0..own_pools)
                .map(|_| Pool::new((threads / stages).max(1)))
                .collect::<Result<_>>()?,
            body,
            segments,
            slots,
        })
    }

    /// Runs `count` micro-batches. Every instruction sees them in order, so sums over them do not
    /// depend on the stages.
    pub(super) fn run<'a>(
        &'a self,
        memory: &mut Memory,
        count: usize,
        context: impl Fn(usize, &'a Pool) -> Context<'a> + Sync,
    ) -> Result<(), (usize, Error)> {
        if self.stage_pools.is_empty() {
            return (0..count).try_for_each(|micro_batch| {
                memory.run(&self.body, &context(micro_batch, &self.pool))
            });
        }
        let mut progress = lock(&self.progress);
        progress.done.fill(0);
        progress.stopped = false;
        drop(progress);

        let memory = &*memory;
        self.pool
            .for_each(self.stage_pools.iter().enumerate(), |(stage, pool), _| {
                let _guard = StopOnPanic(self);
                while let Some((segment, micro_batch)) = self.next(stage, count) {
                    let mut context = context(micro_batch, pool);
                    context.position.slot = micro_batch % self.slots;
                    let instructions = &self.body[self.segments[segment].instructions.clone()];
                    // SAFETY: the memory is borrowed exclusively for the whole run. Only this thread
                    // runs these instructions, and `next` admits one segment to a slot at a time.
                    let outcome = unsafe { Instruction::run_all(instructions, memory, &context) };
                    let mut progress = lock(&self.progress);
                    progress.done[segment] += 1;
                    if let Err(failure) = outcome {
                        progress.stopped = true;
                        progress.failure.get_or_insert(failure);
                    }
                    drop(progress);
                    self.changed.notify_all();
                }
            });
        lock(&self.progress).failure.take().map_or(Ok(()), Err)
    }

    /// Waits for work for `stage`. Later segments go first, since they free a slot sooner.
    fn next(&self, stage: usize, count: usize) -> Option<(usize, usize)> {
        let mut progress = lock(&self.progress);
        loop {
            let done = &progress.done;
            let is_open =
                |&segment: &usize| self.segments[segment].stage == stage && done[segment] < count;
            let mut open = (0..done.len()).rev().filter(is_open).peekable();
            if progress.stopped || open.peek().is_none() {
                return None;
            }
            // A micro-batch enters once a slot is free, and then follows the segment before.
            let admitted = |segment: usize| {
                segment
                    .checked_sub(1)
                    .map_or(done[done.len() - 1] + self.slots, |previous| done[previous])
            };
            if let Some(segment) = open.find(|&segment| done[segment] < admitted(segment)) {
                return Some((segment, done[segment]));
            }
            progress = self
                .changed
                .wait(progress)
                .unwrap_or_else(PoisonError::into_inner);
        }
    }
}

/// Keeps the other stages from waiting for ever on one that panicked.
struct StopOnPanic<'a>(&'a Pipeline);

impl Drop for StopOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            lock(&self.0.progress).stopped = true;
            self.0.changed.notify_all();
        }
    }
}
