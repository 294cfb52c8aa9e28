//! The communicator's calls.

use popdist::{Config, Error, Probe, Reduction, ReplicaGroup, Secret, Topology as Layout};
use pyo3::prelude::*;

use crate::{
    buffer::{Buffer, with_type},
    errors::exception,
    layout::Topology,
    waiting::{block_on, is_interrupted},
};

#[pyclass(frozen, module = "popdist._core")]
pub struct Communicator {
    pub(crate) inner: popdist::Communicator,
    timeout: f64,
}

/// A job whose processes a script has started itself.
#[derive(FromPyObject)]
struct OwnJob {
    size: usize,
    index: usize,
    local_size: usize,
    local_index: usize,
    rendezvous: String,
}

/// Runs a call that works in place on `$buffer`.
macro_rules! in_place {
    ($self:ident, $py:ident, $buffer:ident, $call:ident($($argument:expr),*)) => {
        with_type!($buffer, T => {
            let buffer = $buffer.as_output::<T>()?;
            $self.call($py, || $self.inner.$call(buffer, $($argument),*))
        })
    };
}

/// Runs a call that reads `$input` and fills `$output`.
macro_rules! between {
    ($self:ident, $py:ident, $input:ident, $output:ident, $call:ident($($argument:expr),*)) => {
        with_type!($input, T => {
            let input = $input.as_input::<T>(Some(&$output))?;
            let output = $output.as_output::<T>()?;
            $self.call($py, || $self.inner.$call(&input, output, $($argument),*))
        })
    };
}

impl Communicator {
    pub fn of(inner: popdist::Communicator) -> Self {
        let timeout = f64::INFINITY;
        Self { inner, timeout }
    }

    /// Only a `Job` knows how to repeat its calls, so a loss during any other restarts the job.
    fn call<T: Send>(
        &self,
        py: Python,
        call: impl FnOnce() -> popdist::Result<T> + Send,
    ) -> PyResult<T> {
        block_on(py, self.timeout, || match call() {
            Err(Error::Regrouping(reason)) => Err(self.inner.abandon_healing(&format!(
                "a collective of the script's own cannot heal in place: {reason}"
            ))),
            outcome => outcome,
        })
    }
}

#[pymethods]
impl Communicator {
    /// Joins the job that the environment describes, or `job`. `secret` serves where there is none.
    #[new]
    #[pyo3(signature = (job=None, timeout=f64::INFINITY, secret=None))]
    fn new(
        py: Python,
        job: Option<OwnJob>,
        timeout: f64,
        secret: Option<String>,
    ) -> PyResult<Self> {
        let inner = block_on(py, timeout, || {
            let mut config = Config::from_env()?;
            config.secret = config.secret.or(secret.map(Secret::new));
            if let Some(job) = job {
                config.topology = Layout::new(job.size, job.size, job.index)?
                    .with_host(job.local_index, job.local_size)?;
                (config.rendezvous, config.launched) = (Some(job.rendezvous), false);
                (config.replaces, config.generation) = (None, 0);
            }
            config.interrupt = Some(is_interrupted);
            popdist::Communicator::connect(config)
        })?;
        Ok(Self::of(inner))
    }

    #[getter]
    fn index(&self) -> usize {
        self.inner.index()
    }

    #[getter]
    fn size(&self) -> usize {
        self.inner.size()
    }

    #[getter]
    fn topology(&self) -> Topology {
        Topology(*self.inner.topology())
    }

    fn subgroup(&self, members: Vec<usize>) -> PyResult<Self> {
        Ok(Self {
            inner: self.inner.subgroup(&members).map_err(exception)?,
            timeout: self.timeout,
        })
    }

    fn duplicate(&self, name: &str, timeout: f64) -> PyResult<Self> {
        let inner = self.inner.duplicate(name).map_err(exception)?;
        Ok(Self { inner, timeout })
    }

    fn barrier(&self, py: Python) -> PyResult<()> {
        self.call(py, || self.inner.barrier())
    }

    fn all_reduce(&self, py: Python, mut buffer: Buffer, op: &str) -> PyResult<()> {
        let op = reduction(op)?;
        in_place!(self, py, buffer, all_reduce(op))
    }

    fn all_reduce_replicas(&self, py: Python, mut buffer: Buffer, op: &str) -> PyResult<()> {
        let op = reduction(op)?;
        in_place!(self, py, buffer, all_reduce_replicas(op, ReplicaGroup::All))
    }

    fn reduce_scatter(&self, py: Python, mut buffer: Buffer, op: &str) -> PyResult<()> {
        let op = reduction(op)?;
        in_place!(self, py, buffer, reduce_scatter(op)).map(drop)
    }

    /// The root's array may be read-only, so it is never borrowed as an output.
    fn broadcast(&self, py: Python, mut buffer: Buffer, root: usize) -> PyResult<()> {
        if root != self.inner.index() {
            return in_place!(self, py, buffer, broadcast(root));
        }
        with_type!(buffer, T => {
            let input = buffer.as_input::<T>(None)?;
            self.call(py, || self.inner.broadcast_from(&input))
        })
    }

    fn all_gather(&self, py: Python, input: Buffer, mut output: Buffer) -> PyResult<()> {
        between!(self, py, input, output, all_gather())
    }

    fn gather(&self, py: Python, input: Buffer, mut output: Buffer, root: usize) -> PyResult<()> {
        between!(self, py, input, output, gather(root))
    }

    fn scatter(&self, py: Python, input: Buffer, mut output: Buffer, root: usize) -> PyResult<()> {
        between!(self, py, input, output, scatter(root))
    }

    fn all_to_all(&self, py: Python, input: Buffer, mut output: Buffer) -> PyResult<()> {
        between!(self, py, input, output, all_to_all())
    }

    /// Returns the bytes of every member, which may differ in length.
    fn all_gather_uneven(&self, py: Python, input: Buffer) -> PyResult<Vec<Vec<u8>>> {
        let input = input.as_input::<u8>(None)?;
        self.call(py, || self.inner.all_gather_uneven(&input))
    }

    fn send(&self, py: Python, input: Buffer, to: usize) -> PyResult<()> {
        with_type!(input, T => {
            let input = input.as_input::<T>(None)?;
            self.call(py, || self.inner.send(&input, to))
        })
    }

    /// True if a message from `source` has come, false if that has gone, and otherwise `None`.
    fn probe(&self, py: Python, source: usize) -> PyResult<Option<bool>> {
        let found = self.call(py, || self.inner.probe(source))?;
        Ok((found != Probe::Silence).then_some(found == Probe::Message))
    }

    fn receive(&self, py: Python, mut buffer: Buffer, source: usize) -> PyResult<()> {
        in_place!(self, py, buffer, receive(source))
    }
}

fn reduction(name: &str) -> PyResult<Reduction> {
    match name {
        "sum" => Ok(Reduction::Sum),
        "mean" => Ok(Reduction::Mean),
        "product" => Ok(Reduction::Product),
        "min" => Ok(Reduction::Min),
        "max" => Ok(Reduction::Max),
        _ => Err(exception(Error::Usage(format!(
            "op is {name:?}: expected sum, mean, product, min or max"
        )))),
    }
}
