//! RoIAlign: pools each box of a feature map to a fixed grid, by bilinear sampling.

use super::window::channels_last;
use super::{Call, Lowered, Operator};
use crate::cpu::threads::SCRATCH_LEN;
use crate::error::ensure;
use crate::kernels::roi_align::{MAX_SAMPLES, RoiAlign};
use crate::program::Program;
use crate::tensor::{Lane, checked_len};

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
