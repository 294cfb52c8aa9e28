//! Picks elements by index, and adds their gradients back.

use super::reduce::add_into;
use crate::cpu::walk::Walk;
use crate::error::{Result, ensure};
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::{Lane, Word};

/// `x` with the axes of `indices` in place of `axis`.
pub fn take(program: &mut Program, x: BufferId, axis: usize, indices: BufferId) -> BufferId {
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
pub struct Locate {
    /// The part of each offset that comes from the tuple's own position among the indices.
    pub walk: Walk<1>,
    /// The size and stride of the axis that each index of a tuple points into.
    pub indexed: Vec<(usize, isize)>,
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
