//! How a classifier's graph ends, and where its logits are.

use anyhow::{Context, Result};
use poprun_runtime::{Attribute, Graph, Node, TensorId};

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
    while let Some(node) = graph
        .nodes()
        .iter()
        .find(|node| node.outputs().first() == Some(&tensor))
        && let Some(&Some(input)) = node.inputs().first()
    {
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

fn spans_whole_sample(softmax: &Node, shape: &[usize]) -> bool {
    let axis = match softmax.attributes().get("axis") {
        Some(&Attribute::Int(axis)) => axis,
        _ => -1,
    };
    let axis = axis.rem_euclid(shape.len().max(1) as i64) as usize;
    axis > 0 && shape[axis] == shape[1..].iter().product::<usize>()
}
