//! Convolution: checks the shapes, and chooses between the kernels.

use super::stencil::depthwise;
use super::window::{channels_last, output_shape, slides};
use super::{Call, Lowered, Operator};
use crate::error::{Result, ensure};
use crate::kernels::conv::{Convolution, Shapes};
use crate::kernels::copy::Window;
use crate::kernels::elementwise::Add;
use crate::kernels::window::Slide;
use crate::program::{BufferId, Program, Value};

pub(super) const OPERATORS: &[Operator] = &[Operator::new(
    "Conv",
    2..=3,
    &[
        "auto_pad",
        "dilations",
        "group",
        "kernel_shape",
        "pads",
        "strides",
    ],
    conv,
)];

/// With fewer channels than this, the products for the edges of an image are too small to be
/// efficient, and it is faster to write the padding out.
const LEAST_CHANNELS_WITHOUT_PADDING: usize = 16;

fn conv(program: &mut Program, call: &Call) -> Lowered {
    let ([x, weight], groups) = (image_and_weight(call)?, call.count("group", 1, 1)?);
    let (channels, features, kernel) = (x.shape[1], weight.shape[0], &weight.shape[2..]);
    ensure!(
        weight.shape[1] * groups == channels && features.is_multiple_of(groups),
        "the weight does not fit {channels} channels in {groups} group(s)"
    );
    let mut slides = slides(call, &x.shape[2..], kernel)?;
    let shape = output_shape(call, x.shape[0], &slides, features)?;

    let [mut image, filter] = arranged(program, x, weight);
    let result = if groups > 1 && groups == channels {
        depthwise(program, call, &slides, [image, filter], &shape)?
    } else {
        if channels / groups < LEAST_CHANNELS_WITHOUT_PADDING {
            image = pad(program, call, image, &mut slides)?;
        }
        let shapes = Shapes {
            image: program.shape(image),
            filter: program.shape(filter),
            result: shape,
        };
        let convolution = Convolution {
            shapes,
            slides,
            groups,
        };
        convolution.emit(program, image, filter)
    };
    with_bias(program, call, result)
}

pub(super) fn image_and_weight<'a>(call: &'a Call) -> Result<[&'a Value; 2]> {
    call.float_type()?;
    let (x, weight) = (call.input(0)?, call.input(1)?);
    ensure!(
        x.rank() >= 3 && weight.rank() == x.rank(),
        "the image and the weight need the same rank, at least 3"
    );
    let kernel = &weight.shape[2..];
    let declared = call.attribute("kernel_shape").is_none()
        || call.counts("kernel_shape", kernel.len(), 1)? == kernel;
    ensure!(
        declared,
        "attribute `kernel_shape` differs from the weight's {kernel:?}"
    );
    Ok([x, weight])
}

/// The image and the weight, in the orders that the kernels read.
pub(super) fn arranged(program: &mut Program, x: &Value, weight: &Value) -> [BufferId; 2] {
    [
        program.arrange(x, &channels_last(x.rank())),
        program.arrange(weight, &Vec::from_iter((2..x.rank()).chain([1, 0]))),
    ]
}

/// The op's output, from a result that has its channels last.
pub(super) fn with_bias(program: &mut Program, call: &Call, mut result: BufferId) -> Lowered {
    let (dtype, shape) = (call.float_type()?, program.shape(result));
    let (rank, features) = (shape.len(), shape[shape.len() - 1]);
    if let Some(bias) = call.optional(2) {
        ensure!(
            bias.shape == [features],
            "the bias must have the shape [{features}]"
        );
        result = program.zip(Add, result, bias.buffer);
    }
    Ok(vec![program.value_in(result, dtype, &channels_last(rank))])
}

/// Surrounds the image with real zeros, and changes `slides` to have no padding of their own.
fn pad(
    program: &mut Program,
    call: &Call,
    image: BufferId,
    slides: &mut [Slide],
) -> Result<BufferId> {
    let shape = program.shape(image);
    let (mut padded, mut corner) = (shape.clone(), vec![0; shape.len()]);
    for (axis, slide) in slides.iter_mut().enumerate() {
        corner[axis + 1] = slide.before;
        *slide = slide.padded();
        padded[axis + 1] = slide.input;
    }
    call.checked_len(&padded)?;
    Ok(if padded == shape {
        image
    } else {
        program.embed(image, Window::block(&padded, &corner, &shape), &padded)
    })
}
