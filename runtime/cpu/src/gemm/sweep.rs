//! The micro-kernel for a sparse left operand: row by row, it adds the terms that are not zero.

use super::task::Panels;
use crate::vector::{Vector, prefetch_all};

/// How many terms one sweep takes: as many as a mask has bits.
pub(super) const DEPTH: usize = u64::BITS as usize;
/// How many vectors of one row's sums advance together: enough to hide the latency of a
/// multiply-add.
pub(super) const VECTORS: usize = 8;
/// How many rows ahead the sums are prefetched.
const LEAD: usize = 2;

/// Some rows of the left operand, [`DEPTH`] terms of each, and where their sums lie.
pub(super) struct Sweep<'a> {
    pub(super) lines: &'a [[f32; DEPTH]],
    /// The [`nonzero_bits`] of each line.
    pub(super) masks: &'a [u64],
    pub(super) target: *mut f32,
    pub(super) c_rows: &'a [u32],
    pub(super) is_first: bool,
}

impl Sweep<'_> {
    /// Calls `ask_ahead` with each row's index, so that prefetches are spread over the work.
    ///
    /// # Safety
    ///
    /// The CPU has `V`, `right` has a row for each bit of the masks, and [`VECTORS`] vectors can
    /// be written at `target` plus each of `c_rows`.
    #[inline(always)]
    pub(super) unsafe fn run<V: Vector, const WIDTH: usize>(
        self,
        right: Panels,
        ask_ahead: impl Fn(usize),
    ) {
        // SAFETY: the caller's contract.
        unsafe {
            V::apart(
                #[inline(always)]
                move || {
                    let rows = self.lines.iter().zip(self.masks).zip(self.c_rows);
                    for (index, ((line, &mask), &row)) in rows.enumerate() {
                        ask_ahead(index);
                        if let Some(&later) = self.c_rows.get(index + LEAD) {
                            prefetch_all(
                                self.target.wrapping_add(later as usize),
                                VECTORS * V::LANES,
                            );
                        }
                        let sums = self.target.add(row as usize);
                        add_terms::<V, WIDTH>(self.is_first, mask, line, right, sums);
                    }
                },
            );
        }
    }
}

#[inline(always)]
pub(super) unsafe fn nonzero_bits<V: Vector>(line: &[f32; DEPTH]) -> u64 {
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
        if mask != 0 {
            // Each term's index is found one iteration early, so that its loads need not wait for
            // it.
            let mut term = take_lowest(&mut mask);
            while mask != 0 {
                let next = take_lowest(&mut mask);
                add_term::<V, WIDTH>(&mut sums, left, right, term);
                term = next;
            }
            add_term::<V, WIDTH>(&mut sums, left, right, term);
        }
        for vector in 0..VECTORS {
            sums[vector].plus_zero().store(to.add(vector * V::LANES));
        }
    }
}

#[inline(always)]
fn take_lowest(mask: &mut u64) -> usize {
    let bit = mask.trailing_zeros();
    *mask &= *mask - 1;
    bit as usize
}

/// # Safety
///
/// The CPU has `V`, and both operands have `term`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_term<V: Vector, const WIDTH: usize>(
    sums: &mut [V; VECTORS],
    left: &[f32; DEPTH],
    right: Panels,
    term: usize,
) {
    // SAFETY: the caller's contract.
    unsafe {
        let factor = V::splat(*left.get_unchecked(term));
        let line = right.elements.as_ptr().add(term * WIDTH);
        for vector in 0..VECTORS {
            let column = vector * V::LANES;
            let other = V::load(line.add(column / WIDTH * right.stride + column % WIDTH));
            sums[vector] = sums[vector].add_product(factor, other);
        }
    }
}
