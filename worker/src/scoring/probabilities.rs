//! Classifiers that give probabilities without ending in a plain softmax or sigmoid, such as the
//! mean of several models. Taken for logits, those would go through a second softmax.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use ndarray::arr0;
use poprun_runtime::{Attributes, Builder, DType, Graph, SessionOptions, TensorId};
use serde::{Deserialize, Serialize};

use super::{Column, Ending, Runner, Scored, first_output, logits};
use crate::data::{DataSet, Target};
use crate::scoring::rewrite::Rewriter;

/// So many of the first samples show what the outputs are, whatever the layout and the batch size.
const PROBED_SAMPLES: usize = 16;
/// Half precision leaves a sum of probabilities this far from 1.
const SUM_TOLERANCE: f32 = 0.005;
/// A probability counts as at least this, so that its logarithm is finite.
const FLOOR: f32 = 1e-30;

const LAYERS: [&str; 5] = ["Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"];
/// After the last layer, these can keep each output between 0 and 1.
const BOUNDING: [&str; 6] = [
    "Clip",
    "Exp",
    "HardSigmoid",
    "LogSoftmax",
    "Sigmoid",
    "Softmax",
];

/// What a classifier's first output holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Scores {
    /// Logits, or the logarithms of probabilities
    Logits,
    /// Probabilities
    Probabilities,
}

/// A classifier in which [`logits`] finds the true logits.
pub struct Classifier {
    pub graph: Graph,
    /// What had to be assumed.
    pub warnings: Vec<String>,
}

impl Classifier {
    /// `stated` is what `--scores` says. Without it, the outputs of the first samples decide.
    pub fn new(
        graph: &Graph,
        data: &DataSet,
        stated: Option<Scores>,
        options: SessionOptions,
    ) -> Result<Self> {
        let mut this = Self {
            graph: graph.clone(),
            warnings: Vec::new(),
        };
        let output = Column::new(graph, first_output(graph)?)?;
        let tags = data
            .target()
            .filter(|target| matches!(target, Target::Tags(_)));
        let scored = Scored::new(graph, tags)?;
        if scored.ending != Ending::Plain {
            ensure!(
                stated.is_none(),
                "--scores does not apply: the model ends in a softmax or a sigmoid, whose input is used"
            );
            return Ok(this);
        }
        let last_ops = ops_after_the_last_layer(graph, output.tensor);
        let is_bounded = BOUNDING.iter().any(|op| last_ops.contains(op));
        let may_be = is_bounded || last_ops.contains("Div") || last_ops.contains("Reciprocal");
        if output.integer || stated.map_or(!may_be, |stated| stated == Scores::Logits) {
            return Ok(this);
        }
        let values = first_values(graph, &output, data, options)?;
        let in_range = values
            .iter()
            .all(|value| (0.0..=1.0 + SUM_TOLERANCE).contains(value));
        ensure!(
            in_range || stated.is_none(),
            "--scores probabilities does not fit: the model gives numbers below 0 or above 1"
        );
        let classes = scored
            .class_axis
            .map_or(output.width(), |axis| output.shape[axis - 1]);
        let stride = scored.class_stride(&output.shape);
        let mut sums = values.chunks(classes * stride).flat_map(|block| {
            (0..stride).map(move |first| block[first..].iter().step_by(stride).sum::<f32>())
        });
        let sum_to_one = classes > 1 && sums.all(|sum| (sum - 1.0).abs() <= SUM_TOLERANCE);
        if in_range && (sum_to_one || is_bounded || stated.is_some()) {
            this.graph = with_visible_ending(graph, sum_to_one, scored.class_axis)?;
            this.warnings.extend(stated.is_none().then(|| {
                let sums = if sum_to_one { " and sum to 1" } else { "" };
                format!(
                    "the model's outputs for the first samples lie between 0 and 1{sums}, so they \
                     are taken for probabilities; say what they are with --scores probabilities or \
                     --scores logits"
                )
            }));
        }
        Ok(this)
    }

    /// Checks that the model's ending suits the labels, and warns where it may not.
    pub fn matched_to(mut self, target: Target) -> Result<Self> {
        match (target, Scored::new(&self.graph, Some(target))?.ending) {
            (Target::Classes(_), _) => return self.with_one_label(),
            (Target::Flags(_), Ending::Softmax) => bail!(
                "the model ends in a softmax, which picks one class, and the labels are each 0 or 1 \
                 by themselves: train a last layer for them with --new-head, or give class numbers"
            ),
            (Target::Tags(tags), Ending::Sigmoid) if tags.scores > 1 => self.warnings.push(format!(
                "the model gives {} separate probabilities for each pixel or token, and each has \
                 one class, so the loss is that of a softmax over their logits",
                tags.scores
            )),
            _ => {}
        }
        Ok(self)
    }

    fn with_one_label(mut self) -> Result<Self> {
        let output = Column::new(&self.graph, first_output(&self.graph)?)?;
        let width = output.width();
        if output.long_axes() > 1 {
            self.warnings.push(format!(
                "the model gives {} numbers for each sample, and they are taken for the scores of \
                 {width} classes; if they are not, train a last layer for it with --new-head",
                crate::data::shape_text(&output.shape)
            ));
        } else if width > 1 && logits(&self.graph)?.1 == Ending::Sigmoid {
            self.warnings.push(format!(
                "the model gives {width} separate probabilities, and each sample has one class, so \
                 the loss is that of a softmax over their logits; for a target of each output, give \
                 each sample {width} labels of 0 or 1, and --task multi-label"
            ));
        }
        Ok(self)
    }
}

fn ops_after_the_last_layer(graph: &Graph, output: TensorId) -> HashSet<&str> {
    let (mut tensors, mut ops) = (HashSet::from([output]), HashSet::new());
    for node in graph.nodes().iter().rev() {
        if node.outputs().iter().any(|id| tensors.contains(id)) && !LAYERS.contains(&node.op_type())
        {
            tensors.extend(node.inputs().iter().flatten());
            ops.insert(node.op_type());
        }
    }
    ops
}

fn first_values(
    graph: &Graph,
    output: &Column,
    data: &DataSet,
    options: SessionOptions,
) -> Result<Vec<f32>> {
    let mut runner = Runner::new(graph, std::slice::from_ref(output), data, options, 1)?;
    let mut values = Vec::new();
    runner.run(0..data.len().min(PROBED_SAMPLES), |step, session| {
        values.extend(&session.anchor_slice::<f32>(output.tensor)?[..step.len() * output.width()]);
        Ok(())
    })?;
    Ok(values)
}

/// The model with its first output alone, turned into logits and back.
fn with_visible_ending(
    graph: &Graph,
    sum_to_one: bool,
    class_axis: Option<usize>,
) -> Result<Graph> {
    let output = first_output(graph)?;
    let (mut rewriter, nodes) = Rewriter::new(graph, &[output], |_, value| value.clone())?;
    for node in nodes {
        rewriter.add(node, |_, _, copy| Ok(copy))?;
    }
    let (copy, mut builder) = (rewriter.copy_of(output)?, rewriter.builder);
    let rows = match class_axis {
        Some(_) => copy,
        None => builder.reshape(copy, &[graph.batch_size() as i64, -1])?,
    };
    let probabilities = builder.cast(rows, DType::F32)?;
    let floor = builder.constant("scores:floor", arr0(FLOOR))?;
    let op = |builder: &mut Builder, op_type, inputs: &[TensorId]| {
        builder.op(op_type, inputs, Attributes::new())
    };
    let log = |builder: &mut Builder, x| {
        let raised = op(builder, "Max", &[x, floor])?;
        op(builder, "Log", &[raised])
    };
    let logarithms = log(&mut builder, probabilities)?;
    let result = if sum_to_one {
        let along = Attributes::new().with("axis", class_axis.unwrap_or(1) as i64);
        builder.op("Softmax", &[logarithms], along)?
    } else {
        let one = builder.constant("scores:one", arr0(1f32))?;
        let rest = op(&mut builder, "Sub", &[one, probabilities])?;
        let of_rest = log(&mut builder, rest)?;
        let odds = op(&mut builder, "Sub", &[logarithms, of_rest])?;
        op(&mut builder, "Sigmoid", &[odds])?
    };
    builder.output(result)?;
    Ok(builder.finish())
}
