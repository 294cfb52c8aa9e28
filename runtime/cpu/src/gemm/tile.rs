//! The micro-kernel.

use super::left::Left;
use super::task::Panels;
use crate::vector::{Vector, prefetch};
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
}

/// Multiplies up to `ROWS` rows by every panel of `block`.
///
/// # Safety
///
/// The CPU has `V`, every offset of `left` lies in its elements, and the block's columns can be
/// written at `target` plus each of `c_rows`.
#[inline(always)]
pub(super) unsafe fn strip<V: Vector, const WIDTH: usize, const ROWS: usize>(
    block: &Block,
    left: Left,
    target: *mut f32,
    c_rows: &[u32],
) {
    // If there are fewer than `ROWS` rows, the last is repeated, and so is stored more than once
    // with the same sums.
    let offset = |rows: &[u32], row: usize| rows[row.min(rows.len() - 1)] as usize;
    let a: [*const f32; ROWS] =
        std::array::from_fn(|row| left.elements.as_ptr().wrapping_add(offset(left.rows, row)));
    let c: [*mut f32; ROWS] = std::array::from_fn(|row| target.wrapping_add(offset(c_rows, row)));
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
        let next = next.unwrap_or(a[0]);
        c.iter().for_each(|&row| prefetch(row));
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
                4 if WIDTH >= 4 * V::LANES => {
                    tile::<V, WIDTH, ROWS, 4>(block.is_first, a, next, &left, b, sums)
                }
                3 if WIDTH >= 3 * V::LANES => {
                    tile::<V, WIDTH, ROWS, 3>(block.is_first, a, next, &left, b, sums)
                }
                2 => tile::<V, WIDTH, ROWS, 2>(block.is_first, a, next, &left, b, sums),
                _ => tile::<V, WIDTH, ROWS, 1>(block.is_first, a, next, &left, b, sums),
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
    is_first: bool,
    a: [*const f32; ROWS],
    upcoming: *const f32,
    left: &Left,
    b: &[f32],
    c: [*mut f32; ROWS],
) {
    // SAFETY: `a` plus a depth offset lies in the left operand, `b` has `WIDTH` floats for each
    // offset, and each of `c` has `VECTORS` vectors.
    unsafe {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        if !is_first {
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
                prefetch(upcoming.wrapping_add(first as usize + turn * UNROLL));
                for step in 0..UNROLL {
                    let offset = first as usize + turn * UNROLL + step;
                    add_term(&mut sums, a, offset, &lines[step]);
                }
            }
        } else {
            for (offsets, lines) in offsets.iter().zip(lines) {
                for step in 0..UNROLL {
                    add_term(&mut sums, a, offsets[step] as usize, &lines[step]);
                }
            }
        }
        for (&offset, line) in last_offsets.iter().zip(last_lines) {
            add_term(&mut sums, a, offset as usize, line);
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector]
                    .plus_zero()
                    .store(c[row].add(vector * V::LANES));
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
