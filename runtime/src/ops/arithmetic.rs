//! Functions of two tensors, with NumPy's broadcasting.

use super::activation::Neg;
use super::{Call, Lowered, Operator};
use crate::error::Result;
use crate::kernels::elementwise::{Add, Mul, Pair, pair};
use crate::program::{Program, Value};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Add", 2..=2, &[], apply::<Add>),
    Operator::new("Div", 2..=2, &[], apply::<Div>),
    Operator::new("Mul", 2..=2, &[], apply::<Mul>),
    Operator::new("Sub", 2..=2, &[], apply::<Sub>),
];

pair!(Sub, |a, b| a - b, |program, flow| [
    flow.gradient(),
    program.map(Neg, flow.gradient())
]);
pair!(Div, |a, b| a / b, |program, flow| {
    let of_dividend = program.zip(Div, flow.gradient(), flow.inputs[1]);
    let scaled = program.zip(Mul, of_dividend, flow.outputs[0]);
    [of_dividend, program.map(Neg, scaled)]
});

fn apply<F: Pair + Default>(program: &mut Program, call: &Call) -> Lowered {
    call.float_type()?;
    Ok(vec![combine(
        program,
        F::default(),
        call.input(0)?,
        call.input(1)?,
    )?])
}

/// `function` of two float tensors.
pub(super) fn combine(
    program: &mut Program,
    function: impl Pair,
    a: &Value,
    b: &Value,
) -> Result<Value> {
    let ([left, right], order) = program.align([a, b])?;
    let result = program.zip(function, left, right);
    Ok(program.value_in(result, a.dtype, &order))
}
