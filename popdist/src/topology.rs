//! How replicas are laid over instances.

use std::{collections::BTreeSet, ops::Range, sync::Mutex};

use crate::{Error, Result, mutex::lock};

const INSTANCES_MAX: usize = 1 << 16;
const REPLICAS_MAX: usize = 1 << 20;

/// The layout of a job, seen from one of its instances.
///
/// Each instance holds a contiguous range of replicas. Where the instances do not divide the
/// replicas, the first instances hold one more. Under `poprun-rs --balance`, faster ones hold more.
///
/// ```
/// let topology = popdist::Topology::new(3, 8, 2)?;
/// assert_eq!(topology.replicas_of(0), 0..3);
/// assert_eq!(topology.local_replicas(), 6..8);
/// # Ok::<(), popdist::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topology {
    instances: usize,
    replicas: usize,
    index: usize,
    local_index: usize,
    local_instances: usize,
    ipus_per_replica: usize,
    /// Where each instance's replicas end, if they are not divided evenly.
    ends: Option<&'static [usize]>,
}

impl Topology {
    /// A job of one instance with one replica.
    pub fn single() -> Self {
        Self {
            instances: 1,
            replicas: 1,
            index: 0,
            local_index: 0,
            local_instances: 1,
            ipus_per_replica: 1,
            ends: None,
        }
    }

    /// A job on one host, with at most 65,536 instances and 1,048,576 replicas.
    pub fn new(num_instances: usize, num_replicas: usize, instance_index: usize) -> Result<Self> {
        let problem = if !(1..=INSTANCES_MAX).contains(&num_instances) {
            format!("a job needs 1 to {INSTANCES_MAX} instances, not {num_instances}")
        } else if num_replicas < num_instances {
            format!(
                "{num_replicas} replica(s) are too few for {num_instances} instance(s): \
                 each instance needs at least one"
            )
        } else if num_replicas > REPLICAS_MAX {
            format!("a job has at most {REPLICAS_MAX} replicas, not {num_replicas}")
        } else if instance_index >= num_instances {
            format!("there is no instance {instance_index} in a job of {num_instances}")
        } else {
            return Ok(Self {
                instances: num_instances,
                replicas: num_replicas,
                index: instance_index,
                local_index: instance_index,
                local_instances: num_instances,
                ipus_per_replica: 1,
                ends: None,
            });
        };
        Err(Error::Config(problem))
    }

    /// A job whose instances hold these numbers of replicas.
    pub(crate) fn of_shares(shares: &[usize], instance_index: usize) -> Result<Self> {
        /// Keeping each uneven division for good is what lets a topology be `Copy`. A job has few.
        static DIVISIONS: Mutex<BTreeSet<&[usize]>> = Mutex::new(BTreeSet::new());
        let mut total = 0;
        let ends = Vec::from_iter(shares.iter().map(|&share| {
            total = share.saturating_add(total);
            total
        }));
        let mut topology = Self::new(shares.len(), total, instance_index)?;
        if (0..ends.len()).any(|instance| topology.replicas_of(instance).end != ends[instance]) {
            let mut known = lock(&DIVISIONS);
            let kept = known.get(&ends[..]).copied().unwrap_or_else(|| ends.leak());
            known.insert(kept);
            topology.ends = Some(kept);
        }
        Ok(topology)
    }

    /// Places this instance among those of its host.
    pub fn with_host(mut self, local_index: usize, num_local_instances: usize) -> Result<Self> {
        if local_index >= num_local_instances || num_local_instances > self.instances {
            return Err(Error::Config(format!(
                "local instance {local_index} of {num_local_instances} does not fit a job of {}",
                self.instances
            )));
        }
        self.local_index = local_index;
        self.local_instances = num_local_instances;
        Ok(self)
    }

    /// Sets the number of stages in each replica's graph.
    pub fn with_ipus_per_replica(mut self, ipus: usize) -> Result<Self> {
        if ipus == 0 {
            return Err(Error::Config("a replica needs at least one IPU".into()));
        }
        self.ipus_per_replica = ipus;
        Ok(self)
    }

    /// The processes in the job.
    pub fn num_instances(&self) -> usize {
        self.instances
    }

    /// This instance's place in the job.
    pub fn instance_index(&self) -> usize {
        self.index
    }

    /// This instance's place on its host.
    pub fn local_instance_index(&self) -> usize {
        self.local_index
    }

    /// The instances on this host.
    pub fn num_local_instances(&self) -> usize {
        self.local_instances
    }

    /// The replicas in the job.
    pub fn num_total_replicas(&self) -> usize {
        self.replicas
    }

    /// The replicas that this instance holds.
    pub fn num_local_replicas(&self) -> usize {
        self.local_replicas().len()
    }

    /// The first replica that this instance holds.
    pub fn replica_index_offset(&self) -> usize {
        self.local_replicas().start
    }

    /// The stages in each replica's graph.
    pub fn num_ipus_per_replica(&self) -> usize {
        self.ipus_per_replica
    }

    /// Whether all instances hold equally many replicas.
    pub fn is_uniform(&self) -> bool {
        self.ends.is_none() && self.replicas.is_multiple_of(self.instances)
    }

    /// The replicas of this instance.
    pub fn local_replicas(&self) -> Range<usize> {
        self.replicas_of(self.index)
    }

    /// The replicas of `instance`.
    pub fn replicas_of(&self, instance: usize) -> Range<usize> {
        if let Some(ends) = self.ends {
            return instance.checked_sub(1).map_or(0, |before| ends[before])..ends[instance];
        }
        let (fewest, longer) = self.division();
        let start = |instance: usize| instance * fewest + instance.min(longer);
        start(instance)..start(instance + 1)
    }

    /// The instance that holds `replica`.
    pub fn instance_of(&self, replica: usize) -> usize {
        let (fewest, longer) = self.division();
        if let Some(ends) = self.ends {
            ends.partition_point(|&end| end <= replica)
        } else if replica < longer * (fewest + 1) {
            replica / (fewest + 1)
        } else {
            (replica - longer) / fewest
        }
    }

    pub(crate) fn spans_hosts(&self) -> bool {
        self.local_instances < self.instances
    }

    /// The fewest replicas that an instance holds, and how many instances hold one more.
    fn division(&self) -> (usize, usize) {
        (
            self.replicas / self.instances,
            self.replicas % self.instances,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_replica_has_one_instance_and_the_first_hold_more() {
        for replicas in 1..=20 {
            for instances in 1..=replicas {
                let topology = Topology::new(instances, replicas, 0).unwrap();
                let mut dealt = vec![0; instances];
                (0..replicas).for_each(|replica| dealt[replica % instances] += 1);
                let mut next = 0;
                for (instance, count) in dealt.into_iter().enumerate() {
                    assert_eq!(topology.replicas_of(instance), next..next + count);
                    assert!((next..next + count).all(|r| topology.instance_of(r) == instance));
                    next += count;
                }
            }
        }
    }

    #[test]
    fn shares_may_be_uneven() {
        let topology = Topology::of_shares(&[1, 4, 1], 1).unwrap();
        assert_eq!(
            [0, 1, 2].map(|it| topology.replicas_of(it)),
            [0..1, 1..5, 5..6]
        );
        assert_eq!(
            [0, 1, 4, 5].map(|it| topology.instance_of(it)),
            [0, 1, 1, 2]
        );
        assert!(!topology.is_uniform());
        assert_eq!(
            Topology::of_shares(&[3, 2], 0).unwrap(),
            Topology::new(2, 5, 0).unwrap()
        );
    }

    #[test]
    fn impossible_layouts_are_refused() {
        for (instances, replicas, index) in [(0, 1, 0), (3, 2, 0), (2, 2, 2), (1, usize::MAX, 0)] {
            assert!(Topology::new(instances, replicas, index).is_err());
        }
        assert!(Topology::single().with_host(1, 1).is_err());
        assert!(Topology::single().with_ipus_per_replica(0).is_err());
    }
}
