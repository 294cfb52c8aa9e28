//! Winograd's F(4×4, 3×3) convolution, which takes a quarter of the multiplications.
//!
//! A tile of 6×6 pixels and each 3×3 filter are transformed to 36 points. Each point is summed over
//! the channels as one chain of fused multiply-adds, and the sums are transformed to 4×4 results.
//! Lanes hold channels or features, and threads take tiles or features, so neither changes a bit.

mod products;
mod transforms;

use crate::finish::{Fused, Rows};
use crate::isa::{Isa, with_vectors};
use crate::threads::{Pool, SCRATCH_LEN, Scratch, Target};
use crate::vector::{LINE_LEN, Vector};
use products::{AtPoint, LEAST_ROWS};
use std::ops::Range;
use transforms::along_both_axes;

/// The side of a tile's results, and of its pixels.
const SIDE: usize = 4;
const SPAN: usize = SIDE + 2;
const POINTS: usize = SPAN * SPAN;
/// The features that lie side by side in the transformed filter.
const PANEL: usize = 16;
/// The features whose sums are finished together.
const GROUP: usize = 64;
const MOST_CHANNELS: usize = 1024;
/// The tiles that are transformed together. Each weight that is loaded serves all of them.
const MOST_TILES: usize = 25;
const _: () = assert!(
    POINTS * (MOST_TILES * (MOST_CHANNELS + LINE_LEN + GROUP) + 2 * LINE_LEN) <= SCRATCH_LEN
);

static PADDING: [f32; MOST_CHANNELS] = [0.0; MOST_CHANNELS];

/// A 3×3 convolution with a stride of 1, channels last. Pairs hold the height first.
#[derive(Clone, Copy)]
pub struct Winograd {
    pub samples: usize,
    pub channels: usize,
    pub features: usize,
    pub image: [usize; 2],
    pub result: [usize; 2],
    /// The padding before each axis.
    pub before: [usize; 2],
}

impl Winograd {
    /// Whether it is faster than the direct sums. The answer decides the bits, so it depends on the
    /// shapes of one sample alone.
    pub fn pays(&self) -> bool {
        /// The transformed filter is four times as large. One that outgrows the caches takes
        /// longer to read than a few tiles take to multiply.
        const SMALL_FILTER: usize = 128 * 128;
        let (tiles, pixels) = (self.tiles_per_sample(), self.result[0] * self.result[1]);
        let least_tiles = if self.channels * self.features <= SMALL_FILTER {
            4
        } else {
            9
        };
        self.is_served() && tiles >= least_tiles && 2 * POINTS * tiles <= 9 * pixels
    }

    fn is_served(&self) -> bool {
        let sizes = [self.channels, self.features];
        sizes
            .iter()
            .all(|&size| size > 0 && size.is_multiple_of(PANEL))
            && self.channels <= MOST_CHANNELS
    }

    fn tiles_per_sample(&self) -> usize {
        self.result[0].div_ceil(SIDE) * self.result[1].div_ceil(SIDE)
    }

    pub fn transformed_len(&self) -> usize {
        POINTS * self.channels * self.features
    }

    /// Turns `[3, 3, channels, features]` into `[groups, points, panels, channels, PANEL]`, which is
    /// the order in which [`run`](Self::run) reads it.
    pub fn transform_filter(&self, isa: Isa, pool: &Pool, filter: &[f32], output: &mut [f32]) {
        assert!(
            self.is_served()
                && filter.len() == 9 * self.channels * self.features
                && output.len() == self.transformed_len(),
            "the buffers must have the filter's shapes"
        );
        let groups = output.chunks_mut(POINTS * self.channels * GROUP);
        pool.for_each(groups.enumerate(), |(index, group), _| {
            // SAFETY: the buffers were checked.
            unsafe { with_vectors!(isa, self.transform_group(&filter[index * GROUP..], group)) }
        });
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn transform_group<V: Vector>(&self, filter: &[f32], group: &mut [f32]) {
        let (tap_len, point_len) = (self.channels * self.features, group.len() / POINTS);
        for line in 0..point_len / PANEL {
            let (panel, channel) = (line / self.channels, line % self.channels);
            for lane in (0..PANEL).step_by(V::LANES) {
                // SAFETY: the caller's contract.
                unsafe {
                    let from =
                        (filter.as_ptr()).add(channel * self.features + panel * PANEL + lane);
                    let to = group.as_mut_ptr().add(line * PANEL + lane);
                    along_both_axes!(
                        transforms::of_filter, 3 => 6,
                        |row, column| V::load(from.add((row * 3 + column) * tap_len)),
                        |point| point.store(to.add((row * SPAN + column) * point_len))
                    );
                }
            }
        }
    }

    /// Convolves `image` with a filter that [`transform_filter`](Self::transform_filter) wrote.
    pub fn run(&self, pool: &Pool, [image, filter]: [&[f32]; 2], fused: Fused, output: &mut [f32]) {
        let pixels = |[height, width]: [usize; 2]| self.samples * height * width;
        assert!(
            self.is_served()
                && image.len() == pixels(self.image) * self.channels
                && filter.len() == self.transformed_len()
                && output.len() == pixels(self.result) * self.features,
            "the buffers must have the convolution's shapes"
        );
        let (tiles, groups) = (
            self.samples * self.tiles_per_sample(),
            self.features.div_ceil(GROUP),
        );
        let (threads, least) = (pool.threads(), tiles.div_ceil(MOST_TILES).max(1));
        // Threads that share a block each transform its tiles, so that is the second choice.
        let shares = (threads / least).clamp(1, groups);
        let blocks = least.next_multiple_of(threads / shares).min(tiles);
        let job = Job {
            shapes: self,
            image,
            filter,
            fused,
            target: Target(output.as_mut_ptr()),
        };
        let part =
            |len: usize, index: usize, count: usize| len * index / count..len * (index + 1) / count;
        pool.for_each_index(blocks * shares, |task, scratch| {
            let (tiles, groups) = (
                part(tiles, task / shares, blocks),
                part(groups, task % shares, shares),
            );
            // SAFETY: the buffers were checked, and each task has tiles or features of its own.
            unsafe { with_vectors!(fused.isa, job.block(tiles, groups, scratch)) }
        });
    }
}

struct Job<'a> {
    shapes: &'a Winograd,
    image: &'a [f32],
    filter: &'a [f32],
    fused: Fused<'a>,
    target: Target,
}

impl Job<'_> {
    /// # Safety
    ///
    /// The CPU has `V`, the buffers have their shapes, there are at most [`MOST_TILES`] tiles, and
    /// nothing else touches their results in these groups of features.
    #[inline(always)]
    unsafe fn block<V: Vector>(
        &self,
        tiles: Range<usize>,
        groups: Range<usize>,
        scratch: &mut Scratch,
    ) {
        let Winograd {
            channels, features, ..
        } = *self.shapes;
        // The extra lines keep rows and points from sharing the same few sets of the cache.
        let (rows, tile_pitch) = (
            tiles.len().next_multiple_of(LEAST_ROWS).min(MOST_TILES),
            channels + LINE_LEN,
        );
        let (point_len, sums_len) = ((rows * tile_pitch) | LINE_LEN, (rows * GROUP) | LINE_LEN);
        let (points, sums) =
            scratch[..POINTS * (point_len + sums_len)].split_at_mut(POINTS * point_len);
        let (points, sums) = (points.as_mut_ptr(), sums.as_mut_ptr());
        // SAFETY: the caller's contract, and the scratch holds `rows` rows at each point.
        unsafe {
            for (row, tile) in tiles.clone().enumerate() {
                V::apart(
                    #[inline(always)]
                    || self.transform_tile::<V>(tile, points.add(row * tile_pitch), point_len),
                );
            }
            for first in groups.map(|group| group * GROUP) {
                let width = GROUP.min(features - first);
                for point in 0..POINTS {
                    let product = AtPoint {
                        tiles: points.add(point * point_len),
                        tile_pitch,
                        weights: (self.filter.as_ptr())
                            .add((first * POINTS + point * width) * channels),
                        sums: sums.add(point * sums_len),
                        sum_pitch: GROUP,
                        rows: tiles.len(),
                        channels,
                        features: width,
                    };
                    V::apart(
                        #[inline(always)]
                        || product.multiply::<V>(),
                    );
                }
                for (row, tile) in tiles.clone().enumerate() {
                    V::apart(
                        #[inline(always)]
                        || {
                            self.write_tile::<V>(
                                tile,
                                first..first + width,
                                sums.add(row * GROUP),
                                sums_len,
                            )
                        },
                    );
                }
            }
        }
    }

    /// A tile's sample, and the row and the column of its first result.
    #[inline(always)]
    fn locate(&self, tile: usize) -> [usize; 3] {
        let [down, across] = self.shapes.result.map(|side| side.div_ceil(SIDE));
        [
            tile / across / down,
            tile / across % down * SIDE,
            tile % across * SIDE,
        ]
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn transform_tile<V: Vector>(&self, tile: usize, points: *mut f32, point_len: usize) {
        let Winograd {
            channels,
            image: [height, width],
            before,
            ..
        } = *self.shapes;
        let [sample, top, left] = self.locate(tile);
        let mut pixels = [[PADDING.as_ptr(); SPAN]; SPAN];
        for row in 0..SPAN {
            for column in 0..SPAN {
                let (y, x) = (
                    (top + row).wrapping_sub(before[0]),
                    (left + column).wrapping_sub(before[1]),
                );
                if y < height && x < width {
                    let at = ((sample * height + y) * width + x) * channels;
                    pixels[row][column] = self.image.as_ptr().wrapping_add(at);
                }
            }
        }
        for channel in (0..channels).step_by(V::LANES) {
            // SAFETY: the caller's contract; each pixel has all channels, as the padding has.
            unsafe {
                along_both_axes!(
                    transforms::of_image, 6 => 6,
                    |row, column| V::load(pixels[row][column].add(channel)),
                    |point| point.store(points.add((row * SPAN + column) * point_len + channel))
                );
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn write_tile<V: Vector>(
        &self,
        tile: usize,
        features: Range<usize>,
        sums: *const f32,
        sums_len: usize,
    ) {
        let ([height, width], [sample, top, left]) = (self.shapes.result, self.locate(tile));
        // Results beyond the image's edge go here.
        let mut unused = [0.0; GROUP];
        let mut results = [[unused.as_mut_ptr(); SIDE]; SIDE];
        let (mut offsets, mut count) = ([0; SIDE * SIDE], 0);
        for row in 0..SIDE.min(height - top) {
            for column in 0..SIDE.min(width - left) {
                let at =
                    ((sample * height + top + row) * width + left + column) * self.shapes.features;
                results[row][column] = self.target.0.wrapping_add(at + features.start);
                offsets[count] = at as u32;
                count += 1;
            }
        }
        // SAFETY: the caller's contract.
        unsafe {
            for feature in (0..features.len()).step_by(V::LANES) {
                along_both_axes!(
                    transforms::to_result, 6 => 4,
                    |row, column| V::load(sums.add((row * SPAN + column) * sums_len + feature)),
                    |result| result.plus_zero().store(results[row][column].add(feature))
                );
            }
            let rows = Rows::within(
                self.target.0,
                features.start,
                &offsets[..count],
                features.len(),
            );
            self.fused.apply(rows);
        }
    }
}
