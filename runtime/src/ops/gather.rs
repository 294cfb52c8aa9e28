//! Ops that pick or replace elements by index.

use super::arithmetic::wrapped;
use super::call::resolve_axis;
use super::{Call, Lowered, Operator};
use crate::cpu::walk::{Walk, strides_of};
use crate::error::{Result, ensure};
use crate::kernels::elementwise::Div;
use crate::kernels::gather::{Locate, take};
use crate::kernels::scatter::{Merge, scatter};
use crate::program::{BufferId, Program, Value};
use crate::tensor::Lane;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Gather", 2..=2, &["axis"], gather),
    Operator::new("GatherElements", 2..=2, &["axis"], |program, call| {
        let (x, indices) = (call.input(0)?, call.int_input(1)?);
        let axis = resolve_axis(call.int("axis", 0)?, x.rank())?;
        Ok(vec![gather_elements(program, x, axis, indices)?])
    }),
    Operator::new("GatherND", 2..=2, &["batch_dims"], gather_slices),
    Operator::new(
        "ScatterElements",
        3..=3,
        &["axis", "reduction"],
        |program, call| {
            let (x, indices) = (call.input(0)?, call.int_input(1)?);
            let axis = resolve_axis(call.int("axis", 0)?, x.rank())?;
            let places = locate_elements(program, x, axis, indices)?;
            update(program, call, x, places, &[])
        },
    ),
    Operator::new("ScatterND", 3..=3, &["reduction"], |program, call| {
        let x = call.input(0)?;
        let (places, inner) = locate_slices(program, call, 0)?;
        let dense = program.reshaped(x, &x.shape);
        update(program, call, &dense, places, &inner)
    }),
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
    let offsets = locate_elements(program, x, axis, indices)?;
    let flat = program.reshape(x.buffer, &[x.len()]);
    let taken = take(program, flat, 0, offsets);
    Ok(program.value(taken, x.dtype))
}

/// The offset in the buffer of `x` of the element that each index names.
fn locate_elements(
    program: &mut Program,
    x: &Value,
    axis: usize,
    indices: &Value,
) -> Result<BufferId> {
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
    Ok(program.emit(locate, &[dense], Lane::Int, &indices.shape))
}

fn gather_slices(program: &mut Program, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let (offsets, inner) = locate_slices(program, call, call.count("batch_dims", 0, 0)?)?;
    let count = x.shape[..x.rank() - inner.len()].iter().product();
    let slices = program.reshaped(x, &[&[count], &inner[..]].concat());
    let taken = take(program, slices.buffer, 0, offsets);
    Ok(vec![program.value(taken, x.dtype)])
}

/// The number of the slice of input 0 that each tuple of input 1 names, and the shape of a slice.
/// The two inputs have `shared` axes in common.
fn locate_slices(
    program: &mut Program,
    call: &Call,
    shared: usize,
) -> Result<(BufferId, Vec<usize>)> {
    let (x, indices) = (call.input(0)?, call.int_input(1)?);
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
    Ok((offsets, inner.to_vec()))
}

/// `x` with input 2 written to the slices of the shape `inner` at `places` in its buffer.
fn update(
    program: &mut Program,
    call: &Call,
    x: &Value,
    places: BufferId,
    inner: &[usize],
) -> Lowered {
    let (updates, shape) = (call.input(2)?, [&program.shape(places), inner].concat());
    ensure!(
        updates.dtype == x.dtype && updates.shape == shape,
        "the updates must be {}{shape:?}",
        x.dtype
    );
    let reduction = call.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])?;
    let merge = match reduction {
        "none" => Merge::Replace,
        "mul" => Merge::Multiply,
        "max" => Merge::Larger,
        "min" => Merge::Smaller,
        _ => Merge::Add,
    };
    let (inner, updates) = (inner.iter().product(), program.dense(updates));
    let mut result = scatter(program, [x.buffer, places, updates], inner, merge);
    if reduction == "mean" {
        let one = program.whole_number(1, x.dtype.lane());
        let [own, added] =
            [x.buffer, updates].map(|like| program.expand(one, &program.shape(like)));
        let counts = scatter(program, [own, places, added], inner, merge);
        result = match x.dtype.lane() {
            Lane::Float => program.zip(Div, result, counts),
            Lane::Int => program.zip_integers(i64::div_euclid, result, counts),
        };
    }
    let result = x.with_buffer(result);
    Ok(vec![wrapped(program, result)])
}
