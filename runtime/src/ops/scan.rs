//! Ops that go along one axis in order: running sums, and the places of extremes.

use super::arithmetic::wrapped;
use super::call::resolve_axis;
use super::gather::gather_elements;
use super::{Call, Lowered, Operator};
use crate::error::ensure;
use crate::kernels::scan::{Lines, Rank, RunningSum, Search};
use crate::program::Program;
use crate::tensor::{DType, Lane};
use std::cmp::Ordering;

const SEARCH_ATTRIBUTES: &[&str] = &["axis", "keepdims", "select_last_index"];

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("ArgMax", 1..=1, SEARCH_ATTRIBUTES, |program, call| {
        search(program, call, Ordering::Greater)
    }),
    Operator::new("ArgMin", 1..=1, SEARCH_ATTRIBUTES, |program, call| {
        search(program, call, Ordering::Less)
    }),
    Operator::new("CumSum", 2..=2, &["exclusive", "reverse"], running_sum),
    Operator::new("TopK", 2..=2, &["axis", "largest", "sorted"], top),
];

fn running_sum(program: &mut Program, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let axis = resolve_axis(call.constant_int(1)?.unwrap_or(0), x.rank())?;
    let (shape, lane) = (program.shape(x.buffer), x.dtype.lane());
    let kernel = RunningSum {
        lines: Lines::new(&shape, x.buffer_axis(axis), lane),
        exclusive: call.flag("exclusive", false)?,
        reverse: call.flag("reverse", false)?,
    };
    let sums = x.with_buffer(program.emit(kernel, &[x.buffer], lane, &shape));
    Ok(vec![wrapped(program, sums)])
}

fn search(program: &mut Program, call: &Call, better: Ordering) -> Lowered {
    let x = call.input(0)?;
    let axis = resolve_axis(call.int("axis", 0)?, x.rank())?;
    ensure!(x.shape[axis] > 0, "axis {axis} is empty");
    let kernel = Search {
        lines: Lines::new(&x.shape, axis, x.dtype.lane()),
        better,
        takes_last: call.flag("select_last_index", false)?,
    };
    let mut shape = x.shape.clone();
    shape.splice(axis..=axis, call.flag("keepdims", true)?.then_some(1));
    let dense = program.dense(x);
    let places = program.emit(kernel, &[dense], Lane::Int, &shape);
    Ok(vec![program.value(places, DType::I64)])
}

/// The result is always sorted, which ONNX also allows where `sorted` is 0.
fn top(program: &mut Program, call: &Call) -> Lowered {
    let (x, count) = (call.input(0)?, call.constant_int(1)?.unwrap_or(0));
    let axis = resolve_axis(call.int("axis", -1)?, x.rank())?;
    let (mut shape, size) = (x.shape.clone(), x.shape[axis]);
    ensure!(
        (0..=size as i64).contains(&count),
        "it cannot take {count} of the {size} values of axis {axis}"
    );
    shape[axis] = count as usize;
    let kernel = Rank {
        lines: Lines::new(&x.shape, axis, x.dtype.lane()),
        count: count as usize,
        largest: call.flag("largest", true)?,
    };
    let dense = program.dense(x);
    let outputs = [&shape[..], &[size]].map(|shape| program.add_buffer(Lane::Int, shape));
    program.push(kernel, &[dense], &outputs);
    let places = program.value(outputs[0], DType::I64);
    Ok(vec![gather_elements(program, x, axis, &places)?, places])
}
