//! The run folder of a `popdist.torch.Job`.

use std::num::NonZeroU64;
use std::path::PathBuf;

use poprun_run::anyhow;
use poprun_run::files::tensors::{self, Raw, RawTensors};
use poprun_run::recovery::Verified;
use poprun_run::script::{self, Description, Texts};
use pyo3::prelude::*;

use crate::{buffer::Buffer, errors::general, member::Member, waiting::block_on};

/// A name, a type as safetensors calls it, and a shape.
type Heading = (String, String, Vec<usize>);

#[derive(FromPyObject)]
struct Plan {
    model: String,
    output: Option<PathBuf>,
    identity: String,
    checkpoint_every: Option<NonZeroU64>,
    settings: Texts,
    adjustable_settings: Texts,
    epochs: u64,
    last_step: u64,
}

impl From<Plan> for Description {
    fn from(plan: Plan) -> Self {
        Self {
            model: plan.model,
            output: plan.output,
            identity: plan.identity,
            checkpoint_every: plan.checkpoint_every,
            settings: plan.settings,
            adjustable_settings: plan.adjustable_settings,
            epochs: plan.epochs,
            last_step: plan.last_step,
        }
    }
}

#[pyclass(module = "popdist._core")]
pub struct Run(Option<script::Run>);

impl Run {
    fn call<T: Send>(
        &mut self,
        py: Python,
        call: impl FnOnce(&mut script::Run) -> anyhow::Result<T> + Send,
    ) -> PyResult<T> {
        let run = self.0.as_mut();
        let run = run.ok_or_else(|| general("the run is closed".into()))?;
        without_gil(py, || call(run))
    }
}

#[pymethods]
impl Run {
    #[staticmethod]
    fn open(py: Python, member: &Member, plan: Plan) -> PyResult<(Self, Option<Checkpoint>)> {
        let (run, newest) = without_gil(py, || script::Run::open(&member.0, plan.into()))?;
        Ok((Self(Some(run)), newest.map(Checkpoint)))
    }

    #[staticmethod]
    fn join(py: Python, member: &Member, plan: Plan) -> PyResult<Self> {
        without_gil(py, || script::Run::join(&member.0, plan.into())).map(|run| Self(Some(run)))
    }

    fn regroup(&mut self, py: Python, member: &Member, steps: u64) -> PyResult<()> {
        self.call(py, |run| run.regroup(&member.0, steps))
    }

    fn ballot(&mut self, py: Python, step: u64) -> PyResult<(bool, u8)> {
        self.call(py, |run| run.ballot(step))
    }

    fn log(&mut self, py: Python, line: String) -> PyResult<()> {
        self.call(py, |run| run.log(line))
    }

    fn note(&self, text: &str) {
        self.0.iter().for_each(|run| run.note(text));
    }

    fn describe(
        &mut self,
        py: Python,
        step: u64,
        notes: Texts,
        state: Vec<(Heading, Buffer)>,
    ) -> PyResult<()> {
        let state = borrow(&state)?;
        self.call(py, |run| {
            run.describe(step, notes, &state);
            Ok(())
        })
    }

    fn compare(&mut self, py: Python) -> PyResult<()> {
        self.call(py, |run| run.compare())
    }

    fn write(&mut self, py: Python, state: Vec<(Heading, Buffer)>) -> PyResult<()> {
        let state = borrow(&state)?;
        self.call(py, |run| run.write(&state))
    }

    fn await_write(&mut self, py: Python) -> PyResult<()> {
        self.call(py, script::Run::await_write)
    }

    fn publish(&mut self, py: Python, steps: u64, weights: Vec<(Heading, Buffer)>) -> PyResult<()> {
        let weights = borrow(&weights)?;
        self.call(py, |run| run.publish(steps, &weights))
    }

    fn announce_stop(&mut self, py: Python, signal: u8, step: u64) -> PyResult<()> {
        self.call(py, |run| run.announce_stop(signal, step))
    }

    /// Finishes any write, frees the folder, and gives the signals back.
    fn close(&mut self, py: Python) {
        let run = self.0.take();
        py.detach(|| drop(run));
    }
}

#[pyclass(frozen, module = "popdist._core")]
pub struct Checkpoint(Verified);

#[pymethods]
impl Checkpoint {
    #[getter]
    fn step(&self) -> u64 {
        self.0.manifest.step
    }

    #[getter]
    fn notes(&self) -> Texts {
        self.0.manifest.notes.clone()
    }

    fn headings(&self) -> PyResult<Vec<Heading>> {
        let heading = |(name, raw): (_, Raw)| (name, raw.dtype.to_string(), raw.shape);
        Ok(self.tensors()?.into_iter().map(heading).collect())
    }

    /// Fills one buffer for each of the `headings`, in their order.
    fn read(&self, mut buffers: Vec<Buffer>) -> PyResult<()> {
        for (tensor, buffer) in self.tensors()?.values().zip(&mut buffers) {
            buffer.as_output::<u8>()?.copy_from_slice(&tensor.bytes);
        }
        Ok(())
    }
}

impl Checkpoint {
    fn tensors(&self) -> PyResult<RawTensors<'_>> {
        tensors::parse_raw(&self.0.bytes).map_err(|error| general(error.to_string()))
    }
}

fn borrow(tensors: &[(Heading, Buffer)]) -> PyResult<RawTensors<'_>> {
    let mut raw = RawTensors::new();
    for ((name, dtype, shape), buffer) in tensors {
        let dtype = serde_json::from_value(dtype.as_str().into());
        let tensor = Raw {
            dtype: dtype.map_err(|error| general(error.to_string()))?,
            shape: shape.clone(),
            bytes: buffer.as_input::<u8>(None)?,
        };
        raw.insert(name.clone(), tensor);
    }
    Ok(raw)
}

/// An error between instances keeps its kind, so that the loop can heal it.
fn without_gil<T: Send>(
    py: Python,
    call: impl FnOnce() -> anyhow::Result<T> + Send,
) -> PyResult<T> {
    let outcome = block_on(py, f64::INFINITY, || match call() {
        Ok(value) => Ok(Ok(value)),
        Err(error) => match error.downcast::<popdist::Error>() {
            Ok(error) => Err(error),
            Err(error) => Ok(Err(format!("{error:#}"))),
        },
    });
    outcome?.map_err(general)
}
