//! RoIAlign: pools each box of a feature map to a fixed grid, by bilinear sampling.

use super::window::channels_last;
use super::{Call, Lowered, Operator};
use crate::error::{Result, ensure};
use crate::kernels::isa::vectorized;
use crate::kernels::math;
use crate::kernels::threads::SCRATCH_LEN;
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::{Lane, checked_len};
use std::ops::Range;

pub(super) const OPERATORS: &[Operator] = &[Operator::new(
    "RoiAlign",
    3..=3,
    &[
        "coordinate_transformation_mode",
        "mode",
        "output_height",
        "output_width",
        "sampling_ratio",
        "spatial_scale",
    ],
    roi_align,
)];

/// The most samples along one side of a bin. It keeps an absurd box from taking hours.
const MAX_SAMPLES: usize = 1 << 16;

fn roi_align(program: &mut Program, call: &Call) -> Lowered {
    let (x, boxes, images) = (
        call.float_input(0)?,
        call.float_input(1)?,
        call.int_input(2)?,
    );
    ensure!(
        x.rank() == 4 && !x.shape[2..].contains(&0),
        "it needs images of [batch, channels, height, width]"
    );
    ensure!(
        images.rank() == 1 && boxes.shape == [images.len(), 4],
        "it needs boxes of [count, 4] and batch indices of [count]"
    );
    let kernel = RoiAlign {
        batch: x.shape[0],
        channels: x.shape[1],
        size: [x.shape[2], x.shape[3]],
        bins: [
            call.count("output_height", 1, 1)?,
            call.count("output_width", 1, 1)?,
        ],
        sampling_ratio: call.count("sampling_ratio", 0, 0)?,
        scale: call.float("spatial_scale", 1.0)?,
        aligned: call.choice(
            "coordinate_transformation_mode",
            &["half_pixel", "output_half_pixel"],
        )? == "half_pixel",
        by_maximum: call.choice("mode", &["avg", "max"])? == "max",
    };
    ensure!(
        kernel.scale > 0.0 && kernel.scale.is_finite(),
        "attribute `spatial_scale` must be above zero"
    );
    ensure!(
        kernel.sampling_ratio <= MAX_SAMPLES,
        "attribute `sampling_ratio` must be at most {MAX_SAMPLES}"
    );
    ensure!(
        !kernel.by_maximum || kernel.channels <= SCRATCH_LEN,
        "max mode takes at most {SCRATCH_LEN} channels"
    );
    let shape = [
        images.len(),
        kernel.bins[0],
        kernel.bins[1],
        kernel.channels,
    ];
    checked_len(&shape)?;
    let inputs = [
        program.arrange(x, &channels_last(4)),
        program.dense(boxes),
        images.buffer,
    ];
    let pooled = program.emit(kernel, &inputs, Lane::Float, &shape);
    Ok(vec![program.value_in(pooled, x.dtype, &channels_last(4))])
}

/// Reads the images channels last, the boxes as `(x1, y1, x2, y2)`, and each box's image.
#[derive(Clone, Copy)]
struct RoiAlign {
    batch: usize,
    channels: usize,
    /// Height and width, as in `bins`.
    size: [usize; 2],
    bins: [usize; 2],
    /// Samples along each side of a bin; 0 takes about one for each pixel.
    sampling_ratio: usize,
    scale: f32,
    aligned: bool,
    by_maximum: bool,
}

/// The samples of one bin along one axis.
struct Side {
    start: f32,
    length: f32,
    count: usize,
    pixels: usize,
    /// The samples that lie on the image; the others count as zero.
    inside: Range<usize>,
}

impl Side {
    #[inline(always)]
    fn position(&self, sample: usize) -> f32 {
        self.start + (sample as f32 + 0.5) * self.length / self.count as f32
    }

    /// The two pixels around a sample, with their weights.
    #[inline(always)]
    fn neighbours(&self, sample: usize) -> [(usize, f32); 2] {
        let position = self.position(sample).clamp(0.0, (self.pixels - 1) as f32);
        let low = (position as usize).min(self.pixels - 1);
        let past = position - low as f32;
        [(low, 1.0 - past), ((low + 1).min(self.pixels - 1), past)]
    }
}

struct Bin {
    rows: Side,
    columns: Side,
    /// The first pixel of its image, counted over the whole batch.
    origin: usize,
}

impl Bin {
    /// Visits the four pixels around each sample with their weights, always in the same order.
    #[inline(always)]
    fn for_each_pixel(&self, mut visit: impl FnMut(usize, f32)) {
        for row in self.rows.inside.clone() {
            let rows = self.rows.neighbours(row);
            for column in self.columns.inside.clone() {
                let columns = self.columns.neighbours(column);
                for (y, row_weight) in rows {
                    for (x, column_weight) in columns {
                        visit(
                            self.origin + y * self.columns.pixels + x,
                            row_weight * column_weight,
                        );
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn samples(&self) -> usize {
        self.rows.count * self.columns.count
    }
}

impl RoiAlign {
    /// Where a box starts along `axis`, the length of its bins, and the samples in each.
    #[inline(always)]
    fn span(&self, corners: &[f32], axis: usize) -> (f32, f32, usize) {
        let shift = if self.aligned { 0.5 } else { 0.0 };
        let [start, end] =
            [corners[1 - axis], corners[3 - axis]].map(|edge| edge * self.scale - shift);
        let whole = if self.aligned {
            end - start
        } else {
            (end - start).max(1.0)
        };
        let length = whole / self.bins[axis] as f32;
        (
            start,
            length,
            if self.sampling_ratio > 0 {
                self.sampling_ratio
            } else {
                length.ceil() as usize
            },
        )
    }

    fn check(&self, boxes: &[f32], images: &[i64]) -> Result<()> {
        for (index, (corners, &image)) in boxes.chunks(4).zip(images).enumerate() {
            let (spans, batch) = ([0, 1].map(|axis| self.span(corners, axis)), self.batch);
            ensure!(
                (0..batch as i64).contains(&image),
                "box {index} has batch index {image}, but there are {batch} images"
            );
            let finite = corners.iter().all(|edge| edge.is_finite())
                && spans.iter().all(|span| span.1.is_finite());
            ensure!(finite, "box {index} is not finite: {corners:?}");
            ensure!(
                spans.iter().all(|span| span.2 <= MAX_SAMPLES),
                "box {index} needs over {MAX_SAMPLES} samples along a bin: {corners:?}; set `sampling_ratio`"
            );
        }
        Ok(())
    }

    /// Bin number `index` of the output, counted over all boxes.
    #[inline(always)]
    fn bin(&self, boxes: &[f32], images: &[i64], index: usize) -> Bin {
        let (roi, cell) = (
            index / (self.bins[0] * self.bins[1]),
            index % (self.bins[0] * self.bins[1]),
        );
        let side = |axis: usize, bin: usize| {
            let (start, length, count) = self.span(&boxes[4 * roi..], axis);
            let pixels = self.size[axis];
            let mut side = Side {
                start: start + bin as f32 * length,
                length,
                count,
                pixels,
                inside: 0..0,
            };
            let is_inside =
                |&sample: &usize| (-1.0..=pixels as f32).contains(&side.position(sample));
            let first = (0..count).find(is_inside).unwrap_or(count);
            side.inside = first
                ..(first..count)
                    .rfind(is_inside)
                    .map_or(first, |last| last + 1);
            side
        };
        let origin = images[roi] as usize * self.size[0] * self.size[1];
        Bin {
            rows: side(0, cell / self.bins[1]),
            columns: side(1, cell % self.bins[1]),
            origin,
        }
    }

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
        let inside = bin.rows.inside.len() * bin.columns.inside.len();
        pooled.fill(if inside > 0 && inside == bin.samples() {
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
        let (
            RoiAlign {
                channels,
                by_maximum,
                ..
            },
            output,
        ) = (self.0, outputs.take::<f32>());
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
                        let share = 1.0 / bin.samples().max(1) as f32;
                        if by_maximum {
                            scratch.0[..channels].copy_from_slice(gradient);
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
                                    claim(
                                        totals,
                                        weight,
                                        values,
                                        maxima,
                                        &mut scratch.0[..channels],
                                    );
                                } else {
                                    add_scaled(totals, weight * share, gradient);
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
