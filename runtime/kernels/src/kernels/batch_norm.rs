//! The loops of a batch norm that normalises by its micro-batch. Channels are the last axis.

use super::elementwise::Mul;
use crate::cpu::isa::vectorized;
use crate::error::Result;
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program, RealRows};
use crate::tensor::Lane;

/// How many channels are summed together.
const STRIP: usize = 32;

/// How a batch norm's input divides into channels, and into real rows and padding.
#[derive(Clone, Copy)]
pub struct Rows {
    pub channels: usize,
    pub real: RealRows,
}

impl Rows {
    /// How many of the `len` elements the moments are taken over. A micro-batch with no real row
    /// uses its padding, so that what it computes stays finite.
    fn measured_len(self, context: &Context, len: usize) -> usize {
        match self.real.len(context, len) {
            0 => len,
            real => real,
        }
    }
}

/// Writes `x × factor + shift` for the measured rows, and repeats those in the padding.
///
/// The moments say nothing of the padding. Normalised by them, it could grow with each layer until
/// it overflows, and its zero gradient times an infinity is NaN.
pub struct Normalize(pub Rows);

impl Kernel for Normalize {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (channels, pixels) = (self.0.channels, inputs.get::<f32>(0));
        let [factor, shift] = [1, 2].map(|index| &inputs.get::<f32>(index)[..channels]);
        let measured_len = self.0.measured_len(context, pixels.len());
        let (measured, padding) = outputs.take::<f32>().split_at_mut(measured_len);
        context.split(measured, channels, |start, chunk| {
            vectorized!(context.isa, {
                let rows = chunk.chunks_exact_mut(channels);
                for (y, x) in rows.zip(pixels[start..].chunks_exact(channels)) {
                    for at in 0..channels {
                        y[at] = x[at] * factor[at] + shift[at];
                    }
                }
            });
        });
        for part in padding.chunks_mut(measured_len.max(1)) {
            part.copy_from_slice(&measured[..part.len()]);
        }
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let (gradient, per_channel) = (flow.gradient(), [self.0.channels]);
        let of_shift = program.sum_to(gradient, &per_channel);
        let of_pixels = program.zip(Mul, gradient, flow.inputs[1]);
        let weighted = program.zip(Mul, gradient, flow.inputs[0]);
        let of_factor = program.sum_to(weighted, &per_channel);
        Ok(vec![Some(of_pixels), Some(of_factor), Some(of_shift)])
    }

    fn varies(&self) -> bool {
        self.0.real.varies()
    }
}

/// Writes what a running statistic moves towards: the micro-batch's moment, or its own value if
/// the micro-batch has fewer than two values in a channel, which have no variance.
pub struct Sample {
    pub rows: Rows,
    /// The elements of the batch norm's input.
    pub len: usize,
}

impl Kernel for Sample {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let is_too_few = self.rows.real.len(context, self.len) <= self.rows.channels;
        let source = inputs.get::<f32>(usize::from(is_too_few));
        outputs.take::<f32>().copy_from_slice(source);
        Ok(())
    }

    fn varies(&self) -> bool {
        self.rows.real.varies()
    }
}

/// Writes each channel's mean and variance over the real rows of a micro-batch.
#[derive(Clone, Copy)]
pub struct Moments(pub Rows);

impl Moments {
    /// Writes the moments of the channels from `first` on. The sums are `f64`, so a single pass is
    /// accurate enough.
    #[inline(always)]
    fn strip(self, pixels: &[f32], first: usize, means: &mut [f32], variances: &mut [f32]) {
        let (mut sums, mut squares) = ([0f64; STRIP], [0f64; STRIP]);
        for pixel in pixels.chunks_exact(self.0.channels) {
            let totals = sums.iter_mut().zip(&mut squares);
            for ((sum, square), &x) in totals.zip(&pixel[first..]) {
                *sum += f64::from(x);
                *square += f64::from(x) * f64::from(x);
            }
        }
        let count = (pixels.len() / self.0.channels).max(1) as f64;
        for (lane, (mean, variance)) in means.iter_mut().zip(variances).enumerate() {
            let average = sums[lane] / count;
            let spread = (squares[lane] / count - average * average) as f32;
            (*mean, *variance) = (average as f32, if spread < 0.0 { 0.0 } else { spread });
        }
    }
}

impl Kernel for Moments {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let pixels = inputs.get::<f32>(0);
        let pixels = &pixels[..self.0.measured_len(context, pixels.len())];
        let [means, variances] = [(); 2].map(|()| outputs.take::<f32>().chunks_mut(STRIP));
        context.pool.for_each(
            means.zip(variances).enumerate(),
            |(index, (means, variances)), _| {
                vectorized!(
                    context.isa,
                    self.strip(pixels, index * STRIP, means, variances)
                );
            },
        );
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let zero = program.scalar(0.0);
        let zeros = program.expand(zero, &[self.0.channels]);
        let [of_mean, of_variance] = [0, 1].map(|index| flow.gradients[index].unwrap_or(zeros));
        let inputs = [flow.inputs[0], flow.outputs[0], of_mean, of_variance];
        let shape = program.shape(flow.inputs[0]);
        Ok(vec![Some(program.emit(
            MomentsGradient(self.0),
            &inputs,
            Lane::Float,
            &shape,
        ))])
    }

    fn varies(&self) -> bool {
        self.0.real.varies()
    }
}

struct MomentsGradient(Rows);

impl Kernel for MomentsGradient {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (channels, pixels) = (self.0.channels, inputs.get::<f32>(0));
        let [mean, of_mean, of_variance] =
            [1, 2, 3].map(|index| &inputs.get::<f32>(index)[..channels]);
        let real_len = self.0.measured_len(context, pixels.len()) / channels * channels;
        let (real, padding) = outputs.take::<f32>().split_at_mut(real_len);
        padding.fill(0.0);
        let per_row = 1.0 / (real_len / channels) as f32;
        context.split(real, channels, |start, chunk| {
            vectorized!(context.isa, {
                let rows = chunk.chunks_exact_mut(channels);
                for (gradient, x) in rows.zip(pixels[start..].chunks_exact(channels)) {
                    for at in 0..channels {
                        let distance = 2.0 * (x[at] - mean[at]);
                        gradient[at] = distance.mul_add(of_variance[at], of_mean[at]) * per_row;
                    }
                }
            });
        });
        Ok(())
    }
}
