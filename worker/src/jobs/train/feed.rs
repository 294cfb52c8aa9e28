//! Fills a session's inputs with a step's samples.

use std::ops::Range;

use anyhow::Result;
use popdist::shard::{Batching, TrainingOrder};
use poprun_runtime::{Stored, TensorId, TrainingSession};

use super::objective::Objective;
use crate::data::{DataSet, Sample};

/// An input of the graph, and what feeds it.
#[derive(Clone, Copy)]
struct Port {
    tensor: TensorId,
    is_float: bool,
    /// One of the data's inputs, or `None` for its targets.
    source: Option<usize>,
}

pub struct Feed<'a> {
    data: &'a DataSet,
    pub order: TrainingOrder,
    batching: Batching,
    local_replicas: Range<usize>,
    ports: Vec<Port>,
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
        let ports = objective
            .graph
            .inputs()
            .enumerate()
            .map(|(index, input)| Port {
                tensor: input.id(),
                is_float: input.dtype().is_float(),
                source: (index < data.inputs().len()).then_some(index),
            });
        Ok(Self {
            data,
            order: TrainingOrder::new(data.len(), seed, batching)?,
            batching,
            local_replicas,
            ports: ports.collect(),
            rows: vec![0; batching.accumulation * batching.replicas],
        })
    }

    /// Loads the step that follows `steps_done` others.
    pub fn load(&mut self, session: &mut TrainingSession, steps_done: u64) -> Result<()> {
        let replicas = self.batching.replicas;
        for (index, rows) in self.rows.iter_mut().enumerate() {
            *rows = self
                .order
                .micro_batch(steps_done, index / replicas, index % replicas)
                .len();
        }
        session.set_rows(&self.rows)?;
        self.ports.iter().try_for_each(|&port| match port.is_float {
            true => self.fill::<f32>(session, port, steps_done),
            false => self.fill::<i64>(session, port, steps_done),
        })
    }

    fn fill<T: Sample + Stored>(
        &self,
        session: &mut TrainingSession,
        port: Port,
        steps_done: u64,
    ) -> Result<()> {
        let rows = session.graph().batch_size();
        let elements = session.input_mut::<T>(port.tensor)?;
        let local = self.local_replicas.len();
        let micro_batch_len = elements.len() / (self.batching.accumulation * local);
        for (index, out) in elements.chunks_mut(micro_batch_len.max(1)).enumerate() {
            let replica = self.local_replicas.start + index % local;
            let samples = self.order.micro_batch(steps_done, index / local, replica);
            match port.source {
                Some(input) => {
                    // A real sample pads a short batch. Zeros can give a NaN, as an empty attention
                    // mask does, and that would reach the weights despite its zero gradient.
                    let padded = samples.chain(std::iter::repeat(0)).take(rows);
                    self.data.copy_inputs(input, padded, out)?;
                }
                None => self.data.copy_targets(samples, out),
            }
        }
        Ok(())
    }
}
