//! Scalar functions built from IEEE operations alone, so that every CPU and C library agrees.
//!
//! They have no branches, which lets loops over them vectorise.

/// Adding and subtracting this rounds a small `f32` to a whole number.
const ROUNDER: f32 = 12_582_912.0;
/// ln 2 in two parts; the first has few enough bits that its multiples are exact.
const LN_2_HIGH: f32 = 0.693_359_4;
const LN_2_LOW: f32 = -2.121_944_4e-4;
const HALF_MAX: f32 = 65_504.0;
/// The standard normal density at zero.
pub const NORMAL_PEAK: f32 =
    0.5 * std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::FRAC_1_SQRT_2;

/// A minimax fit of 2^r from -½ to ½.
const POWER: [f32; 6] = [
    1.326_477_5e-3,
    9.671_514e-3,
    0.055_507_336,
    0.240_222_42,
    std::f32::consts::LN_2 - 1.8e-7,
    1.0,
];

/// An array of `N` values, one for each index.
macro_rules! each {
    (|$at:ident| $value:expr) => {{
        let mut values = [0f32; N];
        for ($at, value) in values.iter_mut().enumerate() {
            *value = $value;
        }
        values
    }};
}

/// Replaces each value by `function` of it, four at a time from far apart, so that the loop's
/// vectors form four independent chains.
#[inline(always)]
pub fn map_in_fours(
    values: &mut [f32],
    function: impl Fn([f32; 4]) -> [f32; 4],
    single: impl Fn(f32) -> f32,
) {
    let quarter = values.len() / 32 * 8;
    let (fours, rest) = values.split_at_mut(4 * quarter);
    let (first, second) = fours.split_at_mut(2 * quarter);
    let ((a, b), (c, d)) = (first.split_at_mut(quarter), second.split_at_mut(quarter));
    for at in 0..quarter {
        [a[at], b[at], c[at], d[at]] = function([a[at], b[at], c[at], d[at]]);
    }
    for x in rest {
        *x = single(*x);
    }
}

/// Evaluates a polynomial whose coefficients run from the highest power down.
#[inline(always)]
pub(crate) fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, *coefficient);
    }
    sum
}

/// [`polynomial`] of several values, step by step. A CPU overlaps their long chains of dependent
/// operations far better in that order than one after the other.
#[inline(always)]
fn polynomials<const N: usize, const TERMS: usize>(
    x: [f32; N],
    coefficients: [f32; TERMS],
) -> [f32; N] {
    let mut sums = [coefficients[0]; N];
    for coefficient in &coefficients[1..] {
        sums = each!(|at| sums[at].mul_add(x[at], *coefficient));
    }
    sums
}

/// `value`, or zero where `gate <= 0`.
#[inline(always)]
pub fn gated(value: f32, gate: f32) -> f32 {
    // Without the addition, a loop in place becomes masked stores, which some CPUs do slowly.
    (if gate <= 0.0 { 0.0 } else { value }) + 0.0
}

/// The larger of the two, or a NaN if either is one.
#[inline(always)]
pub fn max(a: f32, b: f32) -> f32 {
    if (b > a) | b.is_nan() { b } else { a }
}

/// The smaller of the two, or a NaN if either is one.
#[inline(always)]
pub fn min(a: f32, b: f32) -> f32 {
    if (b < a) | b.is_nan() { b } else { a }
}

/// -1, 0 or 1; a NaN stays one.
#[inline(always)]
pub fn sign(x: f32) -> f32 {
    if x == 0.0 { 0.0 } else { x.signum() }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

/// Taylor's series of (e^x - 1) / x, for |x| up to about ln 2 / 2.
const EXP_SLOPE: [f32; 7] = [
    1. / 5040.,
    1. / 720.,
    1. / 120.,
    1. / 24.,
    1. / 6.,
    0.5,
    1.0,
];

/// e^x, within 2 ULP.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    exps([x])[0]
}

#[inline(always)]
pub fn exps<const N: usize>(x: [f32; N]) -> [f32; N] {
    let x = each!(|at| x[at].clamp(-104.0, 89.0));
    let shifted = each!(|at| x[at].mul_add(std::f32::consts::LOG2_E, ROUNDER));
    let whole = each!(|at| shifted[at] - ROUNDER);
    let rest = each!(|at| whole[at].mul_add(-LN_2_LOW, whole[at].mul_add(-LN_2_HIGH, x[at])));
    let slope = polynomials(rest, EXP_SLOPE);
    each!(|at| {
        let exponent = shifted[at].to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        // The power of two is applied as two factors, because a single one could not give denormal
        // or infinite results.
        let half = exponent >> 1;
        slope[at].mul_add(rest[at], 1.0)
            * power_of_two(half)
            * power_of_two(exponent.wrapping_sub(half))
    })
}

/// The natural logarithm, within 2 ULP.
#[inline(always)]
pub fn log(x: f32) -> f32 {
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

/// e^x - 1, within 8 ULP.
#[inline(always)]
pub fn exp_minus_one(x: f32) -> f32 {
    if x.abs() < 0.35 {
        polynomial(x, EXP_SLOPE) * x
    } else {
        exp(x) - 1.0
    }
}

/// The hyperbolic tangent, within 8 ULP.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let grown = exp_minus_one((2.0 * x.abs()).clamp(0.0, 20.0));
    (grown / (grown + 2.0)).copysign(x)
}

/// ln(1 + x), for a finite x from 0 on.
#[inline(always)]
pub fn log_one_plus(x: f32) -> f32 {
    let sum = 1.0 + x;
    // The quotient makes up for the bits of `x` that the sum has lost.
    if sum == 1.0 {
        x
    } else {
        log(sum) * (x / (sum - 1.0))
    }
}

/// ln(1 + e^x), within 8 ULP.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    gated(x, x) + log_one_plus(exp(-x.abs()))
}

/// The error function, within 3 ULP.
#[inline(always)]
pub fn erf(x: f32) -> f32 {
    // Least-squares fits: of erf(x) / x in x² up to 1, and of ln(1 - erf(x)) from 1 to 4.
    const NEAR: [f32; 7] = [
        7.882_497e-5,
        -8.018_855e-4,
        5.189_312e-3,
        -0.026_854_329,
        0.112_835_97,
        -0.376_126_26,
        std::f32::consts::FRAC_2_SQRT_PI,
    ];
    const FAR: [f32; 6] = [
        -1.118_96e-3,
        0.014_541_849_5,
        -0.087_939_78,
        -0.655_488_4,
        -1.116_733_2,
        -2.867_144e-3,
    ];
    let size = x.abs().clamp(0.0, 4.0);
    let (near, far) = (
        size * polynomial(size * size, NEAR),
        1.0 - exp(polynomial(size, FAR)),
    );
    (if size < 1.0 { near } else { far }).copysign(x)
}

/// The probability that a standard normal value lies below `x`, within 2e-7.
#[inline(always)]
pub fn normal_cdf(x: f32) -> f32 {
    cdf_from_tail(x, two_to(log_tail(x)))
}

/// The binary logarithm of the normal distribution's tail beyond `x`: a minimax fit from 0 to 6.
#[inline(always)]
fn log_tail(x: f32) -> f32 {
    const FIT: [f32; 8] = [
        6.492_285_6e-6,
        -3.589_136_8e-5,
        -4.829_486e-4,
        7.488_851e-3,
        -0.052_768_122,
        -0.459_127_93,
        -1.151_113,
        -1.0,
    ];
    polynomial(x.abs(), FIT)
}

#[inline(always)]
fn two_to(exponent: f32) -> f32 {
    let shifted = exponent + ROUNDER;
    polynomial(exponent - (shifted - ROUNDER), POWER) * power_of_rounded(shifted)
}

#[inline(always)]
fn cdf_from_tail(x: f32, tail: f32) -> f32 {
    let tail = if x.abs() > 6.0 { 0.0 } else { tail };
    if x > 0.0 { 1.0 - tail } else { tail }
}

/// Two to the power of the whole number that [`ROUNDER`] was added to.
#[inline(always)]
fn power_of_rounded(shifted: f32) -> f32 {
    power_of_two(shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32)
}

/// The Gaussian error linear unit.
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    x * normal_cdf(x)
}

/// Replaces each value by its [`gelu`]. In one loop, the chain of dependent operations would be too
/// long for the CPU to overlap the iterations.
#[inline(always)]
pub fn gelus(values: &mut [f32]) {
    let mut room = [0.0; 128];
    for piece in values.chunks_mut(room.len()) {
        let tails = &mut room[..piece.len()];
        for (tail, &x) in tails.iter_mut().zip(&*piece) {
            *tail = log_tail(x);
        }
        for tail in &mut *tails {
            *tail = two_to(*tail);
        }
        for (x, &tail) in piece.iter_mut().zip(&*tails) {
            *x *= cdf_from_tail(*x, tail);
        }
    }
}

/// `x × sigmoid(alpha × x)` of each, with a relative error under 1e-7 × (4 + |alpha × x|). It is zero
/// where the sigmoid is below 2⁻¹²⁷.
#[inline(always)]
pub fn swishes<const N: usize>(x: [f32; N], alpha: f32) -> [f32; N] {
    let exponent = each!(|at| (x[at] * (-alpha * std::f32::consts::LOG2_E)).clamp(-126.0, 128.0));
    let shifted = each!(|at| exponent[at] + ROUNDER);
    let power = polynomials(each!(|at| exponent[at] - (shifted[at] - ROUNDER)), POWER);
    each!(|at| x[at] / power[at].mul_add(power_of_rounded(shifted[at]), 1.0))
}

/// `base` to the power `exponent`: within 1 ULP for a whole exponent up to 2^24, and otherwise
/// with a relative error of about 2^-22 × |ln of the result|.
#[inline(never)]
pub fn power(base: f32, exponent: f32) -> f32 {
    if exponent.fract() != 0.0 || exponent.abs() > 16_777_216.0 {
        // Huge exponents are all even, and an infinite base has no sign to a fractional one.
        let base = if exponent.abs() > 16_777_216.0 || base.is_infinite() {
            base.abs()
        } else {
            base
        };
        return if base == 1.0 {
            1.0
        } else {
            exp(exponent * log(base))
        };
    }
    let (mut result, mut square, mut rest) = (1.0, f64::from(base), exponent.abs() as u32);
    while rest > 0 {
        result *= if rest % 2 == 1 { square } else { 1.0 };
        (square, rest) = (square * square, rest / 2);
    }
    (if exponent < 0.0 { 1.0 / result } else { result }) as f32
}

/// The logistic function, within 4 ULP.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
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

/// The nearest bf16 value, ties to even, or zero below 2⁻⁵⁶.
///
/// Every product of two such values is a multiple of 2⁻¹²⁶, so no sum of them is denormal. It
/// then makes no difference that the CPU's bf16 instruction takes denormals as zero.
#[inline(always)]
pub fn round_bf16(x: f32) -> f32 {
    const LEAST: f32 = 1.0 / (1u64 << 56) as f32;
    let bits = x.to_bits();
    let nearest = f32::from_bits(bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000);
    let number = if x.abs() < LEAST { 0.0 } else { nearest };
    if x.is_nan() { f32::NAN } else { number }
}

/// The nearest `f16` value, ties to even.
#[inline(always)]
pub fn round_half(x: f32) -> f32 {
    let rounder = half_spacing(x) * 8_388_608.0;
    overflow_half(x.abs() + rounder - rounder, x)
}

/// One of the two `f16` values around `x`, the nearer more often, so that their mean is `x`.
///
/// It takes an `f64` so that an update far below `f32`'s precision still counts.
#[inline(always)]
pub fn round_half_stochastic(x: f64, random: u32) -> f32 {
    // Rounding could lift a value just under a power of two up to it, where `f16` values lie twice
    // as far apart. Truncating cannot.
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

    #[test]
    fn swish_is_within_its_stated_error() {
        for x in (-88_000..100_000).map(|step| step as f32 / 1000.0) {
            let (got, exact) = (f64::from(swishes([x], 1.0)[0]), f64::from(x));
            let want = exact / (1.0 + (-exact).exp());
            assert!(
                (got - want).abs() <= 1e-7 * (4.0 + exact.abs()) * want.abs(),
                "{x}"
            );
        }
        let [low, high, nan] = swishes([-1e30, f32::INFINITY, f32::NAN], 1.0);
        assert!(low == 0.0 && high == f32::INFINITY && nan.is_nan());
    }

    #[test]
    fn bf16_rounding_is_that_of_the_half_crate_down_to_its_floor() {
        for high in 0..=u32::from(u16::MAX) {
            for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let x = f32::from_bits(high << 16 | low);
                let nearest = half::bf16::from_f32(x).to_f32();
                let want = if x.abs() < 2f32.powi(-56) {
                    0.0
                } else {
                    nearest
                };
                let got = round_bf16(x);
                assert!(got == want || got.is_nan() && want.is_nan(), "{x:e}");
                assert_eq!(got.to_bits() & 0xffff, 0);
            }
        }
    }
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

    /// The series whose terms are all positive, so that nothing cancels.
    fn exact_erf(x: f64) -> f64 {
        let x = x.clamp(-6.0, 6.0);
        let ratios = (1..200).map(|n| 2.0 * x * x / f64::from(2 * n + 1));
        let sum = ratios.rev().fold(1.0, |tail, ratio| 1.0 + ratio * tail);
        std::f64::consts::FRAC_2_SQRT_PI * x * (-x * x).exp() * sum
    }

    #[test]
    fn activations_keep_their_error_bounds() {
        assert_within(3, erf, exact_erf);
        assert_within(8, exp_minus_one, f64::exp_m1);
        assert_within(8, softplus, |x| if x > 40.0 { x } else { x.exp().ln_1p() });
    }

    #[test]
    fn the_normal_distribution_keeps_its_error_bound() {
        for x in sweep().filter(|x| !x.is_nan()) {
            let want = 0.5 + 0.5 * exact_erf(f64::from(x) / 2f64.sqrt());
            assert!((f64::from(normal_cdf(x)) - want).abs() <= 2e-7, "{x:e}");
        }
        assert!(normal_cdf(f32::NAN).is_nan());
        assert_eq!([f32::MIN, 0.0, f32::MAX].map(normal_cdf), [0.0, 0.5, 1.0]);
    }

    #[test]
    fn powers_are_close_and_keep_their_sign() {
        assert_within(1, |x| power(x, 5.0), |x| x.powf(5.0));
        assert_within(1, |x| power(x, -2.0), |x| x.powf(-2.0));
        assert_within(0, |x| power(x, 0.0), |_| 1.0);
        assert_within(
            4,
            |x| power(x.clamp(-1.0, 1.0) + 1.5, 0.7),
            |x| f64::from(x.clamp(-1.0, 1.0) as f32 + 1.5).powf(0.7f32.into()),
        );
        assert!(power(-2.0, 0.5).is_nan());
        assert_eq!(power(f32::NEG_INFINITY, 1.5), f32::INFINITY);
        assert_eq!(power(f32::NEG_INFINITY, -0.5), 0.0);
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
