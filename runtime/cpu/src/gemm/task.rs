//! The rectangle of a product that one thread computes, and its view of the operands.

use super::finish::{Finish, Operands};
use super::layout::Part;
use crate::isa::{Family, Isa};
use crate::threads::Scratch;
use crate::vector::Vector;
use std::ops::Range;

/// The columns of a panel, and so of a tile.
pub(super) fn panel_width(isa: Isa) -> usize {
    match isa.family() {
        #[cfg(target_arch = "x86_64")]
        Family::Avx512 => 64,
        _ => 16,
    }
}

/// The output buffer, shared by threads that write different elements of it.
#[derive(Clone, Copy)]
pub(super) struct Target(pub(super) *mut f32);

// SAFETY: tasks write disjoint elements, as `Task::run` requires.
unsafe impl Send for Target {}
// SAFETY: as above.
unsafe impl Sync for Target {}

/// A rectangle of the right operand, packed.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    pub(super) elements: &'a [f32],
    /// The distance in floats from one panel to the next.
    pub(super) stride: usize,
}

/// A rectangle of one output matrix.
pub(super) struct Task<'a> {
    pub(super) part: &'a Part,
    pub(super) batch: usize,
    pub(super) rows: Range<usize>,
    /// Starts at a multiple of the panel width.
    pub(super) columns: Range<usize>,
    /// The two operands. Each slice starts at this batch's matrix.
    pub(super) left: &'a [f32],
    pub(super) right: &'a [f32],
    pub(super) is_sparse: bool,
    /// The lines in each panel, if the right operand comes packed.
    pub(super) packed_lines: Option<usize>,
    /// The rows of the right operand that the part reads.
    pub(super) runs: &'a [Range<usize>],
    pub(super) finish: &'a [Finish],
    /// What `finish` reads.
    pub(super) operands: &'a dyn Operands,
    pub(super) target: Target,
}

impl Task<'_> {
    /// # Safety
    ///
    /// The part is well formed, its `a` fits `left` and its `c` fits the target, and nothing
    /// else touches this rectangle of the target meanwhile.
    pub(super) unsafe fn run(&self, isa: Isa, scratch: &mut Scratch) {
        // SAFETY: the caller's contract, and an `Isa` exists only for a set that the CPU has.
        unsafe {
            match isa.family() {
                Family::Portable => self.multiply::<[f32; 4], 16, 32>(scratch),
                #[cfg(target_arch = "x86_64")]
                Family::Avx2 => self.multiply::<std::arch::x86_64::__m256, 16, 64>(scratch),
                #[cfg(target_arch = "x86_64")]
                Family::Avx512 => self.multiply::<std::arch::x86_64::__m512, 64, 128>(scratch),
                #[cfg(target_arch = "aarch64")]
                Family::Neon => self.multiply::<std::arch::aarch64::float32x4_t, 16, 32>(scratch),
            }
        }
    }

    /// `WIDTH` is the columns of a panel, and `SPAN` those of a sparse sweep.
    unsafe fn multiply<V: Vector, const WIDTH: usize, const SPAN: usize>(
        &self,
        scratch: &mut Scratch,
    ) {
        // SAFETY: the contract of `run`.
        unsafe {
            V::apart(
                #[inline(always)]
                || {
                    let done = self.multiply_sparse::<V, WIDTH, SPAN>(scratch);
                    self.multiply_dense::<V, WIDTH>(self.columns.start + done, scratch);
                },
            );
        }
    }

    /// The address of `column` in the output. Adding a row's offset gives that row's element.
    #[inline(always)]
    pub(super) fn target_at(&self, column: usize) -> *mut f32 {
        let start = self.part.c.batches[self.batch] as usize;
        self.target.0.wrapping_add(start + column)
    }

    /// # Safety
    ///
    /// The contract of `run`, and these rows and columns lie in the task's rectangle.
    #[inline(always)]
    pub(super) unsafe fn finish_rows(&self, c_rows: &[u32], columns: Range<usize>) {
        let base = self.part.c.batches[self.batch] as usize + columns.start;
        for finish in self.finish {
            let finisher = finish.prepare(self.operands, base);
            for &row in c_rows {
                let start = self.target.0.wrapping_add(base + row as usize);
                // SAFETY: the caller's contract.
                let sums = unsafe { std::slice::from_raw_parts_mut(start, columns.len()) };
                finisher.apply(sums, row as usize);
            }
        }
    }
}

/// `range` in as few equal pieces as keep each within `longest`.
pub(super) fn even_pieces(
    range: Range<usize>,
    longest: usize,
) -> impl Iterator<Item = Range<usize>> {
    let count = range.len().div_ceil(longest).max(1);
    pieces(range.clone(), range.len().div_ceil(count).max(1))
}

/// `range` in pieces of `len`, and what is left.
pub(super) fn pieces(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range
        .step_by(len)
        .map(move |start| start..end.min(start + len))
}
