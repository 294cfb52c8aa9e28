//! Groups of replicas.

use crate::{Error, Result};

/// A way to divide the replicas into groups of equal size, as in PopART.
///
/// ```
/// use popdist::{ReplicaGroup, ReplicaSet};
///
/// let set = ReplicaGroup::Orthogonal(2).set_of(5, 8)?;
/// assert_eq!(set, ReplicaSet { first: 1, stride: 4, size: 2 });
/// # Ok::<(), popdist::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplicaGroup {
    /// One group of all replicas.
    #[default]
    All,
    /// Groups of this many neighbours: {0, 1}, {2, 3} for 2 of 4.
    Consecutive(usize),
    /// Groups of this many evenly spaced replicas: {0, 2}, {1, 3} for 2 of 4.
    Orthogonal(usize),
    /// Each replica alone.
    Ungrouped,
}

impl ReplicaGroup {
    /// The group that `replica` belongs to, in a job of `replicas`.
    pub fn set_of(self, replica: usize, replicas: usize) -> Result<ReplicaSet> {
        let size = match self {
            Self::All => replicas,
            Self::Consecutive(size) | Self::Orthogonal(size) => size,
            Self::Ungrouped => 1,
        };
        if replica >= replicas {
            let problem = format!("there is no replica {replica} in a job of {replicas}");
            return Err(Error::Usage(problem));
        }
        if !replicas.is_multiple_of(size) {
            let problem = format!("groups of {size} do not divide {replicas} replicas");
            return Err(Error::Usage(problem));
        }
        let (first, stride) = match self {
            Self::Orthogonal(2..) => (replica % (replicas / size), replicas / size),
            _ => (replica - replica % size, 1),
        };
        Ok(ReplicaSet {
            first,
            stride,
            size,
        })
    }
}

/// One group: the replicas `first`, `first + stride` and so on, `size` in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReplicaSet {
    /// The lowest replica.
    pub first: usize,
    /// The distance between members.
    pub stride: usize,
    /// The number of members.
    pub size: usize,
}

impl ReplicaSet {
    pub(crate) fn members(self) -> impl Iterator<Item = usize> {
        (0..self.size).map(move |member| self.first + member * self.stride)
    }

    pub(crate) fn fits(self, replicas: usize) -> bool {
        let last = || {
            let reach = self.size.checked_sub(1)?.checked_mul(self.stride)?;
            reach.checked_add(self.first)
        };
        self.stride > 0 && last().is_some_and(|last| last < replicas)
    }
}
