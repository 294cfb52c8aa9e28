//! Tensors on the host: what users hand to a graph and get back from it.

use crate::cpu::walk::MAX_RANK;
use crate::error::{Result, ensure, unsupported};
use half::f16;
use ndarray::{Array, ArrayD, Dimension, IxDyn};
use std::fmt;

/// The most elements that a tensor may have; kernels index with 32 bits.
pub const MAX_ELEMENTS: usize = 1 << 31;

/// The element count of `shape`, if it is within the limits.
pub fn checked_len(shape: &[usize]) -> Result<usize> {
    ensure!(
        shape.len() <= MAX_RANK,
        "shape {shape:?} has more than {MAX_RANK} axes"
    );
    // Zeros are left out so that the strides of an empty tensor cannot overflow either.
    let bound = shape
        .iter()
        .fold(1usize, |product, &size| product.saturating_mul(size.max(1)));
    ensure!(
        bound <= MAX_ELEMENTS,
        "shape {shape:?} has more than 2^31 elements"
    );
    Ok(shape.iter().product())
}

/// How elements are held inside a session: every float as `f32`, everything else as `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Float,
    Int,
}

impl Lane {
    pub fn bytes(self) -> usize {
        match self {
            Self::Float => 4,
            Self::Int => 8,
        }
    }
}

/// A type that buffers are read as: `f32`, `i64`, or `u8` for their bytes.
pub trait Word: bytemuck::Pod + Default + Send + Sync {}
impl Word for f32 {}
impl Word for i64 {}
impl Word for u8 {}

/// Elements in row-major order, in their [`Lane`].
#[derive(Clone, Debug)]
pub enum Words {
    Float(Vec<f32>),
    Int(Vec<i64>),
}

impl Words {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Float(values) => bytemuck::cast_slice(values),
            Self::Int(values) => bytemuck::cast_slice(values),
        }
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a [`Tensor`] can hold.
pub trait Element: Copy + sealed::Sealed + 'static {
    /// The matching [`DType`].
    const DTYPE: DType;
    #[doc(hidden)]
    fn wrap(array: ArrayD<Self>) -> Tensor;
    #[doc(hidden)]
    fn peek(tensor: &Tensor) -> Option<&ArrayD<Self>>;
}

/// The type in which a session holds a tensor: `f32` for every float, `i64` for everything else.
pub trait Stored: Element + Word {}
impl Stored for f32 {}
impl Stored for i64 {}

macro_rules! element_types {
    ($($variant:ident($element:ty, $name:literal): $lane:ident($word:ty), $widen:expr, $narrow:expr;)+) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)+
        }

        impl DType {
            #[doc(hidden)]
            pub fn lane(self) -> Lane {
                match self { $(Self::$variant => Lane::$lane,)+ }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str(match self { $(Self::$variant => $name,)+ })
            }
        }

        /// An array of any supported element type.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Tensor {
            $(#[doc = concat!("An array of `", $name, "`.")] $variant(ArrayD<$element>),)+
        }

        impl Tensor {
            /// The type of the elements.
            pub fn dtype(&self) -> DType {
                match self { $(Self::$variant(_) => DType::$variant,)+ }
            }

            /// The length of each axis.
            pub fn shape(&self) -> &[usize] {
                match self { $(Self::$variant(array) => array.shape(),)+ }
            }

            #[doc(hidden)]
            pub fn to_words(&self) -> Words {
                match self {
                    $(Self::$variant(array) => Words::$lane(array.iter().copied().map($widen).collect()),)+
                }
            }

            /// Reads `shape`'s elements from `bytes`, which hold them in `dtype`'s lane.
            #[doc(hidden)]
            pub fn from_words(dtype: DType, shape: &[usize], bytes: &[u8]) -> Self {
                match dtype {
                    $(DType::$variant => {
                        let words: &[$word] = if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) };
                        let elements = words.iter().copied().map($narrow).collect();
                        let array = ArrayD::from_shape_vec(IxDyn(shape), elements);
                        Self::$variant(array.expect("a word for each element"))
                    })+
                }
            }
        }

        $(
            impl sealed::Sealed for $element {}

            impl Element for $element {
                const DTYPE: DType = DType::$variant;

                fn wrap(array: ArrayD<Self>) -> Tensor {
                    Tensor::$variant(array)
                }

                fn peek(tensor: &Tensor) -> Option<&ArrayD<Self>> {
                    if let Tensor::$variant(array) = tensor { Some(array) } else { None }
                }
            }
        )+
    };
}

element_types! {
    F32(f32, "f32"): Float(f32), f32::from, f32::from;
    F16(f16, "f16"): Float(f32), f32::from, f16::from_f32;
    I64(i64, "i64"): Int(i64), i64::from, i64::from;
    I32(i32, "i32"): Int(i64), i64::from, |word| word as i32;
    U8(u8, "u8"): Int(i64), i64::from, |word| word as u8;
    Bool(bool, "bool"): Int(i64), i64::from, |word| word != 0;
}

impl DType {
    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        self.lane() == Lane::Float
    }
}

/// ONNX's number for each type.
const ONNX_CODES: [(DType, i64); 6] = [
    (DType::F32, 1),
    (DType::U8, 2),
    (DType::I32, 6),
    (DType::I64, 7),
    (DType::Bool, 9),
    (DType::F16, 10),
];

impl DType {
    #[doc(hidden)]
    pub fn onnx_code(self) -> i64 {
        ONNX_CODES
            .iter()
            .find(|(dtype, _)| *dtype == self)
            .expect("every type is listed")
            .1
    }

    #[doc(hidden)]
    pub fn from_onnx_code(code: i64) -> Result<Self> {
        let found = ONNX_CODES
            .iter()
            .find(|(_, listed)| *listed == code)
            .map(|(dtype, _)| *dtype);
        found.ok_or_else(|| unsupported!("ONNX element type {code} is not supported"))
    }
}

impl Tensor {
    /// The array inside, or an error if it holds another type than `T`.
    pub fn array<T: Element>(&self) -> Result<&ArrayD<T>> {
        T::peek(self).ok_or_else(|| {
            crate::error::invalid!("the tensor holds {}, not {}", self.dtype(), T::DTYPE)
        })
    }

    /// The elements converted to `f32`.
    pub fn to_f32(&self) -> ArrayD<f32> {
        let values = match self.to_words() {
            Words::Float(values) => values,
            Words::Int(values) => values.into_iter().map(|value| value as f32).collect(),
        };
        ArrayD::from_shape_vec(IxDyn(self.shape()), values).expect("a word for each element")
    }
}

impl<T: Element, D: Dimension> From<Array<T, D>> for Tensor {
    fn from(array: Array<T, D>) -> Self {
        T::wrap(array.into_dyn())
    }
}
