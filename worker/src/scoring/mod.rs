//! Scoring a model on a data set, with the same result on any layout and batch size.

mod runner;

use anyhow::{Context, Result, ensure};
use popdist::Communicator;
use popdist::shard::evaluation_shard;
use poprun_runtime::{Attribute, Graph, NamedTensors, Node, SessionOptions, TensorId};

pub use self::runner::{Column, Runner};
use crate::data::{DataSet, Target};
use crate::metrics::{Metrics, Tally};

/// Runs a model on this instance's part of a data set, and merges the metrics of all instances.
pub struct Scorer<'a> {
    runner: Runner<'a>,
    data: &'a DataSet,
    target: Target,
    output: Column,
}

impl<'a> Scorer<'a> {
    /// Prepares to score the first output of `graph`, whose inputs are those of `data`.
    pub fn new(
        graph: &Graph,
        data: &'a DataSet,
        options: SessionOptions,
        communicator: &Communicator,
    ) -> Result<Self> {
        let target = data.target().context("the data has no labels")?;
        ensure!(
            target != Target::Classes(1),
            "the data has one class, and a classifier needs two"
        );
        let tensor = match target {
            Target::Classes(_) => logits(graph)?,
            Target::Values(_) => first_output(graph)?,
        };
        let output = Column::new(graph, tensor)?;
        ensure!(
            !output.integer,
            "the model's first output, {:?}, holds integers, not scores",
            output.name
        );
        ensure!(
            target.fits(output.width()),
            "the model gives {} numbers for each sample, and the labels need {}",
            output.width(),
            target.width()
        );
        let replicas = communicator.topology().num_local_replicas();
        let runner = Runner::new(
            graph,
            std::slice::from_ref(&output),
            data,
            options,
            replicas,
        )?;
        Ok(Self {
            runner,
            data,
            target,
            output,
        })
    }

    pub(crate) fn set_weights(&mut self, weights: &NamedTensors) -> Result<()> {
        self.runner.set_weights(weights)
    }

    /// Scores every sample once. Every instance calls this, and gets the same result.
    pub fn score(&mut self, communicator: &Communicator) -> Result<Metrics> {
        self.score_shards(
            evaluation_shard(self.data.len(), communicator.topology()),
            communicator,
            |_| {},
        )
    }

    /// Scores the samples that the instances give, and tells `on_step` how many each step took.
    pub fn score_shards(
        &mut self,
        samples: impl Iterator<Item = usize>,
        communicator: &Communicator,
        mut on_step: impl FnMut(usize),
    ) -> Result<Metrics> {
        let Self {
            runner,
            data,
            target,
            output,
        } = self;
        let (mut tally, mut values, mut label) =
            (Tally::default(), vec![0.0; target.width()], [0u32]);
        runner.run(samples, |step, session| {
            let outputs = session
                .anchor_slice::<f32>(output.tensor)?
                .chunks(output.width());
            for (&sample, output) in step.iter().zip(outputs) {
                if let Target::Classes(_) = target {
                    data.copy_targets([sample], &mut label);
                    tally.add_class(data.row(sample), output, label[0] as usize);
                } else {
                    data.copy_targets([sample], &mut values);
                    tally.add_values(data.row(sample), output, &values);
                }
            }
            on_step(step.len());
            Ok(communicator.check()?)
        })?;
        let mut total = Tally::default();
        communicator
            .all_gather_values(&tally)?
            .iter()
            .for_each(|part| total.merge(part));
        total.finish(*target)
    }
}

pub fn first_output(graph: &Graph) -> Result<TensorId> {
    graph
        .outputs()
        .first()
        .copied()
        .context("the model has no output")
}

/// The first output as logits: what goes into the model's final softmax or sigmoid, if it has one.
pub fn logits(graph: &Graph) -> Result<TensorId> {
    let output = first_output(graph)?;
    let mut tensor = output;
    while let Some(node) = graph
        .nodes()
        .iter()
        .find(|node| node.outputs().first() == Some(&tensor))
        && let Some(&Some(input)) = node.inputs().first()
    {
        match node.op_type() {
            "Sigmoid" => return Ok(input),
            "Softmax" | "LogSoftmax" if spans_whole_sample(node, graph.info(input)?.shape()) => {
                return Ok(input);
            }
            "Identity" | "Cast" | "Flatten" | "Reshape" | "Squeeze"
                if graph.info(input)?.shape().first() == Some(&graph.batch_size()) =>
            {
                tensor = input;
            }
            _ => break,
        }
    }
    Ok(output)
}

fn spans_whole_sample(softmax: &Node, shape: &[usize]) -> bool {
    let axis = match softmax.attributes().get("axis") {
        Some(&Attribute::Int(axis)) => axis,
        _ => -1,
    };
    let axis = axis.rem_euclid(shape.len().max(1) as i64) as usize;
    axis > 0 && shape[axis] == shape[1..].iter().product::<usize>()
}

#[cfg(test)]
mod tests {
    use crate::ModelFile;

    #[test]
    fn the_final_softmax_of_a_keras_model_is_seen() {
        let path = "tests/keras/fixtures/classifier_input_3.keras";
        let file = ModelFile::open(path.as_ref()).unwrap();
        let graph = file.graph(1, &file.sample_shapes().unwrap()).unwrap();
        let logits = super::logits(&graph).unwrap();
        assert_eq!(graph.info(logits).unwrap().name(), "dense/Gemm");
    }
}
