//! Topology and sharding.

use popdist::{
    Scheduler,
    shard::{self, Batching, DropRemainder},
};
use pyo3::prelude::*;

use crate::errors::exception;

#[pyfunction]
pub fn has_scheduler() -> bool {
    Scheduler::detect().is_some()
}

#[pyclass(frozen, module = "popdist._core")]
pub struct Topology(pub popdist::Topology);

#[pymethods]
impl Topology {
    /// Reads the environment.
    #[new]
    fn new() -> PyResult<Self> {
        popdist::Topology::from_env().map(Self).map_err(exception)
    }

    #[getter]
    fn num_instances(&self) -> usize {
        self.0.num_instances()
    }

    #[getter]
    fn instance_index(&self) -> usize {
        self.0.instance_index()
    }

    #[getter]
    fn local_instance_index(&self) -> usize {
        self.0.local_instance_index()
    }

    #[getter]
    fn num_total_replicas(&self) -> usize {
        self.0.num_total_replicas()
    }

    #[getter]
    fn num_local_replicas(&self) -> usize {
        self.0.num_local_replicas()
    }

    #[getter]
    fn replica_index_offset(&self) -> usize {
        self.0.replica_index_offset()
    }

    #[getter]
    fn num_ipus_per_replica(&self) -> usize {
        self.0.num_ipus_per_replica()
    }

    #[getter]
    fn is_uniform(&self) -> bool {
        self.0.is_uniform()
    }

    fn evaluation_shard(&self, samples: usize) -> (usize, usize) {
        let shard = shard::evaluation_shard(samples, &self.0);
        (shard.start, shard.end)
    }

    /// Returns the six figures of a `DropRemainder` followed by the number of unscored samples, and
    /// the same as a table.
    fn drop_remainder(&self, samples: usize, batch_size: usize) -> PyResult<([usize; 7], String)> {
        let plan = DropRemainder::new(samples, batch_size, &self.0).map_err(exception)?;
        let figures = [
            plan.samples_per_shard,
            plan.batches_per_shard,
            plan.samples_discarded,
            plan.batches_per_replica,
            plan.batches_discarded,
            plan.steps_per_execution,
            plan.unscored(),
        ];
        Ok((figures, plan.to_string()))
    }
}

#[pyclass(frozen, module = "popdist._core")]
pub struct TrainingOrder(shard::TrainingOrder);

#[pymethods]
impl TrainingOrder {
    #[new]
    #[pyo3(signature = (samples, seed, batch_size, replicas, drop_remainder, accumulation=1, shuffle=true))]
    fn new(
        samples: usize,
        seed: u64,
        batch_size: usize,
        replicas: usize,
        drop_remainder: bool,
        accumulation: usize,
        shuffle: bool,
    ) -> PyResult<Self> {
        let mut batching = Batching::new(batch_size, replicas);
        (batching.drop_remainder, batching.accumulation) = (drop_remainder, accumulation);
        let order = shard::TrainingOrder::new(samples, seed, batching).map_err(exception)?;
        Ok(Self(if shuffle { order } else { order.unshuffled() }))
    }

    #[getter]
    fn steps_per_epoch(&self) -> u64 {
        self.0.steps_per_epoch()
    }

    fn samples_in_step(&self, step: u64) -> usize {
        self.0.samples_in_step(step)
    }

    #[pyo3(signature = (step, replica, micro_batch=0))]
    fn batch(&self, step: u64, replica: usize, micro_batch: usize) -> Vec<usize> {
        self.0.micro_batch(step, micro_batch, replica).collect()
    }
}
