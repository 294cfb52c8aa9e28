//! Normalises each row by its own mean and variance.

use super::arithmetic::Sub;
use super::elementwise::{Add, Mul, Scale};
use super::reduce::{sum, sum_of_squares};
use crate::cpu::isa::vectorized;
use crate::error::Result;
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};

/// Gives rows of `len` the mean 0 and the variance 1, and writes what it took off and scaled by.
pub struct Standardize {
    pub axis: usize,
    pub len: usize,
    pub epsilon: f32,
    /// Whether inputs 1 and 2 are a row to multiply the result by, and one to add to that.
    pub is_affine: bool,
}

impl Standardize {
    #[inline(always)]
    fn row(&self, input: &[f32], affine: Option<[&[f32]; 2]>, output: &mut [f32]) -> (f32, f32) {
        let mean = sum(input) / self.len as f32;
        for (y, x) in output.iter_mut().zip(input) {
            *y = x - mean;
        }
        let inverse = 1.0 / (sum_of_squares(output) / self.len as f32 + self.epsilon).sqrt();
        if let Some([scales, biases]) = affine {
            for ((y, scale), bias) in output.iter_mut().zip(scales).zip(biases) {
                *y = *y * inverse * scale + bias;
            }
        } else {
            for y in output {
                *y *= inverse;
            }
        }
        (mean, inverse)
    }

    fn row_sums(&self, program: &mut Program, x: BufferId) -> BufferId {
        program.sum_axes(x, |axis| axis >= self.axis)
    }
}

impl Kernel for Standardize {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (input, len) = (inputs.get::<f32>(0), self.len);
        let affine = self.is_affine.then(|| [inputs.get(1), inputs.get(2)]);
        let rows = context.chunk_len(input.len(), len, 2) / len;
        let chunks = input
            .chunks(rows * len)
            .zip(outputs.take::<f32>().chunks_mut(rows * len));
        let [means, inverses] = [(); 2].map(|()| outputs.take::<f32>().chunks_mut(rows));
        let work = chunks.zip(means.zip(inverses));
        context
            .pool
            .for_each(work, |((input, output), (means, inverses)), _| {
                vectorized!(context.isa, {
                    for (row, (x, y)) in input.chunks(len).zip(output.chunks_mut(len)).enumerate() {
                        (means[row], inverses[row]) = self.row(x, affine, y);
                    }
                });
            });
        Ok(())
    }

    /// With `g` for the gradient of the result `y`, a row's is `inverse × (g - mean(g) - y ×
    /// mean(g × y))`. The gradients of the other two outputs join the two means.
    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let (y, inverse, zero) = (flow.outputs[0], flow.outputs[2], program.scalar(0.0));
        let [of_y, of_mean, of_inverse] = [0, 1, 2].map(|index| {
            let shape = program.shape(flow.outputs[index]);
            flow.gradients[index].unwrap_or_else(|| program.expand(zero, &shape))
        });
        let direct = program.zip(Mul, of_y, inverse);
        let weighted = program.zip(Mul, direct, y);
        let [level, slope] = [direct, weighted].map(|terms| self.row_sums(program, terms));
        let squared = program.zip(Mul, inverse, inverse);
        let through_inverse = program.zip(Mul, of_inverse, squared);
        let totals = [
            program.zip(Sub, level, of_mean),
            program.zip(Add, slope, through_inverse),
        ];
        let [level, slope] = totals.map(|total| program.map(Scale(1.0 / self.len as f32), total));
        let (centred, along) = (program.zip(Sub, direct, level), program.zip(Mul, y, slope));
        Ok(vec![Some(program.zip(Sub, centred, along))])
    }
}
