//! Scoring a model on a data set, with the same result on any layout and batch size.

mod ending;
pub mod metrics;
mod probabilities;
pub mod rewrite;
mod runner;

use std::fmt;

use anyhow::{Context, Result, ensure};
use popdist::Communicator;
use popdist::shard::evaluation_shard;
use poprun_runtime::{Graph, NamedTensors, SessionOptions};

pub use self::ending::{Ending, Scored, first_output, logits, output_form};
use self::metrics::{Metrics, Tally};
pub use self::probabilities::{Classifier, Scores};
pub use self::runner::{Column, Runner};
use crate::data::{DataSet, Target};

/// Runs a model on this instance's part of a data set, and merges the metrics of all instances.
pub struct Scorer<'a> {
    runner: Runner<'a>,
    data: &'a DataSet,
    target: Target,
    output: Column,
    /// How far apart two scores of one pixel or token lie.
    class_stride: usize,
}

impl fmt::Debug for Scorer<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut scorer = out.debug_struct("Scorer");
        scorer
            .field("data", &self.data)
            .field("output", &self.output.name)
            .finish_non_exhaustive()
    }
}

impl<'a> Scorer<'a> {
    /// Prepares to score the first output of `graph`, whose inputs are those of `data`.
    pub fn new(
        graph: &Graph,
        data: &'a DataSet,
        options: SessionOptions,
        communicator: &Communicator,
    ) -> Result<Self> {
        if let None | Some(Target::Values(_)) = data.target() {
            return Self::of_logits(graph, data, options, communicator);
        }
        let classifier = Classifier::new(graph, data, None, options.clone())?;
        Self::of_logits(&classifier.graph, data, options, communicator)
    }

    /// [`Self::new`] for a graph in which [`logits`] is known to find a classifier's logits.
    pub(crate) fn of_logits(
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
        let scored = Scored::new(graph, Some(target))?;
        let output = Column::new(graph, scored.tensor)?;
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
            class_stride: scored.class_stride(&output.shape),
            output,
        })
    }

    /// Scores with these weights from now on, such as those that a training session hands back.
    pub fn set_weights(&mut self, weights: &NamedTensors) -> Result<()> {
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
            class_stride,
        } = self;
        let (mut tally, mut labels) = (Tally::default(), vec![0.0; target.labels()]);
        runner.run(samples, |step, session| {
            let outputs = session
                .anchor_slice::<f32>(output.tensor)?
                .chunks(output.width());
            for (&sample, output) in step.iter().zip(outputs) {
                data.copy_targets([sample], &mut labels);
                let row = data.row(sample);
                match target {
                    Target::Classes(_) => tally.add_class(row, output, labels[0] as usize),
                    Target::Values(_) => {
                        tally.add_values(row, &data.in_label_units(output), &labels)
                    }
                    _ => tally.add_several(row, output, &labels, *class_stride),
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
