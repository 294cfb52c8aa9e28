//! Cuts a product into blocks that fit the caches, for the micro-kernel.

use super::layout::Part;
use super::left::{GROUP_ROWS, Left, gather};
use super::task::{Task, even_pieces, pieces};
use super::tile::{Block, TILE_ROWS, strip};
use super::vector::Vector;
use crate::kernels::threads::{SCRATCH_LEN, Scratch};

/// The floats of a packed block: half of a small L2 cache.
const BLOCK_LEN: usize = 1 << 16;
const _: () = assert!(BLOCK_LEN + GROUP_ROWS * MAX_BLOCK_DEPTH <= SCRATCH_LEN);
/// The columns of a block, unless it is shallow.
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
        let (room, gathered) = scratch.0.split_at_mut(BLOCK_LEN);
        // A shallow product takes wider blocks, which write the output in order.
        let block_columns = (BLOCK_LEN / total.max(1) / BLOCK_COLUMNS).max(1) * BLOCK_COLUMNS;
        for columns in pieces(start..self.columns.end, block_columns) {
            let deepest = (BLOCK_LEN / columns.len().next_multiple_of(WIDTH)).min(MAX_BLOCK_DEPTH);
            let mut pieces = self
                .runs
                .iter()
                .flat_map(|run| even_pieces(run.clone(), deepest));
            let mut done = 0;
            loop {
                // A product of no depth still takes one pass, to write its zeros.
                let terms = pieces.next().unwrap_or(0..0);
                let block = Block {
                    panels: self.panels::<WIDTH>(terms.clone(), columns.clone(), room),
                    depth: &a.columns[done..done + terms.len()],
                    columns: columns.clone(),
                    is_first: done == 0,
                    is_last: done + terms.len() == total,
                };
                // SAFETY: the contract of `run`.
                unsafe { self.multiply_block::<V, WIDTH>(&block, gathered) };
                done += terms.len();
                if block.is_last {
                    break;
                }
            }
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
        for group in pieces(self.rows.clone(), GROUP_ROWS) {
            let strips_gathered = if worth_gathering {
                gather(whole, &a.rows[group.clone()], block.depth, gathered)
            } else {
                0
            };
            for (index, rows) in pieces(group, TILE_ROWS).enumerate() {
                let left = if index < strips_gathered {
                    Left::gathered(gathered, index, block.depth.len())
                } else {
                    Left {
                        elements: whole,
                        rows: &a.rows[rows.clone()],
                        depth: block.depth,
                        upcoming: &a.rows[rows.end..self.rows.end],
                    }
                };
                let c_rows = &c.rows[rows];
                // SAFETY: the contract of `run`; these rows and columns lie in the task's rectangle.
                unsafe {
                    match c_rows.len() {
                        5.. => strip::<V, WIDTH, 6>(block, left, target, c_rows),
                        3.. => strip::<V, WIDTH, 4>(block, left, target, c_rows),
                        _ => strip::<V, WIDTH, 2>(block, left, target, c_rows),
                    }
                    if block.is_last {
                        self.finish_rows(c_rows, block.columns.clone());
                    }
                }
            }
        }
    }
}
