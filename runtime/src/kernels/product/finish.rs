//! Elementwise work that a product does on its rows while they are still in the L1 cache.

use crate::kernels::math::gated;
use crate::program::Inputs;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Add,
    Multiply,
    /// Zero where the operand is not positive: the gradient of a ReLU.
    Gate,
    Relu,
}

/// One fused step. It gives the bits of the kernel that it replaces.
#[derive(Clone, Copy)]
pub(crate) struct Finish {
    pub(crate) action: Action,
    /// Which of the product's inputs is the other operand.
    pub(crate) input: usize,
    /// Whether that operand is one row for all rows, rather than as large as the output.
    pub(crate) repeated: bool,
}

pub(super) struct Finisher<'a> {
    finish: Finish,
    operand: &'a [f32],
}

impl Finish {
    /// Gets ready for rows that start `base` elements past their own offset.
    #[inline(always)]
    pub(super) fn prepare(self, inputs: Inputs<'_>, base: usize) -> Finisher<'_> {
        let operand = if self.action == Action::Relu {
            &[]
        } else {
            let whole = inputs.get::<f32>(self.input);
            &whole[if base < whole.len() {
                base
            } else {
                base % whole.len()
            }..]
        };
        Finisher {
            finish: self,
            operand,
        }
    }
}

impl Finisher<'_> {
    #[inline(always)]
    pub(super) fn apply(&self, sums: &mut [f32], row: usize) {
        let start = if self.finish.repeated { 0 } else { row };
        match self.finish.action {
            Action::Add => combine(sums, &self.operand[start..], |sum, other| sum + other),
            Action::Multiply => combine(sums, &self.operand[start..], |sum, other| sum * other),
            Action::Gate => combine(sums, &self.operand[start..], gated),
            Action::Relu => sums.iter_mut().for_each(|sum| *sum = gated(*sum, *sum)),
        }
    }
}

#[inline(always)]
fn combine(sums: &mut [f32], operand: &[f32], function: impl Fn(f32, f32) -> f32) {
    for (sum, &other) in sums.iter_mut().zip(operand) {
        *sum = function(*sum, other);
    }
}
