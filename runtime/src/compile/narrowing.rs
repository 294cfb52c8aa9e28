//! Leaves out the tokens that nothing reads, with the same bits.
//!
//! A classifier reads one token of a transformer's last layer. Back to that layer's keys and
//! values, every op treats the tokens apart, so inference computes them for that token alone.

use crate::cpu::walk::reorder;
use crate::error::Result;
use crate::graph::{Attribute, Graph, Node, Role, TensorId};
use crate::kernels::copy::Window;
use crate::ops;
use crate::options::DataFlow;
use crate::program::{Program, Value};
use crate::tensor::Words;

/// One position along one axis.
#[derive(Clone, Copy, PartialEq)]
struct Cut {
    axis: usize,
    index: usize,
}

/// For each tensor, the only part of it that is read, if there is one.
pub(super) struct Narrowing(Vec<Option<Cut>>);

impl Narrowing {
    /// Computes every tensor whole, as the gradients need.
    pub(super) fn none(graph: &Graph) -> Self {
        Self(vec![None; graph.tensors.len()])
    }

    pub(super) fn new(graph: &Graph, flow: &DataFlow) -> Self {
        let (mut narrowing, mut is_read) = (Self::none(graph), vec![false; graph.tensors.len()]);
        for (anchor, _) in &flow.anchors {
            is_read[anchor.tensor().index] = true;
        }
        for node in graph.nodes.iter().rev() {
            let reads = narrowing.reads(graph, node).unwrap_or_default();
            for (position, id) in node.inputs.iter().enumerate() {
                let Some(id) = id else { continue };
                let (cut, so_far) = (
                    reads.get(position).copied().flatten(),
                    narrowing.0[id.index],
                );
                narrowing.0[id.index] = cut.filter(|_| !is_read[id.index] || so_far == cut);
                is_read[id.index] = true;
            }
        }
        narrowing
    }

    /// [`ops::lower`], where a value that is read at one position may have a length of 1 there.
    pub(super) fn lower(
        &self,
        program: &mut Program,
        graph: &Graph,
        node: &Node,
        mut inputs: Vec<Option<Value>>,
    ) -> Result<Vec<Value>> {
        let is_narrow = |(id, value): (&Option<TensorId>, &Option<Value>)| {
            (id.zip(value.as_ref())).is_some_and(|(id, value)| value.shape != shape(graph, id))
        };
        // Only a product starts to narrow. So an activation's ops stay together, and fuse alike.
        let narrows = node.op_type == "MatMul" || node.inputs.iter().zip(&inputs).any(is_narrow);
        if let Some(reads) = self.reads(graph, node).filter(|_| narrows) {
            for (input, cut) in inputs.iter_mut().zip(reads) {
                if let Some((value, cut)) = input.as_mut().zip(cut) {
                    *value = cut.of(program, value);
                }
            }
            if let ("Gather" | "Reshape", Some(x)) = (node.op_type, &inputs[0]) {
                let mut result = shape(graph, node.outputs[0]).to_vec();
                if let ("Reshape", Some(cut)) = (node.op_type, self.0[node.outputs[0].index]) {
                    result[cut.axis] = 1;
                }
                return Ok(vec![program.reshaped(x, &result)]);
            }
        }
        ops::lower(program, graph, node, &inputs, node.outputs.len())
    }

    /// The part of each input that gives what is read of the output. Any others are read whole.
    fn reads(&self, graph: &Graph, node: &Node) -> Option<Vec<Option<Cut>>> {
        let input = |position: usize| Some(shape(graph, (*node.inputs.get(position)?)?));
        let (x, &[output]) = (input(0)?, &node.outputs[..]) else {
            return None;
        };
        let axis_or = |default: i64| match node.attributes.get("axis") {
            Some(Attribute::Int(axis)) => *axis,
            _ => default,
        };
        let resolved = |at: i64, len: usize| ops::resolve_axis(at, len).ok();
        if node.op_type == "Gather" {
            let axis = resolved(axis_or(0), x.len()).filter(|&axis| x[axis] > 1)?;
            let index = resolved(known_integer(graph, node.inputs[1]?)?, x[axis])?;
            return Some(vec![Some(Cut { axis, index })]);
        }
        let (cut, result) = (self.0[output.index]?, shape(graph, output));
        let at = |axis: usize| Some(Cut { axis, ..cut });
        let broadcast = |operand: &[usize]| {
            let axis = (cut.axis + operand.len()).checked_sub(result.len())?;
            at(axis).filter(|_| operand[axis] > 1)
        };
        let first = match node.op_type {
            "LayerNormalization" => {
                let has_rows = |position| input(position).and_then(broadcast).is_some();
                let is_outside = cut.axis < resolved(axis_or(-1), x.len())?;
                at(cut.axis).filter(|_| is_outside && !has_rows(1) && !has_rows(2))
            }
            "MatMul" if x.len() > 1 && input(1)?.len() > 1 && cut.axis + 2 == result.len() => {
                broadcast(x)
            }
            "Reshape" => {
                let before = |shape: &[usize], axis| shape[..axis].iter().product::<usize>();
                at((0..x.len()).find(|&axis| {
                    x[axis] == result[cut.axis] && before(x, axis) == before(result, cut.axis)
                })?)
            }
            "Softmax" if cut.axis != resolved(axis_or(-1), x.len())? => at(cut.axis),
            "Transpose" => match node.attributes.get("perm")? {
                Attribute::Ints(axes) => at(resolved(axes[cut.axis], x.len())?),
                _ => None,
            },
            name if ops::is_elementwise(name) => {
                let operands = (0..node.inputs.len()).map(|it| input(it).and_then(broadcast));
                return Some(operands.collect());
            }
            _ => None,
        };
        Some(vec![Some(first?)])
    }
}

impl Cut {
    /// That part of `value`, unless it is all that `value` holds.
    fn of(self, program: &mut Program, value: &Value) -> Value {
        if value.shape[self.axis] == 1 {
            return value.clone();
        }
        let (mut corner, mut part) = (vec![0; value.rank()], value.shape.clone());
        (corner[self.axis], part[self.axis]) = (self.index, 1);
        let [whole, corner, part] =
            [&value.shape, &corner, &part].map(|it| reorder(it, &value.order));
        let buffer = program.extract(value.buffer, Window::block(&whole, &corner, &part));
        program.value_in(buffer, value.dtype, &value.order)
    }
}

fn shape(graph: &Graph, id: TensorId) -> &[usize] {
    &graph.tensors[id.index].shape
}

fn known_integer(graph: &Graph, id: TensorId) -> Option<i64> {
    match &graph.tensors[id.index].role {
        Role::Constant(value) if value.shape().iter().all(|&len| len == 1) => {
            match value.to_words() {
                Words::Int(values) => Some(values[0]),
                Words::Float(_) => None,
            }
        }
        _ => None,
    }
}
