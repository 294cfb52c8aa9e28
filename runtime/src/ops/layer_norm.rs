//! Normalisation within each sample.

use super::arithmetic::{Sub, combine};
use super::call::resolve_axis;
use super::{Call, Lowered, Operator};
use crate::cpu::isa::vectorized;
use crate::error::{Result, ensure};
use crate::kernels::elementwise::{Add, Mul, Scale};
use crate::kernels::reduce::{sum, sum_of_squares};
use crate::program::{
    Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program, Value,
};
use crate::tensor::{DType, Lane};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("InstanceNormalization", 3..=3, &["epsilon"], instance_norm),
    Operator::new(
        "LayerNormalization",
        2..=3,
        &["axis", "epsilon", "stash_type"],
        layer_norm,
    ),
];

fn layer_norm(program: &mut Program, call: &Call) -> Lowered {
    ensure!(
        call.int("stash_type", 1)? == 1,
        "attribute `stash_type` must be 1, for f32"
    );
    let axis = resolve_axis(call.int("axis", -1)?, call.input(0)?.rank())?;
    normalize(program, call, axis, call.input(1)?, call.optional(2))
}

fn instance_norm(program: &mut Program, call: &Call) -> Lowered {
    let (x, scale, bias) = (call.input(0)?, call.input(1)?, call.input(2)?);
    ensure!(
        x.rank() >= 3 && [scale, bias].iter().all(|it| it.shape == x.shape[1..2]),
        "it needs an image of [batch, channels, …], and a scale and a bias for each channel"
    );
    let shape = [&x.shape[1..2], &vec![1; x.rank() - 2]].concat();
    let [scale, bias] = [scale, bias].map(|it| program.reshaped(it, &shape));
    let mut outputs = normalize(program, call, 2, &scale, Some(&bias))?;
    outputs.truncate(1);
    Ok(outputs)
}

/// Normalises over the axes from `axis` on. Gives the result, the means and the inverse deviations.
fn normalize(
    program: &mut Program,
    call: &Call,
    axis: usize,
    scale: &Value,
    bias: Option<&Value>,
) -> Lowered {
    let (dtype, x) = (call.float_type()?, call.input(0)?);
    let mut kernel = Standardize {
        axis,
        len: x.shape[axis..].iter().product(),
        epsilon: call.float("epsilon", 1e-5)?,
        is_affine: false,
    };
    ensure!(kernel.len > 0, "it cannot normalise over an empty axis");
    let mut per_row = x.shape.clone();
    per_row[axis..].fill(1);
    let dense = program.dense(x);
    let outputs =
        [&x.shape, &per_row, &per_row].map(|shape| program.add_buffer(Lane::Float, shape));
    let mut result = program.value(outputs[0], dtype);
    // The gradients need the rows as they are before the scale and the bias.
    let is_row = |it: &Value| it.shape == x.shape[axis..];
    if let Some(bias) = bias.filter(|bias| !program.is_training && is_row(scale) && is_row(bias)) {
        let inputs = [dense, program.dense(scale), program.dense(bias)];
        kernel.is_affine = true;
        program.push(kernel, &inputs, &outputs);
    } else {
        program.push(kernel, &[dense], &outputs);
        result = combine(program, Mul, &result, scale)?;
        if let Some(bias) = bias {
            result = combine(program, Add, &result, bias)?;
        }
    }
    ensure!(
        result.shape == x.shape,
        "the scale and the bias must broadcast to the input"
    );
    let [mean, inverse] = [1, 2].map(|index| program.value(outputs[index], DType::F32));
    Ok(vec![result, mean, inverse])
}

/// Gives rows of `len` the mean 0 and the variance 1, and writes what it took off and scaled by.
struct Standardize {
    axis: usize,
    len: usize,
    epsilon: f32,
    /// Whether inputs 1 and 2 are a row to multiply the result by, and one to add to that.
    is_affine: bool,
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
