//! Collectives whose members are replicas, and whose results are the same on any layout.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    Communicator,
    collectives::{finish, reducing},
    lane::Request,
};
use crate::{
    Element, Reduction, ReplicaGroup, ReplicaSet, Result,
    algorithms::{self, Collective, Rows},
    element::DataType,
    protocol::call::{Call, Kind, digest},
};

impl Communicator {
    /// Reduces within each group of replicas, in an [order](crate#order-of-summation) that does
    /// not depend on the layout.
    ///
    /// `rows` is one row per local replica, and each row ends up as the result of its group.
    /// Every instance of the job calls this, whether or not its groups reach beyond it.
    ///
    /// ```
    /// use popdist::{Communicator, Config, Reduction, ReplicaGroup, Topology};
    ///
    /// let communicator = Communicator::connect(Config::new(Topology::new(1, 4, 0)?))?;
    /// let mut rows = [1, 2, 30, 40];
    /// communicator.all_reduce_replicas(&mut rows, Reduction::Sum, ReplicaGroup::Orthogonal(2))?;
    /// assert_eq!(rows, [31, 42, 31, 42]);
    /// # Ok::<(), popdist::Error>(())
    /// ```
    pub fn all_reduce_replicas<T: Element>(
        &self,
        rows: &mut [T],
        reduction: Reduction,
        group: ReplicaGroup,
    ) -> Result<()> {
        let (local, total) = (
            self.topology().local_replicas(),
            self.topology().num_total_replicas(),
        );
        let elements = self.row_length(rows.len(), local.len())?;
        let shape = group
            .set_of(0, total)
            .map_err(|e| self.session().give_up(e))?;
        // This yields each set that has a member here once, in the same order on every instance.
        let sets = || {
            let firsts = (0..total)
                .filter_map(move |r| group.set_of(r, total).ok().filter(|set| set.first == r));
            firsts.filter_map(|set| Some((set, set.members().find(|r| local.contains(r))?)))
        };
        for (set, _) in sets() {
            self.learn(set)?;
        }
        let request = Request {
            call: Call {
                argument: shape.size as u64,
                shape: shape.stride as u64,
                ..reducing::<T>(Kind::AllReduceReplicas, elements, reduction)
            },
            input: &[],
            output: cast_slice_mut(rows),
            only: None,
        };
        let row_bytes = elements * size_of::<T>();
        self.run(request, |planner, teams| {
            if shape.size < total {
                algorithms::agree(planner, teams.whole);
            }
            sets().try_for_each(|(set, first_local)| {
                let rows = Rows {
                    start: (first_local - local.start) * row_bytes,
                    pitch: set.stride * row_bytes,
                };
                let collective = Collective::AllReduce { rows, elements };
                algorithms::plan(planner, teams.of(set), size_of::<T>(), collective)?;
                // The next set reuses the scratch buffer.
                planner.await_sends();
                Ok(())
            })
        })?;
        finish(rows, reduction, shape.size);
        Ok(())
    }

    /// [`all_reduce_replicas`](Self::all_reduce_replicas) over all replicas, with the same bits,
    /// for `rows` that must outlast a call that fails. `total` is as long as one row.
    ///
    /// ```
    /// use popdist::{Communicator, Config, Reduction, Topology};
    ///
    /// let communicator = Communicator::connect(Config::new(Topology::new(1, 2, 0)?))?;
    /// let mut total = [0; 2];
    /// communicator.all_reduce_replicas_into(&[1, 2, 30, 40], &mut total, Reduction::Sum)?;
    /// assert_eq!(total, [31, 42]);
    /// # Ok::<(), popdist::Error>(())
    /// ```
    pub fn all_reduce_replicas_into<T: Element>(
        &self,
        rows: &[T],
        total: &mut [T],
        reduction: Reduction,
    ) -> Result<()> {
        let everyone = ReplicaSet {
            first: 0,
            stride: 1,
            size: self.topology().num_total_replicas(),
        };
        self.learn(everyone)?;
        let elements = self.row_length(rows.len(), self.topology().num_local_replicas())?;
        self.require(total.len() == elements, || {
            format!(
                "the total has {} elements, and a row {elements}",
                total.len()
            )
        })?;
        let request = Request {
            call: reducing::<T>(Kind::AllReduceReplicasInto, elements, reduction),
            input: cast_slice(rows),
            output: cast_slice_mut(total),
            only: None,
        };
        self.run(request, |planner, teams| {
            let collective = Collective::AllReduceFromInput { elements };
            algorithms::plan(planner, teams.of(everyone), size_of::<T>(), collective)
        })?;
        finish(total, reduction, everyone.size);
        Ok(())
    }

    /// The first half of a sum over `set`, for sharding an optimizer between the halves.
    ///
    /// `rows` is one row per local member. Each segment of a row is cut into one slice per
    /// member, and the total of slice s ends up in the row of member s - 1 (the last member for
    /// slice 0). All else in the segments is left unspecified. Only the instances that hold a
    /// member call this; one that holds members of several sets takes them by ascending `first`.
    pub fn reduce_scatter_segments(
        &self,
        set: ReplicaSet,
        rows: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<()> {
        self.learn(set)?;
        let local = self.topology().local_replicas();
        let members = set.members().filter(|replica| local.contains(replica));
        let elements = self.row_length(rows.len(), members.count())?;
        let layout = Rows {
            start: 0,
            pitch: elements * size_of::<f32>(),
        };
        let call = self.segment_call(Kind::ReduceScatterSegments, set, elements, segments)?;
        let collective = Collective::ReduceScatterSegments {
            rows: layout,
            segments,
        };
        self.collective_of_set(set, call, collective, rows)
    }

    /// The second half: slice s of each segment of `buffer`, of which each instance has one, goes
    /// from the instance that holds member s - 1 to all others that hold a member.
    pub fn all_gather_segments(
        &self,
        set: ReplicaSet,
        buffer: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<()> {
        self.learn(set)?;
        let call = self.segment_call(Kind::AllGatherSegments, set, buffer.len(), segments)?;
        self.collective_of_set(
            set,
            call,
            Collective::AllGatherSegments { segments },
            buffer,
        )
    }

    fn collective_of_set(
        &self,
        set: ReplicaSet,
        call: Call,
        collective: Collective,
        buffer: &mut [f32],
    ) -> Result<()> {
        let request = Request {
            call,
            input: &[],
            output: cast_slice_mut(buffer),
            only: Some(set),
        };
        self.run(request, |planner, teams| {
            algorithms::plan(planner, teams.of(set), size_of::<f32>(), collective)
        })
    }

    fn segment_call(
        &self,
        kind: Kind,
        set: ReplicaSet,
        elements: usize,
        segments: &[Range<usize>],
    ) -> Result<Call> {
        let fits = |segment: &Range<usize>| segment.start <= segment.end && segment.end <= elements;
        self.require(segments.iter().all(fits) && are_disjoint(segments), || {
            format!("segments must lie apart within a row of {elements}, unlike {segments:?}")
        })?;
        let count = segments.iter().map(Range::len).sum();
        let lengths = segments.iter().map(Range::len);
        Ok(Call {
            argument: set.size as u64,
            shape: digest([set.first, set.stride].into_iter().chain(lengths)),
            ..Call::new(kind, DataType::F32, count)
        })
    }

    fn learn(&self, set: ReplicaSet) -> Result<()> {
        self.take_turn()?;
        let topology = self.topology();
        let is_whole_job = self
            .lane
            .members
            .iter()
            .copied()
            .eq(0..topology.num_instances());
        self.require(is_whole_job, || {
            "replicas are reduced in the whole job, not in a subgroup".into()
        })?;
        let fits = set.fits(topology.num_total_replicas());
        self.require(fits && self.lane.learn(self.session(), set), || {
            format!("{set:?} must lie within the job and have a member on this instance")
        })
    }

    fn row_length(&self, elements: usize, rows: usize) -> Result<usize> {
        self.require(elements.is_multiple_of(rows), || {
            format!("{elements} elements are not one equal row for each of {rows} local replicas")
        })?;
        Ok(elements / rows)
    }
}

/// Callers usually give segments in ascending or descending order, which takes one pass to check.
/// Any other order compares every pair.
fn are_disjoint(segments: &[Range<usize>]) -> bool {
    let before = |a: &Range<usize>, b: &Range<usize>| a.end <= b.start;
    let apart = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) >= a.end.min(b.end);
    segments.is_sorted_by(before)
        || segments.is_sorted_by(|a, b| before(b, a))
        || (segments.iter().enumerate()).all(|(i, a)| segments[..i].iter().all(|b| apart(a, b)))
}
