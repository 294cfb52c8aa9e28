//! Matrix products. Dense layers, convolutions and all their gradients run on this one kernel.

mod dense;
mod finish;
mod layout;
mod left;
mod pack;
mod partition;
mod sparse;
mod sweep;
mod task;
#[cfg(test)]
mod tests;
mod tile;

pub use finish::{Action, Finish, Operand, Operands};
pub use layout::{Matrices, Offsets, Part};
pub use pack::{Pack, are_finite};

use crate::isa::Isa;
use crate::threads::Pool;
use layout::outputs_are_disjoint;
use partition::{LEAST_PARALLEL_WORK, Partition};
use std::ops::Range;
use task::{Target, Task, panel_width};

/// A product of two operands. Its parts together write every element of the output once.
pub struct Product {
    parts: Vec<Part>,
    /// The lines in each panel of the right operand, if an earlier step has packed it.
    packed_lines: Option<usize>,
    /// For each part, the rows of the right operand that it reads, as ranges of consecutive rows.
    runs: Vec<Vec<Range<usize>>>,
    finish: Vec<Finish>,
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
            finish: Vec::new(),
        }
    }

    /// Whether every row of the output lies within one row of `len` elements.
    pub fn has_rows_of(&self, len: usize) -> bool {
        self.parts.iter().all(|Part { c, .. }| {
            c.rows.iter().all(|&row| (row as usize).is_multiple_of(len))
                && c.batches
                    .iter()
                    .all(|&batch| batch as usize % len + c.columns.len() <= len)
        })
    }

    pub fn finish_with(&mut self, finish: Finish) {
        self.finish.push(finish);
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
        let (target, width) = (Target(output.as_mut_ptr()), panel_width(isa));
        let tasks = self.parts.iter().zip(&self.runs).flat_map(|(part, runs)| {
            let is_sparse = sparse::pays(part, left);
            let partition = Partition::new(part, pool.threads(), width, is_sparse);
            (0..part.c.batches.len() * partition.count).map(move |task| {
                let (batch, [rows, columns]) = (
                    task / partition.count,
                    partition.get(task % partition.count),
                );
                let right_start = match self.packed_lines {
                    Some(lines) => batch * lines * part.b.columns.len().next_multiple_of(width),
                    None => part.b.batches[batch] as usize,
                };
                Task {
                    part,
                    batch,
                    rows,
                    columns,
                    left: left
                        .get(part.a.batches[batch] as usize..)
                        .unwrap_or_default(),
                    right: right.get(right_start..).unwrap_or_default(),
                    is_sparse,
                    packed_lines: self.packed_lines,
                    runs,
                    finish: &self.finish,
                    operands,
                    target,
                }
            })
        });
        // SAFETY: `new` checked that the parts are well formed and that their outputs are disjoint.
        // The assertion above checked that they fit. A `Partition`'s rectangles do not overlap.
        let run = |task: Task, scratch: &mut _| unsafe { task.run(isa, scratch) };
        if self.parts.iter().map(Part::multiply_adds).sum::<usize>() >= LEAST_PARALLEL_WORK {
            pool.for_each(tasks, run);
        } else {
            pool.for_each(std::iter::once(tasks), |tasks, scratch| {
                tasks.for_each(|task| run(task, scratch))
            });
        }
    }
}
