//! The few vector operations that the products and convolutions are written in.

use std::ops::{Add, Mul, Sub};

/// A register of `f32` lanes.
///
/// # Safety
///
/// Every method needs a CPU with the type's instruction set. A pointer must be valid for
/// [`LANES`](Self::LANES) floats.
pub(crate) trait Vector: Copy {
    const LANES: usize;
    /// Whether each lane of a factor holds two bf16 values, and a product adds both of their terms.
    const HOLDS_PAIRS: bool = false;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// `self + a * b`, rounded once.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    unsafe fn plus(self, other: Self) -> Self;
    unsafe fn minus(self, other: Self) -> Self;
    unsafe fn times(self, other: Self) -> Self;
    /// `self` where it is greater than `other`, and otherwise `other`, even if that is a NaN.
    unsafe fn if_above(self, other: Self) -> Self;
    /// The same, where it is less.
    unsafe fn if_below(self, other: Self) -> Self;
    /// A bit for each lane that is not zero, the first lane lowest.
    unsafe fn nonzero_bits(self) -> u64;
    /// Runs `work`, which is `#[inline(always)]`, as a function with this instruction set. A hot
    /// loop that has a function to itself has all the registers too.
    unsafe fn apart(work: impl FnOnce());

    /// `self + 0.0`, which changes nothing but a negative zero.
    #[inline(always)]
    unsafe fn plus_zero(self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { self.plus(Self::splat(0.0)) }
    }
}

/// The floats of a cache line.
pub(crate) const LINE_LEN: usize = 16;

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Prefetches the `len` floats from `start` on.
#[inline(always)]
pub(crate) fn prefetch_all(start: *const f32, len: usize) {
    for line in 0..len / LINE_LEN {
        prefetch(start.wrapping_add(line * LINE_LEN));
    }
}

/// Swaps the rows and the columns of a square.
#[inline(always)]
pub(crate) fn transposed(square: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    // The compiler would move the elements one by one.
    #[cfg(target_arch = "x86_64")]
    {
        let [mut a, mut b, mut c, mut d] = bytemuck::cast(square);
        // SAFETY: every x86-64 CPU has these instructions.
        unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
        bytemuck::cast([a, b, c, d])
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::array::from_fn(|column| square.map(|row| row[column]))
}

/// Implements [`Vector`] with one expression for each method.
macro_rules! implement_vector {
    (
        $(#[$features:meta])? $register:ty, $lanes:literal, $(pairs: $pairs:literal,)? |$value:ident| $splat:expr, |$from:ident| $load:expr,
        |$stored:ident, $to:ident| $store:expr, |$sum:ident, $a:ident, $b:ident| $add_product:expr,
        [$plus:expr, $minus:expr, $times:expr, $above:expr, $below:expr], |$tested:ident| $nonzero_bits:expr $(,)?
    ) => {
        // The trait's contract is all that these one-line bodies need.
        #[allow(unsafe_op_in_unsafe_fn)]
        impl Vector for $register {
            const LANES: usize = $lanes;
            $(const HOLDS_PAIRS: bool = $pairs;)?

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

            #[inline(always)]
            unsafe fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            unsafe fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }

            #[inline(always)]
            unsafe fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            #[inline(always)]
            unsafe fn if_above(self, other: Self) -> Self {
                $above(self, other)
            }

            #[inline(always)]
            unsafe fn if_below(self, other: Self) -> Self {
                $below(self, other)
            }

            #[inline(always)]
            unsafe fn nonzero_bits(self) -> u64 {
                let $tested = self;
                $nonzero_bits
            }

            #[inline(never)]
            $(#[$features])?
            unsafe fn apart(work: impl FnOnce()) {
                work()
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
    |sum, a, b| add_products(sum, a, b),
    [
        lanewise(f32::add),
        lanewise(f32::sub),
        lanewise(f32::mul),
        lanewise(if_above),
        lanewise(if_below)
    ],
    |lanes| (0..4).fold(0, |bits, lane| bits | u64::from(lanes[lane] != 0.0) << lane),
);

// A single lane, for what is left of a row.
implement_vector!(
    f32,
    1,
    |value| value,
    |from| *from,
    |lane, to| *to = lane,
    |sum, a, b| a.mul_add(b, sum),
    [f32::add, f32::sub, f32::mul, if_above, if_below],
    |lane| (lane != 0.0).into(),
);

#[inline(always)]
fn if_above(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn if_below(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn lanewise(function: impl Fn(f32, f32) -> f32) -> impl Fn([f32; 4], [f32; 4]) -> [f32; 4] {
    move |a, b| std::array::from_fn(|lane| function(a[lane], b[lane]))
}

/// Plain x86-64 has no fused multiply-add, so there each lane is a call to the C library. Inlining
/// those calls into every tile would gain nothing, and would double the code of the products.
#[cfg_attr(target_arch = "x86_64", inline(never))]
#[cfg_attr(not(target_arch = "x86_64"), inline(always))]
fn add_products(sum: [f32; 4], a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
    std::array::from_fn(|lane| a[lane].mul_add(b[lane], sum[lane]))
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::Vector;
    use std::arch::x86_64::*;

    implement_vector!(
        #[target_feature(enable = "avx2,fma,bmi1")]
        __m256,
        8,
        |value| _mm256_set1_ps(value),
        |from| _mm256_loadu_ps(from),
        |lanes, to| _mm256_storeu_ps(to, lanes),
        |sum, a, b| _mm256_fmadd_ps(a, b, sum),
        [
            _mm256_add_ps,
            _mm256_sub_ps,
            _mm256_mul_ps,
            _mm256_max_ps,
            _mm256_min_ps
        ],
        |lanes| _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NEQ_UQ>(lanes, _mm256_setzero_ps())) as u64,
    );

    implement_vector!(
        #[target_feature(enable = "avx512f,avx2,fma,bmi1")]
        __m512,
        16,
        |value| _mm512_set1_ps(value),
        |from| _mm512_loadu_ps(from),
        |lanes, to| _mm512_storeu_ps(to, lanes),
        |sum, a, b| _mm512_fmadd_ps(a, b, sum),
        [
            _mm512_add_ps,
            _mm512_sub_ps,
            _mm512_mul_ps,
            _mm512_max_ps,
            _mm512_min_ps
        ],
        |lanes| _mm512_cmp_ps_mask::<_CMP_NEQ_UQ>(lanes, _mm512_setzero_ps()).into(),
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
        [
            vaddq_f32,
            vsubq_f32,
            vmulq_f32,
            |a, b| vbslq_f32(vcgtq_f32(a, b), a, b),
            |a, b| vbslq_f32(vcltq_f32(a, b), a, b)
        ],
        |lanes| vaddvq_u32(vbicq_u32(
            vld1q_u32([1, 2, 4, 8].as_ptr()),
            vceqzq_f32(lanes)
        ))
        .into(),
    );
}

// It comes last because it uses the macro above.
#[cfg(any(target_arch = "x86_64", test))]
mod pairs;
#[cfg(any(target_arch = "x86_64", test))]
pub(crate) use pairs::Pairs;
