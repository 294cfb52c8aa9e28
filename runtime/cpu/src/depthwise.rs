//! Depthwise convolution of images that have their channels last.
//!
//! Each output is one chain of fused multiply-adds over the taps that lie on the image, in order.

use crate::finish::{Cheap, Fused, Operands, Rows};
use crate::gemm::{Product, TASK_SCRATCH_LEN};
use crate::isa::with_vectors;
use crate::threads::{Pool, Scratch, Target};
use crate::vector::{LINE_LEN, Vector};
use std::ops::Range;

/// The outputs of a row that advance together, and so share their loads. With the widest filter's
/// row they fill 16 registers, and the usual widths are multiples of it.
const PIXELS: usize = 7;
/// The floats, and the most pixels, that go through the fused steps together.
const FINISHED_LEN: usize = 2048;
const MOST_FINISHED: usize = 8 * PIXELS;
const MOST_TAP_ROWS: usize = 7;
/// An image of fewer floats stays in the L2 cache, and gains nothing from being made row by row.
const LEAST_STREAMED_LEN: usize = 80 << 10;
/// A shorter row would leave too much of its last tile empty.
const LEAST_STREAMED_WIDTH: usize = 24;
/// The most floats of the rows under one window that are worth keeping in a thread's memory.
const MOST_RING_LEN: usize = 256 << 10;
/// Below this many multiply-adds, waking another thread costs more than it saves.
const LEAST_PARALLEL_WORK: usize = 1 << 16;

/// Pairs hold the height first, and then the width.
#[derive(Clone, Copy)]
pub struct Depthwise {
    pub samples: usize,
    pub channels: usize,
    pub image: [usize; 2],
    pub result: [usize; 2],
    pub kernel: [usize; 2],
    pub strides: [usize; 2],
    /// The padding before each axis.
    pub before: [usize; 2],
}

/// Where the image comes from.
#[derive(Clone, Copy)]
pub enum Image<'a> {
    Stored(&'a [f32]),
    /// It is the output of a product, with these factors and operands. Each thread computes a row
    /// just before it needs it, so the image never leaves the cache.
    Streamed(&'a Product, [&'a [f32]; 2], &'a dyn Operands),
}

/// A product that takes each row of the result as its left operand, while that is in the cache. It
/// [reads in blocks](Product::read_in_blocks) of one such row, and its output is the only one.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    pub product: &'a Product,
    pub right: &'a [f32],
    pub operands: &'a dyn Operands,
}

impl Depthwise {
    /// Whether it pays to run `product` as a [`Projection`].
    pub fn can_project(&self, product: &Product) -> bool {
        self.is_worth_streaming(self.result, 1)
            && product.is_packed_matrix()
            && product.reads_rows_of(self.channels)
    }

    /// Whether an image of this size is better held `rows` at a time than as a whole.
    fn is_worth_streaming(&self, [height, width]: [usize; 2], rows: usize) -> bool {
        let pitch = width * self.channels;
        height * pitch >= LEAST_STREAMED_LEN
            && width >= LEAST_STREAMED_WIDTH
            && rows * pitch <= MOST_RING_LEN
    }

    /// Whether it pays to take the output of `product` as a streamed image.
    pub fn can_stream(&self, product: &Product) -> bool {
        self.is_worth_streaming(self.image, self.kernel[0])
            && product.is_packed_matrix()
            && product.writes_rows_of(self.channels)
    }

    /// Whether there are loops for these shapes.
    pub fn is_served(&self) -> bool {
        self.channels >= LINE_LEN
            && self.kernel[0] <= MOST_TAP_ROWS
            && matches!((self.kernel[1], self.strides[1]), (3 | 5 | 7, 1 | 2))
    }

    /// `filter` is `[taps…, channels]`.
    pub fn run(
        &self,
        pool: &Pool,
        image: Image,
        filter: &[f32],
        mut fused: Fused,
        projection: Option<Projection>,
        output: &mut [f32],
    ) {
        let len = |[height, width]: [usize; 2]| height * width * self.channels;
        assert!(
            self.is_served()
                && !matches!(image, Image::Stored(it) if it.len() != self.samples * len(self.image))
                && filter.len() == len(self.kernel)
                && match projection {
                    Some(it) =>
                        it.product.fits(output.len()) && len([1, self.result[1]]) <= MOST_RING_LEN,
                    None => output.len() == self.samples * len(self.result),
                },
            "the buffers must have the convolution's shapes"
        );
        let is_small =
            self.samples * len(self.result) * self.kernel[0] * self.kernel[1] < LEAST_PARALLEL_WORK;
        // With several shares each, the others can take over from a core that is slowed down.
        let shares = if is_small {
            1
        } else {
            self.samples.next_multiple_of(pool.threads())
        };
        let rows = self.samples * self.result[0];
        let job = Job {
            shapes: self,
            image,
            filter,
            bias: fused.take_bias().map(|bias| &bias[..self.channels]),
            cheap: fused.take_cheap(),
            fused,
            projection,
            target: Target(output.as_mut_ptr()),
        };
        pool.for_each_index(shares, |share, scratch| {
            let own = rows * share / shares..rows * (share + 1) / shares;
            // SAFETY: the buffers were checked, and each share has rows of its own.
            unsafe { with_vectors!(fused.isa, job.rows(own, scratch)) }
        });
    }
}

struct Job<'a> {
    shapes: &'a Depthwise,
    image: Image<'a>,
    filter: &'a [f32],
    bias: Option<&'a [f32]>,
    cheap: Option<Cheap>,
    fused: Fused<'a>,
    projection: Option<Projection<'a>>,
    target: Target,
}

/// Up to [`PIXELS`] outputs of one row, and what they read.
struct Stretch<'a> {
    channels: usize,
    /// The rows of the image under the windows.
    rows: &'a [*const f32],
    /// Where the first window starts in each. It wraps if that is in the padding.
    corner: usize,
    /// A bit for each column from the corner on that lies on the image.
    columns: u32,
    /// The filter from the first of those rows on.
    taps: *const f32,
    bias: Option<&'a [f32]>,
    cheap: Option<Cheap>,
    outputs: *mut f32,
    pixels: usize,
}

impl Job<'_> {
    /// # Safety
    ///
    /// The CPU has `V`, the buffers have their shapes, and nothing else touches these output rows.
    #[inline(always)]
    unsafe fn rows<V: Vector>(&self, rows: Range<usize>, scratch: &mut Scratch) {
        let Depthwise {
            channels,
            image: [height, width],
            result,
            kernel,
            strides,
            before,
            ..
        } = *self.shapes;
        let offsets: [u32; MOST_FINISHED] = std::array::from_fn(|pixel| (pixel * channels) as u32);
        let finished_together = (FINISHED_LEN / channels)
            .next_multiple_of(PIXELS)
            .clamp(PIXELS, MOST_FINISHED);
        let pitch = width * channels;
        // The distances from `start`, up to `span`, that lie on an axis of `len` after its padding.
        let on_image = |start: usize, span: usize, axis: usize, len: usize| {
            let reach = |edge: usize| edge.saturating_sub(start).min(span);
            reach(before[axis])..reach(before[axis] + len)
        };
        let (scratch, rest) = scratch.split_at_mut(TASK_SCRATCH_LEN);
        let (ring, projected) = rest.split_at_mut(MOST_RING_LEN);
        // The rows of a streamed image before this one have been computed, or are not needed.
        let mut streamed = 0;
        for row in rows {
            let (sample, top) = (row / result[0], row % result[0] * strides[0]);
            let taps = on_image(top, kernel[0], 0, height);
            let first_row = (sample * height + top + taps.start).wrapping_sub(before[0]);
            let needed = first_row..first_row.wrapping_add(taps.len());
            let in_ring = |y: usize| y % kernel[0] * pitch;
            if let Image::Streamed(product, factors, operands) = self.image {
                for y in streamed.max(needed.start)..needed.end {
                    let (pixels, own) =
                        (y * width..(y + 1) * width, &mut ring[in_ring(y)..][..pitch]);
                    product.write_rows(
                        (self.fused.isa, scratch),
                        (factors, operands),
                        (0, pixels),
                        own,
                    );
                    streamed = y + 1;
                }
            }
            let mut starts = [std::ptr::null(); MOST_TAP_ROWS];
            for (start, y) in starts.iter_mut().zip(needed) {
                *start = match self.image {
                    Image::Stored(image) => image[y * pitch..][..pitch].as_ptr(),
                    Image::Streamed(..) => ring[in_ring(y)..][..pitch].as_ptr(),
                };
            }
            let pixels = row * result[1]..(row + 1) * result[1];
            // Where the result would start if all of it were stored.
            let tensor = match self.projection {
                Some(_) => projected.as_mut_ptr().wrapping_sub(pixels.start * channels),
                None => self.target.0,
            };
            for x in (0..result[1]).step_by(PIXELS) {
                let (left, base) = (x * strides[1], (row * result[1] + x) * channels);
                let columns = on_image(left, (PIXELS - 1) * strides[1] + kernel[1], 1, width);
                let stretch = Stretch {
                    channels,
                    rows: &starts[..taps.len()],
                    corner: left.wrapping_sub(before[1]).wrapping_mul(channels),
                    columns: (1 << columns.end) - (1 << columns.start),
                    taps: self.filter[taps.start * kernel[1] * channels..].as_ptr(),
                    bias: self.bias,
                    cheap: self.cheap,
                    outputs: tensor.wrapping_add(base),
                    pixels: PIXELS.min(result[1] - x),
                };
                // SAFETY: the caller's contract; the stretch reads only what lies on the image.
                unsafe {
                    match (kernel[1], strides[1]) {
                        (3, 1) => stretch.convolve::<V, 3, 1>(),
                        (3, _) => stretch.convolve::<V, 3, 2>(),
                        (5, 1) => stretch.convolve::<V, 5, 1>(),
                        (5, _) => stretch.convolve::<V, 5, 2>(),
                        (_, 1) => stretch.convolve::<V, 7, 1>(),
                        _ => stretch.convolve::<V, 7, 2>(),
                    }
                    let end = x + stretch.pixels;
                    if end.is_multiple_of(finished_together) || end == result[1] {
                        let first = x - x % finished_together;
                        let base = (row * result[1] + first) * channels;
                        let rows = Rows::within(tensor, base, &offsets[..end - first], channels);
                        self.fused.apply(rows);
                    }
                }
            }
            if let Some(Projection {
                product,
                right,
                operands,
            }) = self.projection
            {
                let reading = ([&*projected, right], operands);
                // SAFETY: the output was checked, and these pixels are the caller's own.
                unsafe {
                    product.run_rows((self.fused.isa, scratch), reading, (0, pixels), self.target)
                };
            }
        }
    }
}

impl Stretch<'_> {
    #[inline(always)]
    unsafe fn convolve<V: Vector, const TAPS: usize, const STRIDE: usize>(&self) {
        // SAFETY: the contract of `Job::rows`, and each vector lies within the channels.
        unsafe {
            V::apart(
                #[inline(always)]
                || {
                    for first in (0..self.channels).step_by(V::LANES) {
                        // A last vector that would reach too far repeats some channels instead.
                        self.vector::<V, TAPS, STRIDE>(first.min(self.channels - V::LANES));
                    }
                },
            );
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn vector<V: Vector, const TAPS: usize, const STRIDE: usize>(&self, channel: usize) {
        // SAFETY: the caller's contract.
        unsafe {
            let mut sums = [V::splat(0.0); PIXELS];
            for (row, start) in self.rows.iter().enumerate() {
                let mut taps = [V::splat(0.0); TAPS];
                for tap in 0..TAPS {
                    taps[tap] =
                        V::load(self.taps.add((row * TAPS + tap) * self.channels + channel));
                }
                let start = start.wrapping_add(self.corner).wrapping_add(channel);
                // Written out, so that every index is a constant and the sums stay in registers.
                macro_rules! add_columns {
                    ($($column:literal)+) => {$(
                        if $column < (PIXELS - 1) * STRIDE + TAPS && self.columns & 1 << $column != 0 {
                            let value = V::load(start.wrapping_add(usize::wrapping_mul($column, self.channels)));
                            for pixel in 0..PIXELS {
                                let tap = usize::wrapping_sub($column, pixel * STRIDE);
                                if tap < TAPS {
                                    sums[pixel] = sums[pixel].add_product(value, taps[tap]);
                                }
                            }
                        }
                    )+};
                }
                add_columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
            }
            // Either way, this makes every zero positive.
            let bias = match self.bias {
                Some(bias) => V::load(bias.as_ptr().add(channel)).plus_zero(),
                None => V::splat(0.0),
            };
            for sum in &mut sums {
                *sum = sum.plus(bias);
            }
            if let Some(cheap) = self.cheap {
                cheap.apply(&mut sums);
            }
            for pixel in 0..PIXELS {
                if pixel < self.pixels {
                    let to = self.outputs.add(pixel * self.channels + channel);
                    sums[pixel].store(to);
                }
            }
        }
    }
}
