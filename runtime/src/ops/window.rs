//! The geometry of a window that slides over an image: shared by convolution and pooling.

use super::Call;
use crate::error::{Result, ensure};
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
            ensure!(
                span <= padded,
                "a window of {span} does not fit the {padded} of axis {}",
                axis + 2
            );
            let whole = (padded - span) / stride + 1;
            // A last, partial window counts only if it starts before the padding at the end.
            let partial = round_up
                && !(padded - span).is_multiple_of(stride)
                && whole * stride < before + input;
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

/// `[batch, the outputs of each slide…, channels]`.
pub(super) fn output_shape(batch: usize, slides: &[Slide], channels: usize) -> Result<Vec<usize>> {
    let shape: Vec<usize> = [batch]
        .into_iter()
        .chain(slides.iter().map(|slide| slide.output))
        .chain([channels])
        .collect();
    crate::tensor::checked_len(&shape)?;
    Ok(shape)
}

/// The input pixels under each window of one image.
pub(super) struct Windows {
    starts: Vec<usize>,
    pixels: Vec<u32>,
    /// The pixels of one input image.
    pub(super) input_pixels: usize,
}

impl Windows {
    pub(super) fn new(slides: &[Slide]) -> Result<Self> {
        let reads: Vec<usize> = slides
            .iter()
            .map(|slide| slide.output * slide.kernel.min(slide.input))
            .collect();
        crate::tensor::checked_len(&reads)
            .map_err(|error| error.within("its windows are too many"))?;
        let mut windows = Self {
            starts: vec![0, 1],
            pixels: vec![0],
            input_pixels: 1,
        };
        for slide in slides {
            let (mut starts, mut pixels) = (vec![0], Vec::new());
            for outer in 0..windows.len() {
                for output in 0..slide.output {
                    for &line in windows.get(outer) {
                        let sources = slide
                            .taps(output)
                            .filter_map(|tap| slide.source(output, tap));
                        pixels.extend(sources.map(|at| line * slide.input as u32 + at as u32));
                    }
                    starts.push(pixels.len());
                }
            }
            windows = Self {
                starts,
                pixels,
                input_pixels: windows.input_pixels * slide.input,
            };
        }
        Ok(windows)
    }

    pub(super) fn len(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline(always)]
    pub(super) fn get(&self, window: usize) -> &[u32] {
        &self.pixels[self.starts[window]..self.starts[window + 1]]
    }
}
