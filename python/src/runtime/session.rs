//! A session of either kind. Its calls release the GIL.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use poprun_run::JobLink;
use poprun_runtime::half::f16;
use poprun_runtime::{
    Anchor, AnchorKind, DType, DataFlow, Error, GradientReduction, Graph, InferenceSession, Link,
    Local, Result, SessionOptions, TensorId, TrainingSession,
};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::arrays::{Array, Description, exported, narrow, type_name, widen};
use super::model::{Model, named_tensors};
use super::{exception, optimizer};
use crate::buffer::Buffer;
use crate::communicator::Communicator;
use crate::waiting::block_on;

/// What `popart._session.Request` holds.
#[derive(FromPyObject)]
struct Request {
    input_shapes: Vec<Vec<usize>>,
    batches_per_step: usize,
    accumulation: usize,
    /// A tensor's name, which of its values, the return type, and that type's period.
    anchors: Vec<(String, String, String, usize)>,
    objective: Option<(String, optimizer::Settings)>,
    local_replicas: usize,
    threads: usize,
    isa: Option<String>,
    stochastic_rounding: bool,
    takes_mean: bool,
    ipus_per_replica: usize,
    split_ratios: Vec<f64>,
}

enum Mode {
    Inference(Box<InferenceSession>),
    Training(Box<TrainingSession>),
}

/// Evaluates `$body` with `$session` as the session of either mode.
macro_rules! either {
    ($mode:expr, $session:ident => $body:expr) => {
        match $mode {
            Mode::Inference($session) => $body,
            Mode::Training($session) => $body,
        }
    };
}

#[pyclass(frozen, module = "popdist._core")]
pub struct Session {
    mode: Mutex<Mode>,
    graph: Graph,
    anchors: Vec<(Anchor, DType)>,
}

impl Request {
    fn anchors(&self, graph: &Graph) -> Result<Vec<(Anchor, AnchorKind, DType)>> {
        let resolve = |(name, value, kind, period): &(String, String, String, usize)| {
            let id = graph.tensor(name)?;
            let anchor = match value.as_str() {
                "gradient" => Anchor::Gradient(id),
                "updated" => Anchor::Updated(id),
                _ => Anchor::Value(id),
            };
            let kind = match kind.as_str() {
                "EveryN" => AnchorKind::EveryN(*period),
                "Final" => AnchorKind::Final,
                "Sum" => AnchorKind::Sum,
                _ => AnchorKind::All,
            };
            Ok((anchor, kind, graph.info(id)?.dtype()))
        };
        self.anchors.iter().map(resolve).collect()
    }

    fn prepare(&self, graph: Graph, link: impl Link + 'static) -> Result<Session> {
        let anchors = self.anchors(&graph)?;
        let flow = DataFlow::new(self.batches_per_step).accumulation(self.accumulation);
        let flow = anchors
            .iter()
            .fold(flow, |flow, &(anchor, kind, _)| flow.anchor(anchor, kind));
        let options = SessionOptions::default()
            .threads(self.threads)
            .isa(
                self.isa
                    .as_deref()
                    .map(str::parse)
                    .transpose()?
                    .unwrap_or_default(),
            )
            .stochastic_rounding(self.stochastic_rounding)
            .reduction(if self.takes_mean {
                GradientReduction::Mean
            } else {
                GradientReduction::Sum
            })
            .ipus_per_replica(self.ipus_per_replica)
            .split_ratios(self.split_ratios.clone());
        let mode = match &self.objective {
            Some((loss, settings)) => {
                let (loss, optimizer) = (graph.tensor(loss)?, settings.optimizer(&graph)?);
                Mode::Training(
                    TrainingSession::new(&graph, loss, optimizer, flow, options, link)?.into(),
                )
            }
            None => Mode::Inference(InferenceSession::new(&graph, flow, options, link)?.into()),
        };
        Ok(Session {
            mode: Mutex::new(mode),
            anchors: anchors
                .into_iter()
                .map(|(anchor, _, dtype)| (anchor, dtype))
                .collect(),
            graph,
        })
    }
}

/// Does `work` without the GIL. A failure of the job, or Ctrl-C while it waits, raises what it
/// does in a collective.
fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let outcome = block_on(py, f64::INFINITY, || match work() {
        Err(Error::Link(cause)) => match cause.downcast::<popdist::Error>() {
            Ok(failure) => Err(*failure),
            Err(cause) => Ok(Err(Error::Link(cause))),
        },
        outcome => Ok(outcome),
    });
    outcome?.map_err(exception)
}

impl Session {
    fn lock(&self) -> MutexGuard<'_, Mode> {
        self.mode
            .lock()
            .expect("no call panics while it holds the session")
    }
}

#[pymethods]
impl Session {
    /// With a communicator, every instance of its job must make the same session.
    #[new]
    fn new(
        py: Python,
        model: &Model,
        request: Request,
        job: Option<&Communicator>,
    ) -> PyResult<Self> {
        let (model, link) = (&model.0, job.map(|job| JobLink::new(&job.inner)));
        detached(py, || {
            let graph = model.graph(&request.input_shapes)?;
            match link {
                Some(link) => request.prepare(graph, link),
                None => request.prepare(graph, Local::new(request.local_replicas)),
            }
        })
    }

    /// The arrays that the anchors fill, in their order.
    fn describe_anchors(&self, py: Python) -> PyResult<Vec<Description>> {
        let describe = |&(anchor, dtype): &(Anchor, DType)| {
            let value = either!(&*self.lock(), session => session.anchor(anchor))?;
            Ok((type_name(dtype), value.shape().into()))
        };
        detached(py, || self.anchors.iter().map(describe).collect())
    }

    /// `inputs` are by name, and `outputs` by their place among the anchors. The Python package has
    /// checked their types and sizes.
    fn run(
        &self,
        py: Python,
        inputs: Vec<(String, Buffer)>,
        mut outputs: Vec<(usize, Buffer)>,
    ) -> PyResult<()> {
        // The lock is held throughout, so that no other thread's run comes between.
        detached(py, || {
            let mut mode = self.lock();
            let buffer_error = |error: PyErr| Error::Invalid(error.to_string());
            for (name, buffer) in &inputs {
                let input = self.graph.info(self.graph.tensor(name)?)?;
                let bytes = buffer.as_input::<u8>(None).map_err(buffer_error)?;
                either!(&mut *mode, session => fill(session, input.id(), input.dtype(), &bytes))?;
            }
            either!(&mut *mode, session => session.run())?;
            for (index, buffer) in &mut outputs {
                let (anchor, dtype) = self.anchors[*index];
                let bytes = buffer.as_output::<u8>().map_err(buffer_error)?;
                either!(&*mode, session => hand_back(session, anchor, dtype, bytes))?;
            }
            Ok(())
        })
    }

    /// Every variable, with one entry for each group.
    fn weights<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<BTreeMap<String, (Description, Bound<'py, PyBytes>)>> {
        let weights = detached(
            py,
            || either!(&mut *self.lock(), session => session.weights()),
        )?;
        Ok(weights
            .into_iter()
            .map(|(name, tensor)| (name, exported(py, &tensor)))
            .collect())
    }

    fn set_weights(&self, py: Python, weights: BTreeMap<String, Array>) -> PyResult<()> {
        let weights = named_tensors(weights)?;
        detached(
            py,
            || either!(&mut *self.lock(), session => session.set_weights(&weights)),
        )
    }

    fn set_seed(&self, py: Python, seed: u64) {
        py.detach(|| either!(&mut *self.lock(), session => session.set_seed(seed)));
    }

    fn update_optimizer(&self, py: Python, settings: optimizer::Settings) -> PyResult<()> {
        detached(py, || match &mut *self.lock() {
            Mode::Training(session) => session.update_optimizer(settings.optimizer(&self.graph)?),
            Mode::Inference(_) => unreachable!("only a TrainingSession has this method"),
        })
    }

    /// The split over the stages, as JSON.
    fn plan(&self, py: Python) -> PyResult<String> {
        py.detach(|| either!(&*self.lock(), session => serde_json::to_string(session.plan())))
            .map_err(exception)
    }
}

fn fill<M>(
    session: &mut poprun_runtime::Session<M>,
    input: TensorId,
    dtype: DType,
    bytes: &[u8],
) -> Result<()> {
    match dtype {
        DType::F32 => widen(bytes, session.input_mut(input)?, f32::from_ne_bytes),
        DType::F16 => widen(bytes, session.input_mut(input)?, |it| {
            f16::from_ne_bytes(it).to_f32()
        }),
        DType::I64 => widen(bytes, session.input_mut(input)?, i64::from_ne_bytes),
        DType::I32 => widen(bytes, session.input_mut(input)?, |it| {
            i64::from(i32::from_ne_bytes(it))
        }),
        DType::U8 => widen(bytes, session.input_mut(input)?, |[byte]| i64::from(byte)),
        _ => widen(bytes, session.input_mut(input)?, |[byte]| {
            i64::from(byte != 0)
        }),
    }
    Ok(())
}

fn hand_back<M>(
    session: &poprun_runtime::Session<M>,
    anchor: Anchor,
    dtype: DType,
    bytes: &mut [u8],
) -> Result<()> {
    match dtype {
        DType::F32 => narrow(session.anchor_slice(anchor)?, bytes, f32::to_ne_bytes),
        DType::F16 => narrow(session.anchor_slice(anchor)?, bytes, |it| {
            f16::from_f32(it).to_ne_bytes()
        }),
        DType::I64 => narrow(session.anchor_slice(anchor)?, bytes, i64::to_ne_bytes),
        DType::I32 => narrow(session.anchor_slice(anchor)?, bytes, |it: i64| {
            (it as i32).to_ne_bytes()
        }),
        _ => narrow(session.anchor_slice(anchor)?, bytes, |it: i64| [it as u8]),
    }
    Ok(())
}
