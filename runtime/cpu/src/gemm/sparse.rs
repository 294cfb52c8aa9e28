//! The product of a left operand that is mostly zeros, as images and the outputs of a ReLU are.
//!
//! Leaving out a term `0 × b` changes a sum only if `b` is not finite, or in the sign of a zero.
//! So this path gives up on such a `b`, and both paths store a zero as positive. Their bits are
//! then the same, and the choice between them may depend on anything.

use super::layout::Part;
use super::pack::{are_finite, pack};
use super::sweep::{DEPTH, Sweep, VECTORS, nonzero_bits};
use super::task::{Panels, TASK_SCRATCH_LEN, Task, even_pieces, pieces};
use super::tile::Epilogue;
use crate::threads::Scratch;
use crate::vector::{Vector, prefetch_all};
use std::ops::Range;

/// Rows and columns that are finished together, so that their sums stay in the L2 cache.
const GROUP_ROWS: usize = 128;
const GROUP_COLUMNS: usize = 512;
/// Sums that are written once need no cache, so more rows can share each copy of a span.
const SINGLE_PASS_ROWS: usize = 512;
/// Below this many multiply-adds, sampling the operand for zeros would cost more than it could
/// save.
const LEAST_WORK: usize = 1 << 18;
const LEAST_COLUMNS: usize = 64;

/// Whether the sparse path is likely to be faster. It is if at least a quarter of a sample of the
/// part's left operand, which lies in `left`, is zero. Against a dense path that takes its terms
/// `in_pairs`, it needs three quarters.
pub(super) fn pays(part: &Part, left: &[f32], in_pairs: bool, threads: usize) -> bool {
    const SAMPLES: u32 = 128;
    if part.multiply_adds() < LEAST_WORK || part.c.columns.len() < LEAST_COLUMNS {
        return false;
    }
    // Each axis steps by another irrational fraction of 2^32, which spreads the samples evenly over
    // all three.
    let a = &part.a;
    let axes = [
        (&a.batches[..], 0xd1b5_4a33),
        // The other rows may lie in other cores' caches.
        (&a.rows[..a.rows.len().div_ceil(threads)], 0xabc9_8389),
        (&a.columns[..], 0x8cb9_2ba7),
    ];
    let is_zero = |sample: &u32| {
        let offsets = axes.map(|(offsets, step)| {
            let fraction = u64::from(sample.wrapping_mul(step));
            offsets[((fraction * offsets.len() as u64) >> 32) as usize] as usize
        });
        left[offsets.iter().sum::<usize>()] == 0.0
    };
    (1..=SAMPLES).filter(is_zero).count() as u32 >= SAMPLES / 4 * if in_pairs { 3 } else { 1 }
}

impl Task<'_> {
    /// Computes the task's leading columns if that pays, and returns how many it did.
    ///
    /// # Safety
    ///
    /// The contract of `run`, and the CPU has `V`.
    #[inline(always)]
    pub(super) unsafe fn multiply_sparse<V: Vector, const WIDTH: usize, const SPAN: usize>(
        &self,
        scratch: &mut Scratch,
    ) -> usize {
        const { assert!(SPAN == VECTORS * V::LANES) };
        const { assert!((SPAN + SINGLE_PASS_ROWS) * DEPTH <= TASK_SCRATCH_LEN) };
        if V::HOLDS_PAIRS || !self.is_sparse {
            return 0;
        }
        let (start, count) = (self.columns.start, self.columns.len() / SPAN * SPAN);
        let is_single_pass = self.part.b.rows.len() <= DEPTH && self.finish.steps.is_empty();
        let most_rows = if is_single_pass {
            SINGLE_PASS_ROWS
        } else {
            GROUP_ROWS
        };
        for columns in pieces(start..start + count, GROUP_COLUMNS) {
            for rows in even_pieces(self.rows.clone(), most_rows) {
                // SAFETY: the caller's contract; the group lies in the task's rectangle.
                unsafe {
                    let group = [rows.clone(), columns.clone()];
                    if !self.multiply_group::<V, WIDTH, SPAN>(group, scratch) {
                        return columns.start - start;
                    }
                    self.finish_rows(
                        &self.part.c.rows[rows],
                        columns.clone(),
                        Epilogue::default(),
                    );
                }
            }
        }
        count
    }

    /// Returns false, with the sums half done, if the right operand is not finite.
    #[inline(always)]
    unsafe fn multiply_group<V: Vector, const WIDTH: usize, const SPAN: usize>(
        &self,
        [rows, columns]: [Range<usize>; 2],
        scratch: &mut Scratch,
    ) -> bool {
        let Part { a, c, .. } = self.part;
        let (a_rows, c_rows) = (&a.rows[rows.clone()], &c.rows[rows]);
        let (room, left) = scratch.split_at_mut(DEPTH * SPAN);
        let mut masks = [0; SINGLE_PASS_ROWS];
        let mut done = 0;
        for terms in self.runs.iter().flat_map(|run| pieces(run.clone(), DEPTH)) {
            pack::<DEPTH>(self.left, a_rows, &a.columns[done..][..terms.len()], left);
            self.prepare_left(left, DEPTH, a_rows, [done, terms.len()]);
            let lines = &left.as_chunks::<DEPTH>().0[..a_rows.len()];
            for (mask, line) in masks.iter_mut().zip(lines) {
                // SAFETY: the CPU has `V`.
                *mask = unsafe { nonzero_bits::<V>(line) };
            }
            for column in columns.clone().step_by(SPAN) {
                let sweep = Sweep {
                    lines,
                    masks: &masks,
                    target: self.target_at(column),
                    c_rows,
                    is_first: done == 0,
                };
                let span = Span {
                    terms: terms.clone(),
                    column,
                    next: match column + SPAN < columns.end {
                        true => (terms.start, column + SPAN),
                        false => (terms.end, columns.start),
                    },
                };
                // SAFETY: `pack` padded the lines with zeros past the last term, and each row's
                // `SPAN` sums lie in the task's rectangle.
                let is_finite = unsafe {
                    match self.packed_lines {
                        Some(lines) => self.sweep_packed::<V, WIDTH, SPAN>(sweep, span, lines),
                        None => self.pack_and_sweep::<V, SPAN>(sweep, span, room),
                    }
                };
                if !is_finite {
                    return false;
                }
            }
            done += terms.len();
        }
        true
    }

    /// Sweeps a span of a right operand that is already packed, in panels of `lines`. Returns false
    /// if it is not finite.
    #[inline(always)]
    unsafe fn sweep_packed<V: Vector, const WIDTH: usize, const SPAN: usize>(
        &self,
        sweep: Sweep,
        Span {
            terms,
            column,
            next,
        }: Span,
        lines: usize,
    ) -> bool {
        let (whole, stride) = (&self.right[column * lines..][..SPAN * lines], lines * WIDTH);
        let verdict = |panel: usize| whole[(panel + 1) * stride - 1];
        if (0..SPAN / WIDTH).any(|panel| verdict(panel) != 0.0) {
            return false;
        }
        let elements = &whole[terms.start * WIDTH..];
        let upcoming = self
            .right
            .as_ptr()
            .wrapping_add(next.1 * lines + next.0 * WIDTH);
        let ask_ahead = move |term: usize| {
            for panel in (0..SPAN / WIDTH).filter(|_| term < DEPTH) {
                prefetch_all(upcoming.wrapping_add(panel * stride + term * WIDTH), WIDTH);
            }
        };
        // SAFETY: the caller's contract, and the panels hold the span.
        unsafe { sweep.run::<V, WIDTH>(Panels { elements, stride }, ask_ahead) };
        true
    }

    /// Packs the span as one panel in `room`, and sweeps it. Returns false if it is not finite.
    #[inline(always)]
    unsafe fn pack_and_sweep<V: Vector, const SPAN: usize>(
        &self,
        sweep: Sweep,
        Span {
            terms,
            column,
            next,
        }: Span,
        room: &mut [f32],
    ) -> bool {
        let (b, room) = (&self.part.b, &mut room[..terms.len() * SPAN]);
        let (rows, along_rows) = (&b.rows[terms], b.columns.is_contiguous());
        let is_finite = if along_rows && self.of_right.steps.is_empty() {
            // SAFETY: the CPU has `V`.
            unsafe { copy_finite::<V, SPAN>(&self.right[column..], rows, room) }
        } else {
            pack::<SPAN>(self.right, rows, &b.columns[column..][..SPAN], room);
            self.of_right.apply_uniform(room);
            are_finite(room)
        };
        // The next span is prefetched by rows or by columns, whichever are contiguous in memory. If
        // neither are, it is not prefetched.
        let (next_term, next_column) = next;
        let (first, stretches) = if along_rows {
            (
                next_column,
                &b.rows[next_term..b.rows.len().min(next_term + DEPTH)],
            )
        } else if b.rows.is_contiguous() {
            (next_term, &b.columns[next_column..][..SPAN])
        } else {
            (0, &[][..])
        };
        let source = self.right.as_ptr().wrapping_add(first);
        let ask_ahead = move |index: usize| {
            if let Some(&offset) = stretches.get(index) {
                let start = source.wrapping_add(offset as usize);
                // With a constant length, the loop unrolls.
                match along_rows {
                    true => prefetch_all(start, SPAN),
                    false => prefetch_all(start, DEPTH),
                }
            }
        };
        if is_finite {
            let panel = Panels {
                elements: room,
                stride: 0,
            };
            // SAFETY: the caller's contract, and the panel holds the span.
            unsafe { sweep.run::<V, SPAN>(panel, ask_ahead) };
        }
        is_finite
    }
}

/// The part of the right operand that one sweep reads.
struct Span {
    terms: Range<usize>,
    /// Its first column.
    column: usize,
    /// The first term and the first column of the span that follows.
    next: (usize, usize),
}

/// Copies the first `SPAN` floats of each of `rows`, and says whether all are finite.
///
/// # Safety
///
/// The CPU has `V`, and `SPAN` is whole vectors.
#[inline(always)]
unsafe fn copy_finite<V: Vector, const SPAN: usize>(
    source: &[f32],
    rows: &[u32],
    panel: &mut [f32],
) -> bool {
    // SAFETY: the caller's contract; both `from` and `line` have `SPAN` floats.
    unsafe {
        // Zero times anything but a finite number is NaN.
        let zero = V::splat(0.0);
        let mut checks = [zero; VECTORS];
        for (line, &row) in panel.as_chunks_mut::<SPAN>().0.iter_mut().zip(rows) {
            let from = &source[row as usize..][..SPAN];
            for (at, check) in (0..SPAN).step_by(V::LANES).zip(&mut checks) {
                let vector = V::load(from.as_ptr().add(at));
                vector.store(line.as_mut_ptr().add(at));
                *check = check.add_product(vector, zero);
            }
        }
        let mut bits = 0;
        for check in checks {
            bits |= check.nonzero_bits();
        }
        bits == 0
    }
}
