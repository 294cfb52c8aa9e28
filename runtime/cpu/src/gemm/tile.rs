//! The micro-kernel.

use super::left::Left;
use super::task::Panels;
use crate::finish::Cheap;
use crate::vector::{LINE_LEN, Vector, prefetch, prefetch_all};
use std::ops::Range;

/// Rows of a tile. With two or four vectors across, its sums fill most of the registers.
pub(super) const TILE_ROWS: usize = 6;
/// The terms in each iteration of the inner loop. Unrolling saves the loop's own instructions,
/// which matter when two threads run on one core.
pub(super) const UNROLL: usize = 4;

/// Some rows of the right operand, in panels.
pub(super) struct Block<'a> {
    pub(super) panels: Panels<'a>,
    /// The left operand's offset for each of those rows.
    pub(super) depth: &'a [u32],
    pub(super) columns: Range<usize>,
    pub(super) is_first: bool,
    pub(super) is_last: bool,
    pub(super) epilogue: Epilogue,
    /// Where the first panel of the next block starts, if that is packed already.
    pub(super) next: Option<*const f32>,
}

/// What is done to finished sums before they are stored: a bias, a residual, and an activation.
#[derive(Clone, Copy, Default)]
pub(super) struct Epilogue {
    /// From the block's first column on.
    pub(super) row: Option<*const f32>,
    /// The same, for a tensor that is laid out like the output.
    pub(super) whole: Option<*const f32>,
    pub(super) cheap: Option<Cheap>,
}

impl Epilogue {
    pub(super) fn len(self) -> usize {
        usize::from(self.row.is_some())
            + usize::from(self.whole.is_some())
            + usize::from(self.cheap.is_some())
    }
}

/// One tile's place.
pub(super) struct Tile<'a, const ROWS: usize> {
    pub(super) a: [*const f32; ROWS],
    /// The sums of each row lie at `target` plus its offset.
    pub(super) target: *mut f32,
    pub(super) offsets: &'a [usize; ROWS],
    /// The panel, and its first column in the block.
    pub(super) b: *const f32,
    pub(super) column: usize,
    /// A row of the left operand and some lines of the right one, to prefetch.
    pub(super) upcoming: [*const f32; 2],
}

impl<const ROWS: usize> Tile<'_, ROWS> {
    /// The micro-kernel. It picks its sums up where the last block left them, so each output is one
    /// unbroken chain of fused multiply-adds, whatever the blocking and the vector width.
    ///
    /// # Safety
    ///
    /// The CPU has `V`, each of `a` plus a depth offset lies in the left operand, `b` has `WIDTH`
    /// floats for each offset, and each row of the target has `width`, which `VECTORS` just hold.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    pub(super) unsafe fn run<V: Vector, const WIDTH: usize, const VECTORS: usize>(
        &self,
        block: &Block,
        left: &Left,
        width: usize,
    ) {
        let (a, epilogue) = (self.a, block.epilogue);
        // SAFETY: the caller's contract.
        unsafe {
            let c = |row: usize| self.target.add(self.offsets[row]);
            let is_ragged = width != VECTORS * V::LANES;
            let b = std::slice::from_raw_parts(self.b, left.depth.len() * WIDTH);
            for row in 0..ROWS {
                prefetch(c(row));
            }
            let residual = epilogue.whole.map(|whole| whole.add(self.column));
            if let Some(residual) = residual {
                for row in 0..ROWS {
                    prefetch_all(residual.add(self.offsets[row]), WIDTH);
                }
            }
            let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
            if !block.is_first {
                if is_ragged {
                    sums = load_ragged(self.target, self.offsets, width);
                } else {
                    for row in 0..ROWS {
                        for vector in 0..VECTORS {
                            sums[row][vector] = V::load(c(row).add(vector * V::LANES));
                        }
                    }
                }
            }
            let (offsets, last_offsets) = left.depth.as_chunks::<UNROLL>();
            let (lines, last_lines) = b.as_chunks::<WIDTH>().0.as_chunks::<UNROLL>();
            if let Some(&first) = left.depth.first().filter(|_| left.is_contiguous) {
                // Contiguous offsets can be counted, which saves loading one for each term.
                for (turn, lines) in lines.iter().enumerate() {
                    prefetch(self.upcoming[0].wrapping_add(first as usize + turn * UNROLL));
                    prefetch(self.upcoming[1].wrapping_add(turn * LINE_LEN));
                    for step in 0..UNROLL {
                        let offset = first as usize + turn * UNROLL + step;
                        add_term(&mut sums, a, offset, &lines[step]);
                    }
                }
            } else {
                for (turn, (offsets, lines)) in offsets.iter().zip(lines).enumerate() {
                    prefetch(self.upcoming[1].wrapping_add(turn * LINE_LEN));
                    for step in 0..UNROLL {
                        add_term(&mut sums, a, offsets[step] as usize, &lines[step]);
                    }
                }
            }
            for (&offset, line) in last_offsets.iter().zip(last_lines) {
                add_term(&mut sums, a, offset as usize, line);
            }
            macro_rules! add_to_each {
                (|$row:ident, $at:ident| $addend:expr) => {
                    for $row in 0..ROWS {
                        for vector in 0..VECTORS {
                            let $at = vector * V::LANES;
                            sums[$row][vector] = sums[$row][vector].plus($addend);
                        }
                    }
                };
            }
            // Adding a positive zero makes every zero positive, whether the sum or the bias gets it first.
            match epilogue.row {
                Some(bias) => {
                    add_to_each!(|row, at| V::load(bias.add(self.column + at)).plus_zero())
                }
                None => add_to_each!(|row, _at| V::splat(0.0)),
            }
            if let Some(residual) = residual {
                add_to_each!(|row, at| V::load(residual.add(self.offsets[row] + at)));
            }
            if let Some(cheap) = epilogue.cheap {
                cheap.apply(sums.as_flattened_mut());
            }
            if is_ragged {
                return store_ragged(sums, self.target, self.offsets, width);
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector].store(c(row).add(vector * V::LANES));
                }
            }
        }
    }
}

/// The sums of a tile that ends inside a vector, without touching what follows.
///
/// # Safety
///
/// `width` floats can be read at `target` plus each offset, and `VECTORS` vectors hold them.
#[inline(always)]
unsafe fn load_ragged<V: Vector, const ROWS: usize, const VECTORS: usize>(
    target: *const f32,
    offsets: &[usize; ROWS],
    width: usize,
) -> [[V; VECTORS]; ROWS] {
    // SAFETY: the caller's contract.
    unsafe {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        for (row, &offset) in sums.iter_mut().zip(offsets) {
            (row.as_mut_ptr().cast::<f32>()).copy_from_nonoverlapping(target.add(offset), width);
        }
        sums
    }
}

/// The reverse of [`load_ragged`].
#[inline(always)]
unsafe fn store_ragged<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: [[V; VECTORS]; ROWS],
    target: *mut f32,
    offsets: &[usize; ROWS],
    width: usize,
) {
    // SAFETY: the caller's contract.
    unsafe {
        let mut copy = [[V::splat(0.0); VECTORS]; ROWS];
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector].store((&raw mut copy[row][vector]).cast());
            }
        }
        for (row, &offset) in copy.iter().zip(offsets) {
            (target.add(offset)).copy_from_nonoverlapping(row.as_ptr().cast(), width);
        }
    }
}

/// # Safety
///
/// The CPU has `V`, each of `a` plus `offset` can be read, and `line` has `VECTORS` vectors.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_term<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    a: [*const f32; ROWS],
    offset: usize,
    line: &[f32],
) {
    // SAFETY: the caller's contract.
    unsafe {
        let mut right = [V::splat(0.0); VECTORS];
        for vector in 0..VECTORS {
            right[vector] = V::load(line.as_ptr().add(vector * V::LANES));
        }
        for row in 0..ROWS {
            let left = V::splat(*a[row].add(offset));
            for vector in 0..VECTORS {
                sums[row][vector] = sums[row][vector].add_product(left, right[vector]);
            }
        }
    }
}
