//! Batch normalisation: one factor and one shift for each channel.
//!
//! In inference both depend on the weights alone, so they are computed once and merged into the
//! product before them. A layer whose running statistics are frozen uses them in training too.

use super::window::channels_last;
use super::{Call, Lowered, Operator};
use crate::error::ensure;
use crate::kernels::activation::Sqrt;
use crate::kernels::arithmetic::Sub;
use crate::kernels::batch_norm::{Moments, Normalize, Rows, Sample};
use crate::kernels::elementwise::{Add, Div, Mul, Scale};
use crate::program::{BufferId, Program, Statistic};
use crate::tensor::Lane;

pub(super) const OPERATORS: &[Operator] = &[Operator::new(
    "BatchNormalization",
    5..=5,
    &["epsilon", "momentum", "training_mode"],
    batch_norm,
)];

fn batch_norm(program: &mut Program, call: &Call) -> Lowered {
    let x = call.float_input(0)?;
    ensure!(x.rank() >= 2, "it needs an input of [batch, channels, …]");
    let (channels, order) = (x.shape[1], channels_last(x.rank()));
    let per_channel = |index| {
        let value = call.float_input(index)?;
        ensure!(
            value.shape == [channels],
            "input {index} must have the shape [{channels}]"
        );
        Ok(value)
    };
    let (scale, bias) = (per_channel(1)?.buffer, per_channel(2)?.buffer);
    let averages = [per_channel(3)?, per_channel(4)?];
    let (pixels, momentum) = (program.arrange(x, &order), call.float("momentum", 0.9)?);

    let mut moments = averages.map(|average| average.buffer);
    let is_frozen = moments.iter().any(|&buffer| program.buffer(buffer).frozen);
    let uses_batch = (program.is_training && !is_frozen) || call.flag("training_mode", false)?;
    let rows = Rows {
        channels,
        real: program.real_rows(pixels),
    };
    let mut updated = Vec::new();
    if uses_batch {
        let stored = moments;
        moments = [(); 2].map(|()| program.add_buffer(Lane::Float, &[channels]));
        program.push(Moments(rows), &[pixels], &moments);
        let len = program.len(pixels);
        for ((average, variable), moment) in averages.into_iter().zip(stored).zip(moments) {
            let inputs = [moment, variable];
            let sample = program.emit(Sample { rows, len }, &inputs, Lane::Float, &[channels]);
            track(program, variable, sample, momentum);
            updated.push(average.with_buffer(blend(program, variable, moment, momentum)));
        }
    } else if program.is_training {
        // One statistic may be frozen and the other not. That one must not follow its gradient.
        for variable in moments {
            track(program, variable, variable, 1.0);
        }
    }
    let ([mean, variance], epsilon) = (moments, program.scalar(call.float("epsilon", 1e-5)?));
    let raised = program.zip(Add, variance, epsilon);
    let deviation = program.map(Sqrt, raised);
    let factor = program.zip(Div, scale, deviation);
    let scaled_mean = program.zip(Mul, mean, factor);
    let shift = program.zip(Sub, bias, scaled_mean);
    let result = if uses_batch {
        let (inputs, shape) = ([pixels, factor, shift], program.shape(pixels));
        program.emit(Normalize(rows), &inputs, Lane::Float, &shape)
    } else {
        let scaled = program.zip(Mul, pixels, factor);
        program.zip(Add, scaled, shift)
    };

    let mut outputs = vec![program.value_in(result, x.dtype, &order)];
    if call.flag("training_mode", false)? {
        outputs.extend(updated);
    }
    Ok(outputs)
}

/// Has each step move `variable` towards `sample`. A layer that is used several times moves it once
/// for each use, in order; those moves are merged into the one that has the same effect.
fn track(program: &mut Program, variable: BufferId, mut sample: BufferId, mut momentum: f32) {
    let mut known = program.statistics.iter();
    if let Some(index) = known.position(|statistic| statistic.variable == variable) {
        let earlier = program.statistics.remove(index);
        let earlier_weight = momentum * (1.0 - earlier.momentum);
        momentum *= earlier.momentum;
        if momentum != 1.0 {
            sample = blend(
                program,
                earlier.sample,
                sample,
                earlier_weight / (1.0 - momentum),
            );
        }
    }
    program.statistics.push(Statistic {
        variable,
        sample,
        momentum,
    });
}

fn blend(program: &mut Program, old: BufferId, new: BufferId, momentum: f32) -> BufferId {
    let (kept, added) = (
        program.map(Scale(momentum), old),
        program.map(Scale(1.0 - momentum), new),
    );
    program.zip(Add, kept, added)
}
