//! Brings a [`Value`] into the order of axes that a kernel needs, copying only where it must.

use super::elementwise::broadcast_shape;
use crate::cpu::walk::{inverse, reorder};
use crate::error::Result;
use crate::program::{BufferId, Program, Value};

impl Program {
    /// A buffer whose axis `i` is axis `order[i]` of `value`. It copies only if it has to.
    pub fn arrange(&mut self, value: &Value, order: &[usize]) -> BufferId {
        self.permute(value.buffer, &reorder(&inverse(&value.order), order))
    }

    /// `value` in row-major order.
    pub fn dense(&mut self, value: &Value) -> BufferId {
        self.permute(value.buffer, &inverse(&value.order))
    }

    /// `value` under another shape of the same length.
    pub fn reshaped(&mut self, value: &Value, shape: &[usize]) -> Value {
        let dense = self.dense(value);
        let buffer = self.reshape(dense, shape);
        self.value(buffer, value.dtype)
    }

    /// `value` with leading axes of length 1 up to `rank`.
    pub fn with_rank(&mut self, value: &Value, rank: usize) -> Value {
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

    /// Gives operands that broadcast together the same rank and the same order of axes. Returns
    /// their buffers and that order.
    pub fn align<const N: usize>(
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
