//! Vectors for the instruction that multiplies bf16 values in pairs, and a model of it.

use super::Vector;

/// A vector whose factors hold two bf16 values in each lane. A product adds the term of the high
/// halves first, and then that of the low halves. Its sums are plain `f32`.
#[derive(Clone, Copy)]
pub(crate) struct Pairs<V>(V);

// The contract of `Vector` is all that these need.
#[allow(unsafe_op_in_unsafe_fn)]
impl<V: Vector> Pairs<V> {
    #[inline(always)]
    unsafe fn sum(self, other: Self) -> Self {
        Self(self.0.plus(other.0))
    }

    #[inline(always)]
    unsafe fn difference(self, other: Self) -> Self {
        Self(self.0.minus(other.0))
    }

    #[inline(always)]
    unsafe fn product(self, other: Self) -> Self {
        Self(self.0.times(other.0))
    }

    #[inline(always)]
    unsafe fn above(self, other: Self) -> Self {
        Self(self.0.if_above(other.0))
    }

    #[inline(always)]
    unsafe fn below(self, other: Self) -> Self {
        Self(self.0.if_below(other.0))
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Pairs, Vector};
    use std::arch::x86_64::*;

    implement_vector!(
        #[target_feature(enable = "avx512bf16,avx512f,avx2,fma,bmi1")]
        Pairs<__m512>,
        16,
        pairs: true,
        |value| Self(_mm512_set1_ps(value)),
        |from| Self(_mm512_loadu_ps(from)),
        |lanes, to| _mm512_storeu_ps(to, lanes.0),
        |sum, a, b| Self(_mm512_dpbf16_ps(
            sum.0,
            std::mem::transmute::<__m512, __m512bh>(a.0),
            std::mem::transmute::<__m512, __m512bh>(b.0)
        )),
        [Self::sum, Self::difference, Self::product, Self::above, Self::below],
        |lanes| lanes.0.nonzero_bits(),
    );
}

#[cfg(test)]
mod model {
    use super::{Pairs, Vector};

    /// One lane of x86's `VDPBF16PS`: two fused multiply-adds that take denormals as zero.
    fn add_pair(sum: f32, a: f32, b: f32) -> f32 {
        let flushed = |x: f32| {
            if x.is_subnormal() {
                0f32.copysign(x)
            } else {
                x
            }
        };
        let halves = |x: f32| [x.to_bits() >> 16, x.to_bits()].map(|it| f32::from_bits(it << 16));
        let terms = halves(a).into_iter().zip(halves(b));
        terms.fold(flushed(sum), |sum, (a, b)| {
            flushed(flushed(a).mul_add(flushed(b), sum))
        })
    }

    implement_vector!(
        Pairs<[f32; 4]>,
        4,
        pairs: true,
        |value| Self([value; 4]),
        |from| Self(Vector::load(from)),
        |lanes, to| lanes.0.store(to),
        |sum, a, b| Self(std::array::from_fn(|at| add_pair(sum.0[at], a.0[at], b.0[at]))),
        [Self::sum, Self::difference, Self::product, Self::above, Self::below],
        |lanes| lanes.0.nonzero_bits(),
    );
}
