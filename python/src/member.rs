//! The communicator of a loop that heals. Its calls raise `Regrouping` when an instance is lost.

use std::{collections::BTreeMap, time::Duration};

use popdist::Reduction;
use pyo3::prelude::*;

use crate::{
    buffer::{Buffer, with_type},
    communicator::Communicator,
    errors::exception,
    waiting::block_on,
};

#[pyclass(frozen, module = "popdist._core")]
pub struct Member(pub popdist::Communicator);

impl Member {
    fn call<T: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&popdist::Communicator) -> popdist::Result<T> + Send,
    ) -> PyResult<T> {
        block_on(py, f64::INFINITY, || call(&self.0))
    }
}

#[pymethods]
impl Member {
    #[new]
    fn new(world: &Communicator) -> Self {
        Self(world.inner.clone())
    }

    /// This generation's communicator for the script's own calls.
    fn world(&self) -> Communicator {
        Communicator::of(self.0.clone())
    }

    #[getter]
    fn index(&self) -> usize {
        self.0.index()
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    #[getter]
    fn generation(&self) -> u32 {
        self.0.generation()
    }

    #[getter]
    fn restarts(&self) -> u32 {
        self.0.restarts()
    }

    #[getter]
    fn is_newcomer(&self) -> bool {
        self.0.is_newcomer()
    }

    #[getter]
    fn has_newcomer(&self) -> bool {
        self.0.has_newcomer()
    }

    /// The source, the members that are behind, and the newcomers.
    fn handover(&self) -> (usize, Vec<usize>, Vec<usize>) {
        let handover = self.0.handover();
        (handover.source, handover.behind, handover.newcomers)
    }

    fn prepare_to_heal(&self, py: Python) -> PyResult<Self> {
        self.call(py, popdist::Communicator::prepare_to_heal)
            .map(Self)
    }

    fn record_work(&self, nanoseconds: u64) {
        self.0.record_work(Duration::from_nanos(nanoseconds));
    }

    fn start_healing(&self, traits: BTreeMap<String, String>) {
        self.0.start_healing(traits);
    }

    fn begin_step(&self, step: u64) {
        self.0.begin_step(step);
    }

    fn rejoin(&self, py: Python, finished: Option<u64>) -> PyResult<Self> {
        self.call(py, |job| job.rejoin(finished)).map(Self)
    }

    fn admit(&self, py: Python, finished: u64) -> PyResult<Self> {
        self.call(py, |job| job.admit(finished)).map(Self)
    }

    fn finish_healing(&self, py: Python) -> PyResult<()> {
        self.call(py, popdist::Communicator::finish_healing)
    }

    fn report_bad_input(&self, py: Python, message: &str) {
        py.detach(|| self.0.report_bad_input(message));
    }

    fn subgroup(&self, members: Vec<usize>) -> PyResult<Self> {
        self.0.subgroup(&members).map(Self).map_err(exception)
    }

    fn all_gather(&self, py: Python, bytes: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        self.call(py, |job| job.all_gather_uneven(bytes))
    }

    /// Sends the first member's `buffer` to the others.
    fn broadcast(&self, py: Python, mut buffer: Buffer) -> PyResult<()> {
        if self.0.index() == 0 {
            let bytes = buffer.as_input::<u8>(None)?;
            return self.call(py, |job| job.broadcast_from(&bytes));
        }
        let bytes = buffer.as_output::<u8>()?;
        self.call(py, |job| job.broadcast(bytes, 0))
    }

    fn sum_replicas(
        &self,
        py: Python,
        rows: Buffer,
        mut total: Buffer,
        as_mean: bool,
    ) -> PyResult<()> {
        let reduction = if as_mean {
            Reduction::Mean
        } else {
            Reduction::Sum
        };
        with_type!(rows, T => {
            let rows = rows.as_input::<T>(Some(&total))?;
            let total = total.as_output::<T>()?;
            self.call(py, |job| job.all_reduce_replicas_into(&rows, total, reduction))
        })
    }
}
