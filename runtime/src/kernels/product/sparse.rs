//! The product of a left operand that is mostly zeros, as images and the outputs of a ReLU are.
//!
//! Leaving out a term `0 × b` changes a sum only if `b` is not finite, or in the sign of a zero.
//! So this path gives up on such a `b`, and both paths store a zero as positive. Their bits are
//! then the same, and the choice between them may depend on anything.

use super::layout::Part;
use super::pack::{are_finite, pack};
use super::task::{Panels, Task, even_pieces, pieces};
use super::vector::{LINE_LEN, Vector, prefetch};
use crate::kernels::threads::Scratch;
use std::ops::Range;

/// The terms that are taken together: a bit for each fills a mask.
const DEPTH: usize = u64::BITS as usize;
/// The sums of one row that are in flight, enough to hide the latency of a multiply-add.
const VECTORS: usize = 8;
/// Rows and columns that are finished together, so that their sums stay in the L2 cache.
const GROUP_ROWS: usize = 128;
const GROUP_COLUMNS: usize = 512;
/// Multiply-adds below which a look at the operand would cost more than it could save.
const LEAST_WORK: usize = 1 << 18;
const LEAST_COLUMNS: usize = 64;

/// Judges by a sample of `left`, in which the part's left operand lies.
pub(super) fn pays(part: &Part, left: &[f32]) -> bool {
    const SAMPLES: u32 = 128;
    if part.multiply_adds() < LEAST_WORK || part.c.columns.len() < LEAST_COLUMNS {
        return false;
    }
    // Multiples of three irrational fractions of 2^32 fill a box evenly.
    let a = &part.a;
    let axes = [
        (&a.batches, 0xd1b5_4a33),
        (&a.rows, 0xabc9_8389),
        (&a.columns, 0x8cb9_2ba7),
    ];
    let is_zero = |sample: &u32| {
        let offsets = axes.map(|(offsets, step)| {
            let fraction = u64::from(sample.wrapping_mul(step));
            offsets[((fraction * offsets.len() as u64) >> 32) as usize] as usize
        });
        left[offsets.iter().sum::<usize>()] == 0.0
    };
    (1..=SAMPLES).filter(is_zero).count() as u32 >= SAMPLES / 3
}

impl Task<'_> {
    /// Computes the task's leading columns if that pays, and returns how many it did.
    ///
    /// # Safety
    ///
    /// The contract of `run`, and the CPU has `V`.
    #[inline(always)]
    pub(super) unsafe fn multiply_sparse<V: Vector, const WIDTH: usize>(
        &self,
        scratch: &mut Scratch,
    ) -> usize {
        let count = self.columns.len() - self.columns.len() % (VECTORS * V::LANES);
        if !self.is_sparse {
            return 0;
        }
        let start = self.columns.start;
        for columns in pieces(start..start + count, GROUP_COLUMNS) {
            for rows in even_pieces(self.rows.clone(), GROUP_ROWS) {
                // SAFETY: the caller's contract; the group lies in the task's rectangle.
                unsafe {
                    if !self.multiply_group::<V, WIDTH>(rows.clone(), columns.clone(), scratch) {
                        return columns.start - start;
                    }
                    self.finish_rows(&self.part.c.rows[rows], columns.clone());
                }
            }
        }
        count
    }

    /// Returns false, with the sums half done, if the right operand is not finite.
    #[inline(always)]
    unsafe fn multiply_group<V: Vector, const WIDTH: usize>(
        &self,
        rows: Range<usize>,
        all_columns: Range<usize>,
        scratch: &mut Scratch,
    ) -> bool {
        let (Part { a, c, .. }, span) = (self.part, VECTORS * V::LANES);
        let (a_rows, c_rows) = (&a.rows[rows.clone()], &c.rows[rows]);
        let (room, left) = scratch.0.split_at_mut(DEPTH * span);
        let mut masks = [0; GROUP_ROWS];
        let mut done = 0;
        for terms in self.runs.iter().flat_map(|run| pieces(run.clone(), DEPTH)) {
            pack::<DEPTH>(self.left, a_rows, &a.columns[done..][..terms.len()], left);
            let lines = &left.as_chunks::<DEPTH>().0[..a_rows.len()];
            for (mask, line) in masks.iter_mut().zip(lines) {
                // SAFETY: the CPU has `V`.
                *mask = unsafe { nonzero_bits::<V>(line) };
            }
            for columns in pieces(all_columns.clone(), span) {
                let panels = self.panels::<WIDTH>(terms.clone(), columns.clone(), room);
                if !self.is_finite::<WIDTH>(panels, columns.clone()) {
                    return false;
                }
                let target = self.target_at(columns.start);
                let (next_term, next_column) = if columns.end < all_columns.end {
                    (terms.start, columns.end)
                } else {
                    (terms.end, all_columns.start)
                };
                for (index, (line, &row)) in lines.iter().zip(c_rows).enumerate() {
                    if index < DEPTH {
                        self.prefetch_right::<WIDTH>(
                            next_term + index,
                            next_column..next_column + span,
                        );
                    }
                    // SAFETY: `pack` padded the line with zeros past the last term, and the row's
                    // `span` sums lie in the task's rectangle.
                    unsafe {
                        let sums = target.add(row as usize);
                        add_terms::<V, WIDTH>(done == 0, masks[index], line, panels, sums);
                    }
                }
            }
            done += terms.len();
        }
        true
    }

    #[inline(always)]
    fn prefetch_right<const WIDTH: usize>(&self, term: usize, columns: Range<usize>) {
        let (b, right) = (&self.part.b, self.right.as_ptr());
        let (start, panel_stride) = match (self.packed_lines, b.rows.get(term)) {
            (Some(lines), _) => (columns.start * lines + term * WIDTH, lines * WIDTH),
            (None, Some(&row)) if b.columns.is_contiguous() => {
                (row as usize + columns.start, WIDTH)
            }
            (None, _) => return,
        };
        for at in (0..columns.len()).step_by(LINE_LEN) {
            prefetch(right.wrapping_add(start + at / WIDTH * panel_stride + at % WIDTH));
        }
    }

    /// Whether `panels` are finite; for an operand that came packed, all of their `columns`.
    #[inline(always)]
    fn is_finite<const WIDTH: usize>(&self, panels: Panels, columns: Range<usize>) -> bool {
        let Some(lines) = self.packed_lines else {
            return are_finite(panels.elements);
        };
        let whole = &self.right[columns.start * lines..columns.end * lines];
        let verdict = |panel: &[f32]| panel[panel.len() - 1];
        whole
            .chunks(lines * WIDTH)
            .all(|panel| verdict(panel) == 0.0)
    }
}

#[inline(always)]
unsafe fn nonzero_bits<V: Vector>(line: &[f32; DEPTH]) -> u64 {
    let mut bits = 0;
    for at in (0..DEPTH).step_by(V::LANES) {
        // SAFETY: the CPU has `V`, and the line is whole vectors.
        bits |= unsafe { V::load(line.as_ptr().add(at)).nonzero_bits() } << at;
    }
    bits
}

/// Adds the terms that `mask` picks to one row's sums, in order.
///
/// # Safety
///
/// The CPU has `V`, `right` has a row for each bit of `mask`, and `to` has [`VECTORS`] vectors.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_terms<V: Vector, const WIDTH: usize>(
    is_first: bool,
    mut mask: u64,
    left: &[f32; DEPTH],
    right: Panels,
    to: *mut f32,
) {
    // SAFETY: the caller's contract.
    unsafe {
        let mut sums = [V::splat(0.0); VECTORS];
        if !is_first {
            for vector in 0..VECTORS {
                sums[vector] = V::load(to.add(vector * V::LANES));
            }
        }
        while mask != 0 {
            let term = mask.trailing_zeros() as usize;
            mask &= mask - 1;
            let (factor, line) = (
                V::splat(left[term]),
                right.elements.as_ptr().add(term * WIDTH),
            );
            for vector in 0..VECTORS {
                let column = vector * V::LANES;
                let other = V::load(line.add(column / WIDTH * right.stride + column % WIDTH));
                sums[vector] = sums[vector].add_product(factor, other);
            }
        }
        for vector in 0..VECTORS {
            sums[vector].plus_zero().store(to.add(vector * V::LANES));
        }
    }
}
