//! Matrix products. Dense layers, convolutions and all their gradients run on this one kernel.

mod by_rows;
mod chain;
mod dense;
mod fusing;
mod layout;
mod left;
mod pack;
mod pairs;
mod partition;
mod sparse;
mod strips;
mod sweep;
mod task;
#[cfg(test)]
mod tests;
mod tile;

pub use chain::Chain;
pub use layout::{Matrices, Offsets, Part};
pub use pack::{Pack, are_finite};
pub(crate) use task::TASK_SCRATCH_LEN;

use crate::finish::{Finish, Fused, Operands};
use crate::isa::Isa;
use crate::threads::{Pool, Target};
use layout::outputs_are_disjoint;
use partition::{LEAST_PARALLEL_WORK, Partition, Reading};
use std::ops::Range;
use task::{Task, has_pairs, panel_width};

/// A product of two operands. Its parts together write every element of the output once.
pub struct Product {
    parts: Vec<Part>,
    /// The lines in each panel of the right operand, if an earlier step has packed it.
    packed_lines: Option<usize>,
    /// For each part, the rows of the right operand that it reads, as ranges of consecutive rows.
    runs: Vec<Vec<Range<usize>>>,
    /// What is done to the left and to the right operand as it is read, and to the output.
    fused: [Vec<Finish>; 3],
    /// Whether both operands hold only values of [`round_bf16`](crate::math::round_bf16).
    pub is_bf16: bool,
}

impl Product {
    pub fn new(mut parts: Vec<Part>) -> Self {
        parts.retain(|part| !part.c.is_empty());
        assert!(
            parts.iter().all(Part::is_well_formed),
            "the matrices of a product must agree"
        );
        assert!(
            outputs_are_disjoint(&parts),
            "a product must write no element twice"
        );
        Self {
            runs: parts
                .iter()
                .map(|part| std::iter::once(0..part.b.rows.len()).collect())
                .collect(),
            parts,
            packed_lines: None,
            fused: Default::default(),
            is_bf16: false,
        }
    }

    /// Hands the packing of the right operand to a step of its own, if that saves work. It does if
    /// the operand is `fixed` between runs, or if several parts read it.
    pub fn split_off_packing(&mut self, isa: Isa, fixed: bool) -> Option<Pack> {
        if !fixed && self.parts.len() < 2 {
            return None;
        }
        let (pack, packed) = Pack::serving(&self.parts, panel_width(isa))?;
        (self.packed_lines, self.runs) = (Some(packed.lines), packed.runs);
        Some(pack)
    }

    /// Writes `left × right` to `output`.
    pub fn run(
        &self,
        isa: Isa,
        pool: &Pool,
        [left, right]: [&[f32]; 2],
        operands: &dyn Operands,
        output: &mut [f32],
    ) {
        let fits = |part: &Part| part.a.fits(left.len()) && part.c.fits(output.len());
        assert!(
            self.parts.iter().all(fits),
            "the matrices of a product must lie in their buffers"
        );
        let target = Target(output.as_mut_ptr());
        // A bit for each part, as long as they last. The choice changes no result.
        let is_sparse =
            |part| sparse::pays(part, left, self.is_bf16 && has_pairs(isa), pool.threads());
        let sparse_parts = (self.parts.iter().take(u128::BITS as usize).rev())
            .fold(0, |bits, part| bits << 1 | u128::from(is_sparse(part)));
        let share = |thread: usize| {
            self.parts
                .iter()
                .enumerate()
                .flat_map(move |(index, part)| {
                    let is_sparse = sparse_parts >> (index % u128::BITS as usize) & 1 == 1;
                    let reading = Reading {
                        panel_width: panel_width(isa),
                        is_packed: self.packed_lines.is_some(),
                        is_sparse,
                    };
                    let partition = Partition::new(part, pool.threads(), reading);
                    let count = part.c.batches.len() * partition.count();
                    // Parts that are too small to cut go to each thread in turn.
                    let turn = if count < pool.threads() { index } else { 0 };
                    pool.share_of(count, (thread + turn) % pool.threads())
                        .map(move |task| {
                            let [rows, columns] = partition.get(task % partition.count());
                            ([index, task / partition.count()], rows, columns, is_sparse)
                        })
                })
        };
        let run = |(matrix, rows, columns, is_sparse), scratch: &mut _| {
            let task = Task {
                rows,
                columns,
                is_sparse,
                ..self.task(isa, matrix, [left, right], operands, target)
            };
            // SAFETY: `new` checked that the parts are well formed and that their outputs are
            // disjoint. The assertion above checked that they fit. A `Partition`'s rectangles do
            // not overlap.
            unsafe { task.run(isa, scratch) }
        };
        if self.parts.iter().map(Part::work).sum::<usize>() >= LEAST_PARALLEL_WORK {
            pool.for_each_share(share, run);
        } else {
            pool.for_each(std::iter::once(()), |(), scratch| {
                (0..pool.threads())
                    .flat_map(share)
                    .for_each(|task| run(task, scratch))
            });
        }
    }

    /// The dense task for one whole matrix of one part.
    fn task<'a>(
        &'a self,
        isa: Isa,
        [index, batch]: [usize; 2],
        [left, right]: [&'a [f32]; 2],
        operands: &'a dyn Operands,
        target: Target,
    ) -> Task<'a> {
        let part = &self.parts[index];
        let right_start = match self.packed_lines {
            Some(lines) => batch * lines * part.b.columns.len().next_multiple_of(panel_width(isa)),
            None => part.b.batches[batch] as usize,
        };
        let [of_left, of_right, finish] = self.fused.each_ref().map(|steps| Fused {
            isa,
            steps,
            operands,
        });
        Task {
            part,
            batch,
            rows: 0..part.c.rows.len(),
            columns: 0..part.c.columns.len(),
            left: left
                .get(part.a.batches[batch] as usize..)
                .unwrap_or_default(),
            right: right.get(right_start..).unwrap_or_default(),
            is_sparse: false,
            is_bf16: self.is_bf16,
            packed_lines: self.packed_lines,
            runs: &self.runs[index],
            of_left,
            of_right,
            finish,
            target,
        }
    }
}
