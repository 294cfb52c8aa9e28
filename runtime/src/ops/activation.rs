//! Functions of one float.

use super::{Call, Lowered, Operator};
use crate::kernels::elementwise::{Function, Relu, function};
use crate::kernels::math;
use crate::program::Program;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Abs", 1..=1, &[], apply::<Abs>),
    Operator::new("Exp", 1..=1, &[], apply::<Exp>),
    Operator::new("Log", 1..=1, &[], apply::<Log>),
    Operator::new("Neg", 1..=1, &[], apply::<Neg>),
    Operator::new("Relu", 1..=1, &[], apply::<Relu>),
    Operator::new("Sigmoid", 1..=1, &[], apply::<Sigmoid>),
    Operator::new("Sqrt", 1..=1, &[], apply::<Sqrt>),
    Operator::new("Tanh", 1..=1, &[], apply::<Tanh>),
];

function!(
    Abs,
    |x| x.abs(),
    Input | gradient,
    x | gradient * math::sign(x)
);
function!(Exp, |x| math::exp(x), Output | gradient, y | gradient * y);
function!(Log, |x| math::log(x), Input | gradient, x | gradient / x);
function!(Neg, |x| -x, Nothing | gradient, _ | -gradient);
function!(
    Sigmoid,
    |x| math::sigmoid(x),
    Output | gradient,
    y | gradient * y * (1.0 - y)
);
function!(
    Sqrt,
    |x| x.sqrt(),
    Output | gradient,
    y | gradient / (2.0 * y)
);
function!(Square, |x| x * x, Input | gradient, x | gradient * 2.0 * x);
function!(
    Tanh,
    |x| math::tanh(x),
    Output | gradient,
    y | gradient * (1.0 - y * y)
);

fn apply<F: Function + Default>(program: &mut Program, call: &Call) -> Lowered {
    let x = call.float_input(0)?;
    Ok(vec![x.with_buffer(program.map(F::default(), x.buffer))])
}
