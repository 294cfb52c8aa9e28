//! The element types, and the arithmetic that combines two buffers of them.

use std::fmt;

use half::{bf16, f16, slice::HalfFloatSliceExt};
use serde::{Deserialize, Serialize};

use crate::copy::prefetch;

/// A type that collectives carry: `f32`, `f64`, `f16`, `bf16`, `i32`, `i64` or `u8`.
pub trait Element: sealed::Sealed {}

pub(crate) mod sealed {
    pub trait Sealed: bytemuck::Pod + Send + Sync {
        const TYPE: super::DataType;

        /// Turns a sum over `count` members into their mean.
        fn divided(self, count: usize) -> Self;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DataType {
    U8,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

impl DataType {
    pub(crate) const ALL: [Self; 7] = {
        use DataType::*;
        [U8, I32, I64, F16, Bf16, F32, F64]
    };

    pub(crate) fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

macro_rules! element {
    ($type:ty, $tag:ident, $divide:expr) => {
        impl Element for $type {}

        impl sealed::Sealed for $type {
            const TYPE: DataType = DataType::$tag;

            #[inline]
            fn divided(self, count: usize) -> Self {
                let divide: fn(Self, usize) -> Self = $divide;
                divide(self, count)
            }
        }
    };
}

element!(u8, U8, |sum, n| (usize::from(sum) / n) as u8);
element!(i32, I32, |sum, n| sum / n as i32);
element!(i64, I64, |sum, n| sum / n as i64);
element!(f16, F16, |sum, n| f16::from_f32(sum.to_f32() / n as f32));
element!(bf16, Bf16, |sum, n| bf16::from_f32(sum.to_f32() / n as f32));
element!(f32, F32, |sum, n| sum / n as f32);
element!(f64, F64, |sum, n| sum / n as f64);

/// How the members' values are combined.
///
/// Integers wrap. Half-precision values are combined in `f32` and rounded after each operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum.
    Sum,
    /// The sum, divided once by the number of members. Integers round toward zero.
    Mean,
    /// The product.
    Product,
    /// The smallest value, or NaN if any is NaN.
    Min,
    /// The largest value, or NaN if any is NaN.
    Max,
}

impl Reduction {
    pub(crate) const ALL: [Self; 5] = [Self::Sum, Self::Mean, Self::Product, Self::Min, Self::Max];
}

impl fmt::Display for Reduction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Which buffer holds the left operand. That affects the result only if both are NaN, or if a
/// minimum or maximum compares 0 with -0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Left {
    Source,
    Target,
}

/// Combines raw little-endian elements, at any alignment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    pub data_type: DataType,
    pub reduction: Reduction,
}

impl Kernel {
    pub fn combine(self, target: &mut [u8], source: &[u8], left: Left) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2.
            return unsafe { self.combine_avx2(target, source, left) };
        }
        self.combine_portable(target, source, left);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn combine_avx2(self, target: &mut [u8], source: &[u8], left: Left) {
        self.combine_portable(target, source, left);
    }

    #[inline(always)]
    fn combine_portable(self, target: &mut [u8], source: &[u8], left: Left) {
        match self.data_type {
            DataType::U8 => self.combine_as::<u8>(target, source, left),
            DataType::I32 => self.combine_as::<i32>(target, source, left),
            DataType::I64 => self.combine_as::<i64>(target, source, left),
            DataType::F32 => self.combine_as::<f32>(target, source, left),
            DataType::F64 => self.combine_as::<f64>(target, source, left),
            DataType::F16 => self.combine_widened::<f16>(target, source, left),
            DataType::Bf16 => self.combine_widened::<bf16>(target, source, left),
        }
    }

    #[inline(always)]
    fn combine_as<T: Arithmetic>(self, target: &mut [u8], source: &[u8], left: Left) {
        match self.reduction {
            Reduction::Sum | Reduction::Mean => ordered(target, source, left, T::sum),
            Reduction::Product => ordered(target, source, left, T::product),
            Reduction::Min => ordered(target, source, left, T::smaller),
            Reduction::Max => ordered(target, source, left, T::larger),
        }
    }

    #[inline(always)]
    fn combine_widened<T: bytemuck::Pod>(self, target: &mut [u8], source: &[u8], left: Left)
    where
        [T]: HalfFloatSliceExt,
    {
        const BLOCK: usize = 256;
        let mut narrow = [T::zeroed(); BLOCK];
        let mut wide = [[0f32; BLOCK]; 2];
        for (target, source) in target.chunks_mut(2 * BLOCK).zip(source.chunks(2 * BLOCK)) {
            let narrow = &mut narrow[..target.len() / 2];
            let [total, other] = wide.each_mut().map(|block| &mut block[..narrow.len()]);
            for (bytes, floats) in [(&*target, &mut *total), (source, &mut *other)] {
                bytemuck::cast_slice_mut(narrow).copy_from_slice(bytes);
                narrow.convert_to_f32_slice(floats);
            }
            let other = bytemuck::cast_slice(other);
            self.combine_as::<f32>(bytemuck::cast_slice_mut(total), other, left);
            narrow.convert_from_f32_slice(total);
            target.copy_from_slice(bytemuck::cast_slice(narrow));
        }
    }
}

#[inline(always)]
fn ordered<T: Arithmetic>(target: &mut [u8], source: &[u8], left: Left, f: impl Fn(T, T) -> T) {
    match left {
        Left::Target => update(target, source, f),
        Left::Source => update(target, source, |own, other| f(other, own)),
    }
}

/// Combines `source` into `target`. The source is usually in another core's cache and the target in
/// main memory, so both are prefetched.
#[inline(always)]
fn update<T: Arithmetic>(target: &mut [u8], source: &[u8], f: impl Fn(T, T) -> T) {
    const BLOCK: usize = 256;
    const BLOCKS_AHEAD: usize = 8;
    let (targets, target_rest) = target.as_chunks_mut::<BLOCK>();
    let (sources, source_rest) = source.as_chunks::<BLOCK>();
    assert_eq!(targets.len(), sources.len());
    for (index, source) in sources.iter().enumerate() {
        if let Some(later) = sources.get(index + BLOCKS_AHEAD) {
            prefetch(later);
            prefetch(&targets[index + BLOCKS_AHEAD]);
        }
        // The copy tells the compiler that the blocks are apart, so that it vectorises them.
        let source = *source;
        update_each(&mut targets[index], &source, &f);
    }
    update_each(target_rest, source_rest, &f);
}

#[inline(always)]
fn update_each<T: Arithmetic>(target: &mut [u8], source: &[u8], f: impl Fn(T, T) -> T) {
    let targets = target.chunks_exact_mut(size_of::<T>());
    for (own, other) in targets.zip(source.chunks_exact(size_of::<T>())) {
        let value = f(
            bytemuck::pod_read_unaligned(own),
            bytemuck::pod_read_unaligned(other),
        );
        own.copy_from_slice(bytemuck::bytes_of(&value));
    }
}

trait Arithmetic: bytemuck::Pod {
    fn sum(self, right: Self) -> Self;
    fn product(self, right: Self) -> Self;
    fn smaller(self, right: Self) -> Self;
    fn larger(self, right: Self) -> Self;
}

macro_rules! arithmetic {
    ($($type:ty),* => |$a:ident, $b:ident| $($name:ident: $value:expr),*) => {
        arithmetic!(@each [$($type),*] {
            $(#[inline(always)] fn $name(self, $b: Self) -> Self { let $a = self; $value })*
        });
    };
    (@each [$($type:ty),*] $body:tt) => { $(impl Arithmetic for $type $body)* };
}

arithmetic!(u8, i32, i64 => |a, b|
    sum: a.wrapping_add(b),
    product: a.wrapping_mul(b),
    smaller: a.min(b),
    larger: a.max(b)
);

// Given two NaNs the CPU keeps its first operand, and the compiler is free to swap them.
// Using a left NaN twice makes the choice the same on every path.
arithmetic!(f32, f64 => |a, b|
    sum: a + if a.is_nan() { a } else { b },
    product: a * if a.is_nan() { a } else { b },
    smaller: if a.is_nan() || a <= b { a } else { b },
    larger: if a.is_nan() || a >= b { a } else { b }
);
