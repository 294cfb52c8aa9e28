//! Covers a group of rows with tiles, and chooses what each of those prefetches.

use super::left::Left;
use super::task::Panels;
use super::tile::{Block, TILE_ROWS, Tile, UNROLL};
use crate::vector::{LINE_LEN, Vector};
use std::ops::Range;

/// Some rows of the left operand, and where their sums go.
#[derive(Clone, Copy)]
pub(super) struct Strips<'a> {
    pub(super) left: Left<'a>,
    pub(super) target: *mut f32,
    pub(super) c_rows: &'a [u32],
    /// How many rows follow these in the same block.
    pub(super) rows_after: usize,
}

/// Multiplies `strips` by every panel of `block`.
///
/// # Safety
///
/// The CPU has `V`, every offset of the left operand lies in its elements, and the block's columns
/// can be written at the target plus each of `c_rows`.
#[inline(always)]
pub(super) unsafe fn multiply<V: Vector, const WIDTH: usize>(block: &Block, strips: Strips) {
    let rows = strips.c_rows.len();
    // Eight rows go as two tiles of four, not as six and two. A tile of two has too few sums to
    // hide the latency of a multiply-add, and takes as long as one of four.
    let tall = match rows % TILE_ROWS {
        0 | 5 => rows,
        rest @ (1 | 2) => rows.saturating_sub(TILE_ROWS + rest),
        rest => rows - rest,
    };
    // SAFETY: the caller's contract.
    unsafe {
        if tall > 0 {
            with_height::<V, WIDTH, 6>(block, &strips, 0..tall);
        }
        match rows - tall {
            0 => {}
            1 | 2 => with_height::<V, WIDTH, 2>(block, &strips, tall..rows),
            _ => with_height::<V, WIDTH, 4>(block, &strips, tall..rows),
        }
    }
}

#[inline(always)]
unsafe fn with_height<V: Vector, const WIDTH: usize, const ROWS: usize>(
    block: &Block,
    strips: &Strips,
    rows: Range<usize>,
) {
    let (whole, rest) = (block.columns.len() / WIDTH, block.columns.len() % WIDTH);
    // SAFETY: the caller's contract.
    unsafe {
        for (panels, width) in [(0..whole, WIDTH), (whole..whole + 1, rest)] {
            if panels.is_empty() || width == 0 {
                continue;
            }
            let area = [rows.clone(), panels];
            match width.div_ceil(V::LANES) {
                4 if WIDTH >= 4 * V::LANES => {
                    tiles::<V, WIDTH, ROWS, 4>(block, strips, area, width)
                }
                3 if WIDTH >= 3 * V::LANES => {
                    tiles::<V, WIDTH, ROWS, 3>(block, strips, area, width)
                }
                2 => tiles::<V, WIDTH, ROWS, 2>(block, strips, area, width),
                _ => tiles::<V, WIDTH, ROWS, 1>(block, strips, area, width),
            }
        }
    }
}

/// The tiles of some rows and some panels, which have `width` columns each. With few terms in each
/// sum, whatever this does for a tile costs as much as the multiplying.
#[inline(always)]
unsafe fn tiles<V: Vector, const WIDTH: usize, const ROWS: usize, const VECTORS: usize>(
    block: &Block,
    strips: &Strips,
    [rows, panels]: [Range<usize>; 2],
    width: usize,
) {
    let (left, Panels { elements, stride }) = (&strips.left, block.panels);
    let panel_len = block.depth.len() * WIDTH;
    assert!((panels.end - 1) * stride + panel_len <= elements.len());
    // SAFETY: the caller's contract. The panels were checked.
    unsafe {
        V::apart(
            #[inline(always)]
            move || {
                for first in rows.clone().step_by(ROWS) {
                    // If there are too few rows, the last is repeated, and so is stored more than
                    // once with the same sums.
                    let end = rows.end.min(first + ROWS);
                    let (a_rows, c_rows) = (&left.rows[first..end], &strips.c_rows[first..end]);
                    let (mut a, mut offsets) = ([left.elements.as_ptr(); ROWS], [0; ROWS]);
                    for row in 0..ROWS {
                        let own = row.min(end - first - 1);
                        a[row] = a[row].wrapping_add(a_rows[own] as usize);
                        offsets[row] = c_rows[own] as usize;
                    }
                    // The last strips each prefetch one part of the same panel of the next block.
                    let part = (strips.c_rows.len() - end + strips.rows_after).div_ceil(TILE_ROWS);
                    let part_len = block.depth.len() / UNROLL * LINE_LEN;
                    let ahead = (block.next.filter(|_| (part + 1) * part_len <= panel_len))
                        .map_or(elements.as_ptr(), |it| it.wrapping_add(part * part_len));
                    let next_rows = &left.rows[end..left.rows.len().min(end + ROWS)];
                    for panel in panels.clone() {
                        // Each tile prefetches one row of the next strip. A contiguous row is
                        // prefetched gradually, because many prefetches at once would delay the
                        // tile's own loads.
                        let next = (next_rows.get(panel))
                            .map(|&row| left.elements.as_ptr().wrapping_add(row as usize));
                        if let Some(row) = next.filter(|_| left.is_scattered) {
                            left.prefetch_row(row);
                        }
                        let column = panel * WIDTH;
                        let tile = Tile {
                            a,
                            target: strips.target.wrapping_add(column),
                            offsets: &offsets,
                            b: elements.as_ptr().add(panel * stride),
                            column,
                            upcoming: [next.unwrap_or(a[0]), ahead.wrapping_add(panel * stride)],
                        };
                        tile.run::<V, WIDTH, VECTORS>(block, left, width);
                    }
                }
            },
        );
    }
}
