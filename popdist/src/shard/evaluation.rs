//! The samples that each instance scores.

use std::{fmt, ops::Range};

use serde::Serialize;

use crate::{Error, Result, Topology};

/// This instance's samples when every sample must count exactly once.
///
/// Shards are contiguous, in instance order, and in proportion to the replicas held. With fewer
/// samples than replicas, some are empty.
///
/// ```
/// let topology = popdist::Topology::new(3, 3, 1)?;
/// assert_eq!(popdist::shard::evaluation_shard(10_000, &topology), 3333..6666);
/// # Ok::<(), popdist::Error>(())
/// ```
pub fn evaluation_shard(samples: usize, topology: &Topology) -> Range<usize> {
    let total = topology.num_total_replicas() as u128;
    let boundary = |replica: usize| (replica as u128 * samples as u128 / total) as usize;
    let replicas = topology.local_replicas();
    boundary(replicas.start)..boundary(replicas.end)
}

/// Sharding as TensorFlow scripts do it: sample i goes to instance i mod N, and partial batches
/// and steps are dropped. Every instance takes the same number of steps.
///
/// `Display` gives the figures as a table.
///
/// ```
/// let topology = popdist::Topology::new(2, 8, 0)?;
/// let plan = popdist::shard::DropRemainder::new(10_000, 32, &topology)?;
/// assert_eq!((plan.steps_per_execution, plan.unscored()), (39, 16));
/// # Ok::<(), popdist::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct DropRemainder {
    /// The samples in the shortest shard.
    pub samples_per_shard: usize,
    /// The whole batches in a shard.
    pub batches_per_shard: usize,
    /// The samples of a shard that fill no batch.
    pub samples_discarded: usize,
    /// The batches that each replica scores.
    pub batches_per_replica: usize,
    /// The batches of a shard that fill no step.
    pub batches_discarded: usize,
    /// The steps that each instance takes.
    pub steps_per_execution: usize,
    #[serde(skip)]
    total: usize,
    #[serde(skip)]
    batch_size: usize,
    #[serde(skip)]
    topology: Topology,
}

impl DropRemainder {
    /// Fails unless all instances hold equally many replicas.
    pub fn new(samples: usize, batch_size: usize, topology: &Topology) -> Result<Self> {
        if batch_size == 0 {
            return Err(Error::Usage("the batch size must be at least 1".into()));
        }
        if !topology.is_uniform() {
            return Err(Error::Usage(format!(
                "dropping the remainder needs the instances ({}) to divide the replicas ({})",
                topology.num_instances(),
                topology.num_total_replicas()
            )));
        }
        let samples_per_shard = samples / topology.num_instances();
        let batches_per_shard = samples_per_shard / batch_size;
        let batches_per_replica = batches_per_shard / topology.num_local_replicas();
        Ok(Self {
            samples_per_shard,
            batches_per_shard,
            samples_discarded: samples_per_shard % batch_size,
            batches_per_replica,
            batches_discarded: batches_per_shard % topology.num_local_replicas(),
            steps_per_execution: batches_per_replica,
            total: samples,
            batch_size,
            topology: *topology,
        })
    }

    /// The samples that this instance scores, in order.
    pub fn samples(&self) -> impl ExactSizeIterator<Item = usize> + use<> {
        let first = self.topology.instance_index();
        let stride = self.topology.num_instances();
        (0..self.scored_per_shard()).map(move |row| first + row * stride)
    }

    /// The samples that no instance scores.
    pub fn unscored(&self) -> usize {
        self.total - self.scored_per_shard() * self.topology.num_instances()
    }

    fn scored_per_shard(&self) -> usize {
        self.steps_per_execution * self.topology.num_local_replicas() * self.batch_size
    }
}

impl fmt::Display for DropRemainder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let instances = self.topology.num_instances();
        let replicas = self.topology.num_local_replicas();
        writeln!(f, "Number of samples:\t{}", self.total)?;
        writeln!(f, "Data distribution between {instances} instances:")?;
        writeln!(f, "\tSamples per shard:\t{}", self.samples_per_shard)?;
        writeln!(f, "\tBatches per shard:\t{}", self.batches_per_shard)?;
        writeln!(f, "\tSamples discarded:\t{}", self.samples_discarded)?;
        writeln!(
            f,
            "Data distribution within each instance ({replicas} local replica(s)):"
        )?;
        writeln!(f, "\tBatches per replica:\t{}", self.batches_per_replica)?;
        writeln!(f, "\tBatches discarded:\t{}", self.batches_discarded)?;
        write!(f, "Steps per execution:\t{}", self.steps_per_execution)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exact_shards_cover_every_sample_once() {
        for samples in [0, 1, 5, 10_000] {
            for (instances, replicas) in [(1, 1), (3, 3), (3, 8), (7, 12)] {
                let topologies = (0..instances).map(|i| Topology::new(instances, replicas, i));
                let all = topologies.flat_map(|t| evaluation_shard(samples, &t.unwrap()));
                assert!(all.eq(0..samples));
            }
        }
    }

    #[test]
    fn ten_thousand_samples_on_two_instances_and_eight_replicas() {
        let plan = DropRemainder::new(10_000, 32, &Topology::new(2, 8, 1).unwrap()).unwrap();
        let table = plan.to_string();
        let cells = table.lines().filter_map(|line| line.split_once(":\t"));
        let figures: Vec<_> = cells.map(|(_, figure)| figure).collect();
        assert_eq!(figures, ["10000", "5000", "156", "8", "39", "0", "39"]);
        assert!(plan.samples().eq((1..9984).step_by(2)));
    }

    #[test]
    fn a_longer_shard_takes_no_extra_step() {
        let plan = DropRemainder::new(7, 2, &Topology::new(2, 2, 0).unwrap()).unwrap();
        assert!(plan.samples().eq([0, 2]));
        assert_eq!(plan.unscored(), 3);
        assert!(DropRemainder::new(7, 2, &Topology::new(2, 3, 0).unwrap()).is_err());
    }
}
