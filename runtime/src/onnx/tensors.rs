//! Tensors as ONNX stores them.

use super::external::ExternalData;
use super::proto::TensorProto;
use crate::error::{Result, ensure, invalid, unsupported};
use crate::kernels::bytes::{element_bytes, from_bytes, to_bytes};
use crate::tensor::{DType, Element, Tensor, checked_len};
use half::f16;
use ndarray::{ArrayD, IxDyn};

const DOUBLE: i64 = 11;

/// ONNX's first element types, by their number.
const TYPE_NAMES: [&str; 17] = [
    "undefined",
    "float",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "int32",
    "int64",
    "string",
    "bool",
    "float16",
    "double",
    "uint32",
    "uint64",
    "complex64",
    "complex128",
    "bfloat16",
];

/// The type that stands for ONNX's `code`. Doubles are read as `f32`.
pub(super) fn element_type(code: i64) -> Result<DType> {
    if code == DOUBLE {
        return Ok(DType::F32);
    }
    DType::from_onnx_code(code).map_err(|error| match TYPE_NAMES.get(code as usize) {
        Some(name) => unsupported!("its element type {name} is not supported"),
        None => error,
    })
}

pub(super) fn floats_as(values: ArrayD<f32>, dtype: DType) -> Tensor {
    match dtype {
        DType::F16 => values.mapv(f16::from_f32).into(),
        _ => values.into(),
    }
}

pub(super) fn decode(proto: &TensorProto, external: &mut ExternalData) -> Result<Tensor> {
    let code = i64::from(proto.data_type);
    let dtype = element_type(code)?;
    let shape: Result<Vec<usize>, _> = proto.dims.iter().map(|&size| size.try_into()).collect();
    let shape = shape.map_err(|_| invalid!("its shape {:?} has a negative size", proto.dims))?;
    let width = if code == DOUBLE {
        8
    } else {
        element_bytes(dtype)
    };
    let byte_count = checked_len(&shape)? * width;
    let from_file;
    let raw = if proto.data_location == 0 {
        proto.raw_data.as_deref()
    } else {
        from_file = external.read(&proto.external_data, byte_count)?;
        Some(&from_file[..])
    };
    let Some(raw) = raw else {
        return from_fields(proto, dtype, &shape);
    };
    ensure!(
        raw.len() == byte_count,
        "its shape {shape:?} needs {byte_count} bytes, but it has {}",
        raw.len()
    );
    if code == DOUBLE {
        return assemble(&shape, raw.as_chunks().0, |bytes| {
            f64::from_le_bytes(bytes) as f32
        });
    }
    Ok(from_bytes(dtype, &shape, raw))
}

fn from_fields(proto: &TensorProto, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let words = &proto.int32_data;
    match dtype {
        _ if i64::from(proto.data_type) == DOUBLE => {
            assemble(shape, &proto.double_data, |value| value as f32)
        }
        DType::F32 => assemble(shape, &proto.float_data, |value| value),
        DType::I64 => assemble(shape, &proto.int64_data, |value| value),
        DType::F16 => assemble(shape, words, |word| f16::from_bits(word as u16)),
        DType::I32 => assemble(shape, words, |word| word),
        DType::U8 => assemble(shape, words, |word| word as u8),
        DType::Bool => assemble(shape, words, |word| word != 0),
        _ => Err(unsupported!("its element type {dtype} is not supported")),
    }
}

fn assemble<S: Copy, T: Element>(
    shape: &[usize],
    stored: &[S],
    convert: impl Fn(S) -> T,
) -> Result<Tensor> {
    let elements = stored.iter().copied().map(convert).collect();
    let array = ArrayD::from_shape_vec(IxDyn(shape), elements).map_err(|_| {
        invalid!(
            "its {} elements do not fit its shape {shape:?}",
            stored.len()
        )
    })?;
    Ok(array.into())
}

pub(super) fn encode(name: &str, tensor: &Tensor) -> TensorProto {
    TensorProto {
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: tensor.dtype().onnx_code() as i32,
        name: name.to_owned(),
        raw_data: Some(to_bytes(tensor).into()),
        ..TensorProto::default()
    }
}
