//! RoIAlign and its gradient, by bilinear sampling.

mod bins;

use crate::cpu::isa::vectorized;
use crate::cpu::math;
use crate::error::Result;
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::Lane;
use bins::Bin;

/// The most samples along one side of a bin. It keeps an absurd box from taking hours.
pub const MAX_SAMPLES: usize = 1 << 16;

/// Reads the images channels last, the boxes as `(x1, y1, x2, y2)`, and each box's image.
#[derive(Clone, Copy)]
pub struct RoiAlign {
    pub batch: usize,
    pub channels: usize,
    /// Height and width, as in `bins`.
    pub size: [usize; 2],
    pub bins: [usize; 2],
    /// Samples along each side of a bin; 0 takes about one for each pixel.
    pub sampling_ratio: usize,
    pub scale: f32,
    pub aligned: bool,
    pub by_maximum: bool,
}

impl RoiAlign {
    #[inline(always)]
    fn average(&self, bin: &Bin, x: &[f32], pooled: &mut [f32]) {
        pooled.fill(0.0);
        bin.for_each_pixel(
            #[inline(always)]
            |pixel, weight| add_scaled(pooled, weight, &x[pixel * self.channels..]),
        );
        let samples = bin.samples().max(1) as f32;
        for sum in pooled {
            *sum /= samples;
        }
    }

    /// As ONNX defines it: the largest weighted neighbour, not the largest interpolated sample.
    #[inline(always)]
    fn maximum(&self, bin: &Bin, x: &[f32], pooled: &mut [f32]) {
        pooled.fill(if bin.is_on_image() {
            f32::NEG_INFINITY
        } else {
            0.0
        });
        bin.for_each_pixel(
            #[inline(always)]
            |pixel, weight| {
                for (best, value) in pooled.iter_mut().zip(&x[pixel * self.channels..]) {
                    *best = math::max(*best, weight * value);
                }
            },
        );
    }
}

#[inline(always)]
fn add_scaled(totals: &mut [f32], weight: f32, values: &[f32]) {
    for (total, value) in totals.iter_mut().zip(values) {
        *total += weight * value;
    }
}

impl Kernel for RoiAlign {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (x, boxes, images) = (
            inputs.get::<f32>(0),
            inputs.get::<f32>(1),
            inputs.get::<i64>(2),
        );
        self.check(boxes, images)?;
        context.split_weighted(outputs.take::<f32>(), self.channels, 16, |start, chunk| {
            vectorized!(context.isa, {
                for (index, pooled) in
                    (start / self.channels..).zip(chunk.chunks_mut(self.channels))
                {
                    let bin = self.bin(boxes, images, index);
                    if self.by_maximum {
                        self.maximum(&bin, x, pooled)
                    } else {
                        self.average(&bin, x, pooled)
                    }
                }
            });
        });
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let mut inputs = vec![flow.gradient(), flow.inputs[1], flow.inputs[2]];
        if self.by_maximum {
            inputs.extend([flow.inputs[0], flow.outputs[0]]);
        }
        let shape = program.shape(flow.inputs[0]);
        Ok(vec![Some(program.emit(
            RoiAlignGradient(*self),
            &inputs,
            Lane::Float,
            &shape,
        ))])
    }
}

/// Each thread owns some pixels and goes through every bin in order, so no sum depends on threads.
struct RoiAlignGradient(RoiAlign);

impl Kernel for RoiAlignGradient {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (gradients, boxes, images) = (
            inputs.get::<f32>(0),
            inputs.get::<f32>(1),
            inputs.get::<i64>(2),
        );
        let (channels, by_maximum) = (self.0.channels, self.0.by_maximum);
        let output = outputs.take::<f32>();
        let (x, maxima): (&[f32], &[f32]) = if by_maximum {
            (inputs.get(3), inputs.get(4))
        } else {
            (&[], &[])
        };
        self.0.check(boxes, images)?;
        let len = context.chunk_len(output.len(), channels, 16);
        context.pool.for_each(
            output.chunks_mut(len).enumerate(),
            |(chunk, totals), scratch| {
                let owned = chunk * len / channels..(chunk * len + totals.len()) / channels;
                totals.fill(0.0);
                vectorized!(context.isa, {
                    for (index, gradient) in gradients.chunks(channels).enumerate() {
                        let bin = self.0.bin(boxes, images, index);
                        let per_sample = 1.0 / bin.samples().max(1) as f32;
                        if by_maximum {
                            scratch[..channels].copy_from_slice(gradient);
                        }
                        bin.for_each_pixel(
                            #[inline(always)]
                            |pixel, weight| {
                                let at = owned
                                    .contains(&pixel)
                                    .then(|| (pixel - owned.start) * channels);
                                let totals =
                                    at.map_or(&mut [][..], |at| &mut totals[at..][..channels]);
                                if by_maximum {
                                    let (values, maxima) =
                                        (&x[pixel * channels..], &maxima[index * channels..]);
                                    claim(totals, weight, values, maxima, &mut scratch[..channels]);
                                } else {
                                    add_scaled(totals, weight * per_sample, gradient);
                                }
                            },
                        );
                    }
                });
            },
        );
        Ok(())
    }
}

/// Gives a pixel the `unclaimed` gradient of each channel whose maximum it made.
#[inline(always)]
fn claim(totals: &mut [f32], weight: f32, values: &[f32], maxima: &[f32], unclaimed: &mut [f32]) {
    for (channel, unclaimed) in unclaimed.iter_mut().enumerate() {
        if weight * values[channel] == maxima[channel] {
            let gradient = std::mem::take(unclaimed);
            totals
                .get_mut(channel)
                .into_iter()
                .for_each(|total| *total += weight * gradient);
        }
    }
}
