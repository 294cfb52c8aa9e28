//! The number types that files hold, and those that samples are copied into.

use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

impl Element {
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The bytes of an array of this type, unless they overflow.
    pub fn bytes_for(self, shape: &[usize]) -> Result<usize> {
        let bytes = shape
            .iter()
            .try_fold(self.size(), |n, &axis| n.checked_mul(axis));
        bytes.with_context(|| format!("its header claims an impossible shape, {shape:?}"))
    }
}

/// A number type that samples can be copied into. Other crates cannot implement it.
pub trait Sample: Copy + Default + Send + Convert {}

/// It is not exported, which seals [`Sample`].
pub trait Convert: Sized {
    /// Converts as `as` does.
    fn from_float(value: f64) -> Self;
    /// Converts as `as` does.
    fn from_integer(value: i64) -> Self;
    /// The same slice, if this type is `f32`.
    fn as_f32(values: &mut [Self]) -> Option<&mut [f32]>;
}

macro_rules! samples {
    ($($type:ty => $as_f32:expr),*) => {$(
        impl Sample for $type {}

        impl Convert for $type {
            #[inline]
            fn from_float(value: f64) -> Self {
                value as Self
            }
            #[inline]
            fn from_integer(value: i64) -> Self {
                value as Self
            }
            fn as_f32(values: &mut [Self]) -> Option<&mut [f32]> {
                $as_f32(values)
            }
        }
    )*};
}
samples!(f32 => Some, f64 => |_| None, i64 => |_| None, i32 => |_| None, u32 => |_| None);
samples!(u8 => |_| None);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    Little,
    Big,
}
