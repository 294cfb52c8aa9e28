//! Lays the right operand out as panels: a few columns wide, one row after another.

use super::layout::{Matrices, Offsets, Part};
use crate::error::Result;
use crate::kernels::isa::vectorized;
use crate::program::{Context, Inputs, Kernel, Outputs};
use std::ops::Range;

/// Copies `rows` × `columns` of the matrix at `source` into panels of `WIDTH`, padded with zeros.
#[inline(always)]
pub(super) fn pack<const WIDTH: usize>(
    source: &[f32],
    rows: &[u32],
    all_columns: &Offsets,
    columns: Range<usize>,
    panels: &mut [f32],
) {
    let (lines, _) = panels.as_chunks_mut::<WIDTH>();
    let whole = if all_columns.is_contiguous() {
        columns.len() / WIDTH
    } else {
        0
    };
    if whole > 0 {
        // Row by row, so that the source is read in order.
        for (index, &row) in rows.iter().enumerate() {
            let (pieces, _) =
                source[row as usize + columns.start..][..whole * WIDTH].as_chunks::<WIDTH>();
            for (panel, piece) in pieces.iter().enumerate() {
                lines[panel * rows.len() + index] = *piece;
            }
        }
    }
    for (panel, offsets) in all_columns[columns].chunks(WIDTH).enumerate().skip(whole) {
        for (line, &row) in lines[panel * rows.len()..].iter_mut().zip(rows) {
            let row = &source[row as usize..];
            *line = [0.0; WIDTH];
            for (element, &offset) in line.iter_mut().zip(offsets) {
                *element = row[offset as usize];
            }
        }
    }
}

/// Packs a whole operand in a step of its own, for weights that several products will read.
pub(crate) struct Pack {
    operand: Matrices,
    width: usize,
}

/// Where the parts of a product find their rows in the output of a [`Pack`].
pub(super) struct Packed {
    /// The rows in each panel.
    pub(super) depth: usize,
    /// For each part, its rows as runs of neighbours.
    pub(super) runs: Vec<Vec<Range<usize>>>,
}

impl Pack {
    /// A packing that serves every part, if their rows come in runs long enough to be worth it.
    pub(super) fn shared_by(parts: &[Part], width: usize) -> Option<(Self, Packed)> {
        const SHORTEST_MEAN_RUN: usize = 32;
        let first = &parts.first()?.b;
        let alike =
            |part: &Part| part.b.batches == first.batches && part.b.columns == first.columns;
        let mut rows: Vec<u32> = parts
            .iter()
            .flat_map(|part| part.b.rows.iter().copied())
            .collect();
        let reads = rows.len();
        rows.sort_unstable();
        rows.dedup();
        let runs: Vec<_> = parts
            .iter()
            .map(|part| runs_in(&rows, &part.b.rows))
            .collect();
        let breaks: usize = runs.iter().map(|runs| runs.len().saturating_sub(1)).sum();
        if first.is_empty() || !parts.iter().all(alike) || breaks * SHORTEST_MEAN_RUN > reads {
            return None;
        }
        let packed = Packed {
            depth: rows.len(),
            runs,
        };
        let rows = Offsets::new(rows.into_iter().map(|row| row as usize));
        Some((
            Self {
                operand: Matrices {
                    rows,
                    ..first.clone()
                },
                width,
            },
            packed,
        ))
    }

    /// The shape of the output: batches, panels, rows, columns.
    pub(crate) fn shape(&self) -> [usize; 4] {
        let Matrices {
            batches,
            rows,
            columns,
        } = &self.operand;
        [
            batches.len(),
            columns.len().div_ceil(self.width),
            rows.len(),
            self.width,
        ]
    }
}

/// The positions of `wanted` in the sorted `rows`, as runs.
fn runs_in(rows: &[u32], wanted: &[u32]) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for position in wanted
        .iter()
        .map(|row| rows.partition_point(|other| other < row))
    {
        match runs.last_mut() {
            Some(run) if run.end == position => run.end += 1,
            _ => runs.push(position..position + 1),
        }
    }
    runs
}

impl Kernel for Pack {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let Matrices {
            batches,
            rows,
            columns,
        } = &self.operand;
        let [_, panels, depth, width] = self.shape();
        context.split(outputs.take::<f32>(), depth * width, |start, chunk| {
            for (index, panel) in (start / (depth * width)..).zip(chunk.chunks_mut(depth * width)) {
                let source = &inputs.get::<f32>(0)[batches[index / panels] as usize..];
                let first = index % panels * width;
                let range = first..columns.len().min(first + width);
                vectorized!(
                    context.isa,
                    match width {
                        16 => pack::<16>(source, rows, columns, range, panel),
                        _ => pack::<64>(source, rows, columns, range, panel),
                    }
                );
            }
        });
        Ok(())
    }
}
