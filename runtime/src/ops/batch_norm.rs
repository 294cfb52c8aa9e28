//! Batch normalisation: one factor and one shift for each channel.
//!
//! In inference both depend on the weights alone, so they are computed once and merged into the
//! product before them.

use super::activation::Sqrt;
use super::arithmetic::Sub;
use super::window::channels_last;
use super::{Call, Lowered, Operator};
use crate::error::{Result, ensure};
use crate::kernels::elementwise::{Add, Div, Mul, Scale};
use crate::kernels::isa::vectorized;
use crate::program::{
    Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program, RealRows, Statistic,
};
use crate::tensor::Lane;

pub(super) const OPERATORS: &[Operator] = &[Operator::new(
    "BatchNormalization",
    5..=5,
    &["epsilon", "momentum", "training_mode"],
    batch_norm,
)];

/// Channels whose sums advance together.
const STRIP: usize = 32;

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
    let mut updated = Vec::new();
    if program.is_training || call.flag("training_mode", false)? {
        moments = [(); 2].map(|()| program.add_buffer(Lane::Float, &[channels]));
        let rows = program.real_rows(pixels);
        program.push(Moments { channels, rows }, &[pixels], &moments);
        for (average, sample) in averages.into_iter().zip(moments) {
            let variable = average.buffer;
            track(program, variable, sample, momentum);
            updated.push(average.with_buffer(blend(program, variable, sample, momentum)));
        }
    }
    let ([mean, variance], epsilon) = (moments, program.scalar(call.float("epsilon", 1e-5)?));
    let raised = program.zip(Add, variance, epsilon);
    let deviation = program.map(Sqrt, raised);
    let factor = program.zip(Div, scale, deviation);
    let scaled_mean = program.zip(Mul, mean, factor);
    let shift = program.zip(Sub, bias, scaled_mean);
    let scaled = program.zip(Mul, pixels, factor);
    let result = program.zip(Add, scaled, shift);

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

/// Writes each channel's mean and variance over the real rows of a micro-batch.
#[derive(Clone, Copy)]
struct Moments {
    channels: usize,
    rows: RealRows,
}

impl Moments {
    /// The moments of the channels from `first` on. In `f64`, one pass loses nothing that matters.
    #[inline(always)]
    fn strip(self, pixels: &[f32], first: usize, means: &mut [f32], variances: &mut [f32]) {
        let (mut sums, mut squares) = ([0f64; STRIP], [0f64; STRIP]);
        for pixel in pixels.chunks_exact(self.channels) {
            let totals = sums.iter_mut().zip(&mut squares);
            for ((sum, square), &x) in totals.zip(&pixel[first..]) {
                *sum += f64::from(x);
                *square += f64::from(x) * f64::from(x);
            }
        }
        let count = (pixels.len() / self.channels).max(1) as f64;
        for (lane, (mean, variance)) in means.iter_mut().zip(variances).enumerate() {
            let average = sums[lane] / count;
            let spread = (squares[lane] / count - average * average) as f32;
            (*mean, *variance) = (average as f32, if spread < 0.0 { 0.0 } else { spread });
        }
    }
}

impl Kernel for Moments {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let pixels = inputs.get::<f32>(0);
        let pixels = &pixels[..self.rows.len(context, pixels.len())];
        let [means, variances] = [(); 2].map(|()| outputs.take::<f32>().chunks_mut(STRIP));
        context.pool.for_each(
            means.zip(variances).enumerate(),
            |(index, (means, variances)), _| {
                vectorized!(
                    context.isa,
                    self.strip(pixels, index * STRIP, means, variances)
                );
            },
        );
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let zero = program.scalar(0.0);
        let zeros = program.expand(zero, &[self.channels]);
        let [of_mean, of_variance] = [0, 1].map(|index| flow.gradients[index].unwrap_or(zeros));
        let inputs = [flow.inputs[0], flow.outputs[0], of_mean, of_variance];
        let shape = program.shape(flow.inputs[0]);
        Ok(vec![Some(program.emit(
            MomentsGradient(*self),
            &inputs,
            Lane::Float,
            &shape,
        ))])
    }

    fn varies(&self) -> bool {
        self.rows.varies()
    }
}

struct MomentsGradient(Moments);

impl Kernel for MomentsGradient {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (channels, pixels) = (self.0.channels, inputs.get::<f32>(0));
        let [mean, of_mean, of_variance] =
            [1, 2, 3].map(|index| &inputs.get::<f32>(index)[..channels]);
        let real_len = self.0.rows.len(context, pixels.len()) / channels * channels;
        let (real, padding) = outputs.take::<f32>().split_at_mut(real_len);
        padding.fill(0.0);
        let share = 1.0 / (real_len / channels) as f32;
        context.split(real, channels, |start, chunk| {
            vectorized!(context.isa, {
                let rows = chunk.chunks_exact_mut(channels);
                for (gradient, x) in rows.zip(pixels[start..].chunks_exact(channels)) {
                    for at in 0..channels {
                        let distance = 2.0 * (x[at] - mean[at]);
                        gradient[at] = distance.mul_add(of_variance[at], of_mean[at]) * share;
                    }
                }
            });
        });
        Ok(())
    }
}
