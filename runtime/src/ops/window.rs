//! The geometry of a window that slides over an image: shared by convolution and pooling.

use super::Call;
use crate::error::{Result, ensure};
use crate::program::Value;
use std::ops::Range;

/// The order of axes that puts the channels of `[batch, channels, …]` last.
pub(super) fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// A window along one axis.
#[derive(Clone, Copy)]
pub(super) struct Slide {
    pub(super) input: usize,
    pub(super) output: usize,
    pub(super) kernel: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    pub(super) before: usize,
    pub(super) after: usize,
}

impl Slide {
    /// One for each spatial axis, from the op's attributes.
    pub(super) fn of(call: &Call, image: &[usize], kernel: &[usize]) -> Result<Vec<Self>> {
        let axes = image.len();
        let (strides, dilations) = (
            call.counts("strides", axes, 1)?,
            call.counts("dilations", axes, 1)?,
        );
        let pads = call.counts("pads", 2 * axes, 0)?;
        let auto_pad = call.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
        ensure!(
            auto_pad == "NOTSET" || pads.iter().all(|&pad| pad == 0),
            "give `pads` or `auto_pad`, not both"
        );
        let round_up = call.flag("ceil_mode", false)?;
        let slide = |axis: usize| {
            let (input, kernel, stride, dilation) =
                (image[axis], kernel[axis], strides[axis], dilations[axis]);
            ensure!(
                input > 0 && kernel > 0,
                "the image and the window must not be empty"
            );
            let span = (kernel - 1) * dilation + 1;
            let same = ((input.div_ceil(stride) - 1) * stride + span).saturating_sub(input);
            let (before, after) = match auto_pad {
                "SAME_UPPER" => (same / 2, same.div_ceil(2)),
                "SAME_LOWER" => (same.div_ceil(2), same / 2),
                _ => (pads[axis], pads[axes + axis]),
            };
            let padded = before + input + after;
            // Rounding up lets a window reach past the end by less than a stride, even the first.
            let reach = padded + if round_up { stride - 1 } else { 0 };
            ensure!(
                span <= reach,
                "a window of {span} does not fit the {padded} of axis {}",
                axis + 2
            );
            let whole = padded.checked_sub(span).map_or(0, |room| room / stride + 1);
            // A last, partial window counts only if it starts before the padding at the end.
            let partial = whole * stride + span <= reach && whole * stride < before + input;
            Ok(Self {
                input,
                output: whole + usize::from(partial),
                kernel,
                stride,
                dilation,
                before,
                after,
            })
        };
        (0..axes).map(slide).collect()
    }

    /// The same windows on an image that includes the padding.
    pub(super) fn padded(&self) -> Self {
        Self {
            input: self.before + self.input + self.after,
            before: 0,
            after: 0,
            ..*self
        }
    }

    /// The input position that `tap` of the window at `output` reads, unless it is padding.
    pub(super) fn source(&self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation)
            .checked_sub(self.before)
            .filter(|&at| at < self.input)
    }

    /// The window whose `tap` reads `input`.
    pub(super) fn reader(&self, input: usize, tap: usize) -> Option<usize> {
        let start = (input + self.before).checked_sub(tap * self.dilation)?;
        Some(start / self.stride)
            .filter(|&output| start.is_multiple_of(self.stride) && output < self.output)
    }

    /// The taps of the window at `output` that lie on the image.
    pub(super) fn taps(&self, output: usize) -> Range<usize> {
        let reach = |edge: usize| {
            edge.saturating_sub(output * self.stride)
                .div_ceil(self.dilation)
                .min(self.kernel)
        };
        reach(self.before)..reach(self.before + self.input)
    }
}

/// The slides of a pooling op over the image `x`.
pub(super) fn pool_slides(call: &Call, x: &Value) -> Result<Vec<Slide>> {
    ensure!(x.rank() >= 3, "it needs an image of [batch, channels, …]");
    ensure!(
        call.attribute("kernel_shape").is_some(),
        "attribute `kernel_shape` is missing"
    );
    Slide::of(
        call,
        &x.shape[2..],
        &call.counts("kernel_shape", x.rank() - 2, 1)?,
    )
}

/// `[batch, the outputs of each slide…, channels]`.
pub(super) fn output_shape(
    call: &Call,
    batch: usize,
    slides: &[Slide],
    channels: usize,
) -> Result<Vec<usize>> {
    let shape: Vec<usize> = [batch]
        .into_iter()
        .chain(slides.iter().map(|slide| slide.output))
        .chain([channels])
        .collect();
    call.checked_len(&shape)?;
    Ok(shape)
}

/// [`unchecked_reads`], unless they are too many.
pub(super) fn reads(call: &Call, slides: &[Slide]) -> Result<Vec<[u32; 3]>> {
    let most = slides
        .iter()
        .map(|slide| slide.output * slide.kernel.min(slide.input));
    call.checked_len(&most.collect::<Vec<_>>())
        .map_err(|error| error.within("its windows are too many"))?;
    Ok(unchecked_reads(slides))
}

/// Each window, pixel and tap at which a window meets one image, in the order of windows and taps.
pub(super) fn unchecked_reads(slides: &[Slide]) -> Vec<[u32; 3]> {
    let mut reads = vec![[0u32; 3]];
    for slide in slides {
        let sizes = [slide.output, slide.input, slide.kernel].map(|size| size as u32);
        let mut finer = Vec::new();
        for window in reads.chunk_by(|a, b| a[0] == b[0]) {
            for output in 0..slide.output {
                for outer in window {
                    finer.extend(slide.taps(output).filter_map(|tap| {
                        let inner = [output, slide.source(output, tap)?, tap];
                        // Only a pool's window can have so many taps, and it ignores them.
                        Some([0, 1, 2].map(|it| {
                            outer[it]
                                .wrapping_mul(sizes[it])
                                .wrapping_add(inner[it] as u32)
                        }))
                    }));
                }
            }
        }
        reads = finer;
    }
    reads
}

/// The input pixels under each window of one image.
pub(super) struct Windows {
    starts: Vec<usize>,
    pixels: Vec<u32>,
    /// The pixels of one input image.
    pub(super) input_pixels: usize,
}

impl Windows {
    pub(super) fn new(call: &Call, slides: &[Slide]) -> Result<Self> {
        let reads = reads(call, slides)?;
        let count: usize = slides.iter().map(|slide| slide.output).product();
        let start = |window| reads.partition_point(|read| (read[0] as usize) < window);
        Ok(Self {
            starts: (0..=count).map(start).collect(),
            pixels: reads.iter().map(|read| read[1]).collect(),
            input_pixels: slides.iter().map(|slide| slide.input).product(),
        })
    }

    pub(super) fn len(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline(always)]
    pub(super) fn get(&self, window: usize) -> &[u32] {
        &self.pixels[self.starts[window]..self.starts[window + 1]]
    }
}
