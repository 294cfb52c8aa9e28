//! The rectangle of a product that one thread computes, and its view of the operands.

use super::layout::Part;
use super::tile::Epilogue;
use crate::finish::{Fused, Operand, Rows};
use crate::isa::{Family, Isa};
use crate::threads::{Scratch, Target};
use crate::vector::Vector;
use std::ops::Range;

/// The columns of a panel, and so of a tile.
pub(super) fn panel_width(isa: Isa) -> usize {
    match isa.family() {
        #[cfg(target_arch = "x86_64")]
        Family::Avx512 | Family::Avx512Bf16 => 64,
        _ => 16,
    }
}

/// Whether it has an instruction that multiplies pairs of bf16 values.
pub(super) fn has_pairs(isa: Isa) -> bool {
    match isa.family() {
        #[cfg(target_arch = "x86_64")]
        Family::Avx512Bf16 => true,
        #[cfg(test)]
        Family::ModelledBf16 => true,
        _ => false,
    }
}

/// The floats of scratch memory that a task uses.
pub(crate) const TASK_SCRATCH_LEN: usize = 160 << 10;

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
    pub(super) is_bf16: bool,
    /// The lines in each panel, if the right operand comes packed.
    pub(super) packed_lines: Option<usize>,
    /// The rows of the right operand that the part reads.
    pub(super) runs: &'a [Range<usize>],
    /// The steps that each operand goes through as it is read, and those of the output.
    pub(super) of_left: Fused<'a>,
    pub(super) of_right: Fused<'a>,
    pub(super) finish: Fused<'a>,
    pub(super) target: Target,
}

impl Task<'_> {
    /// # Safety
    ///
    /// The part is well formed, its `a` fits `left` and its `c` fits the target, and nothing
    /// else touches this rectangle of the target meanwhile.
    pub(super) unsafe fn run(&self, isa: Isa, scratch: &mut Scratch) {
        #[cfg(any(target_arch = "x86_64", test))]
        let in_pairs = self.is_bf16 && !self.is_sparse;
        // SAFETY: the caller's contract, and an `Isa` exists only for a set that the CPU has.
        unsafe {
            match isa.family() {
                #[cfg(target_arch = "x86_64")]
                Family::Avx512Bf16 if in_pairs => self
                    .multiply::<crate::vector::Pairs<std::arch::x86_64::__m512>, 64, 128>(scratch),
                #[cfg(test)]
                Family::ModelledBf16 if in_pairs => {
                    self.multiply::<crate::vector::Pairs<[f32; 4]>, 16, 32>(scratch)
                }
                #[cfg(test)]
                Family::ModelledBf16 => self.multiply::<[f32; 4], 16, 32>(scratch),
                Family::Portable => self.multiply::<[f32; 4], 16, 32>(scratch),
                #[cfg(target_arch = "x86_64")]
                Family::Avx2 => self.multiply::<std::arch::x86_64::__m256, 16, 64>(scratch),
                #[cfg(target_arch = "x86_64")]
                Family::Avx512 | Family::Avx512Bf16 => {
                    self.multiply::<std::arch::x86_64::__m512, 64, 128>(scratch)
                }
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

    /// The output's first steps, as far as a tile can do them in its registers.
    pub(super) fn epilogue(&self, columns: &Range<usize>) -> Epilogue {
        let (c, mut steps) = (&self.part.c, self.finish);
        let base = c.batches[self.batch] as usize + columns.start;
        let row = (steps.take_bias()).map(|row| row[base % row.len()..][..columns.len()].as_ptr());
        let whole = steps.take_addend(|it| it == Operand::Whole).map(|whole| {
            assert!(c.fits(whole.len()), "an addend must cover the output");
            whole[base..].as_ptr()
        });
        let cheap = steps.take_cheap();
        Epilogue { row, whole, cheap }
    }

    /// Applies the output's steps, but for those that the tiles have `done`.
    ///
    /// # Safety
    ///
    /// The contract of `run`, and these rows and columns lie in the task's rectangle.
    #[inline(always)]
    pub(super) unsafe fn finish_rows(&self, c_rows: &[u32], columns: Range<usize>, done: Epilogue) {
        let base = self.part.c.batches[self.batch] as usize + columns.start;
        let rest = Fused {
            steps: &self.finish.steps[done.len()..],
            ..self.finish
        };
        // SAFETY: the caller's contract.
        unsafe { rest.apply(Rows::within(self.target.0, base, c_rows, columns.len())) };
    }

    /// Applies the left operand's steps to a copy of its `rows`, one every `pitch` floats, from the
    /// term at offset `first` on. There are steps only if the terms are neighbours.
    pub(super) fn prepare_left(
        &self,
        copy: &mut [f32],
        pitch: usize,
        rows: &[u32],
        [first, len]: [usize; 2],
    ) {
        const AT_ONCE: usize = 32;
        if self.of_left.steps.is_empty() {
            return;
        }
        assert!(len <= pitch && rows.len() * pitch <= copy.len());
        let places: [u32; AT_ONCE] = std::array::from_fn(|row| (row * pitch) as u32);
        for (offsets, copy) in rows.chunks(AT_ONCE).zip(copy.chunks_mut(AT_ONCE * pitch)) {
            let rows = Rows {
                values: copy.as_mut_ptr(),
                places: &places[..offsets.len()],
                base: self.part.a.batches[self.batch] as usize + first,
                offsets,
                len,
            };
            // SAFETY: the rows lie apart in `copy`, as was just checked.
            unsafe { self.of_left.apply(rows) };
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
