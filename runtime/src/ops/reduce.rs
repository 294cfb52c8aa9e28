//! Sums, means, products and extremes along axes.

use super::arithmetic::{Arithmetic, LARGER, PRODUCT, QUOTIENT, SMALLER, SUM, wrapped};
use super::{Call, Lowered, Operator};
use crate::error::{Result, ensure};
use crate::kernels::activation::{NormRoot, Square};
use crate::program::{BufferId, Program, Value};
use crate::tensor::Lane;

const ATTRIBUTES: &[&str] = &["axes", "keepdims", "noop_with_empty_axes"];

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("GlobalAveragePool", 1..=1, &[], |program, call| {
        pool(program, call, mean)
    }),
    Operator::new("GlobalMaxPool", 1..=1, &[], |program, call| {
        pool(program, call, largest)
    }),
    Operator::new("ReduceL2", 1..=2, ATTRIBUTES, |program, call| {
        call.float_input(0)?;
        reduce(program, call, |program, x, axes| {
            let total = sum_of_squares(program, x, axes);
            program.map(NormRoot, total)
        })
    }),
    Operator::new("ReduceMax", 1..=2, ATTRIBUTES, |program, call| {
        reduce(program, call, largest)
    }),
    Operator::new("ReduceMean", 1..=2, ATTRIBUTES, |program, call| {
        reduce(program, call, mean)
    }),
    Operator::new("ReduceMin", 1..=2, ATTRIBUTES, |program, call| {
        reduce(program, call, smallest)
    }),
    Operator::new("ReduceProd", 1..=2, ATTRIBUTES, |program, call| {
        reduce(program, call, |program, x, axes| {
            let one = program.whole_number(1, x.dtype.lane());
            fold_in_pairs(program, x.buffer, axes, PRODUCT, one)
        })
    }),
    Operator::new("ReduceSum", 1..=2, ATTRIBUTES, |program, call| {
        reduce(program, call, sum)
    }),
    Operator::new("ReduceSumSquare", 1..=2, ATTRIBUTES, |program, call| {
        reduce(program, call, sum_of_squares)
    }),
];

/// A reduction that brings the given axes of a value's buffer down to length 1.
type Fold = fn(&mut Program, &Value, &[usize]) -> BufferId;

fn sum(program: &mut Program, x: &Value, axes: &[usize]) -> BufferId {
    if x.dtype.is_float() {
        return program.sum_axes(x.buffer, |axis| axes.contains(&axis));
    }
    let zero = program.integer(0);
    fold_in_pairs(program, x.buffer, axes, SUM, zero)
}

fn sum_of_squares(program: &mut Program, x: &Value, axes: &[usize]) -> BufferId {
    let squares = match x.dtype.lane() {
        Lane::Float => program.map(Square, x.buffer),
        Lane::Int => PRODUCT.zip(program, x.buffer, x.buffer),
    };
    sum(program, &x.with_buffer(squares), axes)
}

fn mean(program: &mut Program, x: &Value, axes: &[usize]) -> BufferId {
    let count: usize = axes.iter().map(|&axis| x.shape[x.order[axis]]).product();
    let count = program.whole_number(count as i64, x.dtype.lane());
    // An image's rows are summed first, each by the thread that has it in its cache.
    let total = match *axes {
        [down, across] if across + 1 < x.rank() => {
            let rows = sum(program, x, &[across]);
            sum(program, &x.with_buffer(rows), &[down])
        }
        _ => sum(program, x, axes),
    };
    QUOTIENT.zip(program, total, count)
}

fn largest(program: &mut Program, x: &Value, axes: &[usize]) -> BufferId {
    let [least, _] = program.limits(x.dtype);
    fold_in_pairs(program, x.buffer, axes, LARGER, least)
}

fn smallest(program: &mut Program, x: &Value, axes: &[usize]) -> BufferId {
    let [_, most] = program.limits(x.dtype);
    fold_in_pairs(program, x.buffer, axes, SMALLER, most)
}

/// Combines the two halves of each axis until one position is left. An empty axis gives `neutral`.
fn fold_in_pairs(
    program: &mut Program,
    mut x: BufferId,
    axes: &[usize],
    operation: Arithmetic,
    neutral: BufferId,
) -> BufferId {
    let mut shape = program.shape(x);
    for &axis in axes {
        let mut len = std::mem::replace(&mut shape[axis], 1);
        if len == 0 {
            x = program.expand(neutral, &shape);
        }
        let mut left_over = Vec::new();
        while len > 1 {
            if len % 2 == 1 {
                left_over.push(program.narrow(x, axis, len - 1..len));
            }
            len /= 2;
            let [low, high] = [0..len, len..2 * len].map(|half| program.narrow(x, axis, half));
            x = operation.zip(program, low, high);
        }
        for last in left_over {
            x = operation.zip(program, x, last);
        }
    }
    x
}

/// `x` with length 1 along `axes`.
fn fold_axes(program: &mut Program, x: &Value, axes: &[usize], fold: Fold) -> Value {
    let mut in_buffer: Vec<usize> = axes.iter().map(|&axis| x.buffer_axis(axis)).collect();
    in_buffer.sort_unstable();
    let folded = fold(program, x, &in_buffer);
    let folded = program.value_in(folded, x.dtype, &x.order);
    wrapped(program, folded)
}

fn pool(program: &mut Program, call: &Call, fold: Fold) -> Lowered {
    let x = call.float_input(0)?;
    ensure!(x.rank() >= 3, "it needs an image of [batch, channels, …]");
    Ok(vec![fold_axes(
        program,
        x,
        &Vec::from_iter(2..x.rank()),
        fold,
    )])
}

fn reduce(program: &mut Program, call: &Call, fold: Fold) -> Lowered {
    let x = call.input(0)?;
    let axes = reduced_axes(call, x)?;
    let kept = fold_axes(program, x, &axes, fold);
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
