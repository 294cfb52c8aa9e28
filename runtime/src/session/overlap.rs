//! Exchanges the finished gradients while the backward pass computes the others.
//!
//! The variables form *waves*, in the order in which that pass is done with them. Each variable is
//! summed by itself, so the waves change no bit.

use super::engine::{Computation, Engine};
use super::peers::Peers;
use super::update::{Batch, Early, Updater};
use crate::compile::Lowering;
use crate::cpu::threads::{Pool, lock};
use crate::error::{Result, invalid};
use crate::program::Memory;
use std::collections::HashMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// More waves would hide little more, since only the last one's exchange is left to wait for.
const MOST_WAVES: usize = 16;
/// The least floats of a wave, in all and for each replica. A smaller one is bound by latency.
const LEAST_LEN: usize = 1 << 16;
const LEAST_SLICE_LEN: usize = 1 << 14;

/// The wave of each variable. All instances find the same, since threads, stages and kernel sets
/// have no part in a lowering.
pub(super) fn waves(lowering: &Lowering, peers: &Peers) -> Vec<usize> {
    let (
        Lowering {
            program, variables, ..
        },
        mut last_use,
    ) = (lowering, HashMap::new());
    if !peers.is_worth_overlapping() {
        return vec![0; variables.len()];
    }
    for (index, step) in program.steps.iter().enumerate() {
        last_use.extend(
            step.inputs
                .iter()
                .chain(&step.outputs)
                .map(|id| (*id, index)),
        );
    }
    let mut changing = Vec::from_iter(variables.iter().enumerate().filter_map(
        |(index, variable)| {
            let buffers = [variable.home, variable.change?.1];
            let done = buffers
                .iter()
                .filter_map(|id| last_use.get(id))
                .max()
                .copied();
            Some((done, index, program.len(variable.home)))
        },
    ));
    changing.sort_unstable();
    let total: usize = changing.iter().map(|&(.., len)| len).sum();
    let least = (total / MOST_WAVES)
        .max(LEAST_LEN)
        .max(LEAST_SLICE_LEN * peers.total);
    // The variables that never change are read to the end, and so need a bucket to themselves.
    let (mut waves, mut wave, mut filled) = (vec![usize::MAX; variables.len()], 0, 0);
    for (_, index, len) in changing {
        if filled >= least {
            (wave, filled) = (wave + 1, 0);
        }
        waves[index] = wave;
        filled += len;
    }
    if wave == 0 {
        waves.fill(0);
    }
    waves
}

#[derive(Default)]
struct Progress {
    /// The instructions that have run for every micro-batch.
    done: usize,
    /// How many the exchange waits for.
    wanted: usize,
    ended: Option<Instant>,
}

pub(super) struct Overlap {
    /// Its worker computes. The caller exchanges, since only that thread can be interrupted.
    threads: Pool,
    /// Updates a wave while the session's own threads compute.
    lone_thread: Pool,
    /// The computation's way into the session's memory.
    memory: Memory,
    /// For each bucket, how many instructions must have run before none touches it any more.
    ready_after: Vec<usize>,
    progress: Mutex<Progress>,
    changed: Condvar,
}

impl Overlap {
    pub(super) fn new(engine: &Engine) -> Result<Self> {
        let body = &engine.compiled.pipeline.body;
        let ready_after = engine.variables.buckets.iter().map(|bucket| {
            let last = body
                .iter()
                .rposition(|it| it.touches(bucket.weights) || it.touches(bucket.gradients));
            last.map_or(0, |index| index + 1)
        });
        Ok(Self {
            threads: Pool::new(2)?,
            lone_thread: Pool::new(1)?,
            // SAFETY: only `run` uses it. The update, which has the other way in, touches nothing
            // but buckets, and each only after `ready_after` of its instructions.
            memory: unsafe { engine.memory.alias() },
            ready_after: ready_after.collect(),
            progress: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    /// Computes a batch and updates the weights, and returns its mean loss.
    pub(super) fn run(
        &mut self,
        computation: &Computation,
        updater: &mut Updater,
        batch: &mut Batch,
    ) -> Result<f32> {
        let signal = Signal(&self.progress, &self.changed);
        *lock(&self.progress) = Progress::default();
        let (mut computed, mut updated, before) = (Ok(()), Ok(0.0), batch.peers.communication);
        let early = Early {
            wait_for: &|bucket| {
                let wanted = self.ready_after[bucket];
                let is_ready = signal.wait_for(wanted).done >= wanted;
                // The computation's own error is returned in its place.
                is_ready
                    .then_some(())
                    .ok_or_else(|| invalid!("the computation has failed"))
            },
            pool: &self.lone_thread,
        };
        self.threads.join(
            || {
                updated = updater.update(batch, Some(&early));
                drop(signal.wait_for(usize::MAX));
            },
            || {
                let _ending = Ending(signal);
                computed = computation.run(&mut self.memory, Some(&|done| signal.advance(done)));
                if computed.is_ok() {
                    signal.advance(usize::MAX);
                }
            },
        );
        if let Some(ended) = lock(&self.progress).ended {
            batch.peers.communication = batch.peers.communication.min(before + ended.elapsed());
        }
        computed.and(updated)
    }
}

#[derive(Clone, Copy)]
struct Signal<'a>(&'a Mutex<Progress>, &'a Condvar);

impl<'a> Signal<'a> {
    fn advance(self, done: usize) {
        let mut progress = lock(self.0);
        let is_awaited = (progress.done + 1..=done).contains(&progress.wanted);
        progress.done = done;
        drop(progress);
        if is_awaited {
            self.1.notify_one();
        }
    }

    /// Waits until `wanted` instructions have run, or the computation has ended.
    fn wait_for(self, wanted: usize) -> MutexGuard<'a, Progress> {
        let mut progress = lock(self.0);
        progress.wanted = wanted;
        let goes_on = |it: &mut Progress| it.done < wanted && it.ended.is_none();
        self.1
            .wait_while(progress, goes_on)
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// Marks the end of the computation, even after a panic.
struct Ending<'a>(Signal<'a>);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        let Signal(progress, changed) = self.0;
        lock(progress).ended = Some(Instant::now());
        changed.notify_one();
    }
}
