//! Scalar functions built from IEEE operations alone, so that every CPU and C library agrees.
//!
//! They have no branches, which lets loops over them vectorise.

/// Adding and subtracting this rounds a small `f32` to a whole number.
const ROUNDER: f32 = 12_582_912.0;
/// ln 2 in two parts; the first has few enough bits that its multiples are exact.
const LN_2_HIGH: f32 = 0.693_359_4;
const LN_2_LOW: f32 = -2.121_944_4e-4;
const HALF_MAX: f32 = 65_504.0;

/// Evaluates a polynomial whose coefficients run from the highest power down.
#[inline(always)]
pub(crate) fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, *coefficient);
    }
    sum
}

/// `value`, or zero where `gate <= 0`.
#[inline(always)]
pub(crate) fn gated(value: f32, gate: f32) -> f32 {
    if gate <= 0.0 { 0.0 } else { value }
}

/// The larger of the two, or a NaN if either is one.
#[inline(always)]
pub(crate) fn max(a: f32, b: f32) -> f32 {
    if (b > a) | b.is_nan() { b } else { a }
}

/// -1, 0 or 1; a NaN stays one.
#[inline(always)]
pub(crate) fn sign(x: f32) -> f32 {
    if x == 0.0 { 0.0 } else { x.signum() }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

/// (e^x - 1) / x for |x| up to about ln 2 / 2, by Taylor's series.
#[inline(always)]
fn exp_slope(x: f32) -> f32 {
    polynomial(
        x,
        [
            1. / 5040.,
            1. / 720.,
            1. / 120.,
            1. / 24.,
            1. / 6.,
            0.5,
            1.0,
        ],
    )
}

/// e^x, within 2 ULP.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    let x = x.clamp(-104.0, 89.0);
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let whole = shifted - ROUNDER;
    let rest = whole.mul_add(-LN_2_LOW, whole.mul_add(-LN_2_HIGH, x));
    let exponent = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    // Two factors reach the denormal and the infinite results that one cannot.
    let half = exponent >> 1;
    exp_slope(rest).mul_add(rest, 1.0)
        * power_of_two(half)
        * power_of_two(exponent.wrapping_sub(half))
}

/// The natural logarithm, within 2 ULP.
#[inline(always)]
pub(crate) fn log(x: f32) -> f32 {
    let denormal = x < f32::MIN_POSITIVE;
    let bits = (if denormal { x * 8_388_608.0 } else { x }).to_bits() as i32;
    // x = mantissa × 2^exponent, with the mantissa between √½ and √2.
    let exponent = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let offset = f32::from_bits(bits.wrapping_sub(exponent << 23) as u32) - 1.0;
    let exponent = exponent as f32 - if denormal { 23.0 } else { 0.0 };
    // ln(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2s = f - s·f.
    let s = offset / (2.0 + offset);
    let tail = s * s * polynomial(s * s, [2. / 9., 2. / 7., 2. / 5., 2. / 3.]);
    let of_mantissa = s.mul_add(tail - offset, offset);
    let finite = exponent.mul_add(LN_2_HIGH, exponent.mul_add(LN_2_LOW, of_mantissa));
    let special = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x < 0.0 {
        f32::NAN
    } else {
        x
    };
    if (x > 0.0) & (x < f32::INFINITY) {
        finite
    } else {
        special
    }
}

/// The hyperbolic tangent, within 8 ULP.
#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let doubled = (2.0 * x.abs()).clamp(0.0, 20.0);
    let grown = if doubled < 0.35 {
        exp_slope(doubled) * doubled
    } else {
        exp(doubled) - 1.0
    };
    (grown / (grown + 2.0)).copysign(x)
}

/// The logistic function, within 4 ULP.
#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    let shrunk = exp(-x.abs());
    (if x < 0.0 { shrunk } else { 1.0 }) / (1.0 + shrunk)
}

/// The distance between the `f16` values around `x`.
#[inline(always)]
fn half_spacing(x: f32) -> f32 {
    let exponent = ((x.to_bits() >> 23) & 0xff) as i32 - 127;
    power_of_two(exponent.clamp(-14, 16) - 10)
}

#[inline(always)]
fn overflow_half(magnitude: f32, sign: f32) -> f32 {
    (if magnitude > HALF_MAX {
        f32::INFINITY
    } else {
        magnitude
    })
    .copysign(sign)
}

/// The nearest `f16` value, ties to even.
#[inline(always)]
pub(crate) fn round_half(x: f32) -> f32 {
    let rounder = half_spacing(x) * 8_388_608.0;
    overflow_half(x.abs() + rounder - rounder, x)
}

/// One of the two `f16` values around `x`, the nearer more often, so that their mean is `x`.
///
/// It takes an `f64` so that an update far below `f32`'s precision still counts.
#[inline(always)]
pub(crate) fn round_half_stochastic(x: f64, random: u32) -> f32 {
    // Truncation keeps a value just under a power of two in its own, finer, binade.
    let truncated = f64::from_bits(x.to_bits() & !((1 << 29) - 1)) as f32;
    let spacing = f64::from(half_spacing(truncated));
    let dither = f64::from(random) * (1.0 / 4_294_967_296.0);
    overflow_half(
        ((x.abs() / spacing + dither).floor() * spacing) as f32,
        truncated,
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use half::f16;

    fn sweep() -> impl Iterator<Item = f32> {
        let specials = [0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
        (0..=u32::MAX)
            .step_by(9973)
            .map(f32::from_bits)
            .chain(specials)
    }

    fn assert_within(ulps: u32, ours: fn(f32) -> f32, exact: fn(f64) -> f64) {
        for x in sweep() {
            let (got, want) = (ours(x), exact(f64::from(x)) as f32);
            let close = got.to_bits().abs_diff(want.to_bits()) <= ulps;
            assert!(
                if want.is_nan() { got.is_nan() } else { close },
                "{x:e}: {got:e}, not {want:e}"
            );
        }
    }

    #[test]
    fn functions_keep_their_error_bounds() {
        assert_within(2, exp, f64::exp);
        assert_within(2, log, f64::ln);
        assert_within(8, tanh, f64::tanh);
        assert_within(4, sigmoid, |x| 1.0 / (1.0 + (-x).exp()));
    }

    #[test]
    fn rounding_to_half_matches_the_conversion() {
        assert_within(0, round_half, |x| f64::from(f16::from_f32(x as f32)));
        for bits in 0..0x7c00 {
            let tie = (f16::from_bits(bits).to_f32() + f16::from_bits(bits + 1).to_f32()) / 2.0;
            assert_eq!(round_half(tie), f16::from_f32(tie).to_f32());
        }
    }

    #[test]
    fn stochastic_rounding_picks_a_neighbour_in_proportion() {
        for bits in (0..0x7bff).step_by(31).chain([0x3bff]) {
            let [low, high] = [bits, bits + 1].map(|bits| f16::from_bits(bits).to_f32());
            let x = f64::from(low) * 0.75 + f64::from(high) * 0.25;
            assert_eq!(round_half_stochastic(x, 0xbfff_0000), low);
            assert_eq!(round_half_stochastic(x, 0xc000_0000), high);
            assert_eq!(round_half_stochastic(-x, 0xc000_0000), -high);
            assert_eq!(round_half_stochastic(f64::from(low), u32::MAX), low);
        }
        assert_eq!(round_half_stochastic(1.0 - 1e-9, 0), 1.0 - 1.0 / 2048.0);
    }
}
