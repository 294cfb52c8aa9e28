//! Divides the matrices of a product among threads.

use super::layout::Part;
use super::tile::TILE_ROWS;
use std::ops::Range;

/// Below this many multiply-adds, waking another thread costs more than it saves.
pub(super) const LEAST_PARALLEL_WORK: usize = 1 << 18;
/// The most rectangles for each thread. With several, the others can take over the work of a core
/// that is slowed down.
const MOST_FOR_EACH_THREAD: usize = 4;
/// The least multiply-adds, rows and columns of such a rectangle. A smaller one would spend most of
/// its time loading its operands.
const LEAST_WORK: usize = 1 << 21;
const LEAST_ROWS: usize = 120;
const LEAST_COLUMNS: usize = 64;

/// One output matrix, cut along one side into `count` rectangles that do not overlap.
#[derive(Clone, Copy)]
pub(super) struct Partition {
    pub(super) count: usize,
    sides: [usize; 2],
    axis: usize,
    /// Cuts fall on multiples of this.
    unit: usize,
    /// Whether the rectangles shrink from first to last, so that threads of any speed end together.
    tapers: bool,
}

impl Partition {
    /// A sparse product scans its left operand once for all columns, so it is cut by rows if it can
    /// be.
    pub(super) fn new(part: &Part, threads: usize, panel_width: usize, is_sparse: bool) -> Self {
        let sides @ [rows, columns] = [part.c.rows.len(), part.c.columns.len()];
        let (batches, work) = (part.c.batches.len(), part.work());
        let along = |axis: usize, count: usize| Self {
            count,
            sides,
            axis,
            unit: [TILE_ROWS, panel_width][axis],
            tapers: false,
        };
        if threads == 1 || work < LEAST_PARALLEL_WORK {
            return along(0, 1);
        }
        let most = (work / threads / LEAST_WORK).min(MOST_FOR_EACH_THREAD);
        for count in (1..=most)
            .rev()
            .map(|each| (each * threads).div_ceil(batches))
        {
            let axis = if rows >= count * LEAST_ROWS && (is_sparse || rows > columns) {
                0
            } else if columns >= count * LEAST_COLUMNS && !is_sparse {
                1
            } else {
                continue;
            };
            let tapers = batches == 1 && count > threads;
            // If each thread takes an even number of rectangles, threads of equal speed get equal
            // work.
            let count = count.next_multiple_of(if tapers { 2 * threads } else { 1 });
            return Self {
                tapers,
                ..along(axis, count)
            };
        }
        let count = threads.div_ceil(batches);
        along(
            usize::from(columns >= rows && columns >= count * panel_width),
            count,
        )
    }

    /// The rows and the columns of rectangle `index`.
    pub(super) fn get(&self, index: usize) -> [Range<usize>; 2] {
        let (len, count) = (self.sides[self.axis], self.count);
        let edge = |index: usize| {
            // The rectangles before this edge cover the fraction `before / count²` of the side.
            let before = index
                * if self.tapers {
                    2 * count - index
                } else {
                    count
                };
            (len.div_ceil(self.unit) * before / count.pow(2) * self.unit).min(len)
        };
        let mut ranges = self.sides.map(|side| 0..side);
        ranges[self.axis] = edge(index)..edge(index + 1);
        ranges
    }
}
