//! The samples of each training step.

use super::permutation::Permutation;
use crate::{Error, Result};

/// The shape of a global batch: `accumulation` × `replicas` micro-batches, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batching {
    /// The samples in one replica's micro-batch.
    pub batch_size: usize,
    /// The micro-batches that each replica takes in a step.
    pub accumulation: usize,
    /// The replicas in the job.
    pub replicas: usize,
    /// Whether an epoch's short last batch is left out.
    pub drop_remainder: bool,
}

impl Batching {
    /// One micro-batch for each replica in a step, and a short last batch is kept.
    pub fn new(batch_size: usize, replicas: usize) -> Self {
        Self {
            batch_size,
            accumulation: 1,
            replicas,
            drop_remainder: false,
        }
    }
}

/// The order of training data, which depends on replicas and never on instances.
///
/// Each epoch is one shuffle, a function of the seed and the epoch, and each step takes the next
/// global batch from it. Steps count from the start of the run, so that one integer is enough to
/// resume.
///
/// ```
/// use popdist::shard::{Batching, TrainingOrder};
///
/// let order = TrainingOrder::new(10, 0, Batching::new(4, 2))?;
/// assert_eq!(order.steps_per_epoch(), 2);
/// assert_eq!(order.micro_batch(1, 0, 0).len(), 2);
/// assert_eq!(order.micro_batch(1, 0, 1).len(), 0);
/// # Ok::<(), popdist::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct TrainingOrder {
    samples: usize,
    /// `None` keeps the data set's own order.
    seed: Option<u64>,
    batching: Batching,
    global_batch: usize,
    steps_per_epoch: u64,
}

impl TrainingOrder {
    /// Fails if an epoch would have no step.
    pub fn new(samples: usize, seed: u64, batching: Batching) -> Result<Self> {
        let Batching {
            batch_size,
            accumulation,
            replicas,
            drop_remainder,
        } = batching;
        let global_batch = batch_size
            .checked_mul(accumulation)
            .and_then(|rows| rows.checked_mul(replicas))
            .filter(|&rows| rows > 0)
            .ok_or_else(|| {
                Error::Usage(format!(
                    "a batch size of {batch_size} with accumulation {accumulation} on \
                     {replicas} replica(s) is not a usable global batch"
                ))
            })?;
        let steps = match drop_remainder {
            true => samples / global_batch,
            false => samples.div_ceil(global_batch),
        };
        if steps == 0 {
            return Err(Error::Usage(match samples {
                0 => "there are no samples to train on".into(),
                _ => format!(
                    "{samples} samples do not fill one global batch of {global_batch}: \
                     use a smaller batch, or keep the remainder"
                ),
            }));
        }
        Ok(Self {
            samples,
            seed: Some(seed),
            batching,
            global_batch,
            steps_per_epoch: steps as u64,
        })
    }

    /// The same steps, with every epoch in the data set's own order.
    pub fn unshuffled(self) -> Self {
        Self { seed: None, ..self }
    }

    /// The steps in each epoch, at least 1.
    pub fn steps_per_epoch(&self) -> u64 {
        self.steps_per_epoch
    }

    /// The epoch that `step` belongs to, from 0.
    pub fn epoch_of(&self, step: u64) -> u64 {
        step / self.steps_per_epoch
    }

    /// The samples that all replicas together take in `step`.
    pub fn samples_in_step(&self, step: u64) -> usize {
        self.global_batch.min(self.samples - self.start_of(step))
    }

    /// The samples of one micro-batch. In an epoch's last step there may be few, or none.
    ///
    /// # Panics
    /// If `accumulation_index` or `replica` is out of range.
    pub fn micro_batch(
        &self,
        step: u64,
        accumulation_index: usize,
        replica: usize,
    ) -> impl ExactSizeIterator<Item = usize> + use<> {
        let batching = self.batching;
        assert!(accumulation_index < batching.accumulation && replica < batching.replicas);
        let offset = (accumulation_index * batching.replicas + replica) * batching.batch_size;
        let start = self.start_of(step).saturating_add(offset).min(self.samples);
        let rows = batching.batch_size.min(self.samples - start);
        let shuffle = |seed| Permutation::new(self.samples, seed, self.epoch_of(step));
        let permutation = self.seed.map(shuffle);
        (start..start + rows).map(move |at| permutation.map_or(at, |order| order.get(at)))
    }

    fn start_of(&self, step: u64) -> usize {
        (step % self.steps_per_epoch) as usize * self.global_batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BATCHING: Batching = Batching {
        batch_size: 3,
        accumulation: 2,
        replicas: 4,
        drop_remainder: false,
    };

    #[test]
    fn an_epoch_walks_its_permutation_once() {
        let order = TrainingOrder::new(55, 9, BATCHING).unwrap();
        let mut seen = Vec::new();
        for step in 3..6 {
            let before = seen.len();
            for slot in 0..8 {
                seen.extend(order.micro_batch(step, slot / 4, slot % 4));
            }
            assert_eq!(seen.len() - before, order.samples_in_step(step));
        }
        let permutation = Permutation::new(55, 9, 1);
        assert!(seen.into_iter().eq((0..55).map(|at| permutation.get(at))));
    }

    #[test]
    fn an_unshuffled_epoch_counts_up() {
        let order = TrainingOrder::new(55, 9, BATCHING).unwrap().unshuffled();
        let slots = (3..6).flat_map(|step| (0..8).map(move |slot| (step, slot)));
        let seen = slots.flat_map(|(step, slot)| order.micro_batch(step, slot / 4, slot % 4));
        assert!(seen.eq(0..55));
    }

    #[test]
    fn dropping_the_remainder_keeps_whole_steps() {
        let batching = Batching {
            drop_remainder: true,
            ..BATCHING
        };
        let order = TrainingOrder::new(55, 9, batching).unwrap();
        assert_eq!((order.steps_per_epoch(), order.samples_in_step(1)), (2, 24));
        assert!(TrainingOrder::new(23, 9, batching).is_err());
        assert!(TrainingOrder::new(0, 9, BATCHING).is_err());
    }
}
