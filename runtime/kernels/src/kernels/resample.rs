//! Resamples one axis: each new position is a weighted sum of a few old ones.

use crate::cpu::isa::vectorized;
use crate::error::Result;
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::Lane;

/// The old positions that make one new position, each with its weight.
pub type Taps = Vec<(usize, f32)>;

/// `x` with a position for each of `taps` along `axis`.
pub fn resample(program: &mut Program, x: BufferId, axis: usize, taps: Vec<Taps>) -> BufferId {
    let mut shape = program.shape(x);
    let kernel = Resample {
        axis,
        size: std::mem::replace(&mut shape[axis], taps.len()),
        inner: shape[axis + 1..].iter().product(),
        taps,
    };
    program.emit(kernel, &[x], Lane::Float, &shape)
}

/// Works along the middle axis of `[outer, size, inner]`.
struct Resample {
    axis: usize,
    size: usize,
    inner: usize,
    taps: Vec<Taps>,
}

impl Kernel for Resample {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (x, inner, len) = (inputs.get::<f32>(0), self.inner, self.taps.len());
        context.split_weighted(outputs.take::<f32>(), inner, 2, |start, chunk| {
            vectorized!(context.isa, {
                chunk.fill(0.0);
                for (slice, totals) in (start / inner..).zip(chunk.chunks_mut(inner)) {
                    for &(source, weight) in &self.taps[slice % len] {
                        let values = &x[(slice / len * self.size + source) * inner..];
                        for (total, value) in totals.iter_mut().zip(values) {
                            *total = value.mul_add(weight, *total);
                        }
                    }
                }
            });
        });
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let mut readers = vec![Taps::new(); self.size];
        for (target, taps) in self.taps.iter().enumerate() {
            for &(source, weight) in taps {
                readers[source].push((target, weight));
            }
        }
        let gradient = resample(program, flow.gradient(), self.axis, readers);
        Ok(vec![Some(gradient)])
    }
}
