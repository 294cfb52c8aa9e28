//! One update of the weights: sum the gradients, update the owned slices, gather the result.
//!
//! Each replica updates the slice of every variable whose sum ends at it, and keeps optimizer
//! state for that slice alone. Slices belong to replicas, so the layout changes no bit.

use super::exchange::{gather_weights, sum_gradients};
use super::owned_slice::OwnedSlice;
use super::peers::{Peers, ReplicaTable};
use super::variables::{Bucket, Variable, Variables};
use crate::compile::Change;
use crate::cpu::threads::Pool;
use crate::error::Result;
use crate::kernels::reduce::squared_norm;
use crate::kernels::update::{Piece, Rounding, Update, move_average};
use crate::link::ReplicaSet;
use crate::optimizer::{LossScaling, Optimizer, UpdateRule};
use crate::options::{GradientReduction, SessionOptions};
use crate::program::{Memory, Work};
use crate::random::Stream;
use crate::tensor::DType;
use std::ops::Range;
use std::time::Instant;

/// Sets the random stream of stochastic rounding apart from all others.
const ROUNDING: u64 = u64::from_le_bytes(*b"rounding");
/// A dynamic loss scale stays within these, so that it can neither vanish nor overflow.
const SCALE_LIMITS: (f32, f32) = (1.0 / 16_777_216.0, 16_777_216.0);

/// What an update works on.
pub(super) struct Batch<'a> {
    pub(super) variables: &'a Variables,
    pub(super) memory: &'a mut Memory,
    pub(super) peers: &'a mut Peers,
    pub(super) pool: &'a Pool,
    pub(super) options: &'a SessionOptions,
    pub(super) step: u64,
    /// The real rows of each micro-batch: `[accumulation, replicas]`.
    pub(super) rows: &'a [usize],
    pub(super) batch_size: usize,
    /// Is set while the weights and the optimizer's state belong to no single step.
    pub(super) is_half_updated: &'a mut bool,
}

impl Batch<'_> {
    /// The real rows of the replicas in `set`, divided by the rows of a full micro-batch.
    fn weight(&self, set: ReplicaSet) -> f32 {
        let rows = self
            .rows
            .chunks(self.peers.total)
            .flat_map(|rows| set.members().map(|replica| rows[replica]));
        rows.sum::<usize>() as f32 / self.batch_size as f32
    }
}

/// What an update needs to begin while the gradients are still being computed.
pub(super) struct Early<'a> {
    /// Returns once the computation is done with the bucket of this index.
    pub(super) wait_for: &'a (dyn Fn(usize) -> Result<()> + Sync),
    /// Stands in for the batch's pool, which is busy.
    pub(super) pool: &'a Pool,
}

pub(super) struct Updater {
    pub(super) optimizer: Optimizer,
    pub(super) learning_rate: f32,
    pub(super) owned_slices: Vec<OwnedSlice>,
    /// The number of updates made. A step that was skipped does not count.
    pub(super) updates: u64,
    pub(super) loss_scale: f32,
    pub(super) steps_since_overflow: u64,
    /// Two sums of squares for each variable, from each replica's slice.
    norms: ReplicaTable,
}

impl Updater {
    pub(super) fn new(optimizer: Optimizer, variables: &Variables, replicas: usize) -> Self {
        Self {
            learning_rate: optimizer.learning_rate(),
            loss_scale: optimizer.loss_scaling.initial(),
            optimizer,
            owned_slices: OwnedSlice::of_local_replicas(variables),
            updates: 0,
            steps_since_overflow: 0,
            norms: ReplicaTable::new(replicas, 2 * variables.list.len()),
        }
    }

    /// Updates the weights from the gradients of every replica, and returns the batch's mean loss.
    pub(super) fn update(&mut self, batch: &mut Batch, early: Option<&Early>) -> Result<f32> {
        let buckets = &batch.variables.buckets;
        let count = buckets
            .iter()
            .rposition(Bucket::changes)
            .map_or(0, |last| last + 1);
        // Without norms over all gradients, each bucket's weights can move and leave at once.
        let one_by_one = early.filter(|_| !self.needs_norms(batch.variables));
        let (mut overflowed, together) = (false, one_by_one.map_or(count, |_| 1));
        for first in (0..count).step_by(together) {
            let indices = first..first + together;
            for index in indices.clone() {
                early.map_or(Ok(()), |early| (early.wait_for)(index))?;
                sum_gradients(&buckets[index], batch.memory, batch.peers)?;
            }
            let start = Instant::now();
            if first == 0 {
                publish_loss(batch);
                overflowed = self.scale_gradients(batch)?;
                // Until here only gradients have changed, and the next run writes those anew.
                *batch.is_half_updated = true;
                self.updates += u64::from(!overflowed);
                self.adapt_loss_scale(overflowed);
            }
            if !overflowed {
                let stand_in = one_by_one.filter(|_| indices.end < count);
                let pool = stand_in.map_or(batch.pool, |early| early.pool);
                self.move_weights(batch, pool, indices.clone())?;
            }
            batch.peers.recorder.record(Work::Update, start);
            for bucket in &buckets[indices] {
                gather_weights(bucket, batch.memory, batch.peers)?;
            }
        }
        *batch.is_half_updated = false;
        Ok(batch.memory.area(buckets[0].weights)[0])
    }

    fn needs_norms(&self, variables: &Variables) -> bool {
        let mut rules = variables.list.iter().filter_map(rule_of);
        self.optimizer.loss_scaling != LossScaling::Off
            || self.optimizer.clip_norm.is_some()
            || rules.any(|rule| rule.norm_cap().is_some())
    }

    /// Sets the scale of each owned slice, and returns whether a scaled loss overflowed anywhere.
    fn scale_gradients(&mut self, batch: &mut Batch) -> Result<bool> {
        let mut known = None;
        for owned in &mut self.owned_slices {
            let weight = known
                .filter(|&(set, _)| set == owned.set)
                .map_or_else(|| batch.weight(owned.set), |(_, weight)| weight);
            known = Some((owned.set, weight));
            let is_mean = batch.options.reduction == GradientReduction::Mean && weight > 0.0;
            (owned.weight, owned.scale) = (
                weight,
                1.0 / (self.loss_scale * if is_mean { weight } else { 1.0 }),
            );
        }
        let is_scaled = self.optimizer.loss_scaling != LossScaling::Off;
        if !is_scaled && self.optimizer.clip_norm.is_none() {
            return Ok(false);
        }
        let variables = batch.variables;
        for owned in self
            .owned_slices
            .iter_mut()
            .filter(|owned| rule_of(&variables.list[owned.variable]).is_some())
        {
            let gradients = owned.piece(variables, batch.memory).gradients;
            let squares = squared_norm(batch.options.isa, gradients);
            self.norms.entry_mut(owned.replica)[2 * owned.variable] =
                squares * owned.scale * owned.scale;
        }
        batch.peers.gather_table(&mut self.norms)?;
        let mut squares = 0.0;
        for (index, variable) in variables.list.iter().enumerate() {
            let grouping = variables.buckets[variable.bucket].grouping;
            squares += (0..grouping.count())
                .map(|group| total(&self.norms, grouping.set(group), 2 * index))
                .sum::<f64>();
        }
        if let Some(max_norm) = self.optimizer.clip_norm {
            let shrink = (f64::from(max_norm) / (squares.sqrt() + 1e-6)).clamp(0.0, 1.0) as f32;
            self.owned_slices
                .iter_mut()
                .for_each(|owned| owned.scale *= shrink);
        }
        Ok(is_scaled && !squares.is_finite())
    }

    /// `buckets` are all that change if any variable's rule needs norms.
    fn move_weights(
        &mut self,
        batch: &mut Batch,
        pool: &Pool,
        buckets: Range<usize>,
    ) -> Result<()> {
        let (variables, isa, number) = (batch.variables, batch.options.isa, self.updates);
        let update = |rule: UpdateRule, scale| Update {
            isa,
            pool,
            equations: rule.equations(),
            scale,
            number,
        };
        // LAMB needs the norm of a whole direction before it takes any of it.
        let mut needs_norms = false;
        for owned in &mut self.owned_slices {
            let Some(rule) =
                rule_of(&variables.list[owned.variable]).filter(|rule| rule.norm_cap().is_some())
            else {
                continue;
            };
            update(rule, owned.scale).find_direction(owned.piece(variables, batch.memory));
            let Piece {
                weights, gradients, ..
            } = owned.piece(variables, batch.memory);
            let squares = [squared_norm(isa, weights), squared_norm(isa, gradients)];
            self.norms.entry_mut(owned.replica)[2 * owned.variable..][..2]
                .copy_from_slice(&squares);
            needs_norms = true;
        }
        if needs_norms {
            batch.peers.gather_table(&mut self.norms)?;
        }

        for owned in &mut self.owned_slices {
            let variable = &variables.list[owned.variable];
            if !buckets.contains(&variable.bucket) {
                continue;
            }
            let Some(rule) = rule_of(variable) else {
                // A batch with no real rows has no mean to move towards.
                if let Some(Change::Averaged(momentum)) = variable.change
                    && owned.weight > 0.0
                {
                    let (weight, is_half) = (owned.weight, variable.dtype == DType::F16);
                    move_average(
                        owned.piece(variables, batch.memory),
                        momentum,
                        weight,
                        is_half,
                    );
                }
                continue;
            };
            let mut rate = scheduled(
                rule.learning_rate(),
                self.optimizer.learning_rate(),
                self.learning_rate,
            );
            if let Some(cap) = rule.norm_cap() {
                let [weights, direction] = [0, 1].map(|column| {
                    total(&self.norms, owned.set, 2 * owned.variable + column).sqrt() as f32
                });
                rate *= if weights == 0.0 || direction == 0.0 || cap == 0.0 {
                    1.0
                } else {
                    weights.min(cap) / direction
                };
            }
            let rounding = match variable.dtype {
                DType::F16 if batch.options.stochastic_rounding => {
                    let coordinates = [
                        batch.options.seed,
                        ROUNDING,
                        batch.step,
                        owned.group as u64,
                        owned.variable as u64,
                    ];
                    Rounding::Stochastic(Stream::new(&coordinates))
                }
                DType::F16 => Rounding::Nearest,
                _ => Rounding::None,
            };
            let update = update(rule, owned.scale);
            let piece = owned.piece(variables, batch.memory);
            match rule.norm_cap() {
                Some(_) => update.descend(piece, rate, rounding),
                None => update.apply(piece, rate, rounding),
            }
        }
        Ok(())
    }

    fn adapt_loss_scale(&mut self, overflowed: bool) {
        let LossScaling::Dynamic {
            growth_interval, ..
        } = self.optimizer.loss_scaling
        else {
            return;
        };
        self.steps_since_overflow = if overflowed {
            0
        } else {
            self.steps_since_overflow + 1
        };
        if overflowed && self.loss_scale > SCALE_LIMITS.0 {
            self.loss_scale /= 2.0;
        } else if !overflowed
            && self.steps_since_overflow.is_multiple_of(growth_interval)
            && self.loss_scale < SCALE_LIMITS.1
        {
            self.loss_scale *= 2.0;
        }
    }
}

pub(super) fn rule_of(variable: &Variable) -> Option<UpdateRule> {
    if let Some(Change::Trained(rule)) = variable.change {
        Some(rule)
    } else {
        None
    }
}

/// A variable's own rate keeps its proportion to the optimizer's as that follows a schedule.
fn scheduled(own: f32, initial: f32, current: f32) -> f32 {
    match () {
        () if own == initial => current,
        () if initial == 0.0 => own,
        () => own * (current / initial),
    }
}

/// The sum of one column of `norms` over the slices of `set`, in slice order.
fn total(norms: &ReplicaTable, set: ReplicaSet, column: usize) -> f64 {
    (0..set.size)
        .map(|slice| f64::from(norms.entry(set.owner_of(slice))[column]))
        .sum()
}

/// Writes the mean loss in front of the weights, so that their all-gather takes it to every
/// instance.
fn publish_loss(batch: &mut Batch) {
    let (bucket, everyone) = (
        &batch.variables.buckets[0],
        ReplicaSet::all(batch.peers.total),
    );
    // The loss is a segment of one element, which falls into the last slice.
    let owner = everyone.owner_of(everyone.size - 1);
    if batch.peers.local.contains(&owner) {
        let weight = batch.weight(everyone);
        let [weights, gradients] = batch
            .memory
            .areas_mut::<f32, 2>([bucket.weights, bucket.gradients]);
        let sum = gradients[(owner - batch.peers.local.start) * bucket.gradients_len];
        weights[0] = if weight > 0.0 { sum / weight } else { 0.0 };
    }
}
