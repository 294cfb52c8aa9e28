//! Matrix products of tensors.

use super::arithmetic::combine;
use super::{Call, Lowered, Operator};
use crate::cpu::gemm::{Matrices, Offsets, Part};
use crate::error::{Result, ensure};
use crate::kernels::elementwise::{Add, Scale, broadcast_shape};
use crate::kernels::gemm::differentiable;
use crate::program::{BufferId, Program, Source, Value};
use crate::tensor::Lane;
use std::ops::Range;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Gemm", 2..=3, &["alpha", "beta", "transA", "transB"], gemm),
    Operator::new("MatMul", 2..=2, &[], |program, call| {
        call.float_type()?;
        Ok(vec![matmul(program, call, call.input(0)?, call.input(1)?)?])
    }),
];

fn gemm(program: &mut Program, call: &Call) -> Lowered {
    call.float_type()?;
    let operand = |index, flag| {
        let matrix = call.input(index)?;
        ensure!(matrix.rank() == 2, "input {index} must be a matrix");
        Ok(if call.flag(flag, false)? {
            matrix.transposed(&[1, 0])
        } else {
            matrix.clone()
        })
    };
    let scaled = |program: &mut Program, x: &Value, factor: f32| {
        x.with_buffer(if factor == 1.0 {
            x.buffer
        } else {
            program.map(Scale(factor), x.buffer)
        })
    };
    let product = matmul(
        program,
        call,
        &operand(0, "transA")?,
        &operand(1, "transB")?,
    )?;
    let product = scaled(program, &product, call.float("alpha", 1.0)?);
    let beta = call.float("beta", 1.0)?;
    let Some(bias) = call.optional(2).filter(|_| beta != 0.0) else {
        return Ok(vec![product]);
    };
    let bias = scaled(program, bias, beta);
    let sum = combine(program, Add, &product, &bias)?;
    ensure!(
        sum.shape == product.shape,
        "the bias does not fit the product {:?}",
        product.shape
    );
    Ok(vec![sum])
}

/// `a × b` by NumPy's rules.
pub(super) fn matmul(program: &mut Program, call: &Call, a: &Value, b: &Value) -> Result<Value> {
    ensure!(
        a.rank() > 0 && b.rank() > 0,
        "a scalar has no matrix product"
    );
    let left = program.with_rank(a, a.rank().max(2));
    let right = if b.rank() == 1 {
        program.reshaped(b, &[b.len(), 1])
    } else {
        b.clone()
    };
    let (a_batch, &[rows, depth]) = left.shape.split_last_chunk().expect("two axes");
    let (b_batch, &[b_depth, columns]) = right.shape.split_last_chunk().expect("two axes");
    ensure!(
        depth == b_depth,
        "the left has {depth} columns, but the right has {b_depth} rows"
    );
    let batch = broadcast_shape(a_batch, b_batch)?;
    let shape = [&batch[..], &[rows, columns]].concat();
    call.checked_len(&shape)?;

    // If the right operand is a single matrix, the batches of the left are simply more rows.
    let batch_axes = if b_batch.is_empty() { 0 } else { batch.len() };
    let (left, a_layout) = operand(program, call, &left, &batch, batch_axes)?;
    let right = match program.buffer(right.buffer).source {
        // This stores the variable in the order that packs fastest.
        Source::Variable { .. } => program.reshaped(&right, &right.shape),
        _ => right,
    };
    let (right, b_layout) = operand(program, call, &right, &batch[..batch_axes], batch_axes)?;
    let output = program.add_buffer(Lane::Float, &shape);
    let result = program.value(output, a.dtype);
    let part = Part {
        a: a_layout,
        b: b_layout,
        c: layout(&result, batch_axes),
    };
    program.push(differentiable(part), &[left, right], &[output]);

    let from_vector = |axis: usize| {
        (axis == batch.len() && a.rank() == 1) || (axis > batch.len() && b.rank() == 1)
    };
    let kept: Vec<usize> = (0..shape.len())
        .filter(|&axis| !from_vector(axis))
        .map(|axis| shape[axis])
        .collect();
    Ok(program.reshaped(&result, &kept))
}

/// `x` with the leading axes `batch`, in a layout that its gradient can be written in.
fn operand(
    program: &mut Program,
    call: &Call,
    x: &Value,
    batch: &[usize],
    batch_axes: usize,
) -> Result<(BufferId, Matrices)> {
    let shape = [batch, &x.shape[x.rank() - 2..]].concat();
    if shape == x.shape {
        let in_place = layout(x, batch_axes);
        if in_place.rows.is_contiguous() || in_place.columns.is_contiguous() {
            return Ok((x.buffer, in_place));
        }
    }
    call.checked_len(&shape)?;
    let dense = program.dense(x);
    let full = program.expand(dense, &shape);
    Ok((full, layout(&program.value(full, x.dtype), batch_axes)))
}

/// `x` as matrices: `batch_axes` axes of batches, then rows, and the last axis as columns.
fn layout(x: &Value, batch_axes: usize) -> Matrices {
    let (strides, last) = (x.strides(), x.rank() - 1);
    let grid = |axes: Range<usize>| {
        Offsets::grid(axes.map(|axis| Offsets::strided(x.shape[axis], strides[axis] as usize)))
    };
    Matrices {
        batches: grid(0..batch_axes),
        rows: grid(batch_axes..last),
        columns: grid(last..last + 1),
    }
}
