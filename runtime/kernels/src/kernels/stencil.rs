//! Windows that keep the channels apart: depthwise convolution and average pooling, channels last.
//!
//! Each is a list of terms `result[output] += image[pixel] × filter[tap]`. Grouped by output, by
//! pixel or by tap, that list gives the result and both gradients, so one kernel serves all three.

use super::depthwise::{DepthwiseConv, loops_for};
use super::window::Slide;
use crate::cpu::isa::vectorized;
use crate::error::Result;
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::Lane;

/// The output, the pixel and the tap of a term.
pub type Term = [u32; 3];

/// One of the three tensors.
#[derive(Clone, Copy)]
struct Operand {
    /// Its place in a [`Term`].
    role: usize,
    /// The elements for one sample, or 0 for the filter, which all samples share.
    sample_len: usize,
}

/// Computes the first of `operands` from the other two.
pub struct Stencil {
    operands: [Operand; 3],
    samples: usize,
    channels: usize,
    /// Ordered by their position in the first operand.
    terms: Vec<Term>,
    /// Where each position's terms start.
    starts: Vec<usize>,
}

impl Stencil {
    /// `convolution` has the slides that the terms come from, if each tap has weights of its own.
    pub fn emit(
        program: &mut Program,
        terms: Vec<Term>,
        convolution: Option<&[Slide]>,
        inputs: [BufferId; 2],
        shape: &[usize],
    ) -> BufferId {
        let shapes = [shape, &program.shape(inputs[0]), &[0, 0]];
        let operands = [0, 1, 2].map(|role| Operand {
            role,
            sample_len: shapes[role][1..].iter().product(),
        });
        let (samples, channels) = (shape[0], shape[shape.len() - 1]);
        let kernel = Self::new(operands, samples, channels, terms, operands[0].sample_len);
        let Some(loops) = convolution.and_then(|slides| loops_for(slides, shape)) else {
            return program.emit(kernel, &inputs, Lane::Float, shape);
        };
        let faster = DepthwiseConv::new(loops, kernel);
        program.emit(faster, &inputs, Lane::Float, shape)
    }

    /// `len` counts the first operand's elements for one sample, or all if it is the filter.
    fn new(
        operands: [Operand; 3],
        samples: usize,
        channels: usize,
        mut terms: Vec<Term>,
        len: usize,
    ) -> Self {
        let role = operands[0].role;
        terms.sort_by_key(|term| term[role]);
        let starts = (0..=len / channels.max(1))
            .map(|position| terms.partition_point(|term| (term[role] as usize) < position))
            .collect();
        Self {
            operands,
            samples,
            channels,
            terms,
            starts,
        }
    }

    /// Adds the terms of one sample to `N` channels from `first` on.
    #[inline(always)]
    fn strip<const N: usize>(
        &self,
        terms: &[Term],
        [a, b]: [&[f32]; 2],
        first: usize,
        totals: &mut [f32],
    ) {
        let [_, left, right] = self.operands;
        let mut sums = [0.0; N];
        for term in terms {
            let a = &a[term[left.role] as usize * self.channels + first..][..N];
            let b = &b[term[right.role] as usize * self.channels + first..][..N];
            for lane in 0..N {
                sums[lane] = a[lane].mul_add(b[lane], sums[lane]);
            }
        }
        for (total, sum) in totals[first..][..N].iter_mut().zip(sums) {
            *total += sum;
        }
    }

    /// Writes all channels of the output's position of this number.
    #[inline(always)]
    fn position(&self, number: usize, inputs: [&[f32]; 2], totals: &mut [f32]) {
        let ([own, left, right], positions) = (self.operands, self.starts.len() - 1);
        let (sample, position) = (number / positions, number % positions);
        let terms = &self.terms[self.starts[position]..self.starts[position + 1]];
        totals.fill(0.0);
        for sample in if own.sample_len == 0 {
            0..self.samples
        } else {
            sample..sample + 1
        } {
            let inputs = [
                &inputs[0][sample * left.sample_len..],
                &inputs[1][sample * right.sample_len..],
            ];
            let mut first = 0;
            while first < self.channels {
                first += match self.channels - first {
                    64.. => {
                        self.strip::<64>(terms, inputs, first, totals);
                        64
                    }
                    16.. => {
                        self.strip::<16>(terms, inputs, first, totals);
                        16
                    }
                    4.. => {
                        self.strip::<4>(terms, inputs, first, totals);
                        4
                    }
                    _ => {
                        self.strip::<1>(terms, inputs, first, totals);
                        1
                    }
                };
            }
        }
    }
}

impl Kernel for Stencil {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (inputs, output) = (
            [0, 1].map(|index| inputs.get::<f32>(index)),
            outputs.take::<f32>(),
        );
        let weight = self.samples * self.terms.len() / (output.len() / self.channels);
        context.split_weighted(output, self.channels, weight, |start, chunk| {
            vectorized!(context.isa, {
                for (number, totals) in
                    (start / self.channels..).zip(chunk.chunks_mut(self.channels))
                {
                    self.position(number, inputs, totals);
                }
            });
        });
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let [result, image, filter] = self.operands;
        let sides = [
            ([image, result, filter], image.sample_len),
            ([filter, result, image], program.len(flow.inputs[1])),
        ];
        let gradients = sides
            .into_iter()
            .enumerate()
            .map(|(side, (operands, len))| {
                let kernel = Self::new(
                    operands,
                    self.samples,
                    self.channels,
                    self.terms.clone(),
                    len,
                );
                let (inputs, shape) = (
                    [flow.gradient(), flow.inputs[1 - side]],
                    program.shape(flow.inputs[side]),
                );
                Some(program.emit(kernel, &inputs, Lane::Float, &shape))
            });
        Ok(gradients.collect())
    }
}
