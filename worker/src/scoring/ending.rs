//! How a classifier's graph ends, and where its logits are.

use anyhow::{Context, Result};
use poprun_runtime::{Attribute, Graph, Node, TensorId};

use crate::data::{OutputForm, Target};

/// What makes a model's first output out of its logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Nothing that the graph shows.
    Plain,
    /// A softmax or its logarithm, across the classes.
    Softmax,
    /// A sigmoid of each logit by itself.
    Sigmoid,
}

pub fn first_output(graph: &Graph) -> Result<TensorId> {
    graph
        .outputs()
        .first()
        .copied()
        .context("the model has no output")
}

/// The first output as logits: what goes into the model's final softmax or sigmoid, if it has one.
pub fn logits(graph: &Graph) -> Result<(TensorId, Ending)> {
    let output = first_output(graph)?;
    let mut tensor = output;
    while let Some((node, input)) = producer(graph, tensor) {
        match node.op_type() {
            "Sigmoid" => return Ok((input, Ending::Sigmoid)),
            "Softmax" | "LogSoftmax" if spans_whole_sample(node, graph.info(input)?.shape()) => {
                return Ok((input, Ending::Softmax));
            }
            "Identity" | "Cast" | "Flatten" | "Reshape" | "Squeeze"
                if graph.info(input)?.shape().first() == Some(&graph.batch_size()) =>
            {
                tensor = input;
            }
            _ => break,
        }
    }
    Ok((output, Ending::Plain))
}

/// The tensor that a loss or a metric reads.
pub struct Scored {
    pub tensor: TensorId,
    pub ending: Ending,
    /// The axis of a pixel's or a token's scores, with the batch as axis 0.
    pub class_axis: Option<usize>,
}

impl Scored {
    /// The logits of the first output, unless that predicts values.
    pub fn new(graph: &Graph, target: Option<Target>) -> Result<Self> {
        let (tensor, ending) = match target {
            Some(Target::Tags(tags)) => return Self::along(graph, tags.axis + 1),
            Some(Target::Values(_)) => (first_output(graph)?, Ending::Plain),
            _ => logits(graph)?,
        };
        Ok(Self {
            tensor,
            ending,
            class_axis: None,
        })
    }

    fn along(graph: &Graph, class_axis: usize) -> Result<Self> {
        let found = |tensor, ending, axis| Self {
            tensor,
            ending,
            class_axis: Some(axis),
        };
        let (mut tensor, mut axis) = (first_output(graph)?, class_axis);
        while let Some((node, input)) = producer(graph, tensor) {
            let rank = graph.info(input)?.shape().len();
            match node.op_type() {
                "Sigmoid" => return Ok(found(input, Ending::Sigmoid, axis)),
                "Softmax" | "LogSoftmax" if softmax_axis(node, rank) == axis => {
                    return Ok(found(input, Ending::Softmax, axis));
                }
                "Identity" | "Cast" => {}
                "Transpose" => {
                    let mut order = permutation(node, rank);
                    axis = order.remove(axis);
                    if axis == 0 || !order.is_sorted() {
                        break;
                    }
                }
                _ => break,
            }
            tensor = input;
        }
        Ok(found(first_output(graph)?, Ending::Plain, class_axis))
    }

    /// How far apart two scores of one pixel or token lie, in a tensor whose rows have `shape`.
    pub fn class_stride(&self, shape: &[usize]) -> usize {
        self.class_axis
            .map_or(1, |axis| shape[axis..].iter().product())
    }
}

/// What labels are matched to.
pub fn output_form(graph: &Graph) -> Result<OutputForm> {
    let output = first_output(graph)?;
    Ok(OutputForm {
        shape: graph
            .info(output)?
            .shape()
            .iter()
            .skip(1)
            .copied()
            .collect(),
        feature_axis: feature_axis(graph, output).and_then(|axis| axis.checked_sub(1)),
        ends_in_sigmoid: logits(graph)?.1 == Ending::Sigmoid,
    })
}

/// The axis of `tensor` that the features of the last layer before it lie along.
fn feature_axis(graph: &Graph, mut tensor: TensorId) -> Option<usize> {
    let rank = graph.info(tensor).ok()?.shape().len();
    // Where each axis of the tensor that the walk has reached ends up.
    let mut places = Vec::from_iter(0..rank);
    loop {
        let (node, mut input) = producer(graph, tensor)?;
        match node.op_type() {
            "Conv" | "ConvTranspose" => return places.get(1).copied(),
            "Gemm" | "MatMul" => return places.last().copied(),
            "Softmax" | "LogSoftmax" => return Some(places[softmax_axis(node, rank)]),
            "Transpose" => {
                let after = places.clone();
                for (axis, source) in permutation(node, rank).into_iter().enumerate() {
                    places[source] = after[axis];
                }
            }
            // A bias may come first.
            "Add" if graph.info(input).ok()?.value().is_some() => input = node.inputs()[1]?,
            _ => {}
        }
        tensor =
            Some(input).filter(|&id| graph.info(id).is_ok_and(|it| it.shape().len() == rank))?;
    }
}

/// The op whose first output is `tensor`, and its first input.
fn producer(graph: &Graph, tensor: TensorId) -> Option<(&Node, TensorId)> {
    let node = graph
        .nodes()
        .iter()
        .rfind(|node| node.outputs().first() == Some(&tensor))?;
    Some((node, (*node.inputs().first()?)?))
}

fn permutation(transpose: &Node, rank: usize) -> Vec<usize> {
    match transpose.attributes().get("perm") {
        Some(Attribute::Ints(order)) => order
            .iter()
            .map(|axis| axis.rem_euclid(rank as i64) as usize)
            .collect(),
        _ => (0..rank).rev().collect(),
    }
}

fn softmax_axis(softmax: &Node, rank: usize) -> usize {
    let axis = match softmax.attributes().get("axis") {
        Some(&Attribute::Int(axis)) => axis,
        _ => -1,
    };
    axis.rem_euclid(rank.max(1) as i64) as usize
}

fn spans_whole_sample(softmax: &Node, shape: &[usize]) -> bool {
    let axis = softmax_axis(softmax, shape.len());
    axis > 0 && shape[axis] == shape[1..].iter().product::<usize>()
}
