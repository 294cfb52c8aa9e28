//! Ops that pick elements by index.

use super::call::resolve_axis;
use super::{Call, Lowered, Operator};
use crate::cpu::walk::{Walk, strides_of};
use crate::error::{Result, ensure};
use crate::kernels::gather::{Locate, take};
use crate::program::{Program, Value};
use crate::tensor::Lane;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Gather", 2..=2, &["axis"], gather),
    Operator::new("GatherElements", 2..=2, &["axis"], |program, call| {
        let (x, indices) = (call.input(0)?, call.int_input(1)?);
        let axis = resolve_axis(call.int("axis", 0)?, x.rank())?;
        Ok(vec![gather_elements(program, x, axis, indices)?])
    }),
    Operator::new("GatherND", 2..=2, &["batch_dims"], gather_slices),
];

fn gather(program: &mut Program, call: &Call) -> Lowered {
    let (x, indices) = (call.input(0)?, call.int_input(1)?);
    let axis = resolve_axis(call.int("axis", 0)?, x.rank())?;
    call.checked_len(&[&x.shape[..axis], &indices.shape, &x.shape[axis + 1..]].concat())?;
    let (dense, indices) = (program.dense(x), program.dense(indices));
    let taken = take(program, dense, axis, indices);
    Ok(vec![program.value(taken, x.dtype)])
}

pub(super) fn gather_elements(
    program: &mut Program,
    x: &Value,
    axis: usize,
    indices: &Value,
) -> Result<Value> {
    let fits = |other| other == axis || indices.shape[other] <= x.shape[other];
    ensure!(
        indices.rank() == x.rank() && (0..x.rank()).all(fits),
        "the indices must lie within the data on every axis but {axis}"
    );
    let mut strides = x.strides();
    let indexed = vec![(x.shape[axis], std::mem::take(&mut strides[axis]))];
    let locate = Locate {
        walk: Walk::new(&indices.shape, [&strides]),
        indexed,
    };
    let dense = program.dense(indices);
    let offsets = program.emit(locate, &[dense], Lane::Int, &indices.shape);
    let flat = program.reshape(x.buffer, &[x.len()]);
    let taken = take(program, flat, 0, offsets);
    Ok(program.value(taken, x.dtype))
}

fn gather_slices(program: &mut Program, call: &Call) -> Lowered {
    let (x, indices) = (call.input(0)?, call.int_input(1)?);
    let shared = call.count("batch_dims", 0, 0)?;
    let (&depth, tuples) = indices.shape.split_last().unwrap_or((&0, &[]));
    ensure!(
        depth > 0 && shared + depth <= x.rank() && tuples.starts_with(&x.shape[..shared]),
        "the indices do not fit the data with {shared} batch axes"
    );
    let (located, inner) = x.shape.split_at(shared + depth);
    call.checked_len(&[tuples, inner].concat())?;
    let mut strides = strides_of(located);
    let indexed = located[shared..]
        .iter()
        .copied()
        .zip(strides.split_off(shared));
    strides.resize(tuples.len(), 0);
    let locate = Locate {
        walk: Walk::new(tuples, [&strides]),
        indexed: indexed.collect(),
    };
    let dense = program.dense(indices);
    let offsets = program.emit(locate, &[dense], Lane::Int, tuples);
    let slices = program.reshaped(x, &[&[located.iter().product()], inner].concat());
    let taken = take(program, slices.buffer, 0, offsets);
    Ok(vec![program.value(taken, x.dtype)])
}
