//! Sessions: a graph prepared for the replicas of one instance.

mod agreement;
mod compiled_step;
mod engine;
mod exchange;
mod overlap;
mod owned_slice;
mod peers;
mod pipeline;
mod state;
mod training;
mod update;
mod variables;

pub use training::{Training, TrainingSession};

use crate::compile::Plan;
use crate::error::{Result, ensure, invalid};
use crate::graph::{Graph, TensorId};
use crate::link::Link;
use crate::options::{Anchor, DataFlow, SessionOptions};
use crate::program::Recorder;
use crate::tensor::{Stored, Tensor, Word};
use crate::trace::{Span, spans};
use compiled_step::Port;
use engine::Engine;
use std::collections::BTreeMap;
use std::time::Duration;

/// Tensors by name: a model's weights, or a session's whole state.
pub type NamedTensors = BTreeMap<String, Tensor>;

/// A graph prepared for this instance's replicas. A run allocates nothing.
///
/// Inputs hold a whole run, as `[batches per step, accumulation, local replicas]` and then the
/// tensor's own shape; the leading axes of length 1 are dropped. They keep their values from one
/// run to the next.
pub struct Session<Mode> {
    engine: Engine,
    mode: Mode,
}

/// The mode of an [`InferenceSession`].
#[non_exhaustive]
pub struct Inference;

/// A session that only computes forwards.
pub type InferenceSession = Session<Inference>;

impl InferenceSession {
    /// Prepares `graph`. Every instance that `link` reaches must do the same.
    pub fn new(
        graph: &Graph,
        flow: DataFlow,
        options: SessionOptions,
        link: impl Link + 'static,
    ) -> Result<Self> {
        Ok(Self {
            engine: Engine::new(graph, flow, options, None, Box::new(link))?,
            mode: Inference,
        })
    }

    /// Computes every micro-batch of the inputs. No other instance takes part.
    pub fn run(&mut self) -> Result<()> {
        self.engine.begin_run()?;
        (0..self.engine.flow.batches_per_step).try_for_each(|index| {
            let (computation, batch) = self.engine.begin_batch(index, 1.0);
            computation.run(batch.memory, None)
        })
    }
}

impl<Mode> Session<Mode> {
    /// The graph that was prepared. Its variables hold their initial values.
    pub fn graph(&self) -> &Graph {
        &self.engine.graph
    }

    /// How the graph is split over the stages.
    pub fn plan(&self) -> &Plan {
        &self.engine.compiled.plan
    }

    /// The time spent so far in exchanges with other instances, waiting for them included. What was
    /// overlapped with the backward pass does not count.
    pub fn communication_time(&self) -> Duration {
        self.engine.peers.communication
    }

    /// Records the runs that follow, op by op, until [`finish_trace`](Self::finish_trace). The
    /// record grows with each run.
    pub fn start_trace(&mut self) {
        self.engine.peers.recorder = Recorder::started().into();
    }

    /// Stops recording, and returns the spans in the order that they ended.
    pub fn finish_trace(&mut self) -> Vec<Span> {
        let Engine {
            peers,
            graph,
            compiled,
            ..
        } = &mut self.engine;
        let recorder = std::mem::take(&mut peers.recorder);
        spans(&recorder, graph, |node| compiled.plan.ipu_of(node))
    }

    /// Starts the draws of dropout and stochastic rounding afresh from `seed`, as PopART does.
    /// Every instance must give the same. A saved state does not record this.
    #[doc(hidden)]
    pub fn set_seed(&mut self, seed: u64) {
        self.engine.options.seed = seed;
        self.engine.seeded_at = self.engine.step;
    }

    /// Copies an input in.
    pub fn set_input(&mut self, input: TensorId, value: impl Into<Tensor>) -> Result<()> {
        let value = value.into();
        let (index, name) = self.find_input(input)?;
        let port = &self.engine.compiled.inputs[index].port;
        ensure!(
            value.dtype() == port.dtype && value.shape() == port.shape,
            "input `{name}` must be {}{:?}, not {}{:?}",
            port.dtype,
            port.shape,
            value.dtype(),
            value.shape()
        );
        self.fill_input(index)
            .copy_from_slice(value.to_words().bytes());
        Ok(())
    }

    /// An input's elements in row-major order, to fill in place. Integers must lie within the range
    /// of the input's type, which for `bool` is 0 and 1.
    pub fn input_mut<T: Stored>(&mut self, input: TensorId) -> Result<&mut [T]> {
        let (index, name) = self.find_input(input)?;
        check_stored::<T>(&self.engine.compiled.inputs[index].port, name)?;
        Ok(self.fill_input(index))
    }

    /// An input's place among the engine's, and its name.
    fn find_input(&self, id: TensorId) -> Result<(usize, &str)> {
        let name = &self.engine.graph.info(id)?.name;
        let index = self
            .engine
            .compiled
            .inputs
            .iter()
            .position(|input| input.id == id);
        Ok((
            index.ok_or_else(|| invalid!("`{name}` is not an input"))?,
            name,
        ))
    }

    /// An input's memory. From here on, the input counts as given.
    fn fill_input<T: Word>(&mut self, index: usize) -> &mut [T] {
        let input = &mut self.engine.compiled.inputs[index];
        input.is_missing = false;
        self.engine.memory.area_mut(input.port.area)
    }

    /// Says how many rows of each micro-batch are real, for the runs that follow.
    ///
    /// `rows` covers the whole job, as `[batches per step, accumulation, replicas]`. Losses and
    /// batch statistics leave the other rows out; fill them with a sample that gives no NaN. What
    /// they read must have the rows on its first axis.
    pub fn set_rows(&mut self, rows: &[usize]) -> Result<()> {
        let (count, most) = (self.engine.rows.len(), self.engine.compiled.batch_size);
        ensure!(
            rows.len() == count,
            "a run has {count} micro-batches in the whole job, not {}",
            rows.len()
        );
        ensure!(
            rows.iter().all(|&real| real <= most),
            "a micro-batch has at most {most} rows"
        );
        self.engine.rows.copy_from_slice(rows);
        Ok(())
    }

    /// A copy of what the last run handed back.
    pub fn anchor(&self, anchor: impl Into<Anchor>) -> Result<Tensor> {
        let port = self.port(anchor.into())?;
        Ok(Tensor::from_words(
            port.dtype,
            &port.shape,
            self.engine.memory.area(port.area),
        ))
    }

    /// The elements of an anchor in row-major order, without a copy.
    pub fn anchor_slice<T: Stored>(&self, anchor: impl Into<Anchor>) -> Result<&[T]> {
        let anchor = anchor.into();
        let port = self.port(anchor)?;
        check_stored::<T>(port, &self.engine.graph.info(anchor.tensor())?.name)?;
        Ok(self.engine.memory.area(port.area))
    }

    fn port(&self, anchor: Anchor) -> Result<&Port> {
        match self
            .engine
            .compiled
            .anchors
            .iter()
            .find(|(known, _)| *known == anchor)
        {
            Some((_, port)) => Ok(port),
            None => Err(invalid!(
                "{} is not anchored; add it to the data flow",
                anchor.describe(&self.engine.graph)?
            )),
        }
    }

    /// Every variable, with a leading axis where its settings give several copies.
    ///
    /// If any variable is grouped or read back for all replicas, every instance must call this.
    pub fn weights(&mut self) -> Result<NamedTensors> {
        self.engine.check_whole()?;
        let Engine {
            variables,
            memory,
            peers,
            ..
        } = &mut self.engine;
        let read = variables.list.iter().map(|variable| {
            Ok((
                variable.name.clone(),
                variables.read(variable, variable.retrieval, memory, peers)?,
            ))
        });
        read.collect()
    }

    /// Replaces the named variables, each with one value for each group. An error changes nothing.
    pub fn set_weights(&mut self, weights: &NamedTensors) -> Result<()> {
        let Engine {
            variables,
            memory,
            weights_changed,
            ..
        } = &mut self.engine;
        let checked = weights.iter().map(|(name, value)| {
            let found = variables
                .list
                .iter()
                .find(|variable| variable.name == *name);
            let variable = found.ok_or_else(|| invalid!("the graph has no variable `{name}`"))?;
            Ok((variable, variables.checked(variable, name, value)?))
        });
        for (variable, elements) in checked.collect::<Result<Vec<_>>>()? {
            variables.write(variable, &elements, memory);
        }
        *weights_changed = true;
        Ok(())
    }
}

fn check_stored<T: Stored>(port: &Port, name: &str) -> Result<()> {
    ensure!(
        T::DTYPE.lane() == port.dtype.lane(),
        "`{name}` holds {}, which is not stored as {}",
        port.dtype,
        T::DTYPE
    );
    Ok(())
}
