//! The geometry of a window that slides over an image: shared by convolution and pooling.

use super::Call;
use crate::error::{Result, ensure};
use crate::kernels::window::{Slide, unchecked_reads};
use crate::program::Value;

/// The order of axes that puts the channels of `[batch, channels, …]` last.
pub(super) fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// The window along each spatial axis, from the op's attributes.
pub(super) fn slides(call: &Call, image: &[usize], kernel: &[usize]) -> Result<Vec<Slide>> {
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
        Ok(Slide {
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

/// The slides of a pooling op over the image `x`.
pub(super) fn pool_slides(call: &Call, x: &Value) -> Result<Vec<Slide>> {
    ensure!(x.rank() >= 3, "it needs an image of [batch, channels, …]");
    ensure!(
        call.attribute("kernel_shape").is_some(),
        "attribute `kernel_shape` is missing"
    );
    slides(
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
