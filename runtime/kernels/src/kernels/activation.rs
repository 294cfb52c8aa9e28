//! Functions of one float, each with its derivative.

use super::elementwise::function;
use crate::cpu::math::{self, NORMAL_PEAK};
use std::f32::consts::FRAC_2_SQRT_PI;

function! { Abs, |x| x.abs(), Input |gradient, x| gradient * math::sign(x) }
function! { Ceil, |x| x.ceil(), Nothing |_gradient, _| 0.0 }
function! { Cube, |x| x * x * x, Input |gradient, x| gradient * 3.0 * x * x }
function! { Exp, |x| math::exp(x), Output |gradient, y| gradient * y }
function! { Floor, |x| x.floor(), Nothing |_gradient, _| 0.0 }
function! { Log, |x| math::log(x), Input |gradient, x| gradient / x }
function! { Neg, |x| -x, Nothing |gradient, _| -gradient }
function! { Reciprocal, |x| 1.0 / x, Output |gradient, y| -gradient * y * y }
function! { Sigmoid, |x| math::sigmoid(x), Output |gradient, y| gradient * y * (1.0 - y) }
function! { Sqrt, |x| x.sqrt(), Output |gradient, y| gradient / (2.0 * y) }
function! { Square, |x| x * x, Input |gradient, x| gradient * 2.0 * x }
function! { Tanh, |x| math::tanh(x), Output |gradient, y| gradient * (1.0 - y * y) }

// `libm` is plain Rust, so it gives the same bits everywhere, and it is exact for huge angles too.
function! { Cos, |x| libm::cosf(x), Input |gradient, x| -gradient * libm::sinf(x) }
function! { Sin, |x| libm::sinf(x), Input |gradient, x| gradient * libm::cosf(x) }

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
    Mish,
    |x| x * math::tanh(math::softplus(x)),
    Input |gradient, x| {
        let gate = math::tanh(math::softplus(x));
        gradient * (gate + x * (1.0 - gate * gate) * math::sigmoid(x))
    }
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
    |x| math::swishes([x], alpha)[0],
    Input |gradient, x| swish_slope(x, alpha * x, alpha) * gradient,
    |values| math::map_in_fours(
        values,
        #[inline(always)]
        |four| math::swishes(four, alpha),
        #[inline(always)]
        |x| math::swishes([x], alpha)[0],
    )
}
function! {
    /// GELU's approximation by tanh. Its factor (1 + tanh u) / 2 is computed as the logistic
    /// function of 2u, which is equal.
    TanhGelu,
    |x| x * math::sigmoid(4.0 * NORMAL_PEAK * x * (1.0 + GELU_CUBIC * x * x)),
    Input |gradient, x| {
        let (scale, bend) = (4.0 * NORMAL_PEAK, GELU_CUBIC * x * x);
        gradient * swish_slope(x, scale * x * (1.0 + bend), scale * (1.0 + 3.0 * bend))
    }
}
function! {
    /// The square root of a sum of squares. A norm of zero has the gradient 0, as in PyTorch.
    NormRoot,
    |x| x.sqrt(),
    Output |gradient, y| if y == 0.0 { 0.0 } else { gradient / (2.0 * y) }
}
function! {
    /// `-ln(max(p, floor))`. Below the floor it keeps the floor's slope, so learning goes on.
    Surprise { floor },
    |probability| -math::log(math::max(floor, probability)),
    Input |gradient, probability| -gradient / math::max(floor, probability)
}

const GELU_CUBIC: f32 = 0.044_715;

/// The derivative of `x · sigmoid(gate)`, for a gate that rises by `gate_slope`.
#[inline(always)]
fn swish_slope(x: f32, gate: f32, gate_slope: f32) -> f32 {
    let open = math::sigmoid(gate);
    open * (1.0 + x * gate_slope * (1.0 - open))
}
