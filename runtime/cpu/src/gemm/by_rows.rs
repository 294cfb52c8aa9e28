//! A product that is computed a few rows at a time, in turn with the steps before or after it.

use super::Product;
use super::layout::{Offsets, Part};
use super::task::Task;
use crate::finish::Operands;
use crate::isa::Isa;
use crate::threads::{Scratch, Target};
use std::ops::Range;

impl Product {
    /// Whether the output is matrices of `len` columns, with one row right after another.
    pub fn writes_rows_of(&self, len: usize) -> bool {
        matches!(&self.parts[..], [Part { c, .. }] if c.columns.len() == len
            && c.rows == Offsets::strided(c.rows.len(), len)
            && c.batches == Offsets::strided(c.batches.len(), c.rows.len() * len))
    }

    /// Whether the right operand was packed ahead, so that a few rows are worth a call.
    pub fn is_packed_matrix(&self) -> bool {
        self.packed_lines.is_some() && self.parts.iter().all(|part| part.c.batches.len() == 1)
    }

    /// Writes only `rows` of matrix `batch`, to `own`, on this thread. The output's rows are adjacent.
    pub(crate) fn write_rows(
        &self,
        (isa, scratch): (Isa, &mut Scratch),
        (factors, operands): ([&[f32]; 2], &dyn Operands),
        (batch, rows): (usize, Range<usize>),
        own: &mut [f32],
    ) {
        let c = &self.parts[0].c;
        let (offsets, len) = (&c.rows[rows.clone()], c.columns.len());
        let are_adjacent =
            (offsets.windows(2)).all(|pair| pair[0] as usize + len == pair[1] as usize);
        assert!(
            are_adjacent && own.len() == rows.len() * len,
            "the rows of a product must lie in their buffers"
        );
        let shifted = own
            .as_mut_ptr()
            .wrapping_sub((c.batches[batch] + offsets[0]) as usize);
        // SAFETY: the shift puts these rows in `own`, and no others are written.
        unsafe {
            self.run_rows(
                (isa, scratch),
                (factors, operands),
                (batch, rows),
                Target(shifted),
            )
        };
    }

    /// Whether the left operand is one matrix of `len` columns, with one row right after another, and
    /// can be handed over a few rows at a time.
    pub fn reads_rows_of(&self, len: usize) -> bool {
        matches!(&self.parts[..], [Part { a, .. }] if a.batches[..] == [0]
            && a.columns == Offsets::strided(len, 1)
            && a.rows == Offsets::strided(a.rows.len(), len))
            && self.fused[0].iter().all(|step| step.operand.is_uniform())
    }

    /// Makes the left operand a block of `rows` adjacent rows, which serves each such block in turn.
    pub fn read_in_blocks(&mut self, rows: usize) {
        let a = &mut self.parts[0].a;
        a.batches = Offsets::strided(a.batches.len(), 0);
        a.rows = Offsets::new((0..a.rows.len()).map(|row| row % rows * a.columns.len()));
    }

    /// Whether a buffer of `len` holds the output.
    pub(crate) fn fits(&self, len: usize) -> bool {
        self.parts.iter().all(|part| part.c.fits(len))
    }

    /// Computes only `rows` of matrix `batch`, on this thread.
    ///
    /// # Safety
    ///
    /// These rows of the target can be written, and nothing else touches them meanwhile.
    pub(crate) unsafe fn run_rows(
        &self,
        (isa, scratch): (Isa, &mut Scratch),
        (factors, operands): ([&[f32]; 2], &dyn Operands),
        (batch, rows): (usize, Range<usize>),
        target: Target,
    ) {
        assert!(
            self.parts[0].a.fits(factors[0].len()),
            "the left operand must lie in its buffer"
        );
        let whole = self.task(isa, [0, batch], factors, operands, target);
        // SAFETY: the left operand was checked, and the rest is the caller's contract.
        unsafe { Task { rows, ..whole }.run(isa, scratch) };
    }
}
