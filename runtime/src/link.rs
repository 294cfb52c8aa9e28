//! The one thing the runtime asks of the outside: sums and gathers across instances.

use crate::error::LinkError;
use crate::kernels::reduce::accumulate;
use std::ops::Range;

/// The replicas `first`, `first + stride`, … of one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaSet {
    /// The lowest member.
    pub first: usize,
    /// The distance from one member to the next.
    pub stride: usize,
    /// The number of members.
    pub size: usize,
}

impl ReplicaSet {
    pub(crate) fn all(replicas: usize) -> Self {
        Self {
            first: 0,
            stride: 1,
            size: replicas,
        }
    }

    pub(crate) fn members(self) -> impl Iterator<Item = usize> + Clone {
        (0..self.size).map(move |member| self.first + member * self.stride)
    }

    /// The number of the slice whose sum ends at `replica`.
    pub(crate) fn slice_owned_by(self, replica: usize) -> usize {
        ((replica - self.first) / self.stride + 1) % self.size
    }

    /// The replica at which the sum of `slice` ends.
    pub(crate) fn owner_of(self, slice: usize) -> usize {
        self.first + (slice + self.size - 1) % self.size * self.stride
    }

    /// The elements of `slice` in a segment of `len`.
    pub(crate) fn slice(self, slice: usize, len: usize) -> Range<usize> {
        slice * len / self.size..(slice + 1) * len / self.size
    }
}

/// Connects a session to the other instances of its job.
///
/// A segment of `n` elements is cut into `set.size` slices, and slice `s` covers
/// `s * n / size..(s + 1) * n / size`. Its sum runs over the members in the order
/// `s, s + 1, …, s - 1`, so it ends at member `s - 1`, the slice's owner.
///
/// Every instance that holds a member of `set` makes the same calls in the same order. Sets that
/// lie within one instance never reach the link.
pub trait Link: Send {
    /// The number of replicas in the job.
    fn total_replicas(&self) -> usize;

    /// The replicas that this instance runs.
    fn local_replicas(&self) -> Range<usize>;

    /// Whether an exchange mostly waits, as it does between hosts. A training session then exchanges
    /// each finished part of the gradients while its backward pass goes on. Every instance must give
    /// the same answer. Default no.
    fn is_worth_overlapping(&self) -> bool {
        false
    }

    /// Sums each slice into its owner's row. `rows` holds one row for each local member of `set`.
    fn reduce_scatter(
        &mut self,
        set: ReplicaSet,
        rows: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<(), LinkError>;

    /// Copies each slice of `buffer`, bit for bit, from its owner's instance to the others.
    fn all_gather(
        &mut self,
        set: ReplicaSet,
        buffer: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<(), LinkError>;
}

/// The link of a job whose replicas all run in this process.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    replicas: usize,
}

impl Local {
    /// A job of `replicas` replicas.
    pub fn new(replicas: usize) -> Self {
        Self { replicas }
    }
}

impl Link for Local {
    fn total_replicas(&self) -> usize {
        self.replicas
    }

    fn local_replicas(&self) -> Range<usize> {
        0..self.replicas
    }

    fn reduce_scatter(
        &mut self,
        set: ReplicaSet,
        rows: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<(), LinkError> {
        let row_len = rows.len() / set.size;
        for segment in segments {
            for slice in 0..set.size {
                let part = set.slice(slice, segment.len());
                let in_row = |member: usize| {
                    let start = member % set.size * row_len + segment.start;
                    start + part.start..start + part.end
                };
                for member in slice + 1..slice + set.size {
                    let [partial, next] =
                        rows.get_disjoint_mut([in_row(member - 1), in_row(member)])?;
                    accumulate(next, partial);
                }
            }
        }
        Ok(())
    }

    fn all_gather(
        &mut self,
        _: ReplicaSet,
        _: &mut [f32],
        _: &[Range<usize>],
    ) -> Result<(), LinkError> {
        Ok(())
    }
}
