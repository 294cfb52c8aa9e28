//! The product of bf16 values on a CPU that multiplies them in pairs.
//!
//! Its instruction adds the term of the high halves first. So the earlier of two terms goes there,
//! and each sum is the chain of fused multiply-adds that every other kernel set computes.

use super::dense::{BLOCK_LEN, MAX_BLOCK_DEPTH};
use super::layout::Part;
use super::left::{Left, NEIGHBOURS};
use super::pack::pack;
use super::strips::{Strips, multiply};
use super::task::{Panels, TASK_SCRATCH_LEN, Task, pieces};
use super::tile::Block;
use crate::vector::Vector;

/// Rows that are paired together: whole tiles, and whole cache lines of a transposed operand.
const GROUP_ROWS: usize = 48;
/// The terms of each row that are copied at a time.
const PIECE: usize = 64;
const PITCH: usize = MAX_BLOCK_DEPTH / 2 + 16;
const _: () = assert!(2 * BLOCK_LEN + GROUP_ROWS * (PIECE + PITCH) <= TASK_SCRATCH_LEN);

/// Two bf16 values in the bits of one float.
#[inline(always)]
fn pair(earlier: f32, later: f32) -> f32 {
    f32::from_bits(earlier.to_bits() | later.to_bits() >> 16)
}

impl Task<'_> {
    /// # Safety
    ///
    /// The contract of `run`, the CPU has `V`, and that holds pairs.
    #[inline(always)]
    pub(super) unsafe fn multiply_pairs<V: Vector, const WIDTH: usize>(
        &self,
        block: &Block,
        room: &mut [f32],
    ) {
        let Part { a, c, .. } = self.part;
        let (right, room) = room.split_at_mut(BLOCK_LEN);
        let (piece, left) = room.split_at_mut(GROUP_ROWS * PIECE);
        let pairs = block.depth.len().div_ceil(2);
        let paired = Block {
            panels: pair_panels::<WIDTH>(block, right),
            depth: &NEIGHBOURS[..pairs],
            columns: block.columns.clone(),
            next: None,
            ..*block
        };
        let target = self.target_at(block.columns.start);
        let offsets: [u32; GROUP_ROWS] = std::array::from_fn(|row| (row * PITCH) as u32);
        for group in pieces(self.rows.clone(), GROUP_ROWS) {
            let (a_rows, c_rows) = (&a.rows[group.clone()], &c.rows[group]);
            for (index, terms) in block.depth.chunks(PIECE).enumerate() {
                // This pads with zeros, so an odd last term is paired with one.
                pack::<PIECE>(self.left, a_rows, terms, piece);
                self.prepare_left(piece, PIECE, a_rows, [terms[0] as usize, terms.len()]);
                let lines = &piece.as_chunks::<PIECE>().0[..a_rows.len()];
                for (line, row) in lines.iter().zip(left.chunks_mut(PITCH)) {
                    let row = &mut row[index * PIECE / 2..][..PIECE / 2];
                    for (both, &[earlier, later]) in row.iter_mut().zip(line.as_chunks().0) {
                        *both = pair(earlier, later);
                    }
                }
            }
            // SAFETY: the caller's contract; these rows and columns lie in the task's rectangle.
            unsafe {
                let strips = Strips {
                    left: Left::copied(left, &offsets[..c_rows.len()], pairs),
                    target,
                    c_rows,
                    rows_after: 0,
                };
                multiply::<V, WIDTH>(&paired, strips);
                if block.is_last {
                    self.finish_rows(c_rows, block.columns.clone(), block.epilogue);
                }
            }
        }
    }
}

/// The block's panels with each two lines as one.
#[inline(always)]
fn pair_panels<'a, const WIDTH: usize>(block: &Block, room: &'a mut [f32]) -> Panels<'a> {
    let (depth, Panels { elements, stride }) = (block.depth.len(), block.panels);
    let mut paired = room.as_chunks_mut::<WIDTH>().0.iter_mut();
    for panel in 0..block.columns.len().div_ceil(WIDTH) {
        let lines = &elements[panel * stride..].as_chunks::<WIDTH>().0[..depth];
        for (lines, both) in lines.chunks(2).zip(&mut paired) {
            let (earlier, later) = (&lines[0], lines.get(1).unwrap_or(&[0.0; WIDTH]));
            for column in 0..WIDTH {
                both[column] = pair(earlier[column], later[column]);
            }
        }
    }
    Panels {
        elements: room,
        stride: depth.div_ceil(2) * WIDTH,
    }
}
