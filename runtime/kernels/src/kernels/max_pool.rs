//! The largest element of each window, for images that have their channels last.

use super::window::Windows;
use crate::cpu::isa::vectorized;
use crate::cpu::math;
use crate::error::Result;
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::Lane;
use std::sync::Arc;

/// How many channels are pooled together, in registers.
const STRIP: usize = 16;

/// Writes each maximum, and which pixel of its window was the first to hold it.
#[derive(Clone)]
pub struct MaxPool {
    pub windows: Arc<Windows>,
    pub channels: usize,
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

/// A [`MaxPool`] that does not note the winners, since neither gradients nor indices are wanted.
pub struct Maxima(pub MaxPool);

impl Maxima {
    #[inline(always)]
    fn strip<const N: usize>(&self, image: &[f32], pixels: &[u32], maxima: &mut [f32; N]) {
        let mut best = [f32::NEG_INFINITY; N];
        for &pixel in pixels {
            let values = &image[pixel as usize * self.0.channels..][..N];
            for lane in 0..N {
                best[lane] = math::max(best[lane], values[lane]);
            }
        }
        *maxima = best;
    }
}

impl Kernel for Maxima {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (MaxPool { windows, channels }, images) = (&self.0, inputs.get::<f32>(0));
        context.split_weighted(outputs.take::<f32>(), *channels, 4, |start, chunk| {
            vectorized!(context.isa, {
                for (number, maxima) in (start / channels..).zip(chunk.chunks_mut(*channels)) {
                    let mut image = &images[number / windows.len() * self.0.image_len()..];
                    let pixels = windows.get(number % windows.len());
                    let (strips, rest) = maxima.as_chunks_mut::<{ 2 * STRIP }>();
                    for strip in strips {
                        self.strip(image, pixels, strip);
                        image = &image[strip.len()..];
                    }
                    let (strips, rest) = rest.as_chunks_mut::<{ STRIP / 2 }>();
                    for strip in strips {
                        self.strip(image, pixels, strip);
                        image = &image[strip.len()..];
                    }
                    for (at, single) in rest.iter_mut().enumerate() {
                        self.strip(&image[at..], pixels, std::array::from_mut(single));
                    }
                }
            });
        });
        Ok(())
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

/// Writes where each maximum lies in the whole input, channels first; -1 if the window is empty.
pub struct Indices {
    pub pool: MaxPool,
    /// The image's shape, if its pixels are counted with the first axis fastest.
    pub reversed_axes: Option<Vec<usize>>,
}

impl Kernel for Indices {
    fn run(&self, _: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let MaxPool { windows, channels } = &self.pool;
        let winners = inputs.get::<f32>(0).iter().enumerate();
        for (index, (at, &winner)) in outputs.take::<i64>().iter_mut().zip(winners) {
            let (window, channel) = (at / channels, at % channels);
            let plane = window / windows.len() * channels + channel;
            let pixel = windows.get(window % windows.len()).get(winner as usize);
            *index = pixel.map_or(-1, |&pixel| {
                (plane * windows.input_pixels + self.number(pixel as usize)) as i64
            });
        }
        Ok(())
    }
}

impl Indices {
    fn number(&self, pixel: usize) -> usize {
        let Some(sizes) = &self.reversed_axes else {
            return pixel;
        };
        let digit = |(number, rest), size: &usize| (number * size + rest % size, rest / size);
        sizes.iter().rev().fold((0, pixel), digit).0
    }
}

/// Whether a max pool wrote `gradient`, and so left at least two thirds of it zero.
pub(crate) fn is_thinned_by_pool(program: &Program, gradient: BufferId) -> bool {
    let step = program.producer(gradient);
    let kernel = step.and_then(|step| step.kernel_as::<MaxPoolGradient>());
    kernel.is_some_and(|MaxPoolGradient(pool)| 3 * pool.windows.len() <= pool.windows.input_pixels)
}

struct MaxPoolGradient(MaxPool);

impl Kernel for MaxPoolGradient {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (MaxPool { windows, channels }, image_len) = (&self.0, self.0.image_len());
        let (gradients, winners) = (inputs.get::<f32>(0), inputs.get::<f32>(1));
        context.split(outputs.take::<f32>(), image_len, |start, chunk| {
            vectorized!(context.isa, {
                for (sample, image) in (start / image_len..).zip(chunk.chunks_mut(image_len)) {
                    // If each pixel is written once, it need not be cleared or read first.
                    let is_tiled = windows.read_each_pixel_once;
                    if !is_tiled {
                        image.fill(0.0);
                    }
                    for window in 0..windows.len() {
                        let at = (sample * windows.len() + window) * channels;
                        let (gradients, winners) =
                            (&gradients[at..][..*channels], &winners[at..][..*channels]);
                        for (tap, &pixel) in windows.get(window).iter().enumerate() {
                            let totals = image[pixel as usize * channels..].iter_mut();
                            for ((total, &gradient), &winner) in totals.zip(gradients).zip(winners)
                            {
                                let own = if winner == tap as i32 as f32 {
                                    gradient
                                } else {
                                    0.0
                                };
                                *total = if is_tiled { 0.0 } else { *total } + own;
                            }
                        }
                    }
                }
            });
        });
        Ok(())
    }
}
