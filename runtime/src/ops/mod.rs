//! The ops of a graph. Each is one function that checks its inputs and lowers to kernels.
//!
//! Names, attributes and meanings are those of ONNX's newest opset. To add an op, write its
//! [`Operator`] in the file of its family; a new family joins `FAMILIES`.

mod call;
mod window;

pub(crate) use call::{Call, resolve_axis};
pub(crate) use einsum::Equation;
pub(crate) use loss::probability_floor;

use crate::error::{Result, ensure, invalid};
use crate::graph::{Graph, Node};
use crate::kernels::elementwise::RoundHalf;
use crate::program::{Program, Value};
use crate::tensor::DType;
use std::ops::RangeInclusive;

mod activation;
mod arithmetic;
mod batch_norm;
mod cast;
mod conv;
mod conv_transpose;
mod dropout;
mod einsum;
mod gather;
mod generate;
mod layer_norm;
mod likelihood;
mod logic;
mod loss;
mod matmul;
mod max_pool;
mod pad;
mod recurrent;
mod reduce;
mod resize;
mod roi_align;
mod scan;
mod shape;
mod slice;
mod softmax;
mod stencil;

const FAMILIES: &[&[Operator]] = &[
    activation::OPERATORS,
    arithmetic::OPERATORS,
    batch_norm::OPERATORS,
    cast::OPERATORS,
    conv::OPERATORS,
    conv_transpose::OPERATORS,
    dropout::OPERATORS,
    einsum::OPERATORS,
    gather::OPERATORS,
    generate::OPERATORS,
    layer_norm::OPERATORS,
    likelihood::OPERATORS,
    logic::OPERATORS,
    loss::OPERATORS,
    matmul::OPERATORS,
    max_pool::OPERATORS,
    pad::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    resize::OPERATORS,
    roi_align::OPERATORS,
    scan::OPERATORS,
    shape::OPERATORS,
    slice::OPERATORS,
    softmax::OPERATORS,
    stencil::OPERATORS,
];

/// The most inputs of an op that takes any number.
const MANY: usize = usize::MAX;

/// The values of an op's outputs.
pub(crate) type Lowered = Result<Vec<Value>>;

pub(crate) struct Operator {
    pub(crate) name: &'static str,
    /// How many inputs it takes. Those up to the least count may not be left out.
    inputs: RangeInclusive<usize>,
    /// The attributes that it knows; any other is an error.
    attributes: &'static [&'static str],
    lower: fn(&mut Program, &Call) -> Lowered,
}

impl Operator {
    const fn new(
        name: &'static str,
        inputs: RangeInclusive<usize>,
        attributes: &'static [&'static str],
        lower: fn(&mut Program, &Call) -> Lowered,
    ) -> Self {
        Self {
            name,
            inputs,
            attributes,
            lower,
        }
    }

    fn check(&self, node: &Node) -> Result<()> {
        let (least, most, given) = (*self.inputs.start(), *self.inputs.end(), node.inputs.len());
        let required = node.inputs.iter().take(least).flatten().count();
        ensure!(
            required == least,
            "it needs {least} inputs, but got {required}"
        );
        ensure!(
            given <= most,
            "it takes at most {most} inputs, but got {given}"
        );
        for name in node.attributes.0.keys() {
            ensure!(
                self.attributes.contains(&name.as_str()),
                "it has no attribute `{name}`; it has {:?}",
                self.attributes
            );
        }
        Ok(())
    }
}

pub(crate) fn find(name: &str) -> Result<&'static Operator> {
    let mut all = FAMILIES.iter().copied().flatten();
    all.find(|operator| operator.name == name)
        .ok_or_else(|| invalid!("there is no op `{name}`"))
}

/// Whether each element of the op's output depends only on the same element of each input, as
/// those broadcast.
pub(crate) fn is_elementwise(name: &str) -> bool {
    let mut functions = activation::OPERATORS.iter().chain(arithmetic::OPERATORS);
    functions.any(|operator| operator.name == name)
        || ["Cast", "Identity", "IsNaN", "Where"].contains(&name)
}

/// The name of every op.
#[cfg(test)]
pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().copied().flatten().map(|op| op.name)
}

/// Appends the steps of `node`, and returns its first `output_count` outputs.
pub(crate) fn lower(
    program: &mut Program,
    graph: &Graph,
    node: &Node,
    inputs: &[Option<Value>],
    output_count: usize,
) -> Lowered {
    let operator = find(node.op_type)?;
    operator.check(node)?;
    let mut outputs = (operator.lower)(
        program,
        &Call {
            graph,
            node,
            inputs,
            output_count,
        },
    )?;
    let made = outputs.len();
    ensure!(
        (1..=made).contains(&output_count),
        "it has {made} outputs, not {output_count}"
    );
    outputs.truncate(output_count);
    for output in &mut outputs {
        graph.checked_len(&output.shape)?;
        // Kernels compute in f32, and an f16 result is rounded once, as it leaves its op.
        let passed_on = |input: &Value| input.buffer == output.buffer && input.dtype == DType::F16;
        if output.dtype == DType::F16 && !inputs.iter().flatten().any(passed_on) {
            output.buffer = program.map(RoundHalf, output.buffer);
        }
    }
    Ok(outputs)
}
