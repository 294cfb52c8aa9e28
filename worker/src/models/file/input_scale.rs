//! What a model does to its input before its first layer, which the data's options must not repeat.

use poprun_runtime::{Graph, Node, TensorId};

use crate::data::OwnScaling;

/// These move or select numbers, and leave their size alone.
const MOVES: [&str; 13] = [
    "Cast",
    "Clip",
    "Concat",
    "Flatten",
    "Gather",
    "Identity",
    "MaxPool",
    "Pad",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];

/// `x × gain + offset`, averaged over the channels.
#[derive(Clone, Copy)]
struct Line {
    gain: f32,
    offset: f32,
}

/// The scaling that the model applies to one of its inputs.
pub fn own_scaling(graph: &Graph) -> Option<OwnScaling> {
    graph.inputs().find_map(|input| {
        let Line { gain, offset } = first_steps(graph, input.id());
        // The input that the model maps to zero is the mean that it expects.
        let centre = -offset / gain;
        if gain.abs() <= 0.02 || centre >= 10.0 {
            Some(OwnScaling::TakesBytes)
        } else {
            (0.1..1.0)
                .contains(&centre)
                .then_some(OwnScaling::Standardises)
        }
    })
}

/// Follows an input through the ops that only shift, scale or move it.
fn first_steps(graph: &Graph, mut tensor: TensorId) -> Line {
    let mut line = Line {
        gain: 1.0,
        offset: 0.0,
    };
    for node in graph.nodes() {
        if !node.inputs().contains(&Some(tensor)) {
            continue;
        }
        let Some(next) = step(graph, node, tensor, line) else {
            break;
        };
        (line, tensor) = (next, node.outputs()[0]);
    }
    line
}

fn step(graph: &Graph, node: &Node, tensor: TensorId, line: Line) -> Option<Line> {
    let mean = |slot: usize| {
        graph
            .info((*node.inputs().get(slot)?)?)
            .ok()?
            .value()?
            .to_f32()
            .mean()
    };
    let comes_first = node.inputs()[0] == Some(tensor);
    let other = || mean(usize::from(comes_first));
    let (factor, shift) = match node.op_type() {
        "Mul" => (other()?, 0.0),
        "Div" if comes_first => (other()?.recip(), 0.0),
        "Add" => (1.0, other()?),
        "Sub" if comes_first => (1.0, -other()?),
        // Only statistics of whole bytes matter here: a batch norm does not mind other scaling.
        "BatchNormalization" if mean(3)? >= 10.0 => (1.0, -mean(3)?),
        op_type if MOVES.contains(&op_type) => (1.0, 0.0),
        _ => return None,
    };
    Some(Line {
        gain: line.gain * factor,
        offset: line.offset * factor + shift,
    })
}
