//! Sums along axes, in one fixed order.

use crate::cpu::isa::{Isa, vectorized};
use crate::error::Result;
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::Lane;

/// The logical lanes of a horizontal fold, whatever the CPU's vectors hold.
const LANES: usize = 16;

/// Folds `values` into 16 lanes with `step`, and then the lanes pairwise with `join`.
#[inline(always)]
pub(crate) fn fold_lanes(
    values: &[f32],
    start: f32,
    step: impl Fn(f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [start; LANES];
    let (whole, rest) = values.as_chunks::<LANES>();
    for chunk in whole {
        for (lane, &value) in lanes.iter_mut().zip(chunk) {
            *lane = step(*lane, value);
        }
    }
    for (lane, &value) in lanes.iter_mut().zip(rest) {
        *lane = step(*lane, value);
    }
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = join(lanes[lane], lanes[lane + width]);
        }
    }
    lanes[0]
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    fold_lanes(values, 0.0, |total, value| total + value, |a, b| a + b)
}

#[inline(always)]
pub fn sum_of_squares(values: &[f32]) -> f32 {
    fold_lanes(
        values,
        0.0,
        |total, value| total + value * value,
        |a, b| a + b,
    )
}

/// [`sum_of_squares`] for callers that are not kernels.
pub fn squared_norm(isa: Isa, values: &[f32]) -> f32 {
    vectorized!(isa, sum_of_squares(values))
}

/// [`add_into`] for callers that are not kernels.
#[inline(never)]
pub fn accumulate(totals: &mut [f32], values: &[f32]) {
    add_into(totals, values);
}

/// Sums the middle axis of `[outer, count, inner]`.
struct Sum {
    count: usize,
    inner: usize,
}

impl Sum {
    /// Adds the rows of `block`, from column `first` on, in order.
    #[inline(always)]
    fn columns(&self, block: &[f32], first: usize, totals: &mut [f32]) {
        // With few columns or few rows, the sums are held in registers. In memory, each row would
        // wait for the store of the row before.
        let (strips, _) = totals.as_chunks_mut::<32>();
        let in_strips = if self.inner <= 128 || self.count <= 64 {
            strips.len()
        } else {
            0
        };
        for (index, strip) in strips[..in_strips].iter_mut().enumerate() {
            let mut held = [0.0; 32];
            for row in block.chunks_exact(self.inner) {
                add_into(&mut held, &row[first + index * 32..][..32]);
            }
            *strip = held;
        }
        let totals = &mut totals[in_strips * 32..];
        if !totals.is_empty() {
            totals.fill(0.0);
            for row in block.chunks_exact(self.inner) {
                add_into(totals, &row[first + in_strips * 32..]);
            }
        }
    }
}

#[inline(always)]
pub(crate) fn add_into(totals: &mut [f32], values: &[f32]) {
    for (total, value) in totals.iter_mut().zip(values) {
        *total += value;
    }
}

impl Kernel for Sum {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (input, block_len) = (inputs.get::<f32>(0), self.count * self.inner);
        context.split_weighted(
            outputs.take::<f32>(),
            16,
            self.count,
            |mut start, mut chunk| {
                vectorized!(context.isa, {
                    while !chunk.is_empty() {
                        let (outer, first) = (start / self.inner, start % self.inner);
                        let block = &input[outer * block_len..][..block_len];
                        let width = chunk.len().min(self.inner - first);
                        let totals;
                        (totals, chunk) = std::mem::take(&mut chunk).split_at_mut(width);
                        if self.inner == 1 {
                            totals[0] = sum(block)
                        } else {
                            self.columns(block, first, totals)
                        }
                        start += width;
                    }
                });
            },
        );
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        Ok(vec![Some(
            program.expand(flow.gradient(), &program.shape(flow.inputs[0])),
        )])
    }
}

impl Program {
    /// Sums `x` over the axes that `summed` picks, which stay with length 1.
    pub fn sum_axes(&mut self, mut x: BufferId, summed: impl Fn(usize) -> bool) -> BufferId {
        let mut shape = self.shape(x);
        let mut end = shape.len();
        while let Some(last) = (0..end).rfind(|&axis| summed(axis)) {
            end = (0..last)
                .rfind(|&axis| !summed(axis))
                .map_or(0, |kept| kept + 1);
            let count = shape[end..=last].iter().product();
            let inner = shape[last + 1..].iter().product();
            shape[end..=last].fill(1);
            if count != 1 {
                x = self.emit(Sum { count, inner }, &[x], Lane::Float, &shape);
            }
        }
        x
    }

    /// Undoes a broadcast from `shape` by summing the repeats.
    pub(crate) fn sum_to(&mut self, x: BufferId, shape: &[usize]) -> BufferId {
        let added = self.shape(x).len() - shape.len();
        let total = self.sum_axes(x, |axis| axis < added || shape[axis - added] == 1);
        self.reshape(total, shape)
    }
}
