//! Ops that cut, join and repeat tensors. They keep the order in which their input lies.

use super::call::{resolve_axes, resolve_axis};
use super::{Call, Lowered, MANY, Operator};
use crate::cpu::walk::reorder;
use crate::error::{Result, ensure, invalid};
use crate::kernels::copy::Window;
use crate::kernels::elementwise::broadcast_shape;
use crate::program::Program;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Concat", 1..=MANY, &["axis"], concat),
    Operator::new("Expand", 2..=2, &[], expand),
    Operator::new("Slice", 3..=5, &[], slice),
    Operator::new("Split", 1..=2, &["axis", "num_outputs"], split),
    Operator::new("Tile", 2..=2, &[], tile),
];

/// A part that is copied by itself uses all threads, but its gradient passes over the whole input.
const MOST_SEPARATE_PARTS: usize = 4;

fn concat(program: &mut Program, call: &Call) -> Lowered {
    let (dtype, first) = (call.shared_type()?, call.input(0)?);
    let axis = call.optional_int("axis")?;
    let axis = axis.ok_or_else(|| invalid!("attribute `axis` is missing"))?;
    let axis = resolve_axis(axis, first.rank())?;
    let parts = (0..call.inputs.len()).map(|index| call.input(index));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let mut shape = first.shape.clone();
    for part in &parts[1..] {
        let agrees = |other| other == axis || part.shape[other] == shape[other];
        ensure!(
            part.rank() == shape.len() && (0..shape.len()).all(agrees),
            "its inputs may differ only along axis {axis}"
        );
        shape[axis] += part.shape[axis];
    }
    call.checked_len(&shape)?;
    let lead = parts
        .iter()
        .find(|part| !part.order.is_sorted())
        .unwrap_or(&first);
    let buffers: Vec<_> = parts
        .iter()
        .map(|part| program.arrange(part, &lead.order))
        .collect();
    let joined = program.join(&buffers, lead.buffer_axis(axis));
    Ok(vec![program.value_in(joined, dtype, &lead.order)])
}

fn expand(program: &mut Program, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let shape = broadcast_shape(&x.shape, &call.constant_shape(1)?)?;
    call.checked_len(&shape)?;
    let x = program.with_rank(x, shape.len());
    let expanded = program.expand(x.buffer, &reorder(&shape, &x.order));
    Ok(vec![program.value_in(expanded, x.dtype, &x.order)])
}

fn slice(program: &mut Program, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let starts = call.constant_ints(1)?.unwrap_or_default();
    let (ends, count) = (call.constant_ints(2)?.unwrap_or_default(), starts.len());
    let axes = call
        .constant_ints(3)?
        .unwrap_or_else(|| (0..count as i64).collect());
    let steps = call.constant_ints(4)?.unwrap_or_else(|| vec![1; count]);
    ensure!(
        [ends.len(), axes.len(), steps.len()] == [count; 3] && !steps.contains(&0),
        "it needs a start, an end and a step other than zero for each axis"
    );
    let whole = program.shape(x.buffer);
    let mut window = Window::block(&whole, &vec![0; x.rank()], &whole);
    for (index, axis) in resolve_axes(&axes, x.rank())?.into_iter().enumerate() {
        let axis = x.buffer_axis(axis);
        let (first, len) = span(whole[axis], starts[index], ends[index], steps[index]);
        window.shape[axis] = len;
        window.offset += first * window.strides[axis] as usize;
        if len > 1 {
            window.strides[axis] *= steps[index] as isize;
        }
    }
    let cut = program.extract(x.buffer, window);
    Ok(vec![program.value_in(cut, x.dtype, &x.order)])
}

/// The first position and the count of a slice of an axis of `size`.
fn span(size: usize, start: i64, end: i64, step: i64) -> (usize, usize) {
    let size = size as i64;
    let [start, end] = [start, end].map(|at| if at < 0 { at + size } else { at });
    let (first, distance) = if step > 0 {
        let first = start.clamp(0, size);
        (first, end.clamp(0, size) - first)
    } else {
        let first = start.max(0).min(size - 1);
        (first, first - end.clamp(-1, size - 1))
    };
    let len = (distance.max(0) as u64).div_ceil(step.unsigned_abs());
    (first.max(0) as usize, len as usize)
}

fn split(program: &mut Program, call: &Call) -> Lowered {
    let (x, count) = (call.input(0)?, call.output_count.max(1));
    let axis = resolve_axis(call.int("axis", 0)?, x.rank())?;
    let size = x.shape[axis];
    ensure!(
        call.count("num_outputs", count, 1)? == count,
        "attribute `num_outputs` differs from its {count} outputs"
    );
    let sizes: Vec<i64> = call.constant_ints(1)?.unwrap_or_else(|| {
        let edge = |index: usize| (index * size.div_ceil(count)).min(size) as i64;
        (0..count)
            .map(|index| edge(index + 1) - edge(index))
            .collect()
    });
    ensure!(
        sizes.len() == count
            && sizes.iter().all(|len| (0..=size as i64).contains(len))
            && sizes.iter().sum::<i64>() == size as i64,
        "the sizes {sizes:?} do not divide {size} among {count} outputs"
    );
    if count > MOST_SEPARATE_PARTS && sizes.iter().all(|&len| len == sizes[0]) {
        let parts = program.cut(x.buffer, x.buffer_axis(axis), count);
        let value = |&part| program.value_in(part, x.dtype, &x.order);
        return Ok(parts.iter().map(value).collect());
    }
    let mut end = 0;
    let parts = sizes.iter().map(|&len| {
        let start = end;
        end += len as usize;
        let part = program.narrow(x.buffer, x.buffer_axis(axis), start..end);
        program.value_in(part, x.dtype, &x.order)
    });
    Ok(parts.collect())
}

fn tile(program: &mut Program, call: &Call) -> Lowered {
    let (x, repeats) = (call.input(0)?, call.constant_shape(1)?);
    ensure!(repeats.len() == x.rank(), "it needs a count for each axis");
    let (mut tiled, mut shape) = (x.buffer, program.shape(x.buffer));
    for (axis, count) in reorder(&repeats, &x.order).into_iter().enumerate() {
        let [outer, inner] = [&shape[..axis], &shape[axis..]].map(|part| part.iter().product());
        shape[axis] *= count;
        call.checked_len(&shape)?;
        let rows = program.reshape(tiled, &[outer, 1, inner]);
        let repeated = program.expand(rows, &[outer, count, inner]);
        tiled = program.reshape(repeated, &shape);
    }
    Ok(vec![program.value_in(tiled, x.dtype, &x.order)])
}
