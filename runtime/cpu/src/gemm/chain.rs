//! Two products in a row, as in attention, whose matrix in between never leaves the cache.

use super::Product;
use super::layout::Part;
use super::task::{TASK_SCRATCH_LEN, pieces};
use super::tile::TILE_ROWS;
use crate::finish::Operands;
use crate::isa::Isa;
use crate::threads::{Pool, SCRATCH_LEN, Target};

/// The floats between the products that a thread holds at a time, if they make enough rows.
const BLOCK_LEN: usize = 48 << 10;
/// Each block packs both right operands again, which fewer rows than this would not repay.
const LEAST_BLOCK_ROWS: usize = 16 * TILE_ROWS;
const LONGEST_ROW: usize = (SCRATCH_LEN - TASK_SCRATCH_LEN) / LEAST_BLOCK_ROWS;

/// `f(a × b) × c`, for a function `f` of whole rows.
pub struct Chain {
    first: Product,
    /// Its left operand is one block of rows.
    second: Product,
    block_rows: usize,
}

impl Chain {
    /// Whether `second` reads just what `first` writes, which is rows of `len` one after another.
    pub fn links(first: &Product, second: &Product, len: usize) -> bool {
        let ([Part { c, .. }], [Part { a, .. }]) = (&first.parts[..], &second.parts[..]) else {
            return false;
        };
        c == a
            && first.writes_rows_of(len)
            && len <= LONGEST_ROW
            && second.fused[0].iter().all(|step| step.operand.is_uniform())
    }

    pub fn new(first: Product, mut second: Product, len: usize) -> Self {
        assert!(Self::links(&first, &second, len), "the products must meet");
        let (rows, most) = (
            first.parts[0].c.rows.len(),
            (BLOCK_LEN / len).max(LEAST_BLOCK_ROWS),
        );
        let block_rows = rows.div_ceil(rows.div_ceil(most));
        second.read_in_blocks(block_rows);
        Self {
            first,
            second,
            block_rows,
        }
    }

    /// `operands` serve the first and the second product.
    pub fn run(
        &self,
        (isa, pool): (Isa, &Pool),
        [a, b, c]: [&[f32]; 3],
        operands: [&dyn Operands; 2],
        function: &(dyn Fn(&mut [f32]) + Sync),
        output: &mut [f32],
    ) {
        let between = &self.first.parts[0].c;
        assert!(
            self.second.fits(output.len()),
            "the output must lie in its buffer"
        );
        let (len, target) = (between.columns.len(), Target(output.as_mut_ptr()));
        let blocks = (0..between.batches.len()).flat_map(|batch| {
            pieces(0..between.rows.len(), self.block_rows).map(move |rows| (batch, rows))
        });
        // The blocks that are left over when each thread has had as many are cut up.
        let (count, threads) = (
            between.batches.len() * between.rows.len().div_ceil(self.block_rows),
            pool.threads(),
        );
        let tasks = blocks.enumerate().flat_map(|(index, (batch, rows))| {
            let cuts = if index < count - count % threads {
                1
            } else {
                threads / (count % threads)
            };
            let height = rows.len().div_ceil(cuts).next_multiple_of(TILE_ROWS);
            pieces(rows, height).map(move |rows| (batch, rows))
        });
        pool.for_each(tasks, |(batch, rows), scratch| {
            let (scratch, block) = scratch.split_at_mut(TASK_SCRATCH_LEN);
            let own = &mut block[rows.start % self.block_rows * len..][..rows.len() * len];
            (self.first).write_rows(
                (isa, scratch),
                ([a, b], operands[0]),
                (batch, rows.clone()),
                own,
            );
            function(own);
            let reading = ([&*block, c], operands[1]);
            // SAFETY: the output was checked, and no other task has these rows.
            unsafe {
                self.second
                    .run_rows((isa, scratch), reading, (batch, rows), target)
            };
        });
    }
}
