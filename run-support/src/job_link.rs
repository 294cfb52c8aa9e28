//! Joins the runtime's sessions to a job's communicator.

use popdist::Communicator;
use poprun_runtime::{Link, LinkError, ReplicaSet};
use std::fmt;
use std::ops::Range;

/// The [`Link`] over which a session sums its gradients with the other instances of a job.
#[derive(Clone)]
pub struct JobLink(Communicator);

impl fmt::Debug for JobLink {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("JobLink").field(self.0.topology()).finish()
    }
}

impl JobLink {
    /// A link over `communicator`, which stays free for other collectives between runs.
    pub fn new(communicator: &Communicator) -> Self {
        Self(communicator.clone())
    }
}

fn convert(
    ReplicaSet {
        first,
        stride,
        size,
    }: ReplicaSet,
) -> popdist::ReplicaSet {
    popdist::ReplicaSet {
        first,
        stride,
        size,
    }
}

impl Link for JobLink {
    fn total_replicas(&self) -> usize {
        self.0.topology().num_total_replicas()
    }

    fn local_replicas(&self) -> Range<usize> {
        self.0.topology().local_replicas()
    }

    /// On one host the exchange is itself work for the cores, and nothing would be gained.
    fn is_worth_overlapping(&self) -> bool {
        self.0.spans_hosts()
    }

    fn reduce_scatter(
        &mut self,
        set: ReplicaSet,
        rows: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<(), LinkError> {
        Ok(self
            .0
            .reduce_scatter_segments(convert(set), rows, segments)?)
    }

    fn all_gather(
        &mut self,
        set: ReplicaSet,
        buffer: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<(), LinkError> {
        Ok(self.0.all_gather_segments(convert(set), buffer, segments)?)
    }
}
