//! Softmax and its logarithm, row by row.

use super::activation::Exp;
use super::arithmetic::Sub;
use super::elementwise::Mul;
use super::reduce::{fold_lanes, sum};
use crate::cpu::isa::{Isa, vectorized};
use crate::cpu::math;
use crate::error::Result;
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program};

/// Works along the last axis, of `len`.
pub struct Softmax {
    pub len: usize,
    pub logarithm: bool,
}

/// The floats that go through all passes together, so that they stay in the L1 cache.
const PIECE_LEN: usize = 2048;

impl Softmax {
    /// Replaces whole rows by their results.
    pub(super) fn in_place(&self, isa: Isa, rows: &mut [f32]) {
        vectorized!(isa, {
            for piece in rows.chunks_mut(PIECE_LEN.next_multiple_of(self.len)) {
                for row in piece.chunks_mut(self.len) {
                    let largest = largest(row);
                    for x in row {
                        *x -= largest;
                    }
                }
                // One loop for all rows leaves fewer elements to its scalar end.
                math::map_in_fours(piece, math::exps, math::exp);
                for row in piece.chunks_mut(self.len) {
                    let total = sum(row);
                    for x in row {
                        *x /= total;
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn logarithms(input: &[f32], output: &mut [f32]) {
        let largest = largest(input);
        for (y, x) in output.iter_mut().zip(input) {
            *y = math::exp(x - largest);
        }
        // The largest term, which is 1, stays out of the sum: it would swallow a small rest.
        if let Some(top) = input.iter().position(|&x| x == largest) {
            output[top] -= 1.0;
        }
        let shift = math::log_one_plus(sum(output));
        for (y, x) in output.iter_mut().zip(input) {
            *y = x - largest - shift;
        }
    }
}

/// This passes over a NaN, which reaches the whole row through the sum.
#[inline(always)]
fn largest(row: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    fold_lanes(row, f32::NEG_INFINITY, larger, larger)
}

impl Kernel for Softmax {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let input = inputs.get::<f32>(0);
        context.split_weighted(outputs.take::<f32>(), self.len, 4, |start, chunk| {
            let len = if self.logarithm {
                self.len
            } else {
                PIECE_LEN.next_multiple_of(self.len)
            };
            for (output, input) in chunk.chunks_mut(len).zip(input[start..].chunks(len)) {
                if self.logarithm {
                    vectorized!(context.isa, Self::logarithms(input, output));
                } else {
                    output.copy_from_slice(&input[..output.len()]);
                    self.in_place(context.isa, output);
                }
            }
        });
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let (y, gradient) = (flow.outputs[0], flow.gradient());
        let last = program.shape(y).len() - 1;
        let (of_logarithm, probabilities) = if self.logarithm {
            (gradient, program.map(Exp, y))
        } else {
            (program.zip(Mul, gradient, y), y)
        };
        let total = program.sum_axes(of_logarithm, |axis| axis == last);
        let spread = program.zip(Mul, probabilities, total);
        Ok(vec![Some(program.zip(Sub, of_logarithm, spread))])
    }
}
