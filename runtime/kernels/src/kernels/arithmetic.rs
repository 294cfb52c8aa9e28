//! Functions of two floats, each with its gradients.

use super::activation::{Clamp, Floor, Neg};
use super::elementwise::{Add, Div, Mul, pair};
use crate::cpu::math;
use crate::program::{Backward, BufferId, Program};

pair! { Sub, |a, b| a - b, |program, flow| [flow.gradient(), program.map(Neg, flow.gradient())] }
pair! { Max, |a, b| math::max(a, b), |program, flow| {
    [[0, 1], [1, 0]].map(|[own, other]| gradient_if_above(program, flow, own, other))
}}
pair! { Min, |a, b| math::min(a, b), |program, flow| {
    [[0, 1], [1, 0]].map(|[own, other]| gradient_if_above(program, flow, other, own))
}}
pair! { Pow, |a, b| math::power(a, b), |program, flow| {
    let (base, exponent, one) = (flow.inputs[0], flow.inputs[1], program.scalar(1.0));
    let lowered = program.zip(Sub, exponent, one);
    let steeper = program.zip(Pow, base, lowered);
    let logarithm = program.zip(LogOfBase, base, exponent);
    let of_base = program.zip(ZeroOrProduct, exponent, steeper);
    let of_exponent = program.zip(Mul, flow.outputs[0], logarithm);
    [of_base, of_exponent].map(|slope| program.zip(Mul, flow.gradient(), slope))
}}
pair! { Remainder, |a, b| a % b, |program, flow| remainder_gradients(program, flow) }
pair! { Modulus, |a, b| {
    let rest = a % b;
    (if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest }).copysign(b)
}, |program, flow| remainder_gradients(program, flow) }
pair! { ParametricRelu, |x, slope| if x > 0.0 { x } else { x * slope }, |program, flow| {
    let (x, slope) = (flow.inputs[0], flow.inputs[1]);
    let below_zero = program.map(Clamp { low: f32::NEG_INFINITY, high: 0.0 }, x);
    let steepness = program.zip(Steepness, x, slope);
    [steepness, below_zero].map(|factor| program.zip(Mul, flow.gradient(), factor))
}}

pair! {
    // A micro-batch that is all padding must not bring a NaN into the gradients.
    WeightedMean, |total, weight| if weight == 0.0 { 0.0 } else { total / weight }, |program, flow| {
        let of_total = program.zip(WeightedMean, flow.gradient(), flow.inputs[1]);
        let scaled = program.zip(Mul, of_total, flow.outputs[0]);
        [of_total, program.map(Neg, scaled)]
    }
}

// These three appear only in gradients, which are never differentiated again.
pair! { Above, |a, b| if a == b { 0.5 } else { f32::from(a > b) }, |_, _flow| unreachable!() }
pair! { Steepness, |x, slope| if x > 0.0 { 1.0 } else { slope }, |_, _flow| unreachable!() }
pair! {
    // As in PyTorch, a finite power of 0 has no slope along its exponent.
    LogOfBase, |base, exponent| if base == 0.0 && exponent >= 0.0 { 0.0 } else { math::log(base) },
    |_, _flow| unreachable!()
}
pair! { ZeroOrProduct, |a, b| if a == 0.0 { 0.0 } else { a * b }, |_, _flow| unreachable!() }

/// The output's gradient where input `upper` is above input `lower`. A tie gets half.
fn gradient_if_above(
    program: &mut Program,
    flow: &Backward,
    upper: usize,
    lower: usize,
) -> BufferId {
    let factor = program.zip(Above, flow.inputs[upper], flow.inputs[lower]);
    program.zip(Mul, flow.gradient(), factor)
}

fn remainder_gradients(program: &mut Program, flow: &Backward) -> [BufferId; 2] {
    let (taken, half) = (
        program.zip(Sub, flow.outputs[0], flow.inputs[0]),
        program.scalar(0.5),
    );
    let nearly_whole = program.zip(Div, taken, flow.inputs[1]);
    let raised = program.zip(Add, nearly_whole, half);
    let slope = program.map(Floor, raised);
    [flow.gradient(), program.zip(Mul, flow.gradient(), slope)]
}
