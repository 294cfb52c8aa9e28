//! The left operand as the micro-kernel reads it: in place, unless it is transposed.

use super::dense::MAX_BLOCK_DEPTH;
use super::tile::TILE_ROWS;
use crate::vector::{LINE_LEN, prefetch};
use std::ops::Range;

/// Rows that are gathered together, so that most of each cache line is used.
pub(super) const GROUP_ROWS: usize = 4 * TILE_ROWS;

/// Within a gathered strip, the rows lie at 0, 1, 2, … and the terms at 0, 6, 12, …
static GATHERED_DEPTH: [u32; MAX_BLOCK_DEPTH] = multiples(TILE_ROWS as u32);
pub(super) static NEIGHBOURS: [u32; MAX_BLOCK_DEPTH] = multiples(1);

const fn multiples<const N: usize>(step: u32) -> [u32; N] {
    let (mut values, mut index) = ([0; N], 0);
    while index < N {
        values[index] = index as u32 * step;
        index += 1;
    }
    values
}

/// The rows of some strips of tiles.
#[derive(Clone, Copy)]
pub(super) struct Left<'a> {
    pub(super) elements: &'a [f32],
    /// It may go on beyond the strips, with the rows to prefetch.
    pub(super) rows: &'a [u32],
    pub(super) depth: &'a [u32],
    /// Whether the offsets in `depth` are neighbours.
    pub(super) is_contiguous: bool,
    /// Whether they are not, and the rows may be far from the cache.
    pub(super) is_scattered: bool,
}

impl<'a> Left<'a> {
    /// Read in place, a transposed operand takes a cache line for each step, and at a stride
    /// that is a power of two those lines evict each other. A copy pays if enough columns share it.
    pub(super) fn is_worth_gathering(depth: &[u32], columns: usize) -> bool {
        matches!(depth, [first, second, ..] if second.abs_diff(*first) >= 64)
            && depth.len() >= 96
            && columns >= 64
    }

    #[inline(always)]
    pub(super) fn prefetch_row(&self, row: *const f32) {
        for &offset in self.depth.iter().step_by(LINE_LEN) {
            prefetch(row.wrapping_add(offset as usize));
        }
    }

    /// Some `rows` of a copy whose `depth` terms are neighbours.
    pub(super) fn copied(elements: &'a [f32], rows: &'a [u32], depth: usize) -> Self {
        Self {
            elements,
            rows,
            depth: &NEIGHBOURS[..depth],
            is_contiguous: true,
            is_scattered: false,
        }
    }

    /// What [`gather`] wrote, at the offsets of [`gathered_rows`].
    pub(super) fn gathered(elements: &'a [f32], rows: &'a [u32], depth: usize) -> Self {
        Self {
            elements,
            rows,
            depth: &GATHERED_DEPTH[..depth],
            is_contiguous: false,
            is_scattered: false,
        }
    }
}

/// Where each row starts in what [`gather`] writes.
pub(super) fn gathered_rows(depth: usize) -> [u32; GROUP_ROWS] {
    std::array::from_fn(|row| (row / TILE_ROWS * TILE_ROWS * depth + row % TILE_ROWS) as u32)
}

/// `rows` in groups, of which the last is never too short for a tile of four.
pub(super) fn groups(mut rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let len = match rows.len().saturating_sub(GROUP_ROWS) {
            0 => rows.len(),
            1 | 2 => GROUP_ROWS - TILE_ROWS,
            _ => GROUP_ROWS,
        };
        rows.start += len;
        (len > 0).then(|| rows.start - len..rows.start)
    })
}

/// Copies whole strips of `rows` into `gathered`, for as long as the rows are adjacent in memory.
/// Returns the number of strips that it copied.
#[inline(always)]
pub(super) fn gather(elements: &[f32], rows: &[u32], depth: &[u32], gathered: &mut [f32]) -> usize {
    let neighbours = rows
        .iter()
        .zip(rows[0]..)
        .take_while(|&(&row, next)| row == next)
        .count();
    let (strips, lines) = (
        neighbours / TILE_ROWS,
        gathered.as_chunks_mut::<TILE_ROWS>().0,
    );
    for (step, &offset) in depth.iter().enumerate() {
        let source = &elements[(rows[0] + offset) as usize..][..strips * TILE_ROWS];
        for (strip, line) in source.as_chunks().0.iter().enumerate() {
            lines[strip * depth.len() + step] = *line;
        }
    }
    strips
}
