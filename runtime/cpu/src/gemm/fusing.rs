//! How a product takes over the steps around it. None of this changes a bit.

use super::layout::{Matrices, outputs_are_disjoint};
use super::{Part, Product};
use crate::finish::{Finish, Operand};
use crate::walk::Relocation;

/// The left operand is prepared again for each block of columns. Beyond this many, a pass of its
/// own takes less time.
const MOST_PREPARED_COLUMNS: usize = 512;

impl Product {
    pub fn can_finish_with(&self, operand: Operand) -> bool {
        self.parts.iter().all(|part| part.c.suits(operand))
    }

    /// Applies `step` to the output, after the earlier ones.
    pub fn finish_with(&mut self, step: Finish) {
        self.fused[2].push(step);
    }

    /// Whether it pays to apply a step with `operand` to operand `side` as that is read.
    pub fn can_prepare(&self, side: usize, operand: Operand) -> bool {
        match (&self.parts[..], side) {
            ([Part { a, c, .. }], 0) => {
                a.columns.is_contiguous()
                    && a.suits(operand)
                    && c.columns.len() <= MOST_PREPARED_COLUMNS
            }
            ([_], _) => operand.is_uniform(),
            _ => false,
        }
    }

    /// Applies `step` to operand `side`, before the earlier ones.
    pub fn prepare_with(&mut self, side: usize, step: Finish) {
        self.fused[side].insert(0, step);
    }

    /// Reads operand `side` from the buffer that it was copied from, if that is as fast as reading
    /// the copy. Returns whether it does.
    pub fn read_through(&mut self, side: usize, copy: &Relocation) -> bool {
        let is_fast =
            |it: &Matrices| it.columns.is_contiguous() || (side == 1 && it.rows.is_contiguous());
        self.relocate(side, copy, is_fast)
    }

    /// Writes the output where a permutation would move it, if its rows stay whole there. Returns
    /// whether it does.
    pub fn write_through(&mut self, permutation: &Relocation) -> bool {
        let moved = self.relocate(2, permutation, |it| it.columns.is_contiguous());
        assert!(
            outputs_are_disjoint(&self.parts),
            "a product must write no element twice"
        );
        moved
    }

    fn relocate(&mut self, role: usize, to: &Relocation, fits: impl Fn(&Matrices) -> bool) -> bool {
        let [Part { a, b, c }] = &mut self.parts[..] else {
            return false;
        };
        let matrices = [a, b, c].into_iter().nth(role).expect("one of the three");
        let is_free = self.fused[role]
            .iter()
            .all(|step| step.operand.is_uniform());
        let moved = matrices
            .relocated(to)
            .filter(|moved| is_free && fits(moved));
        moved.map(|moved| *matrices = moved).is_some()
    }
}
