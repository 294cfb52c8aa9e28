//! Sums and means along axes.

use super::activation::Square;
use super::arithmetic::Div;
use super::{Call, Lowered, Operator};
use crate::error::Result;
use crate::program::{BufferId, Program, Value};

pub(super) const ATTRIBUTES: &[&str] = &["axes", "keepdims", "noop_with_empty_axes"];

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("ReduceMean", 1..=2, ATTRIBUTES, |program, call| {
        reduce(program, call, mean)
    }),
    Operator::new("ReduceSum", 1..=2, ATTRIBUTES, |program, call| {
        reduce(program, call, sum)
    }),
    Operator::new("ReduceSumSquare", 1..=2, ATTRIBUTES, |program, call| {
        reduce(program, call, |program, x, axes| {
            let squares = program.map(Square, x);
            sum(program, squares, axes)
        })
    }),
];

fn sum(program: &mut Program, x: BufferId, axes: &[usize]) -> BufferId {
    program.sum_axes(x, |axis| axes.contains(&axis))
}

pub(super) fn mean(program: &mut Program, x: BufferId, axes: &[usize]) -> BufferId {
    let shape = program.shape(x);
    let count = program.scalar(axes.iter().map(|&axis| shape[axis]).product::<usize>() as f32);
    let total = sum(program, x, axes);
    program.zip(Div, total, count)
}

/// Lowers a reduction. `fold` gets a buffer and the axes to bring down to length 1.
pub(super) fn reduce(
    program: &mut Program,
    call: &Call,
    fold: impl FnOnce(&mut Program, BufferId, &[usize]) -> BufferId,
) -> Lowered {
    let x = call.float_input(0)?;
    let axes = reduced_axes(call, x)?;
    let in_buffer: Vec<usize> = (0..x.rank())
        .filter(|&axis| axes.contains(&x.order[axis]))
        .collect();
    let folded = fold(program, x.buffer, &in_buffer);
    let kept = program.value_in(folded, x.dtype, &x.order);
    if call.flag("keepdims", true)? {
        return Ok(vec![kept]);
    }
    let shape: Vec<usize> = (0..x.rank())
        .filter(|axis| !axes.contains(axis))
        .map(|axis| x.shape[axis])
        .collect();
    Ok(vec![program.reshaped(&kept, &shape)])
}

fn reduced_axes(call: &Call, x: &Value) -> Result<Vec<usize>> {
    let named = call.axes(1, x.rank())?.unwrap_or_default();
    let means_all = named.is_empty() && !call.flag("noop_with_empty_axes", false)?;
    Ok(if means_all {
        (0..x.rank()).collect()
    } else {
        named
    })
}
