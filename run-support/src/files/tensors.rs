//! Named tensors in a safetensors file.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use half::f16;
use ndarray::ArrayD;
use poprun_runtime::{Element, NamedTensors, Tensor};
pub use safetensors::tensor::Dtype;
use safetensors::tensor::{SafeTensors, TensorView};
use serde_json::json;

pub type Metadata = BTreeMap<String, String>;

const _: () = assert!(
    cfg!(target_endian = "little"),
    "elements are stored as they lie in memory"
);

/// A tensor of any type that safetensors has, with its elements in row-major order.
#[derive(Clone, Debug)]
pub struct Raw<'a> {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Cow<'a, [u8]>,
}

pub type RawTensors<'a> = BTreeMap<String, Raw<'a>>;

pub fn all_raw(tensors: &NamedTensors) -> RawTensors<'_> {
    let named = tensors.iter().map(|(name, tensor)| {
        let ((dtype, bytes), shape) = (raw(tensor), tensor.shape().to_vec());
        (
            name.clone(),
            Raw {
                dtype,
                shape,
                bytes,
            },
        )
    });
    named.collect()
}

/// A tensor's type, and its elements in row-major order.
pub fn raw(tensor: &Tensor) -> (Dtype, Cow<'_, [u8]>) {
    fn bytes<T: bytemuck::NoUninit>(array: &ArrayD<T>) -> Cow<'_, [u8]> {
        match array.as_slice() {
            Some(elements) => bytemuck::cast_slice(elements).into(),
            None => array.iter().flat_map(bytemuck::bytes_of).copied().collect(),
        }
    }
    match tensor {
        Tensor::F32(array) => (Dtype::F32, bytes(array)),
        Tensor::F16(array) => (Dtype::F16, bytes(array)),
        Tensor::I64(array) => (Dtype::I64, bytes(array)),
        Tensor::I32(array) => (Dtype::I32, bytes(array)),
        Tensor::U8(array) => (Dtype::U8, bytes(array)),
        Tensor::Bool(array) => (Dtype::BOOL, bytes(array)),
        other => unreachable!("{} has no place in this list yet", other.dtype()),
    }
}

pub fn write(out: &mut impl Write, tensors: &NamedTensors, metadata: &Metadata) -> io::Result<()> {
    write_raw(out, &all_raw(tensors), metadata)
}

/// Writes the same bytes every time, which the `safetensors` crate does not do with metadata.
pub fn write_raw(
    out: &mut impl Write,
    tensors: &RawTensors,
    metadata: &Metadata,
) -> io::Result<()> {
    let mut entries: Vec<_> = tensors.iter().collect();
    // With the widest elements first, each is aligned in the file.
    entries.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype.bitsize()));
    let mut header = BTreeMap::new();
    if !metadata.is_empty() {
        header.insert("__metadata__", json!(metadata));
    }
    let mut end = 0;
    for (
        name,
        Raw {
            dtype,
            shape,
            bytes,
        },
    ) in &entries
    {
        let offsets = [end, end + bytes.len()];
        header.insert(
            name,
            json!({"data_offsets": offsets, "dtype": dtype, "shape": shape}),
        );
        end += bytes.len();
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    entries
        .iter()
        .try_for_each(|(_, tensor)| out.write_all(&tensor.bytes))
}

pub fn read(path: &Path) -> Result<NamedTensors> {
    let read = || parse(&std::fs::read(path)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn parse(bytes: &[u8]) -> Result<NamedTensors> {
    let file = SafeTensors::deserialize(bytes)?;
    let tensor = |(name, view): (&str, TensorView)| {
        Ok((
            name.to_owned(),
            to_tensor(&view).with_context(|| format!("tensor {name}"))?,
        ))
    };
    file.iter().map(tensor).collect()
}

pub fn parse_raw(bytes: &[u8]) -> Result<RawTensors<'_>> {
    let named = SafeTensors::deserialize(bytes)?.tensors().into_iter();
    let raw = named.map(|(name, view)| {
        let (dtype, shape, bytes) = (view.dtype(), view.shape().to_vec(), view.data().into());
        (
            name,
            Raw {
                dtype,
                shape,
                bytes,
            },
        )
    });
    Ok(raw.collect())
}

pub fn parse_metadata(bytes: &[u8]) -> Result<Metadata> {
    let (_, header) = SafeTensors::read_metadata(bytes)?;
    Ok(header.metadata().clone().into_iter().flatten().collect())
}

fn to_tensor(view: &TensorView) -> Result<Tensor> {
    fn decode<T: Element, const N: usize>(
        view: &TensorView,
        element: impl Fn([u8; N]) -> T,
    ) -> Result<Tensor> {
        let elements = view
            .data()
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(element)
            .collect();
        Ok(ArrayD::from_shape_vec(view.shape(), elements)?.into())
    }
    match view.dtype() {
        Dtype::F32 => decode(view, f32::from_le_bytes),
        Dtype::F16 => decode(view, f16::from_le_bytes),
        Dtype::I64 => decode(view, i64::from_le_bytes),
        Dtype::I32 => decode(view, i32::from_le_bytes),
        Dtype::U8 => decode(view, u8::from_le_bytes),
        Dtype::BOOL => decode(view, |[byte]| byte != 0),
        other => bail!("its type, {other}, is not supported"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::{Array1, arr0, array};

    #[test]
    fn every_type_and_memory_order_comes_back() {
        let tensors = NamedTensors::from([
            ("bool".into(), array![true, false, true].into()),
            ("empty".into(), Array1::<i32>::zeros(0).into()),
            ("half".into(), array![f16::MAX].into()),
            ("scalar".into(), arr0(-7i64).into()),
            (
                "transposed".into(),
                array![[1f32, 2.0], [3.0, 4.0]].reversed_axes().into(),
            ),
            ("u8".into(), array![255u8].into()),
        ]);
        let metadata = Metadata::from([("a".into(), "1".into()), ("b".into(), "2".into())]);
        let mut bytes = Vec::new();
        write(&mut bytes, &tensors, &metadata).unwrap();
        assert_eq!(parse(&bytes).unwrap(), tensors);
        assert_eq!(parse_metadata(&bytes).unwrap(), metadata);
    }
}
