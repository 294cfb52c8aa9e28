//! Matrix products. Dense layers, convolutions and all their gradients run on this one kernel.

mod blocking;
mod finish;
mod layout;
mod left;
mod pack;
mod tile;
mod vector;

pub(crate) use finish::{Action, Finish};
pub(crate) use layout::{Matrices, Offsets, Part};

use super::isa::Isa;
use crate::error::Result;
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program};
use blocking::{Target, Task, panel_width};
use pack::{Pack, Packed};
use std::ops::Range;
use tile::TILE_ROWS;

/// Below this many multiply-adds, waking another thread costs more than it saves.
const LEAST_SHARED_WORK: usize = 1 << 18;

type GradientRule = Box<dyn Fn(&mut Program, &Backward) -> Gradients + Send + Sync>;

/// Multiplies input 0 by input 1. The parts together write every element of the output once.
pub(crate) struct Product {
    parts: Vec<Part>,
    packed: Option<Packed>,
    finish: Vec<Finish>,
    gradient: Option<GradientRule>,
}

impl Product {
    pub(crate) fn new(mut parts: Vec<Part>) -> Self {
        parts.retain(|part| !part.c.is_empty());
        assert!(
            parts.iter().all(Part::is_well_formed),
            "the matrices of a product must agree"
        );
        Self {
            parts,
            packed: None,
            finish: Vec::new(),
            gradient: None,
        }
    }

    pub(crate) fn with_gradients(
        self,
        rule: impl Fn(&mut Program, &Backward) -> Gradients + Send + Sync + 'static,
    ) -> Self {
        Self {
            gradient: Some(Box::new(rule)),
            ..self
        }
    }

    /// Whether every row of the output lies within one row of `len` elements.
    pub(crate) fn has_rows_of(&self, len: usize) -> bool {
        self.parts.iter().all(|Part { c, .. }| {
            c.rows.iter().all(|&row| (row as usize).is_multiple_of(len))
                && c.batches
                    .iter()
                    .all(|&batch| batch as usize % len + c.columns.len() <= len)
        })
    }

    pub(crate) fn finish_with(&mut self, finish: Finish) {
        self.finish.push(finish);
    }

    /// Hands the packing of input 1 to a step of its own, if that saves work: because the operand
    /// is `fixed` between runs, or because several parts read it.
    pub(crate) fn split_off_packing(&mut self, isa: Isa, fixed: bool) -> Option<Pack> {
        if !fixed && self.parts.len() < 2 {
            return None;
        }
        let (pack, packed) = Pack::shared_by(&self.parts, panel_width(isa))?;
        self.packed = Some(packed);
        Some(pack)
    }
}

/// The rows and columns of one of `pieces` shares of a matrix, cut along its longer side.
fn share(matrices: &Matrices, width: usize, piece: usize, pieces: usize) -> [Range<usize>; 2] {
    let (rows, columns) = (matrices.rows.len(), matrices.columns.len());
    let cut = |len: usize, unit: usize| {
        let edge = |piece: usize| (len.div_ceil(unit) * piece / pieces * unit).min(len);
        edge(piece)..edge(piece + 1)
    };
    if columns >= rows && columns >= pieces * width {
        [0..rows, cut(columns, width)]
    } else {
        [cut(rows, TILE_ROWS), 0..columns]
    }
}

impl Kernel for Product {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let output = outputs.take::<f32>();
        let fits =
            |part: &Part| part.a.fits(inputs.get::<f32>(0).len()) && part.c.fits(output.len());
        assert!(
            self.parts.iter().all(fits),
            "the matrices of a product must lie in their buffers"
        );
        let (target, threads) = (Target(output.as_mut_ptr()), context.pool.threads());
        let tasks = self.parts.iter().enumerate().flat_map(|(index, part)| {
            let batches = part.c.batches.len();
            let shared = part.multiply_adds() >= LEAST_SHARED_WORK;
            let pieces = if shared { threads.div_ceil(batches) } else { 1 };
            (0..batches * pieces).map(move |task| {
                let [rows, columns] =
                    share(&part.c, panel_width(context.isa), task % pieces, pieces);
                let packed = self
                    .packed
                    .as_ref()
                    .map(|packed| (packed.depth, &packed.runs[index][..]));
                Task {
                    part,
                    batch: task / pieces,
                    rows,
                    columns,
                    packed,
                    finish: &self.finish,
                    inputs,
                    target,
                }
            })
        });
        // SAFETY: `new` and the assertion above checked the parts. Their outputs are disjoint, and
        // so are the shares of each.
        let run = |task: Task, scratch: &mut _| unsafe { task.run(context.isa, scratch) };
        if self.parts.iter().map(Part::multiply_adds).sum::<usize>() >= LEAST_SHARED_WORK {
            context.pool.for_each(tasks, run);
        } else {
            context
                .pool
                .for_each(std::iter::once(tasks), |tasks, scratch| {
                    tasks.for_each(|task| run(task, scratch))
                });
        }
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        match &self.gradient {
            Some(rule) => rule(program, flow),
            None => Err(crate::program::no_gradient()),
        }
    }
}
