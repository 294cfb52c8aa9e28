//! Functions of one float.

use super::{Call, Lowered, Operator};
use crate::cpu::math::{self, NORMAL_PEAK};
use crate::kernels::elementwise::{Function, Gelu, Relu, function};
use crate::program::Program;
use std::f32::consts::FRAC_2_SQRT_PI;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Ceil", 1..=1, &[], apply::<Ceil>),
    Operator::new("Elu", 1..=1, &["alpha"], |program, call| {
        let alpha = call.float("alpha", 1.0)?;
        map(program, call, Selu { alpha, gamma: 1.0 })
    }),
    Operator::new("Erf", 1..=1, &[], apply::<Erf>),
    Operator::new("Exp", 1..=1, &[], apply::<Exp>),
    Operator::new("Floor", 1..=1, &[], apply::<Floor>),
    Operator::new("Gelu", 1..=1, &["approximate"], |program, call| match call
        .choice("approximate", &["none", "tanh"])?
    {
        "none" => map(program, call, Gelu),
        _ => map(program, call, TanhGelu),
    }),
    Operator::new("HardSigmoid", 1..=1, &["alpha", "beta"], |program, call| {
        let (alpha, beta) = (call.float("alpha", 0.2)?, call.float("beta", 0.5)?);
        map(program, call, HardSigmoid { alpha, beta })
    }),
    Operator::new("HardSwish", 1..=1, &[], apply::<HardSwish>),
    Operator::new("LeakyRelu", 1..=1, &["alpha"], |program, call| {
        let alpha = call.float("alpha", 0.01)?;
        map(program, call, LeakyRelu { alpha })
    }),
    Operator::new("Log", 1..=1, &[], apply::<Log>),
    Operator::new("Reciprocal", 1..=1, &[], apply::<Reciprocal>),
    Operator::new("Relu", 1..=1, &[], apply::<Relu>),
    Operator::new("Selu", 1..=1, &["alpha", "gamma"], |program, call| {
        let alpha = call.float("alpha", 1.673_263_2)?;
        let gamma = call.float("gamma", 1.050_701)?;
        map(program, call, Selu { alpha, gamma })
    }),
    Operator::new("Sigmoid", 1..=1, &[], apply::<Sigmoid>),
    Operator::new("Softplus", 1..=1, &[], apply::<Softplus>),
    Operator::new("Softsign", 1..=1, &[], apply::<Softsign>),
    Operator::new("Sqrt", 1..=1, &[], apply::<Sqrt>),
    Operator::new("Swish", 1..=1, &["alpha"], |program, call| {
        let alpha = call.float("alpha", 1.0)?;
        map(program, call, Swish { alpha })
    }),
    Operator::new("Tanh", 1..=1, &[], apply::<Tanh>),
];

function! { Abs, |x| x.abs(), Input |gradient, x| gradient * math::sign(x) }
function! { Ceil, |x| x.ceil(), Nothing |_gradient, _| 0.0 }
function! { Exp, |x| math::exp(x), Output |gradient, y| gradient * y }
function! { Floor, |x| x.floor(), Nothing |_gradient, _| 0.0 }
function! { Log, |x| math::log(x), Input |gradient, x| gradient / x }
function! { Neg, |x| -x, Nothing |gradient, _| -gradient }
function! { Reciprocal, |x| 1.0 / x, Output |gradient, y| -gradient * y * y }
function! { Sigmoid, |x| math::sigmoid(x), Output |gradient, y| gradient * y * (1.0 - y) }
function! { Sqrt, |x| x.sqrt(), Output |gradient, y| gradient / (2.0 * y) }
function! { Square, |x| x * x, Input |gradient, x| gradient * 2.0 * x }
function! { Tanh, |x| math::tanh(x), Output |gradient, y| gradient * (1.0 - y * y) }

function! {
    Clamp { low, high },
    |x| math::min(math::max(x, low), high),
    Input |gradient, x| if (x > low) & (x < high) { gradient } else { 0.0 }
}
function! {
    Erf,
    |x| math::erf(x),
    Input |gradient, x| gradient * FRAC_2_SQRT_PI * math::exp(-x * x)
}
function! {
    HardSigmoid { alpha, beta },
    |x| (alpha * x + beta).clamp(0.0, 1.0),
    Output |gradient, y| if (y > 0.0) & (y < 1.0) { gradient * alpha } else { 0.0 }
}
function! {
    HardSwish,
    |x| x * (x * (1.0 / 6.0) + 0.5).clamp(0.0, 1.0),
    Input |gradient, x| {
        let slope = if x < 3.0 { x * (1.0 / 3.0) + 0.5 } else { 1.0 };
        math::gated(gradient * slope, x + 3.0)
    }
}
function! {
    LeakyRelu { alpha },
    |x| if x > 0.0 { x } else { alpha * x },
    Input |gradient, x| if x > 0.0 { gradient } else { alpha * gradient }
}
function! {
    Selu { alpha, gamma },
    |x| gamma * if x > 0.0 { x } else { alpha * math::exp_minus_one(x) },
    Input |gradient, x| gradient * gamma * if x > 0.0 { 1.0 } else { alpha * math::exp(x) }
}
function! { Softplus, |x| math::softplus(x), Input |gradient, x| gradient * math::sigmoid(x) }
function! {
    Softsign,
    |x| x / (1.0 + x.abs()),
    Input |gradient, x| gradient / ((1.0 + x.abs()) * (1.0 + x.abs()))
}
function! {
    Swish { alpha },
    |x| x * math::sigmoid(alpha * x),
    Input |gradient, x| swish_slope(x, alpha * x, alpha) * gradient
}
function! {
    /// Its (1 + tanh u) / 2 is the logistic function of 2u.
    TanhGelu,
    |x| x * math::sigmoid(4.0 * NORMAL_PEAK * x * (1.0 + GELU_CUBIC * x * x)),
    Input |gradient, x| {
        let (scale, bend) = (4.0 * NORMAL_PEAK, GELU_CUBIC * x * x);
        gradient * swish_slope(x, scale * x * (1.0 + bend), scale * (1.0 + 3.0 * bend))
    }
}

const GELU_CUBIC: f32 = 0.044_715;

/// The derivative of `x · sigmoid(gate)`, for a gate that rises by `gate_slope`.
#[inline(always)]
fn swish_slope(x: f32, gate: f32, gate_slope: f32) -> f32 {
    let open = math::sigmoid(gate);
    open * (1.0 + x * gate_slope * (1.0 - open))
}

fn apply<F: Function + Default>(program: &mut Program, call: &Call) -> Lowered {
    map(program, call, F::default())
}

/// `function` of the first input.
pub(super) fn map(program: &mut Program, call: &Call, function: impl Function) -> Lowered {
    let x = call.float_input(0)?;
    Ok(vec![x.with_buffer(program.map(function, x.buffer))])
}
