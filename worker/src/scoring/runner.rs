//! Running a graph forwards over chosen samples, on this instance's replicas.

use anyhow::{Result, ensure};
use poprun_runtime::{
    AnchorKind, DataFlow, Graph, InferenceSession, Local, NamedTensors, SessionOptions, TensorId,
};

use crate::data::DataSet;

/// A tensor that has a row for each sample.
#[derive(Clone, Debug)]
pub struct Column {
    pub tensor: TensorId,
    pub name: String,
    /// The shape of one row.
    pub shape: Vec<usize>,
    /// Whether it is held as `i64` rather than `f32`.
    pub integer: bool,
}

impl Column {
    pub fn new(graph: &Graph, tensor: TensorId) -> Result<Self> {
        let info = graph.info(tensor)?;
        let (name, shape) = (info.name(), info.shape());
        ensure!(
            shape.first() == Some(&graph.batch_size()) && !shape.contains(&0),
            "the model's tensor {name:?} has shape {shape:?}, which is not a row for each of a batch's {} samples",
            graph.batch_size()
        );
        Ok(Self {
            tensor,
            name: name.into(),
            shape: shape[1..].into(),
            integer: !info.dtype().is_float(),
        })
    }

    pub fn width(&self) -> usize {
        self.shape.iter().product()
    }

    /// How many axes of a row are longer than 1.
    pub fn long_axes(&self) -> usize {
        self.shape.iter().filter(|&&size| size > 1).count()
    }
}

pub struct Runner<'a> {
    session: InferenceSession,
    data: &'a DataSet,
    inputs: Vec<Column>,
    /// The samples that the local replicas take in one step.
    step_rows: usize,
}

impl<'a> Runner<'a> {
    pub fn new(
        graph: &Graph,
        outputs: &[Column],
        data: &'a DataSet,
        options: SessionOptions,
        replicas: usize,
    ) -> Result<Self> {
        let flow = outputs.iter().fold(DataFlow::new(1), |flow, output| {
            flow.anchor(output.tensor, AnchorKind::All)
        });
        Ok(Self {
            inputs: graph
                .inputs()
                .map(|input| Column::new(graph, input.id()))
                .collect::<Result<_>>()?,
            session: InferenceSession::new(graph, flow, options, Local::new(replicas))?,
            data,
            step_rows: replicas * graph.batch_size(),
        })
    }

    pub fn set_weights(&mut self, weights: &NamedTensors) -> Result<()> {
        Ok(self.session.set_weights(weights)?)
    }

    /// Runs `samples` a step at a time, and shows `visit` each step's samples and results. A short
    /// last step is padded with zeros, whose rows come after the real ones.
    pub fn run(
        &mut self,
        mut samples: impl Iterator<Item = usize>,
        mut visit: impl FnMut(&[usize], &InferenceSession) -> Result<()>,
    ) -> Result<()> {
        let mut step = Vec::with_capacity(self.step_rows);
        loop {
            step.clear();
            step.extend(samples.by_ref().take(self.step_rows));
            if step.is_empty() {
                return Ok(());
            }
            for (index, input) in self.inputs.iter().enumerate() {
                let rows = step.iter().copied();
                if input.integer {
                    self.data.copy_inputs::<i64>(
                        index,
                        rows,
                        self.session.input_mut(input.tensor)?,
                    )?;
                } else {
                    self.data.copy_inputs::<f32>(
                        index,
                        rows,
                        self.session.input_mut(input.tensor)?,
                    )?;
                }
            }
            self.session.run()?;
            visit(&step, &self.session)?;
        }
    }
}
