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

/// With this many rows for each thread, all can read a packed operand as fast as they use it.
const LEAST_OWN_ROWS: usize = 4 * TILE_ROWS;
const ROWS: usize = 0;
const COLUMNS: usize = 1;

/// How a product reads its operands.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) panel_width: usize,
    /// Whether the right operand comes packed.
    pub(super) is_packed: bool,
    /// A sparse product scans its left operand once for all columns, so it is cut by rows if it can
    /// be.
    pub(super) is_sparse: bool,
}

/// One side, cut `count` ways.
#[derive(Clone, Copy)]
struct Cuts {
    axis: usize,
    count: usize,
}

/// One output matrix, cut into rectangles that do not overlap.
#[derive(Clone, Copy)]
pub(super) struct Partition {
    sides: [usize; 2],
    panel_width: usize,
    /// An equal share for each thread.
    shares: Cuts,
    /// The pieces of a share shrink from first to last, so that threads of any speed end together.
    pieces: Cuts,
}

impl Partition {
    pub(super) fn new(part: &Part, threads: usize, reading: Reading) -> Self {
        let sides @ [rows, columns] = [part.c.rows.len(), part.c.columns.len()];
        let (batches, work) = (part.c.batches.len(), part.work());
        let is_alone = threads == 1 || work < LEAST_PARALLEL_WORK;
        let shares = if is_alone {
            1
        } else {
            threads.div_ceil(batches)
        };
        let along = |share_axis: usize, axis: usize, count: usize| Self {
            sides,
            panel_width: reading.panel_width,
            shares: Cuts {
                axis: share_axis,
                count: shares,
            },
            pieces: Cuts { axis, count },
        };
        if is_alone {
            return along(ROWS, ROWS, 1);
        }
        // A thread that keeps its rows from layer to layer reads nothing from another core's cache.
        let keeps_rows = reading.is_packed && rows >= shares * LEAST_OWN_ROWS;
        let most = (work / threads / LEAST_WORK).min(MOST_FOR_EACH_THREAD);
        for each in (1..=most).rev() {
            let pieces = (each * threads).div_ceil(batches * shares);
            let column_shares = if keeps_rows { 1 } else { shares };
            if rows >= shares * pieces * LEAST_ROWS && (reading.is_sparse || rows > columns) {
                return along(ROWS, ROWS, pieces);
            } else if columns >= column_shares * pieces * LEAST_COLUMNS && !reading.is_sparse {
                return along(if keeps_rows { ROWS } else { COLUMNS }, COLUMNS, pieces);
            }
        }
        let is_wide = columns >= rows && columns >= shares * reading.panel_width;
        along(
            if is_wide && !keeps_rows {
                COLUMNS
            } else {
                ROWS
            },
            ROWS,
            1,
        )
    }

    pub(super) fn count(&self) -> usize {
        self.shares.count * self.pieces.count
    }

    /// The rows and the columns of rectangle `index`.
    pub(super) fn get(&self, index: usize) -> [Range<usize>; 2] {
        let mut ranges = self.sides.map(|side| 0..side);
        // Keeps the part of a side between two fractions of it, in whole panels or so many `rows`.
        let mut keep = |axis: usize, parts: [usize; 2], whole: usize, rows: usize| {
            let (side, unit) = (&mut ranges[axis], [rows, self.panel_width][axis]);
            let edge = |part| side.start + side.len().div_ceil(unit) * part / whole * unit;
            let [start, end] = parts.map(|part| edge(part).min(side.end));
            *side = start..end;
        };
        let Self { shares, pieces, .. } = *self;
        let (share, piece) = (index / pieces.count, index % pieces.count);
        // Tiles have any even height.
        keep(shares.axis, [share, share + 1], shares.count, 2);
        let tapered = [piece, piece + 1].map(|edge| edge * (2 * pieces.count - edge));
        keep(pieces.axis, tapered, pieces.count.pow(2), TILE_ROWS);
        ranges
    }
}
