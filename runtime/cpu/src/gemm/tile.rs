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

/// One tile's place.
struct Tile<'a, const ROWS: usize> {
    a: [*const f32; ROWS],
    /// The sums of each row lie at `target` plus its offset.
    target: *mut f32,
    offsets: &'a [usize; ROWS],
    /// The panel, and its first column in the block.
    b: *const f32,
    column: usize,
    /// A row of the left operand and some lines of the right one, to prefetch.
    upcoming: [*const f32; 2],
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

impl<const ROWS: usize> Tile<'_, ROWS> {
    /// The micro-kernel. It picks its sums up where the last block left them, so each output is one
    /// unbroken chain of fused multiply-adds, whatever the blocking and the vector width.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn run<V: Vector, const WIDTH: usize, const VECTORS: usize>(
        &self,
        block: &Block,
        left: &Left,
        width: usize,
    ) {
        let (
            a,
            Epilogue {
                row: bias,
                whole: residual,
                cheap,
            },
        ) = (self.a, block.epilogue);
        // SAFETY: `a` plus a depth offset lies in the left operand, `b` has `WIDTH` floats for each
        // offset, and each row of the target has `width` floats.
        unsafe {
            let c = |row: usize| self.target.add(self.offsets[row]);
            let is_ragged = width != VECTORS * V::LANES;
            let b = std::slice::from_raw_parts(self.b, left.depth.len() * WIDTH);
            for row in 0..ROWS {
                prefetch(c(row));
            }
            let residual = residual.map(|whole| whole.add(self.column));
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
            match bias {
                Some(bias) => {
                    add_to_each!(|row, at| V::load(bias.add(self.column + at)).plus_zero())
                }
                None => add_to_each!(|row, _at| V::splat(0.0)),
            }
            if let Some(residual) = residual {
                add_to_each!(|row, at| V::load(residual.add(self.offsets[row] + at)));
            }
            if let Some(cheap) = cheap {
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
