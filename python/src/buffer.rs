//! The memory of an array or tensor, lent for one call.
//!
//! The stable ABI of Python 3.10 has no buffer protocol, and tensors never had one. So the Python
//! package passes an address. It vouches that the memory is contiguous, that it stays alive until
//! the call returns, and that an output is writable.

use std::{borrow::Cow, slice};

use popdist::Element;
use pyo3::{FromPyObject, PyResult, exceptions::PyValueError};

/// An address, a length in bytes, and the name of the element type.
#[derive(FromPyObject)]
pub struct Buffer(usize, usize, pub String);

impl Buffer {
    pub fn as_output<T: Element>(&mut self) -> PyResult<&mut [T]> {
        let (start, length) = self.parts::<T>()?;
        // SAFETY: `parts` checked the alignment, and the Python package vouches for the rest.
        Ok(unsafe { slice::from_raw_parts_mut(start, length) })
    }

    /// Borrows the memory for reading. If it overlaps `output`, it is copied, so that the two
    /// borrows do not alias.
    pub fn as_input<T: Element>(&self, output: Option<&Self>) -> PyResult<Cow<'_, [T]>> {
        let (start, length) = self.parts::<T>()?;
        // SAFETY: `parts` checked the alignment, and the Python package keeps the memory alive.
        let input = unsafe { slice::from_raw_parts(start, length) };
        let overlaps = |other: &Self| self.0 < other.0 + other.1 && other.0 < self.0 + self.1;
        Ok(match output.is_some_and(overlaps) {
            true => Cow::Owned(input.to_vec()),
            false => Cow::Borrowed(input),
        })
    }

    fn parts<T>(&self) -> PyResult<(*mut T, usize)> {
        let start = self.0 as *mut T;
        match self.1 / size_of::<T>() {
            0 => Ok((std::ptr::dangling_mut(), 0)),
            length if start.is_aligned() && !start.is_null() => Ok((start, length)),
            _ => Err(PyValueError::new_err(
                "the buffer is not aligned, or has no memory",
            )),
        }
    }
}

/// Evaluates `$body` with `$T` as the element type of `$buffer`. Any other type travels as bytes.
macro_rules! with_type {
    ($buffer:expr, $T:ident => $body:expr) => {
        with_type!(@match $buffer, $T, $body,
            "float32" f32, "float64" f64, "float16" popdist::f16, "bfloat16" popdist::bf16,
            "int32" i32, "int64" i64)
    };
    (@match $buffer:expr, $T:ident, $body:expr, $($name:literal $type:ty),*) => {
        match $buffer.2.as_str() {
            $($name => {
                type $T = $type;
                $body
            })*
            _ => {
                type $T = u8;
                $body
            }
        }
    };
}

pub(crate) use with_type;
