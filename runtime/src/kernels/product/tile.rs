//! The micro-kernel, and the cache blocking around it.

use super::finish::Finish;
use super::layout::Part;
use super::pack::pack;
use super::vector::Vector;
use crate::kernels::isa::{Family, Isa};
use crate::kernels::threads::{SCRATCH_LEN, Scratch};
use crate::program::Inputs;
use std::ops::Range;

/// Rows of a tile. With two or four vectors across, its sums fill most of the registers.
pub(super) const TILE_ROWS: usize = 6;
/// The columns of a block; with its depth, they fill the scratch memory.
const BLOCK_COLUMNS: usize = 128;
const MAX_BLOCK_DEPTH: usize = 640;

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

/// A rectangle of one output matrix.
pub(super) struct Task<'a> {
    pub(super) part: &'a Part,
    pub(super) batch: usize,
    pub(super) rows: Range<usize>,
    /// Starts at a multiple of the panel width.
    pub(super) columns: Range<usize>,
    /// With a packed right operand: the rows in each panel, and the runs that this part reads.
    pub(super) packed: Option<(usize, &'a [Range<usize>])>,
    pub(super) finish: &'a [Finish],
    /// The two operands, and then what `finish` reads.
    pub(super) inputs: Inputs<'a>,
    pub(super) target: Target,
}

/// Some rows of the right operand, in panels.
struct Block<'a> {
    panels: &'a [f32],
    panel_stride: usize,
    /// The left operand's offset for each of those rows.
    depth: &'a [u32],
    columns: Range<usize>,
    is_first: bool,
    is_last: bool,
}

impl Task<'_> {
    /// # Safety
    ///
    /// The part is well formed, its `a` fits input 0 and its `c` fits the target, and nothing
    /// else touches this rectangle of the target meanwhile.
    pub(super) unsafe fn run(&self, isa: Isa, scratch: &mut Scratch) {
        // SAFETY: the caller's contract, and an `Isa` exists only for a set that the CPU has.
        unsafe {
            match isa.family() {
                Family::Portable => self.multiply::<[f32; 4], 16>(scratch),
                #[cfg(target_arch = "x86_64")]
                Family::Avx2 => self.multiply_avx2(scratch),
                #[cfg(target_arch = "x86_64")]
                Family::Avx512 => self.multiply_avx512(scratch),
                #[cfg(target_arch = "aarch64")]
                Family::Neon => self.multiply::<std::arch::aarch64::float32x4_t, 16>(scratch),
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn multiply_avx2(&self, scratch: &mut Scratch) {
        // SAFETY: the contract of `run`.
        unsafe { self.multiply::<std::arch::x86_64::__m256, 16>(scratch) }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx2,fma")]
    unsafe fn multiply_avx512(&self, scratch: &mut Scratch) {
        // SAFETY: the contract of `run`.
        unsafe { self.multiply::<std::arch::x86_64::__m512, 64>(scratch) }
    }

    /// Cuts the right operand into blocks that stay in the L2 cache while all rows pass by.
    #[inline(always)]
    unsafe fn multiply<V: Vector, const WIDTH: usize>(&self, scratch: &mut Scratch) {
        let Part { a, b, .. } = self.part;
        let (right, total) = (self.inputs.get::<f32>(1), b.rows.len());
        let whole = 0..total;
        let runs = self
            .packed
            .map_or(std::slice::from_ref(&whole), |(_, runs)| runs);
        // A shallow product takes wider blocks, which write the output in order.
        let block_columns = (SCRATCH_LEN / total.max(1) / BLOCK_COLUMNS).max(1) * BLOCK_COLUMNS;
        for first in self.columns.clone().step_by(block_columns) {
            let columns = first..self.columns.end.min(first + block_columns);
            let deepest =
                (SCRATCH_LEN / columns.len().next_multiple_of(WIDTH)).min(MAX_BLOCK_DEPTH);
            let mut pieces = runs
                .iter()
                .flat_map(|run| even_pieces(run.clone(), deepest));
            let mut done = 0;
            loop {
                // A product of no depth still takes one pass, to write its zeros.
                let piece = pieces.next().unwrap_or(0..0);
                let (panels, panel_stride) = if let Some((depth, _)) = self.packed {
                    let panel = self.batch * b.columns.len().div_ceil(WIDTH) + first / WIDTH;
                    (
                        &right[(panel * depth + piece.start) * WIDTH..],
                        depth * WIDTH,
                    )
                } else {
                    let source = right
                        .get(b.batches[self.batch] as usize..)
                        .unwrap_or_default();
                    pack::<WIDTH>(
                        source,
                        &b.rows[piece.clone()],
                        &b.columns,
                        columns.clone(),
                        &mut scratch.0,
                    );
                    (&scratch.0[..], piece.len() * WIDTH)
                };
                let depth = &a.columns[done..done + piece.len()];
                let (is_first, is_last) = (done == 0, done + piece.len() == total);
                let block = Block {
                    panels,
                    panel_stride,
                    depth,
                    columns: columns.clone(),
                    is_first,
                    is_last,
                };
                // SAFETY: the contract of `run`.
                unsafe { self.multiply_block::<V, WIDTH>(&block) };
                done += piece.len();
                if is_last {
                    break;
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_block<V: Vector, const WIDTH: usize>(&self, block: &Block) {
        let Part { a, c, .. } = self.part;
        let left = self
            .inputs
            .get::<f32>(0)
            .as_ptr()
            .wrapping_add(a.batches[self.batch] as usize);
        let base = c.batches[self.batch] as usize + block.columns.start;
        let a_tiles = a.rows[self.rows.clone()].chunks(TILE_ROWS);
        for (a_rows, c_rows) in a_tiles.zip(c.rows[self.rows.clone()].chunks(TILE_ROWS)) {
            // SAFETY: the contract of `run`; these rows and columns lie in the task's rectangle.
            unsafe {
                let target = self.target.0.add(base);
                match a_rows.len() {
                    5.. => strip::<V, WIDTH, 6>(block, left, a_rows, target, c_rows),
                    3.. => strip::<V, WIDTH, 4>(block, left, a_rows, target, c_rows),
                    _ => strip::<V, WIDTH, 2>(block, left, a_rows, target, c_rows),
                }
                for finish in self.finish.iter().filter(|_| block.is_last) {
                    let finisher = finish.prepare(self.inputs, base);
                    for &row in c_rows {
                        let sums = std::slice::from_raw_parts_mut(
                            target.add(row as usize),
                            block.columns.len(),
                        );
                        finisher.apply(sums, row as usize);
                    }
                }
            }
        }
    }
}

/// `range` in as few equal pieces as keep each within `longest`.
fn even_pieces(range: Range<usize>, longest: usize) -> impl Iterator<Item = Range<usize>> {
    let len = range
        .len()
        .div_ceil(range.len().div_ceil(longest).max(1))
        .max(1);
    range
        .clone()
        .step_by(len)
        .map(move |start| start..range.end.min(start + len))
}

/// Multiplies up to `ROWS` rows by every panel of `block`.
#[inline(always)]
unsafe fn strip<V: Vector, const WIDTH: usize, const ROWS: usize>(
    block: &Block,
    left: *const f32,
    a_rows: &[u32],
    target: *mut f32,
    c_rows: &[u32],
) {
    // A missing row repeats the last, and stores the same sums over it.
    let offset = |rows: &[u32], row: usize| rows[row.min(rows.len() - 1)] as usize;
    let a: [*const f32; ROWS] = std::array::from_fn(|row| left.wrapping_add(offset(a_rows, row)));
    let c: [*mut f32; ROWS] = std::array::from_fn(|row| target.wrapping_add(offset(c_rows, row)));
    let mut staging = [[0.0; WIDTH]; ROWS];
    for (panel, first) in (0..block.columns.len()).step_by(WIDTH).enumerate() {
        let b = &block.panels[panel * block.panel_stride..][..block.depth.len() * WIDTH];
        let width = WIDTH.min(block.columns.len() - first);
        let c = c.map(|row| row.wrapping_add(first));
        // A tile that ends inside a vector goes through `staging`, so as not to touch what follows.
        let ragged = !width.is_multiple_of(V::LANES);
        let sums = if ragged {
            staging.each_mut().map(|row| row.as_mut_ptr())
        } else {
            c
        };
        // SAFETY: each of `c` has `width` floats, and each of `sums` has whole vectors for them.
        unsafe {
            if ragged && !block.is_first {
                (0..ROWS).for_each(|row| sums[row].copy_from_nonoverlapping(c[row], width));
            }
            match width.div_ceil(V::LANES) {
                4 if WIDTH >= 4 * V::LANES => tile::<V, WIDTH, ROWS, 4>(block, a, b, sums),
                3 if WIDTH >= 3 * V::LANES => tile::<V, WIDTH, ROWS, 3>(block, a, b, sums),
                2 => tile::<V, WIDTH, ROWS, 2>(block, a, b, sums),
                _ => tile::<V, WIDTH, ROWS, 1>(block, a, b, sums),
            }
            if ragged {
                (0..ROWS).for_each(|row| c[row].copy_from_nonoverlapping(sums[row], width));
            }
        }
    }
}

/// The micro-kernel. It picks its sums up where the last block left them, so each output is one
/// unbroken chain of fused multiply-adds, whatever the blocking and the vector width.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn tile<V: Vector, const WIDTH: usize, const ROWS: usize, const VECTORS: usize>(
    block: &Block,
    a: [*const f32; ROWS],
    b: &[f32],
    c: [*mut f32; ROWS],
) {
    // SAFETY: `a` plus a depth offset lies in the left operand, `b` has `WIDTH` floats for each
    // offset, and each of `c` has `VECTORS` vectors.
    unsafe {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        if !block.is_first {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] = V::load(c[row].add(vector * V::LANES));
                }
            }
        }
        for (&offset, line) in block.depth.iter().zip(b.as_chunks::<WIDTH>().0) {
            let mut right = [V::splat(0.0); VECTORS];
            for vector in 0..VECTORS {
                right[vector] = V::load(line.as_ptr().add(vector * V::LANES));
            }
            for row in 0..ROWS {
                let left = V::splat(*a[row].add(offset as usize));
                for vector in 0..VECTORS {
                    sums[row][vector] = sums[row][vector].add_product(left, right[vector]);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector].store(c[row].add(vector * V::LANES));
            }
        }
    }
}
