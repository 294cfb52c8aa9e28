//! Elementwise work that a product does on its rows while they are still in the cache.

use crate::math::{gated, gelu};

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Add,
    Multiply,
    Divide,
    /// Zero where the operand is not positive: the gradient of a ReLU.
    Gate,
    Relu,
    Gelu,
}

/// How much of the output the other operand of an action covers before it repeats.
#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    None,
    Scalar,
    Row,
    /// A row of `len` for each `block` elements, as an attention mask has one for each sample.
    RowPerBlock {
        len: usize,
        block: usize,
    },
    Whole,
}

/// Holds the operands of a product's fused steps.
pub trait Operands: Sync {
    /// The values for a [`Finish::input`].
    fn values(&self, input: usize) -> &[f32];
}

/// One fused step. It gives the bits of the kernel that it replaces.
#[derive(Clone, Copy)]
pub struct Finish {
    pub action: Action,
    pub operand: Operand,
    /// Which of the product's inputs holds the operand.
    pub input: usize,
}

pub(super) struct Finisher<'a> {
    finish: Finish,
    base: usize,
    values: &'a [f32],
}

impl Finish {
    /// Finds the operand's values for a rectangle of the output. Each of its rows starts at `base`
    /// plus that row's offset.
    #[inline(always)]
    pub(super) fn prepare(self, operands: &dyn Operands, base: usize) -> Finisher<'_> {
        let values = match self.operand {
            Operand::None => &[0.0],
            _ => operands.values(self.input),
        };
        let period = match self.operand {
            Operand::RowPerBlock { len, .. } => len,
            _ => values.len(),
        };
        Finisher {
            finish: self,
            base,
            values: &values[base % period..],
        }
    }
}

impl Finisher<'_> {
    #[inline(always)]
    pub(super) fn apply(&self, sums: &mut [f32], row: usize) {
        match self.finish.action {
            Action::Add => self.combine(sums, row, |sum, other| sum + other),
            Action::Multiply => self.combine(sums, row, |sum, other| sum * other),
            Action::Divide => self.combine(sums, row, |sum, other| sum / other),
            Action::Gate => self.combine(sums, row, gated),
            // Adding a zero that is known only at run time stops the compiler from using masked
            // stores, which are slow; see `gated`.
            Action::Relu => self.combine(sums, row, |sum, zero| gated(sum, sum) + zero),
            Action::Gelu => {
                for sum in sums {
                    *sum = gelu(*sum);
                }
            }
        }
    }

    #[inline(always)]
    fn combine(&self, sums: &mut [f32], row: usize, function: impl Fn(f32, f32) -> f32) {
        let others = match self.finish.operand {
            Operand::Whole => &self.values[row..],
            Operand::Row => self.values,
            Operand::RowPerBlock { len, block } => &self.values[(self.base + row) / block * len..],
            Operand::None | Operand::Scalar => {
                for sum in sums {
                    *sum = function(*sum, self.values[0]);
                }
                return;
            }
        };
        for (sum, &other) in sums.iter_mut().zip(others) {
            *sum = function(*sum, other);
        }
    }
}
