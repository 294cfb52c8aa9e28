//! NumPy's arrays as the runtime's tensors, and back.

use poprun_runtime::half::f16;
use poprun_runtime::ndarray::ArrayD;
use poprun_runtime::{DType, Element, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::exception;
use crate::buffer::Buffer;

const TYPE_NAMES: [(DType, &str); 6] = [
    (DType::F32, "float32"),
    (DType::F16, "float16"),
    (DType::I64, "int64"),
    (DType::I32, "int32"),
    (DType::U8, "uint8"),
    (DType::Bool, "bool"),
];

/// NumPy's name of a type, and a shape.
pub type Description = (&'static str, Vec<usize>);

pub fn type_named(name: &str) -> PyResult<DType> {
    let found = TYPE_NAMES.iter().find(|(_, known)| *known == name);
    found
        .map(|&(dtype, _)| dtype)
        .ok_or_else(|| exception(format!("the type {name} is not supported")))
}

pub fn type_name(dtype: DType) -> &'static str {
    let found = TYPE_NAMES.iter().find(|(known, _)| *known == dtype);
    found.expect("every type is listed").1
}

/// A contiguous array's memory and shape.
#[derive(FromPyObject)]
pub struct Array(Buffer, Vec<usize>);

impl Array {
    pub fn to_tensor(&self) -> PyResult<Tensor> {
        let bytes = self.0.as_input::<u8>(None)?;
        match type_named(&self.0.2)? {
            DType::F32 => self.decode(&bytes, f32::from_ne_bytes),
            DType::F16 => self.decode(&bytes, f16::from_ne_bytes),
            DType::I64 => self.decode(&bytes, i64::from_ne_bytes),
            DType::I32 => self.decode(&bytes, i32::from_ne_bytes),
            DType::U8 => self.decode(&bytes, u8::from_ne_bytes),
            _ => self.decode(&bytes, |[byte]| byte != 0),
        }
    }

    fn decode<T: Element, const N: usize>(
        &self,
        bytes: &[u8],
        element: fn([u8; N]) -> T,
    ) -> PyResult<Tensor> {
        let elements = bytes.as_chunks().0.iter().copied().map(element).collect();
        Ok(ArrayD::from_shape_vec(&self.1[..], elements)
            .map_err(exception)?
            .into())
    }
}

/// A tensor's description and bytes.
pub fn exported<'py>(py: Python<'py>, tensor: &Tensor) -> (Description, Bound<'py, PyBytes>) {
    let (_, bytes) = poprun_run::files::tensors::raw(tensor);
    (
        (type_name(tensor.dtype()), tensor.shape().into()),
        PyBytes::new(py, &bytes),
    )
}

/// Fills a session's `words` from an array's `bytes`. The caller has checked their lengths.
pub fn widen<W, const N: usize>(bytes: &[u8], words: &mut [W], word: impl Fn([u8; N]) -> W) {
    for (to, &from) in words.iter_mut().zip(bytes.as_chunks().0) {
        *to = word(from);
    }
}

/// The reverse of [`widen`].
pub fn narrow<W: Copy, const N: usize>(
    words: &[W],
    bytes: &mut [u8],
    element: impl Fn(W) -> [u8; N],
) {
    for (to, &from) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
        *to = element(from);
    }
}
