//! The few vector operations that the matrix product is written in.

/// A register of `f32` lanes.
///
/// # Safety
///
/// Every method needs a CPU with the type's instruction set. A pointer must be valid for
/// [`LANES`](Self::LANES) floats.
pub(super) trait Vector: Copy {
    const LANES: usize;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// `self + a * b`, rounded once.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
}

/// Implements [`Vector`] with one expression for each method.
macro_rules! implement_vector {
    (
        $register:ty, $lanes:literal, |$value:ident| $splat:expr, |$from:ident| $load:expr,
        |$stored:ident, $to:ident| $store:expr, |$sum:ident, $a:ident, $b:ident| $add_product:expr $(,)?
    ) => {
        // The trait's contract is all that these one-line bodies need.
        #[allow(unsafe_op_in_unsafe_fn)]
        impl Vector for $register {
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn splat($value: f32) -> Self {
                $splat
            }

            #[inline(always)]
            unsafe fn load($from: *const f32) -> Self {
                $load
            }

            #[inline(always)]
            unsafe fn store(self, $to: *mut f32) {
                let $stored = self;
                $store
            }

            #[inline(always)]
            unsafe fn add_product(self, $a: Self, $b: Self) -> Self {
                let $sum = self;
                $add_product
            }
        }
    };
}

implement_vector!(
    [f32; 4],
    4,
    |value| [value; 4],
    |from| from.cast::<Self>().read(),
    |lanes, to| to.cast::<Self>().write(lanes),
    |sum, a, b| std::array::from_fn(|lane| a[lane].mul_add(b[lane], sum[lane])),
);

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::Vector;
    use std::arch::x86_64::*;

    implement_vector!(
        __m256,
        8,
        |value| _mm256_set1_ps(value),
        |from| _mm256_loadu_ps(from),
        |lanes, to| _mm256_storeu_ps(to, lanes),
        |sum, a, b| _mm256_fmadd_ps(a, b, sum),
    );

    implement_vector!(
        __m512,
        16,
        |value| _mm512_set1_ps(value),
        |from| _mm512_loadu_ps(from),
        |lanes, to| _mm512_storeu_ps(to, lanes),
        |sum, a, b| _mm512_fmadd_ps(a, b, sum),
    );
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use super::Vector;
    use std::arch::aarch64::*;

    implement_vector!(
        float32x4_t,
        4,
        |value| vdupq_n_f32(value),
        |from| vld1q_f32(from),
        |lanes, to| vst1q_f32(to, lanes),
        |sum, a, b| vfmaq_f32(sum, a, b),
    );
}
