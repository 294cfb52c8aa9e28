//! Safetensors files as data: each tensor is a named array.

use anyhow::{Context, Result, bail};
use safetensors::{Dtype, SafeTensors};

use crate::array::Array;
use crate::bytes::Bytes;
use crate::number::{ByteOrder, Element};

pub struct Tensor {
    bytes: Bytes,
    dtype: Dtype,
    shape: Vec<usize>,
}

pub fn tensors(file: &Bytes) -> Result<Vec<(String, Tensor)>> {
    let (header_bytes, metadata) =
        SafeTensors::read_metadata(file).context("it is truncated, or not a safetensors file")?;
    let data = file.skip(8 + header_bytes);
    let mut tensors = Vec::new();
    for (name, info) in metadata.tensors() {
        let (start, end) = info.data_offsets;
        let bytes = data.claim(start, end - start)?;
        tensors.push((
            name,
            Tensor {
                bytes,
                dtype: info.dtype,
                shape: info.shape.clone(),
            },
        ));
    }
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(tensors)
}

impl Tensor {
    pub fn array(&self) -> Result<Array> {
        let element = match self.dtype {
            Dtype::BOOL => Element::Bool,
            Dtype::U8 => Element::U8,
            Dtype::I8 => Element::I8,
            Dtype::U16 => Element::U16,
            Dtype::I16 => Element::I16,
            Dtype::U32 => Element::U32,
            Dtype::I32 => Element::I32,
            Dtype::U64 => Element::U64,
            Dtype::I64 => Element::I64,
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::Bf16,
            Dtype::F32 => Element::F32,
            Dtype::F64 => Element::F64,
            other => bail!("its type, {other:?}, is not read: save it as F32"),
        };
        Array::new(&self.bytes, element, ByteOrder::Little, &self.shape)
    }
}
