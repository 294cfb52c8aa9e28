//! The sums over the channels, at one point of every tile of a block.

use super::PANEL;
use crate::vector::{LINE_LEN, Vector, prefetch};

const MOST_ROWS: usize = 6;
/// A strip always takes this many rows, so a block's memory must have room for them.
pub(super) const LEAST_ROWS: usize = 4;
const UNROLL: usize = 4;

/// `sums = tiles × weights`, with a row for each tile.
#[derive(Clone, Copy)]
pub(super) struct AtPoint {
    pub(super) tiles: *const f32,
    pub(super) tile_pitch: usize,
    /// `[panels, channels, PANEL]`, followed by what the next product reads.
    pub(super) weights: *const f32,
    pub(super) sums: *mut f32,
    pub(super) sum_pitch: usize,
    pub(super) rows: usize,
    pub(super) channels: usize,
    pub(super) features: usize,
}

impl AtPoint {
    /// # Safety
    ///
    /// The CPU has `V`, the channels and features are whole panels, and the matrices have at
    /// least [`LEAST_ROWS`] rows.
    #[inline(always)]
    pub(super) unsafe fn multiply<V: Vector>(&self) {
        let mut done = 0;
        while done < self.features {
            // SAFETY: the caller's contract.
            done += unsafe {
                match (self.features - done) / V::LANES {
                    // With 8 lanes there are only 16 registers.
                    4.. if V::LANES != 8 => self.columns::<V, 4>(done),
                    1 if V::LANES == PANEL => self.columns::<V, 1>(done),
                    _ => self.columns::<V, 2>(done),
                }
            };
        }
    }

    /// Computes `VECTORS` vectors of every row from `column` on, and returns their width.
    #[inline(always)]
    unsafe fn columns<V: Vector, const VECTORS: usize>(&self, column: usize) -> usize {
        let (strips, width) = (self.rows.div_ceil(MOST_ROWS), VECTORS * V::LANES);
        let (height, taller) = (self.rows / strips, self.rows % strips);
        let weights = self.weights.wrapping_add(column * self.channels);
        let mut row = 0;
        for index in 0..strips {
            let rows = height + usize::from(index < taller);
            let strip = Self {
                tiles: self.tiles.wrapping_add(row * self.tile_pitch),
                weights,
                sums: self.sums.wrapping_add(row * self.sum_pitch + column),
                ..*self
            };
            // Each strip prefetches a part of the weights that follow.
            let len = width * self.channels;
            let ahead = weights.wrapping_add(len + index.min(UNROLL - 1) * len / UNROLL);
            // SAFETY: the caller's contract. Only a lone strip has fewer than `LEAST_ROWS` rows,
            // or the last of two, and the block has a spare row for that.
            unsafe {
                match rows {
                    6 => strip.tile::<V, 6, VECTORS>(ahead),
                    5 => strip.tile::<V, 5, VECTORS>(ahead),
                    _ => strip.tile::<V, LEAST_ROWS, VECTORS>(ahead),
                }
            }
            row += rows;
        }
        width
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize>(self, ahead: *const f32) {
        // SAFETY: the caller's contract.
        unsafe {
            let width = VECTORS * V::LANES;
            let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
            for turn in 0..self.channels / UNROLL {
                for line in 0..width / LINE_LEN {
                    prefetch(ahead.wrapping_add(turn * width + line * LINE_LEN));
                }
                for step in 0..UNROLL {
                    let channel = turn * UNROLL + step;
                    let mut weights = [V::splat(0.0); VECTORS];
                    for vector in 0..VECTORS {
                        let (panel, lane) = (vector * V::LANES / PANEL, vector * V::LANES % PANEL);
                        let at = (panel * self.channels + channel) * PANEL + lane;
                        weights[vector] = V::load(self.weights.add(at));
                    }
                    for row in 0..ROWS {
                        let value = V::splat(*self.tiles.add(row * self.tile_pitch + channel));
                        for vector in 0..VECTORS {
                            sums[row][vector] =
                                sums[row][vector].add_product(value, weights[vector]);
                        }
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector]
                        .store(self.sums.add(row * self.sum_pitch + vector * V::LANES));
                }
            }
        }
    }
}
