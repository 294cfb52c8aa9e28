//! Transposed convolution: the convolution that would turn its result into its input, run backwards.

use super::conv::{arranged, image_and_weight, with_bias};
use super::{Call, Lowered, Operator};
use crate::error::{Result, ensure};
use crate::kernels::conv::{Convolution, Shapes};
use crate::kernels::window::Slide;
use crate::program::Program;

pub(super) const OPERATORS: &[Operator] = &[Operator::new(
    "ConvTranspose",
    2..=3,
    &[
        "auto_pad",
        "dilations",
        "group",
        "kernel_shape",
        "output_padding",
        "output_shape",
        "pads",
        "strides",
    ],
    conv_transpose,
)];

fn conv_transpose(program: &mut Program, call: &Call) -> Lowered {
    let ([x, weight], groups) = (image_and_weight(call)?, call.count("group", 1, 1)?);
    let channels = x.shape[1];
    ensure!(
        weight.shape[0] == channels && channels.is_multiple_of(groups),
        "the weight does not fit {channels} channels in {groups} group(s)"
    );
    let slides = slides(call, &x.shape[2..], &weight.shape[2..])?;
    let mut image = vec![x.shape[0]];
    image.extend(slides.iter().map(|slide| slide.input));
    image.push(weight.shape[1] * groups);
    call.checked_len(&image)?;

    let [x, filter] = arranged(program, x, weight);
    let shapes = Shapes {
        image,
        filter: program.shape(filter),
        result: program.shape(x),
    };
    let convolution = Convolution {
        shapes,
        slides,
        groups,
    };
    let result = convolution.emit_transposed(program, x, filter);
    with_bias(program, call, result)
}

/// The windows of the forward convolution, whose outputs are this op's `sizes`.
fn slides(call: &Call, sizes: &[usize], kernel: &[usize]) -> Result<Vec<Slide>> {
    let axes = sizes.len();
    let strides = call.counts("strides", axes, 1)?;
    let dilations = call.counts("dilations", axes, 1)?;
    let extra = call.counts("output_padding", axes, 0)?;
    let pads = call.counts("pads", 2 * axes, 0)?;
    let auto_pad = call.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
    let stated = call.attribute("output_shape");
    let stated = stated
        .map(|_| call.counts("output_shape", axes, 1))
        .transpose()?;
    let slide = |axis: usize| {
        let (output, kernel) = (sizes[axis], kernel[axis]);
        let (stride, dilation) = (strides[axis], dilations[axis]);
        ensure!(
            output > 0 && kernel > 0,
            "the image and the window must not be empty"
        );
        let whole = (output - 1) * stride + (kernel - 1) * dilation + 1 + extra[axis];
        let wanted = match &stated {
            Some(sizes) => Some(sizes[axis]),
            None => auto_pad.starts_with("SAME").then_some(output * stride),
        };
        let (before, after) = match wanted.map(|wanted| whole.saturating_sub(wanted)) {
            Some(cut) if auto_pad == "SAME_UPPER" => (cut / 2, cut.div_ceil(2)),
            Some(cut) => (cut.div_ceil(2), cut / 2),
            None => (pads[axis], pads[axes + axis]),
        };
        ensure!(
            before + after < whole,
            "its padding takes all {whole} positions of axis {}",
            axis + 2
        );
        Ok(Slide {
            input: wanted.unwrap_or(whole - before - after),
            output,
            kernel,
            stride,
            dilation,
            before,
            after,
        })
    };
    (0..axes).map(slide).collect()
}
