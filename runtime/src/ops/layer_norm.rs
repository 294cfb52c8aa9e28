//! Normalisation within each sample.

use super::arithmetic::combine;
use super::call::resolve_axis;
use super::{Call, Lowered, Operator};
use crate::error::ensure;
use crate::kernels::elementwise::{Add, Mul};
use crate::kernels::layer_norm::Standardize;
use crate::program::{Program, Value};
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
