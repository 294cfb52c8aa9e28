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
const UNROLL: usize = 4;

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

/// What a tile does besides multiplying.
#[derive(Clone, Copy)]
struct Extras<'a, const ROWS: usize> {
    is_first: bool,
    bias: Option<*const f32>,
    residual: Option<*const f32>,
    cheap: Option<Cheap>,
    /// Where each row lies in the residual.
    offsets: &'a [usize; ROWS],
    /// A row of the left operand and some lines of the right one, to prefetch.
    upcoming: [*const f32; 2],
}

/// Multiplies up to [`TILE_ROWS`] rows by every panel of `block`. `rows_left` follow in this block.
///
/// # Safety
///
/// The CPU has `V`, every offset of `left` lies in its elements, and the block's columns can be
/// written at `target` plus each of `c_rows`.
#[inline(always)]
pub(super) unsafe fn strip<V: Vector, const WIDTH: usize>(
    block: &Block,
    left: Left,
    target: *mut f32,
    c_rows: &[u32],
    rows_left: usize,
) {
    // SAFETY: the caller's contract.
    unsafe {
        V::apart(
            #[inline(always)]
            || match c_rows.len() {
                5.. => strip_of::<V, WIDTH, 6>(block, left, target, c_rows, rows_left),
                3.. => strip_of::<V, WIDTH, 4>(block, left, target, c_rows, rows_left),
                _ => strip_of::<V, WIDTH, 2>(block, left, target, c_rows, rows_left),
            },
        );
    }
}

#[inline(always)]
unsafe fn strip_of<V: Vector, const WIDTH: usize, const ROWS: usize>(
    block: &Block,
    left: Left,
    target: *mut f32,
    c_rows: &[u32],
    rows_left: usize,
) {
    // If there are fewer than `ROWS` rows, the last is repeated, and so is stored more than once
    // with the same sums.
    let offset = |rows: &[u32], row: usize| rows[row.min(rows.len() - 1)] as usize;
    let a: [*const f32; ROWS] =
        std::array::from_fn(|row| left.elements.as_ptr().wrapping_add(offset(left.rows, row)));
    let offsets: [usize; ROWS] = std::array::from_fn(|row| offset(c_rows, row));
    let c = offsets.map(|offset| target.wrapping_add(offset));
    let mut staging = [[0.0; WIDTH]; ROWS];
    for (panel, first) in (0..block.columns.len()).step_by(WIDTH).enumerate() {
        let b = &block.panels.elements[panel * block.panels.stride..][..block.depth.len() * WIDTH];
        let width = WIDTH.min(block.columns.len() - first);
        let c = c.map(|row| row.wrapping_add(first));
        // Each tile prefetches one row of the next strip, and the place of its own sums. A
        // contiguous row is prefetched gradually inside `tile`, because many prefetches at once
        // would delay the tile's own loads.
        let next = left.upcoming_row(panel);
        if let Some(row) = next.filter(|_| !left.is_contiguous) {
            left.prefetch_row(row);
        }
        // The last strips each prefetch one part of the same panel of the next block.
        let (part, part_len) = (
            rows_left.div_ceil(TILE_ROWS),
            block.depth.len() / UNROLL * LINE_LEN,
        );
        let ahead = block.next.filter(|_| (part + 1) * part_len <= b.len());
        let ahead = ahead.map(|it| it.wrapping_add(panel * block.panels.stride + part * part_len));
        let extras = Extras {
            is_first: block.is_first,
            bias: block.epilogue.row.map(|row| row.wrapping_add(first)),
            residual: block.epilogue.whole.map(|whole| whole.wrapping_add(first)),
            cheap: block.epilogue.cheap,
            offsets: &offsets,
            upcoming: [next.unwrap_or(a[0]), ahead.unwrap_or(b.as_ptr())],
        };
        c.iter().for_each(|&row| prefetch(row));
        if let Some(residual) = extras.residual {
            offsets
                .iter()
                .for_each(|&row| prefetch_all(residual.wrapping_add(row), WIDTH));
        }
        // A tile that ends inside a vector goes through `staging`, so as not to touch what follows.
        let ragged = !width.is_multiple_of(V::LANES);
        let sums = if ragged {
            staging.each_mut().map(|row| row.as_mut_ptr())
        } else {
            c
        };
        // SAFETY: each of `c` has `width` floats, and each of `sums` has whole vectors for them.
        unsafe {
            if ragged && !block.is_first {
                (0..ROWS).for_each(|row| sums[row].copy_from_nonoverlapping(c[row], width));
            }
            match width.div_ceil(V::LANES) {
                4 if WIDTH >= 4 * V::LANES => tile::<V, WIDTH, ROWS, 4>(extras, a, &left, b, sums),
                3 if WIDTH >= 3 * V::LANES => tile::<V, WIDTH, ROWS, 3>(extras, a, &left, b, sums),
                2 => tile::<V, WIDTH, ROWS, 2>(extras, a, &left, b, sums),
                _ => tile::<V, WIDTH, ROWS, 1>(extras, a, &left, b, sums),
            }
            if ragged {
                (0..ROWS).for_each(|row| c[row].copy_from_nonoverlapping(sums[row], width));
            }
        }
    }
}

/// The micro-kernel. It picks its sums up where the last block left them, so each output is one
/// unbroken chain of fused multiply-adds, whatever the blocking and the vector width.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn tile<V: Vector, const WIDTH: usize, const ROWS: usize, const VECTORS: usize>(
    extras: Extras<ROWS>,
    a: [*const f32; ROWS],
    left: &Left,
    b: &[f32],
    c: [*mut f32; ROWS],
) {
    // SAFETY: `a` plus a depth offset lies in the left operand, `b` has `WIDTH` floats for each
    // offset, and each of `c` has `VECTORS` vectors.
    unsafe {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        if !extras.is_first {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] = V::load(c[row].add(vector * V::LANES));
                }
            }
        }
        let (offsets, last_offsets) = left.depth.as_chunks::<UNROLL>();
        let (lines, last_lines) = b.as_chunks::<WIDTH>().0.as_chunks::<UNROLL>();
        if let Some(&first) = left.depth.first().filter(|_| left.is_contiguous) {
            // Contiguous offsets can be counted, which saves loading one for each term.
            for (turn, lines) in lines.iter().enumerate() {
                prefetch(extras.upcoming[0].wrapping_add(first as usize + turn * UNROLL));
                prefetch(extras.upcoming[1].wrapping_add(turn * LINE_LEN));
                for step in 0..UNROLL {
                    let offset = first as usize + turn * UNROLL + step;
                    add_term(&mut sums, a, offset, &lines[step]);
                }
            }
        } else {
            for (turn, (offsets, lines)) in offsets.iter().zip(lines).enumerate() {
                prefetch(extras.upcoming[1].wrapping_add(turn * LINE_LEN));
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
        // This makes every zero positive.
        add_to_each!(|row, _at| V::splat(0.0));
        if let Some(bias) = extras.bias {
            add_to_each!(|row, at| V::load(bias.add(at)));
        }
        if let Some(residual) = extras.residual {
            add_to_each!(|row, at| V::load(residual.add(extras.offsets[row] + at)));
        }
        if let Some(cheap) = extras.cheap {
            cheap.apply(sums.as_flattened_mut());
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector].store(c[row].add(vector * V::LANES));
            }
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
