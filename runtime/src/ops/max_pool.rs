//! Max pooling, channels last.

use super::window::{Slide, Windows, channels_last, output_shape};
use super::{Call, Lowered, Operator};
use crate::error::{Result, ensure};
use crate::kernels::elementwise::{Map, Relu};
use crate::kernels::isa::vectorized;
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::Lane;
use std::sync::Arc;

pub(super) const OPERATORS: &[Operator] = &[Operator::new(
    "MaxPool",
    1..=1,
    // `storage_order` concerns only the output of indices, which is refused.
    &[
        "auto_pad",
        "ceil_mode",
        "dilations",
        "kernel_shape",
        "pads",
        "storage_order",
        "strides",
    ],
    max_pool,
)];

/// Channels that advance together, in registers.
const STRIP: usize = 16;

fn max_pool(program: &mut Program, call: &Call) -> Lowered {
    let x = call.float_input(0)?;
    ensure!(x.rank() >= 3, "it needs an image of [batch, channels, …]");
    ensure!(
        call.attribute("kernel_shape").is_some(),
        "attribute `kernel_shape` is missing"
    );
    let slides = Slide::of(
        call,
        &x.shape[2..],
        &call.counts("kernel_shape", x.rank() - 2, 1)?,
    )?;
    let (order, shape) = (
        channels_last(x.rank()),
        output_shape(x.shape[0], &slides, x.shape[1])?,
    );
    let pool = MaxPool {
        windows: Arc::new(Windows::new(&slides)?),
        channels: x.shape[1],
    };

    // A ReLU gives the same values and gradients after the pool, on far fewer elements.
    let relu = program
        .producer(x.buffer)
        .filter(|step| step.kernel_as::<Map<Relu>>().is_some());
    let before_relu = relu.map(|step| step.inputs[0]);
    let image = program.arrange(&x.with_buffer(before_relu.unwrap_or(x.buffer)), &order);
    let [mut pooled, winners] = [(); 2].map(|()| program.add_buffer(Lane::Float, &shape));
    program.push(pool, &[image], &[pooled, winners]);
    if before_relu.is_some() {
        pooled = program.map(Relu, pooled);
    }
    Ok(vec![program.value_in(pooled, x.dtype, &order)])
}

/// Writes each maximum, and which pixel of its window was the first to hold it.
#[derive(Clone)]
struct MaxPool {
    windows: Arc<Windows>,
    channels: usize,
}

impl MaxPool {
    fn image_len(&self) -> usize {
        self.windows.input_pixels * self.channels
    }

    /// Pools `N` channels of one window, from the start of each slice.
    #[inline(always)]
    fn strip<const N: usize>(
        &self,
        image: &[f32],
        pixels: &[u32],
        maxima: &mut [f32],
        winners: &mut [f32],
    ) {
        let (mut best, mut winner) = ([f32::NEG_INFINITY; N], [0.0; N]);
        for (tap, &pixel) in pixels.iter().enumerate() {
            let values = &image[pixel as usize * self.channels..][..N];
            for lane in 0..N {
                let wins = (values[lane] > best[lane]) | values[lane].is_nan();
                best[lane] = if wins { values[lane] } else { best[lane] };
                winner[lane] = if wins {
                    tap as i32 as f32
                } else {
                    winner[lane]
                };
            }
        }
        maxima[..N].copy_from_slice(&best);
        winners[..N].copy_from_slice(&winner);
    }
}

impl Kernel for MaxPool {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (images, channels) = (inputs.get::<f32>(0), self.channels);
        let (maxima, winners) = (outputs.take::<f32>(), outputs.take::<f32>());
        let len = context.chunk_len(maxima.len(), channels, 4);
        let chunks = maxima
            .chunks_mut(len)
            .zip(winners.chunks_mut(len))
            .enumerate();
        context
            .pool
            .for_each(chunks, |(index, (maxima, winners)), _| {
                let first = index * len / channels;
                let (mut sample, mut window) =
                    (first / self.windows.len(), first % self.windows.len());
                vectorized!(context.isa, {
                    for (maxima, winners) in maxima
                        .chunks_mut(channels)
                        .zip(winners.chunks_mut(channels))
                    {
                        let (image, pixels) = (
                            &images[sample * self.image_len()..],
                            self.windows.get(window),
                        );
                        let in_strips = channels - channels % STRIP;
                        for at in (0..in_strips).step_by(STRIP) {
                            self.strip::<STRIP>(
                                &image[at..],
                                pixels,
                                &mut maxima[at..],
                                &mut winners[at..],
                            );
                        }
                        for at in in_strips..channels {
                            self.strip::<1>(
                                &image[at..],
                                pixels,
                                &mut maxima[at..],
                                &mut winners[at..],
                            );
                        }
                        window += 1;
                        if window == self.windows.len() {
                            (sample, window) = (sample + 1, 0);
                        }
                    }
                });
            });
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let (kernel, shape) = (MaxPoolGradient(self.clone()), program.shape(flow.inputs[0]));
        Ok(vec![Some(program.emit(
            kernel,
            &[flow.gradient(), flow.outputs[1]],
            Lane::Float,
            &shape,
        ))])
    }
}

struct MaxPoolGradient(MaxPool);

impl Kernel for MaxPoolGradient {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (MaxPool { windows, channels }, image_len) = (&self.0, self.0.image_len());
        let (gradients, winners) = (inputs.get::<f32>(0), inputs.get::<f32>(1));
        context.split(outputs.take::<f32>(), image_len, |start, chunk| {
            vectorized!(context.isa, {
                for (sample, image) in (start / image_len..).zip(chunk.chunks_mut(image_len)) {
                    image.fill(0.0);
                    for window in 0..windows.len() {
                        let at = (sample * windows.len() + window) * channels;
                        let (gradients, winners) =
                            (&gradients[at..][..*channels], &winners[at..][..*channels]);
                        for (tap, &pixel) in windows.get(window).iter().enumerate() {
                            let totals = image[pixel as usize * channels..].iter_mut();
                            for ((total, &gradient), &winner) in totals.zip(gradients).zip(winners)
                            {
                                *total += if winner == tap as i32 as f32 {
                                    gradient
                                } else {
                                    0.0
                                };
                            }
                        }
                    }
                }
            });
        });
        Ok(())
    }
}
