//! A session's end of its link.

use crate::error::{Error, LinkError, Result, ensure};
use crate::link::{Link, Local, ReplicaSet};
use crate::program::{Recorder, Work};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// This limit keeps the tables that have an entry for each replica small.
const MAX_REPLICAS: usize = 1 << 20;

/// Runs a sum or a gather in this process if all its replicas are local, and otherwise over the
/// link.
pub(super) struct Peers {
    link: Box<dyn Link>,
    pub(super) total: usize,
    pub(super) local: Range<usize>,
    /// The time spent in the link so far.
    pub(super) communication: Duration,
    pub(super) recorder: Arc<Recorder>,
}

impl Peers {
    pub(super) fn new(link: Box<dyn Link>) -> Result<Self> {
        let (total, local) = (link.total_replicas(), link.local_replicas());
        ensure!(
            !local.is_empty() && local.end <= total,
            "an instance needs at least one of the job's {total} replicas, but holds {local:?}"
        );
        ensure!(
            total <= MAX_REPLICAS,
            "a job has at most {MAX_REPLICAS} replicas, not {total}"
        );
        Ok(Self {
            link,
            total,
            local,
            communication: Duration::ZERO,
            recorder: Arc::default(),
        })
    }

    pub(super) fn is_worth_overlapping(&self) -> bool {
        self.link.is_worth_overlapping() && self.local.len() < self.total
    }

    /// Whether every member of `set` runs here.
    pub(super) fn holds(&self, set: ReplicaSet) -> bool {
        self.local.contains(&set.first) && self.local.contains(&set.owner_of(0))
    }

    pub(super) fn reduce_scatter(
        &mut self,
        set: ReplicaSet,
        rows: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<()> {
        if self.holds(set) {
            return Local::new(set.size)
                .reduce_scatter(set, rows, segments)
                .map_err(Error::Link);
        }
        self.exchange("reduce-scatter", |link| {
            link.reduce_scatter(set, rows, segments)
        })
    }

    pub(super) fn all_gather(
        &mut self,
        set: ReplicaSet,
        buffer: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<()> {
        if self.holds(set) {
            return Ok(());
        }
        self.exchange("all-gather", |link| link.all_gather(set, buffer, segments))
    }

    fn exchange(
        &mut self,
        name: &'static str,
        call: impl FnOnce(&mut dyn Link) -> Result<(), LinkError>,
    ) -> Result<()> {
        let start = Instant::now();
        call(&mut *self.link).map_err(Error::Link)?;
        self.communication += start.elapsed();
        self.recorder.record(Work::Exchange(name), start);
        Ok(())
    }

    /// Fills in the other instances' entries of `table`.
    pub(super) fn gather_table(&mut self, table: &mut ReplicaTable) -> Result<()> {
        let whole = 0..table.values.len();
        self.all_gather(ReplicaSet::all(self.total), &mut table.values, &[whole])
    }
}

/// An entry of equal length for each replica of the job. Each instance writes those of its own
/// replicas, and [`Peers::gather_table`] fills in the rest.
pub(super) struct ReplicaTable {
    values: Vec<f32>,
    replicas: usize,
}

impl ReplicaTable {
    pub(super) fn new(replicas: usize, entry_len: usize) -> Self {
        Self {
            values: vec![0.0; replicas * entry_len],
            replicas,
        }
    }

    fn range(&self, replica: usize) -> Range<usize> {
        let everyone = ReplicaSet::all(self.replicas);
        everyone.slice(everyone.slice_owned_by(replica), self.values.len())
    }

    pub(super) fn entry(&self, replica: usize) -> &[f32] {
        &self.values[self.range(replica)]
    }

    pub(super) fn entry_mut(&mut self, replica: usize) -> &mut [f32] {
        let range = self.range(replica);
        &mut self.values[range]
    }
}
