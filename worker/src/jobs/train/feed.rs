//! Fills a session's inputs with a step's samples.

use std::ops::Range;

use anyhow::Result;
use popdist::shard::{Batching, TrainingOrder};
use poprun_runtime::{Stored, TensorId, TrainingSession};

use super::ahead::Ahead;
use super::objective::Objective;
use crate::data::{DataSet, Sample};

/// An input of the graph, and what feeds it.
struct Port<T> {
    tensor: TensorId,
    /// One of the data's inputs, or `None` for its targets.
    source: Option<usize>,
    /// The first step starts it, if the input is slow to prepare.
    ahead: Option<Ahead<T>>,
}

/// This instance's micro-batches, in the order in which a session's input holds them.
#[derive(Clone)]
struct MicroBatches {
    order: TrainingOrder,
    batching: Batching,
    local_replicas: Range<usize>,
    /// The rows that the graph has for each.
    rows: usize,
}

/// It starts no thread before its first step, and ends its threads when it is dropped.
pub struct Feed<'a> {
    data: &'a DataSet,
    pub order: TrainingOrder,
    micro_batches: MicroBatches,
    float_ports: Vec<Port<f32>>,
    integer_ports: Vec<Port<i64>>,
    /// The real rows of every micro-batch in the job.
    rows: Vec<usize>,
}

impl<'a> Feed<'a> {
    pub fn new(
        data: &'a DataSet,
        objective: &Objective,
        batching: Batching,
        seed: u64,
        local_replicas: Range<usize>,
    ) -> Result<Self> {
        let (mut float_ports, mut integer_ports) = (Vec::new(), Vec::new());
        for (index, input) in objective.graph.inputs().enumerate() {
            let source = (index < data.inputs().len()).then_some(index);
            match input.dtype().is_float() {
                true => float_ports.push(Port::new(input.id(), source)),
                false => integer_ports.push(Port::new(input.id(), source)),
            }
        }
        let order = TrainingOrder::new(data.len(), seed, batching)?;
        Ok(Self {
            data,
            order,
            micro_batches: MicroBatches {
                order,
                batching,
                local_replicas,
                rows: objective.graph.batch_size(),
            },
            float_ports,
            integer_ports,
            rows: vec![0; batching.accumulation * batching.replicas],
        })
    }

    /// Loads the step that follows `steps_done` others.
    pub fn load(&mut self, session: &mut TrainingSession, steps_done: u64) -> Result<()> {
        let replicas = self.micro_batches.batching.replicas;
        for (index, rows) in self.rows.iter_mut().enumerate() {
            *rows = self
                .order
                .micro_batch(steps_done, index / replicas, index % replicas)
                .len();
        }
        session.set_rows(&self.rows)?;
        for port in &mut self.float_ports {
            port.fill(session, self.data, &self.micro_batches, steps_done)?;
        }
        for port in &mut self.integer_ports {
            port.fill(session, self.data, &self.micro_batches, steps_done)?;
        }
        Ok(())
    }
}

impl<T: Sample + Stored + 'static> Port<T> {
    fn new(tensor: TensorId, source: Option<usize>) -> Self {
        Self {
            tensor,
            source,
            ahead: None,
        }
    }

    fn fill(
        &mut self,
        session: &mut TrainingSession,
        data: &DataSet,
        batches: &MicroBatches,
        step: u64,
    ) -> Result<()> {
        let elements = session.input_mut::<T>(self.tensor)?;
        let count = batches.batching.accumulation * batches.local_replicas.len();
        let (source, length) = (self.source, (elements.len() / count).max(1));
        if self.ahead.is_none() && source.is_some_and(|input| data.is_slow(input)) {
            let (data, batches) = (data.clone(), batches.clone());
            let copy =
                move |step, index, out: &mut _| batches.copy(&data, source, step, index, out);
            self.ahead = Some(Ahead::start(step, count, length, copy)?);
        }
        match &mut self.ahead {
            Some(ahead) => ahead.take(step, elements),
            None => (elements.chunks_mut(length).enumerate())
                .try_for_each(|(index, out)| batches.copy(data, source, step, index, out)),
        }
    }
}

impl MicroBatches {
    fn copy<T: Sample>(
        &self,
        data: &DataSet,
        source: Option<usize>,
        step: u64,
        index: usize,
        out: &mut [T],
    ) -> Result<()> {
        let local = self.local_replicas.len();
        let replica = self.local_replicas.start + index % local;
        let samples = self.order.micro_batch(step, index / local, replica);
        let Some(input) = source else {
            data.copy_targets(samples, out);
            return Ok(());
        };
        // A real sample pads a short batch. Zeros can give a NaN, as an empty attention mask does,
        // and that would reach the weights despite its zero gradient.
        let padded = samples.chain(std::iter::repeat(0)).take(self.rows);
        data.copy_training_inputs(input, self.order.epoch_of(step), padded, out)
    }
}
