//! A graph's tensor as it lies in a buffer, with its axes in any order.
//!
//! Transposing only relabels axes, and elementwise ops keep the order that they are given. So a
//! chain of convolutions stays channels-last without any pass that rewrites layouts.

use super::{BufferId, Program};
use crate::error::Result;
use crate::kernels::copy::{inverse, reorder};
use crate::kernels::elementwise::broadcast_shape;
use crate::kernels::walk::strides_of;
use crate::tensor::DType;

#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub(crate) buffer: BufferId,
    pub(crate) dtype: DType,
    /// The shape that the graph sees.
    pub(crate) shape: Vec<usize>,
    /// The buffer's axis `i` is the tensor's axis `order[i]`.
    pub(crate) order: Vec<usize>,
}

impl Value {
    pub(crate) fn rank(&self) -> usize {
        self.shape.len()
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Which of the buffer's axes is the tensor's `axis`.
    pub(crate) fn buffer_axis(&self, axis: usize) -> usize {
        inverse(&self.order)[axis]
    }

    /// Another buffer, read the way this one is.
    pub(crate) fn with_buffer(&self, buffer: BufferId) -> Self {
        Self {
            buffer,
            ..self.clone()
        }
    }

    /// The tensor whose axis `i` is this one's axis `axes[i]`.
    pub(crate) fn transposed(&self, axes: &[usize]) -> Self {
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
    pub(crate) fn strides(&self) -> Vec<isize> {
        reorder(
            &strides_of(&reorder(&self.shape, &self.order)),
            &inverse(&self.order),
        )
    }
}

impl Program {
    /// `buffer` read as it is.
    pub(crate) fn value(&self, buffer: BufferId, dtype: DType) -> Value {
        let order: Vec<usize> = (0..self.buffer(buffer).shape.len()).collect();
        self.value_in(buffer, dtype, &order)
    }

    /// The tensor whose axis `order[i]` is axis `i` of `buffer`.
    pub(crate) fn value_in(&self, buffer: BufferId, dtype: DType, order: &[usize]) -> Value {
        let shape = reorder(&self.shape(buffer), &inverse(order));
        Value {
            buffer,
            dtype,
            shape,
            order: order.to_vec(),
        }
    }

    /// A buffer whose axis `i` is axis `order[i]` of `value`. It copies only if it has to.
    pub(crate) fn arrange(&mut self, value: &Value, order: &[usize]) -> BufferId {
        self.permute(value.buffer, &reorder(&inverse(&value.order), order))
    }

    /// `value` in row-major order.
    pub(crate) fn dense(&mut self, value: &Value) -> BufferId {
        self.permute(value.buffer, &inverse(&value.order))
    }

    /// `value` under another shape of the same length.
    pub(crate) fn reshaped(&mut self, value: &Value, shape: &[usize]) -> Value {
        let dense = self.dense(value);
        let buffer = self.reshape(dense, shape);
        self.value(buffer, value.dtype)
    }

    /// `value` with leading axes of length 1 up to `rank`.
    pub(crate) fn with_rank(&mut self, value: &Value, rank: usize) -> Value {
        let added = rank - value.rank();
        let buffer = self.reshape(
            value.buffer,
            &[vec![1; added], self.shape(value.buffer)].concat(),
        );
        let order: Vec<usize> = (0..added)
            .chain(value.order.iter().map(|axis| axis + added))
            .collect();
        self.value_in(buffer, value.dtype, &order)
    }

    /// Buffers of one rank and order for operands that broadcast together, and that order.
    pub(crate) fn align<const N: usize>(
        &mut self,
        values: [&Value; N],
    ) -> Result<([BufferId; N], Vec<usize>)> {
        let shape = values.iter().try_fold(Vec::new(), |shape, value| {
            broadcast_shape(&shape, &value.shape)
        })?;
        crate::tensor::checked_len(&shape)?;
        // The first axis is not compared, so that the choice does not depend on the batch size.
        let leads = |value: &&&Value| {
            !value.order.is_sorted()
                && value.rank() == shape.len()
                && value.shape[1..] == shape[1..]
        };
        let order = values
            .iter()
            .find(leads)
            .map_or((0..shape.len()).collect(), |lead| lead.order.clone());
        let buffers = values.map(|value| {
            let full_rank = self.with_rank(value, shape.len());
            self.arrange(&full_rank, &order)
        });
        Ok((buffers, order))
    }
}
