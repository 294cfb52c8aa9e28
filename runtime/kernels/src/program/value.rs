//! A graph's tensor as it lies in a buffer, with its axes in any order.
//!
//! Transposing only relabels axes, and elementwise ops keep the order that they are given. So a
//! chain of convolutions stays channels-last without any pass that rewrites layouts.

use super::{BufferId, Program};
use crate::cpu::walk::{inverse, reorder, strides_of};
use crate::tensor::DType;

#[derive(Clone, Debug)]
pub struct Value {
    pub buffer: BufferId,
    pub dtype: DType,
    /// The shape that the graph sees.
    pub shape: Vec<usize>,
    /// The buffer's axis `i` is the tensor's axis `order[i]`.
    pub order: Vec<usize>,
}

impl Value {
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    #[allow(clippy::len_without_is_empty, reason = "no op asks")]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Which of the buffer's axes is the tensor's `axis`.
    pub fn buffer_axis(&self, axis: usize) -> usize {
        inverse(&self.order)[axis]
    }

    /// A value with this one's type, shape and order of axes, in another buffer.
    pub fn with_buffer(&self, buffer: BufferId) -> Self {
        Self {
            buffer,
            ..self.clone()
        }
    }

    /// The tensor whose axis `i` is this one's axis `axes[i]`.
    pub fn transposed(&self, axes: &[usize]) -> Self {
        let (shape, order) = (
            reorder(&self.shape, axes),
            reorder(&inverse(axes), &self.order),
        );
        Self {
            shape,
            order,
            ..self.clone()
        }
    }

    /// The stride of each of the tensor's axes in the buffer.
    pub fn strides(&self) -> Vec<isize> {
        reorder(
            &strides_of(&reorder(&self.shape, &self.order)),
            &inverse(&self.order),
        )
    }
}

impl Program {
    /// The tensor that has the axes of `buffer`, in the same order.
    pub fn value(&self, buffer: BufferId, dtype: DType) -> Value {
        let order: Vec<usize> = (0..self.buffer(buffer).shape.len()).collect();
        self.value_in(buffer, dtype, &order)
    }

    /// The tensor whose axis `order[i]` is axis `i` of `buffer`.
    pub fn value_in(&self, buffer: BufferId, dtype: DType, order: &[usize]) -> Value {
        let shape = reorder(&self.shape(buffer), &inverse(order));
        Value {
            buffer,
            dtype,
            shape,
            order: order.to_vec(),
        }
    }
}
