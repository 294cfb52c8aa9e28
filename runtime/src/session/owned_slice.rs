//! Divides the optimizer's work and state among the replicas.

use super::variables::Variables;
use crate::compile::Change;
use crate::kernels::update::Piece;
use crate::link::ReplicaSet;
use crate::program::{ALIGNMENT, Memory};
use std::ops::{Deref, DerefMut, Range};

/// The slice of one variable that one local replica updates.
pub(super) struct OwnedSlice {
    pub(super) variable: usize,
    pub(super) replica: usize,
    pub(super) group: usize,
    /// Its elements within the variable.
    pub(super) range: Range<usize>,
    pub(super) state: [Aligned; 2],
    pub(super) set: ReplicaSet,
    weights_at: usize,
    gradients_at: usize,
    /// The real rows of the group's batch, divided by the rows of a full micro-batch.
    pub(super) weight: f32,
    /// What the summed gradient is multiplied by.
    pub(super) scale: f32,
}

impl OwnedSlice {
    /// The slices that the local replicas own of every variable that changes, with their state
    /// zeroed.
    pub(super) fn of_local_replicas(variables: &Variables) -> Vec<Self> {
        let mut owned_slices = Vec::new();
        for (index, variable) in variables.list.iter().enumerate() {
            let arrays = match variable.change {
                Some(Change::Trained(rule)) => rule.state_names().len(),
                Some(Change::Averaged(_)) => 0,
                None => continue,
            };
            let bucket = &variables.buckets[variable.bucket];
            for (weight_row, group) in bucket.groups.iter().enumerate() {
                for (gradient_row, &replica) in (group.first_row..).zip(&group.members) {
                    let slice = group
                        .set
                        .slice(group.set.slice_owned_by(replica), variable.range.len());
                    let start = variable.range.start + slice.start;
                    owned_slices.push(Self {
                        variable: index,
                        replica,
                        group: group.index,
                        state: [0, 1].map(|array| {
                            Aligned::zeros(if array < arrays { slice.len() } else { 0 })
                        }),
                        range: slice,
                        set: group.set,
                        weights_at: weight_row * bucket.weights_len + start,
                        gradients_at: gradient_row * bucket.gradients_len + start,
                        weight: 0.0,
                        scale: 0.0,
                    });
                }
            }
        }
        owned_slices
    }

    pub(super) fn piece<'a>(
        &'a mut self,
        variables: &Variables,
        memory: &'a mut Memory,
    ) -> Piece<'a> {
        let (bucket, len) = (
            &variables.buckets[variables.list[self.variable].bucket],
            self.range.len(),
        );
        let [weights, gradients] = memory.areas_mut([bucket.weights, bucket.gradients]);
        Piece {
            start: self.range.start,
            weights: &mut weights[self.weights_at..][..len],
            gradients: &mut gradients[self.gradients_at..][..len],
            state: self.state.each_mut().map(DerefMut::deref_mut),
        }
    }
}

/// Floats that start on a cache line, since a vector that straddles two is slower.
pub(super) struct Aligned {
    room: Vec<f32>,
    start: usize,
}

impl Aligned {
    fn zeros(len: usize) -> Self {
        let mut room = vec![0.0; len + ALIGNMENT / size_of::<f32>()];
        let start = room.as_ptr().addr().wrapping_neg() % ALIGNMENT / size_of::<f32>();
        room.truncate(start + len);
        Self { room, start }
    }
}

impl Deref for Aligned {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.room[self.start..]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.room[self.start..]
    }
}
