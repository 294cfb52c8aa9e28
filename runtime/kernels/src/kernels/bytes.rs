//! Converts tensors to and from their elements' little-endian bytes, in row-major order.

use crate::tensor::{DType, Element, Tensor};
use half::f16;
use ndarray::{ArrayD, IxDyn};

/// The bytes of one element.
pub fn element_bytes(dtype: DType) -> usize {
    match dtype {
        DType::U8 | DType::Bool => 1,
        DType::F16 => 2,
        DType::F32 | DType::I32 => 4,
        DType::I64 => 8,
    }
}

/// The caller has checked that `bytes` holds exactly the elements of `shape`.
pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Tensor {
    match dtype {
        DType::F32 => decode(shape, bytes, f32::from_le_bytes),
        DType::F16 => decode(shape, bytes, f16::from_le_bytes),
        DType::I64 => decode(shape, bytes, i64::from_le_bytes),
        DType::I32 => decode(shape, bytes, i32::from_le_bytes),
        DType::U8 => decode(shape, bytes, u8::from_le_bytes),
        DType::Bool => decode(shape, bytes, |[byte]| byte != 0),
    }
}

fn decode<T: Element, const N: usize>(
    shape: &[usize],
    bytes: &[u8],
    convert: impl Fn([u8; N]) -> T,
) -> Tensor {
    let elements = bytes.as_chunks().0.iter().copied().map(convert).collect();
    let array = ArrayD::from_shape_vec(IxDyn(shape), elements);
    T::wrap(array.expect("bytes for each element"))
}

pub fn to_bytes(tensor: &Tensor) -> Vec<u8> {
    match tensor {
        Tensor::F32(array) => encode(array, f32::to_le_bytes),
        Tensor::F16(array) => encode(array, f16::to_le_bytes),
        Tensor::I64(array) => encode(array, i64::to_le_bytes),
        Tensor::I32(array) => encode(array, i32::to_le_bytes),
        Tensor::U8(array) => encode(array, u8::to_le_bytes),
        Tensor::Bool(array) => encode(array, |flag| [u8::from(flag)]),
    }
}

fn encode<T: Copy, const N: usize>(array: &ArrayD<T>, convert: fn(T) -> [u8; N]) -> Vec<u8> {
    let elements: Vec<_> = array.iter().map(|&element| convert(element)).collect();
    elements.into_flattened()
}
