//! Softmax and its logarithm, row by row.

use super::activation::Exp;
use super::arithmetic::Sub;
use super::elementwise::Mul;
use super::reduce::{fold_lanes, sum};
use crate::cpu::isa::vectorized;
use crate::cpu::math;
use crate::error::Result;
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program};

/// Works along the last axis, of `len`.
pub struct Softmax {
    pub len: usize,
    pub logarithm: bool,
}

impl Softmax {
    #[inline(always)]
    fn row(&self, input: &[f32], output: &mut [f32]) {
        // This passes over a NaN, which reaches the whole row through the sum.
        let larger = |a: f32, b: f32| if b > a { b } else { a };
        let largest = fold_lanes(input, f32::NEG_INFINITY, larger, larger);
        for (y, x) in output.iter_mut().zip(input) {
            *y = math::exp(x - largest);
        }
        if self.logarithm {
            // The largest term, which is 1, stays out of the sum: it would swallow a small rest.
            if let Some(top) = input.iter().position(|&x| x == largest) {
                output[top] -= 1.0;
            }
            let shift = math::log_one_plus(sum(output));
            for (y, x) in output.iter_mut().zip(input) {
                *y = x - largest - shift;
            }
        } else {
            let total = sum(output);
            for y in output {
                *y /= total;
            }
        }
    }
}

impl Kernel for Softmax {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let input = inputs.get::<f32>(0);
        context.split_weighted(outputs.take::<f32>(), self.len, 4, |start, chunk| {
            vectorized!(context.isa, {
                for (output, input) in chunk
                    .chunks_mut(self.len)
                    .zip(input[start..].chunks(self.len))
                {
                    self.row(input, output);
                }
            });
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
