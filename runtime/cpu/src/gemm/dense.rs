//! Cuts a product into blocks that fit the caches, for the micro-kernel.

use super::layout::Part;
use super::left::{GROUP_ROWS, Left, gather, gathered_rows, groups};
use super::pack::pack;
use super::strips::{Strips, multiply};
use super::task::{Panels, TASK_SCRATCH_LEN, Task, even_pieces, pieces};
use super::tile::{Block, Epilogue, TILE_ROWS};
use crate::threads::Scratch;
use crate::vector::Vector;
use std::ops::Range;

/// The floats of a packed block: half of a small L2 cache.
pub(super) const BLOCK_LEN: usize = 1 << 16;
const _: () = assert!(BLOCK_LEN + GROUP_ROWS * MAX_BLOCK_DEPTH <= TASK_SCRATCH_LEN);
/// The columns of a block. A product with few terms in each sum takes a multiple of this.
const BLOCK_COLUMNS: usize = 128;
pub(super) const MAX_BLOCK_DEPTH: usize = 640;

impl Task<'_> {
    /// Computes the task's columns from `start` on. A block of the right operand stays in the L2
    /// cache while all rows pass by.
    ///
    /// # Safety
    ///
    /// The contract of `run`, and the CPU has `V`.
    #[inline(always)]
    pub(super) unsafe fn multiply_dense<V: Vector, const WIDTH: usize>(
        &self,
        start: usize,
        scratch: &mut Scratch,
    ) {
        let (a, total) = (&self.part.a, self.part.b.rows.len());
        let (room, gathered) = scratch.split_at_mut(BLOCK_LEN);
        // With few terms in each sum, wider blocks fit the cache, and they write the output in
        // order.
        let block_columns = (BLOCK_LEN / total.max(1) / BLOCK_COLUMNS).max(1) * BLOCK_COLUMNS;
        for columns in pieces(start..self.columns.end, block_columns) {
            let deepest = (BLOCK_LEN / columns.len().next_multiple_of(WIDTH)).min(MAX_BLOCK_DEPTH);
            let mut pieces = self
                .runs
                .iter()
                .flat_map(|run| even_pieces(run.clone(), deepest))
                .peekable();
            let mut done = 0;
            loop {
                // A product whose sums have no terms still takes one pass, to write its zeros.
                let terms = pieces.next().unwrap_or(0..0);
                let is_last = done + terms.len() == total;
                let (next_term, next_column) = match pieces.peek() {
                    Some(next) => (next.start, columns.start),
                    None => (self.runs.first().map_or(0, |run| run.start), columns.end),
                };
                let block = Block {
                    panels: self.panels::<WIDTH>(terms.clone(), columns.clone(), room),
                    depth: &a.columns[done..done + terms.len()],
                    columns: columns.clone(),
                    is_first: done == 0,
                    is_last,
                    // Its operands have no room for a tile that ends inside a vector.
                    epilogue: match is_last && columns.len().is_multiple_of(V::LANES) {
                        true => self.epilogue(&columns),
                        false => Epilogue::default(),
                    },
                    next: self
                        .packed_lines
                        .filter(|_| next_column < self.columns.end)
                        .map(|lines| {
                            (self.right.as_ptr())
                                .wrapping_add(next_column * lines + next_term * WIDTH)
                        }),
                };
                // SAFETY: the contract of `run`.
                unsafe {
                    match V::HOLDS_PAIRS {
                        true => self.multiply_pairs::<V, WIDTH>(&block, gathered),
                        false => self.multiply_block::<V, WIDTH>(&block, gathered),
                    }
                }
                done += terms.len();
                if block.is_last {
                    break;
                }
            }
        }
    }

    /// The rows `terms` and the `columns` of the right operand, as panels. If the operand did not
    /// come packed, they are packed into `room` first.
    #[inline(always)]
    fn panels<'a, const WIDTH: usize>(
        &'a self,
        terms: Range<usize>,
        columns: Range<usize>,
        room: &'a mut [f32],
    ) -> Panels<'a> {
        let (b, right) = (&self.part.b, self.right);
        if let Some(lines) = self.packed_lines {
            return Panels {
                elements: &right[columns.start * lines + terms.start * WIDTH..],
                stride: lines * WIDTH,
            };
        }
        let room = &mut room[..terms.len() * columns.len().next_multiple_of(WIDTH)];
        let stride = terms.len() * WIDTH;
        pack::<WIDTH>(right, &b.rows[terms], &b.columns[columns], room);
        self.of_right.apply_uniform(room);
        Panels {
            elements: room,
            stride,
        }
    }

    #[inline(always)]
    unsafe fn multiply_block<V: Vector, const WIDTH: usize>(
        &self,
        block: &Block,
        gathered: &mut [f32],
    ) {
        let Part { a, c, .. } = self.part;
        let (whole, target) = (self.left, self.target_at(block.columns.start));
        let worth_gathering = Left::is_worth_gathering(block.depth, block.columns.len());
        let (depth, is_prepared) = (block.depth.len(), !self.of_left.steps.is_empty());
        let copied_rows: [u32; GROUP_ROWS] = match (is_prepared, worth_gathering) {
            (true, _) => std::array::from_fn(|row| (row * depth) as u32),
            (_, true) => gathered_rows(depth),
            _ => [0; GROUP_ROWS],
        };
        for group in groups(self.rows.clone()) {
            let a_rows = &a.rows[group.clone()];
            let copy = if is_prepared {
                if let Some(&first) = block.depth.first() {
                    for (copy, &row) in gathered.chunks_exact_mut(depth).zip(a_rows) {
                        copy.copy_from_slice(&whole[(row + first) as usize..][..depth]);
                    }
                    self.prepare_left(gathered, depth, a_rows, [first as usize, depth]);
                }
                Left::copied(gathered, &copied_rows[..group.len()], depth)
            } else {
                let strips = match worth_gathering {
                    true => gather(whole, a_rows, block.depth, gathered),
                    false => 0,
                };
                Left::gathered(gathered, &copied_rows[..strips * TILE_ROWS], depth)
            };
            let middle = group.start + copy.rows.len();
            let in_place = Left {
                elements: whole,
                rows: &a.rows[middle..self.rows.end],
                depth: block.depth,
                is_contiguous: a.columns.is_contiguous(),
                is_scattered: !a.columns.is_contiguous(),
            };
            for (left, rows) in [(copy, group.start..middle), (in_place, middle..group.end)] {
                let strips = Strips {
                    left,
                    target,
                    rows_after: self.rows.end - rows.end,
                    c_rows: &c.rows[rows],
                };
                // SAFETY: the contract of `run`; these rows and columns lie in the task's rectangle.
                unsafe { multiply::<V, WIDTH>(block, strips) };
            }
            if block.is_last {
                // SAFETY: as above.
                unsafe { self.finish_rows(&c.rows[group], block.columns.clone(), block.epilogue) };
            }
        }
    }
}
