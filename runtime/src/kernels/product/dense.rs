//! Cuts a product into blocks that fit the caches.

use super::finish::Finish;
use super::layout::Part;
use super::left::{GROUP_ROWS, Left, gather};
use super::pack::pack;
use super::tile::{Block, TILE_ROWS, strip};
use super::vector::Vector;
use crate::kernels::isa::{Family, Isa};
use crate::kernels::threads::{SCRATCH_LEN, Scratch};
use crate::program::Inputs;
use std::ops::Range;

/// The floats of a packed block: half of a small L2 cache.
const BLOCK_LEN: usize = 1 << 16;
const _: () = assert!(BLOCK_LEN + GROUP_ROWS * MAX_BLOCK_DEPTH <= SCRATCH_LEN);
/// The columns of a block, unless it is shallow.
const BLOCK_COLUMNS: usize = 128;
pub(super) const MAX_BLOCK_DEPTH: usize = 640;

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
        let (room, gathered) = scratch.0.split_at_mut(BLOCK_LEN);
        let whole = 0..total;
        let runs = self
            .packed
            .map_or(std::slice::from_ref(&whole), |(_, runs)| runs);
        // A shallow product takes wider blocks, which write the output in order.
        let block_columns = (BLOCK_LEN / total.max(1) / BLOCK_COLUMNS).max(1) * BLOCK_COLUMNS;
        for first in self.columns.clone().step_by(block_columns) {
            let columns = first..self.columns.end.min(first + block_columns);
            let deepest = (BLOCK_LEN / columns.len().next_multiple_of(WIDTH)).min(MAX_BLOCK_DEPTH);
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
                        room,
                    );
                    (&room[..], piece.len() * WIDTH)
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
                unsafe { self.multiply_block::<V, WIDTH>(&block, gathered) };
                done += piece.len();
                if is_last {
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
        let whole = self
            .inputs
            .get::<f32>(0)
            .get(a.batches[self.batch] as usize..)
            .unwrap_or_default();
        let base = c.batches[self.batch] as usize + block.columns.start;
        let worth_gathering = Left::is_worth_gathering(block.depth, block.columns.len());
        let a_groups = a.rows[self.rows.clone()].chunks(GROUP_ROWS);
        for (a_group, c_group) in a_groups.zip(c.rows[self.rows.clone()].chunks(GROUP_ROWS)) {
            let strips_gathered = if worth_gathering {
                gather(whole, a_group, block.depth, gathered)
            } else {
                0
            };
            for (index, (a_rows, c_rows)) in a_group
                .chunks(TILE_ROWS)
                .zip(c_group.chunks(TILE_ROWS))
                .enumerate()
            {
                let left = if index < strips_gathered {
                    Left::gathered(gathered, index, block.depth.len())
                } else {
                    Left {
                        elements: whole,
                        rows: a_rows,
                        depth: block.depth,
                    }
                };
                // SAFETY: the contract of `run`; these rows and columns lie in the task's rectangle.
                unsafe {
                    let target = self.target.0.add(base);
                    match c_rows.len() {
                        5.. => strip::<V, WIDTH, 6>(block, left, target, c_rows),
                        3.. => strip::<V, WIDTH, 4>(block, left, target, c_rows),
                        _ => strip::<V, WIDTH, 2>(block, left, target, c_rows),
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
