//! Which replicas share a variable.

use crate::error::{Result, ensure};
use crate::link::ReplicaSet;

/// A division of the job's replicas into groups of equal size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CommGroup {
    /// One group of every replica.
    #[default]
    All,
    /// Groups of this many neighbours: `{0, 1} {2, 3}`.
    Consecutive(usize),
    /// Groups of this many replicas, spread evenly: `{0, 2} {1, 3}`.
    Orthogonal(usize),
    /// Each replica alone.
    Ungrouped,
}

/// How many copies of a variable a session hands back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retrieval {
    /// One for each group.
    #[default]
    OnePerGroup,
    /// One for each replica of the job.
    AllReplicas,
}

/// How a variable is shared and read back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VariableSettings {
    pub(crate) group: CommGroup,
    pub(crate) retrieval: Retrieval,
    pub(crate) copies: Option<usize>,
}

impl VariableSettings {
    /// A variable shared within each `group` of a job of `replicas`.
    ///
    /// With several groups, the variable's value has a leading axis with one entry for each.
    pub fn new(group: CommGroup, replicas: usize) -> Result<Self> {
        let copies = Some(Grouping::new(group, replicas)?.count());
        Ok(Self {
            group,
            retrieval: Retrieval::default(),
            copies,
        })
    }

    /// Chooses how the variable is read back.
    #[must_use]
    pub fn retrieval(self, retrieval: Retrieval) -> Self {
        Self { retrieval, ..self }
    }

    pub(crate) fn copies(self) -> usize {
        self.copies.unwrap_or(1)
    }
}

/// A [`CommGroup`] applied to a replica count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grouping {
    replicas: usize,
    stride: usize,
    size: usize,
}

impl Grouping {
    pub(crate) fn new(group: CommGroup, replicas: usize) -> Result<Self> {
        let size = match group {
            CommGroup::All => replicas,
            CommGroup::Consecutive(size) | CommGroup::Orthogonal(size) => size,
            CommGroup::Ungrouped => 1,
        };
        ensure!(
            size > 0 && replicas > 0 && replicas.is_multiple_of(size),
            "the group size of {group:?} must divide the {replicas} replicas"
        );
        let spread = matches!(group, CommGroup::Orthogonal(_)) && size > 1;
        Ok(Self {
            replicas,
            stride: if spread { replicas / size } else { 1 },
            size,
        })
    }

    pub(crate) fn count(self) -> usize {
        self.replicas / self.size
    }

    pub(crate) fn group_of(self, replica: usize) -> usize {
        replica % self.stride + self.stride * (replica / (self.stride * self.size))
    }

    pub(crate) fn set(self, group: usize) -> ReplicaSet {
        let first = group % self.stride + group / self.stride * self.stride * self.size;
        ReplicaSet {
            first,
            stride: self.stride,
            size: self.size,
        }
    }
}
