//! Average pooling and depthwise convolution, whose windows keep the channels apart.

use super::window::{channels_last, output_shape, pool_slides, reads};
use super::{Call, Lowered, Operator};
use crate::error::Result;
use crate::kernels::elementwise::Div;
use crate::kernels::stencil::Stencil;
use crate::kernels::window::Slide;
use crate::program::{BufferId, Program};
use crate::tensor::Tensor;
use ndarray::Array1;

pub(super) const OPERATORS: &[Operator] = &[Operator::new(
    "AveragePool",
    1..=1,
    &[
        "auto_pad",
        "ceil_mode",
        "count_include_pad",
        "dilations",
        "kernel_shape",
        "pads",
        "strides",
    ],
    average_pool,
)];

fn average_pool(program: &mut Program, call: &Call) -> Lowered {
    let x = call.float_input(0)?;
    let (slides, order) = (pool_slides(call, x)?, channels_last(x.rank()));
    let shape = output_shape(call, x.shape[0], &slides, x.shape[1])?;
    let (image, one) = (program.arrange(x, &order), program.scalar(1.0));
    let ones = program.expand(one, &[x.shape[1]]);
    let terms = reads(call, &slides)?
        .into_iter()
        .map(|[output, pixel, _]| [output, pixel, 0]);
    let sums = Stencil::emit(program, terms.collect(), None, [image, ones], &shape);

    let counts_padding = call.flag("count_include_pad", false)?;
    let sizes = slides.iter().fold(vec![1.0], |outer: Vec<f32>, slide| {
        let count = |at| match (counts_padding, slide.dilation) {
            (false, _) => slide.taps(at).len(),
            (true, 1) => slide.padded().taps(at).len(),
            // ONNX's tests count what a last window reaches past the padding, and PyTorch does not.
            // PyTorch has no dilated windows here, so those follow ONNX and the others follow
            // PyTorch.
            (true, _) => slide.kernel,
        };
        let along = |size| (0..slide.output).map(move |at| size * count(at) as f32);
        outer.into_iter().flat_map(along).collect()
    });
    let sizes = program.constant(Tensor::from(Array1::from(sizes)));
    let sizes = program.reshape(sizes, &[&shape[1..shape.len() - 1], &[1]].concat());
    let means = program.zip(Div, sums, sizes);
    Ok(vec![program.value_in(means, x.dtype, &order)])
}

/// Convolves each channel of `image` with its own features of `filter`, `[taps…, 1, features]`.
pub(super) fn depthwise(
    program: &mut Program,
    call: &Call,
    slides: &[Slide],
    [mut image, filter]: [BufferId; 2],
    shape: &[usize],
) -> Result<BufferId> {
    let (mut widened, features) = (program.shape(image), shape[shape.len() - 1]);
    let channels = std::mem::replace(&mut widened[shape.len() - 1], features);
    if features != channels {
        call.checked_len(&widened)?;
        let column = program.reshape(image, &[program.len(image), 1]);
        let repeated = program.expand(column, &[program.len(image), features / channels]);
        image = program.reshape(repeated, &widened);
    }
    Ok(Stencil::emit(
        program,
        reads(call, slides)?,
        Some(slides),
        [image, filter],
        shape,
    ))
}
