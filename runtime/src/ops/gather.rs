//! Ops that pick elements by index.

use super::call::resolve_axis;
use super::{Call, Lowered, Operator};
use crate::cpu::walk::{Walk, strides_of};
use crate::error::{Result, ensure};
use crate::kernels::reduce::add_into;
use crate::program::{
    Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program, Value, Word,
};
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

/// `x` with the axes of `indices` in place of `axis`.
pub(super) fn take(program: &mut Program, x: BufferId, axis: usize, indices: BufferId) -> BufferId {
    let (from, lane) = (program.shape(x), program.lane(x));
    let shape = [&from[..axis], &program.shape(indices), &from[axis + 1..]].concat();
    let kernel = Take {
        size: from[axis],
        inner: from[axis + 1..].iter().product(),
        lane,
    };
    program.emit(kernel, &[x, indices], lane, &shape)
}

fn check_index(index: i64, size: usize) -> Result<()> {
    ensure!(
        (-(size as i64)..size as i64).contains(&index),
        "index {index} lies outside an axis of {size}"
    );
    Ok(())
}

/// Where a checked index points; a negative one counts from the end.
fn position(index: i64, size: usize) -> usize {
    (if index < 0 {
        index + size as i64
    } else {
        index
    }) as usize
}

/// Turns tuples of indices into offsets.
struct Locate {
    /// What the tuple's own position adds.
    walk: Walk<1>,
    /// The size and stride of the axis that each index of a tuple points into.
    indexed: Vec<(usize, isize)>,
}

impl Kernel for Locate {
    fn run(&self, _: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (offsets, [step]) = (outputs.take::<i64>(), self.walk.steps());
        let mut indices = inputs.get::<i64>(0).iter();
        for (range, [start]) in self.walk.runs(0, offsets.len()) {
            for (along, offset) in (0..).zip(&mut offsets[range]) {
                *offset = (start + along * step) as i64;
                for (&(size, stride), &index) in self.indexed.iter().zip(&mut indices) {
                    check_index(index, size)?;
                    *offset += position(index, size) as i64 * stride as i64;
                }
            }
        }
        Ok(())
    }
}

/// Picks along the middle axis of `[outer, size, inner]`.
#[derive(Clone, Copy)]
struct Take {
    size: usize,
    inner: usize,
    lane: Lane,
}

impl Take {
    /// Where the output's slice of this number starts in the input.
    fn source(&self, slice: usize, indices: &[i64]) -> usize {
        let (outer, index) = (slice / indices.len(), indices[slice % indices.len()]);
        (outer * self.size + position(index, self.size)) * self.inner
    }

    fn copy<T: Word>(&self, context: &Context, inputs: Inputs, output: &mut [T]) {
        let (x, indices) = (inputs.get::<T>(0), inputs.get(1));
        context.split(output, self.inner, |start, chunk| {
            for (slice, target) in (start / self.inner..).zip(chunk.chunks_mut(self.inner)) {
                target.copy_from_slice(&x[self.source(slice, indices)..][..self.inner]);
            }
        });
    }
}

impl Kernel for Take {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        for &index in inputs.get(1) {
            check_index(index, self.size)?;
        }
        match self.lane {
            Lane::Float => self.copy::<f32>(context, inputs, outputs.take()),
            Lane::Int => self.copy::<i64>(context, inputs, outputs.take()),
        }
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let (inputs, shape) = (
            [flow.gradient(), flow.inputs[1]],
            program.shape(flow.inputs[0]),
        );
        Ok(vec![Some(program.emit(
            TakeGradient(*self),
            &inputs,
            Lane::Float,
            &shape,
        ))])
    }
}

struct TakeGradient(Take);

impl Kernel for TakeGradient {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (take, indices) = (self.0, inputs.get(1));
        // The forward step does not run if the loss needs only its gradient.
        for &index in indices {
            check_index(index, take.size)?;
        }
        // Each thread reads every index, and adds the slices that fall into its own part.
        context.split(outputs.take::<f32>(), take.inner, |start, totals| {
            totals.fill(0.0);
            for (slice, gradient) in inputs.get::<f32>(0).chunks(take.inner).enumerate() {
                let at = take.source(slice, indices).wrapping_sub(start);
                if at < totals.len() {
                    add_into(&mut totals[at..], gradient);
                }
            }
        });
        Ok(())
    }
}
