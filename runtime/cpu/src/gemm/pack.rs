//! Lays the right operand out as panels: a few columns wide, one row after another.

use super::layout::{Matrices, Offsets, Part};
use crate::isa::{Isa, vectorized};
use crate::vector::{LINE_LEN, transposed};
use std::ops::Range;

/// The side of the squares that are transposed in registers.
const SQUARE: usize = 4;
/// The shortest stretch of a row that is copied as a whole.
const STRETCH: usize = LINE_LEN;

#[inline(always)]
fn are_neighbours(offsets: &[u32]) -> bool {
    let steps = offsets.iter().zip(offsets[0]..);
    steps.fold(true, |so_far, (&offset, next)| so_far & (offset == next))
}

/// Copies `rows` × `columns` of the matrix at `source` into panels of `WIDTH`, padded with zeros.
#[inline(always)]
pub(super) fn pack<const WIDTH: usize>(
    source: &[f32],
    rows: &[u32],
    columns: &[u32],
    panels: &mut [f32],
) {
    let (lines, _) = panels.as_chunks_mut::<WIDTH>();
    let (whole_panels, _) = columns.as_chunks::<WIDTH>();
    let in_stretches = |panel: &&[u32; WIDTH]| panel.chunks(STRETCH).all(are_neighbours);
    let whole = whole_panels.iter().take_while(in_stretches).count();
    // Row by row, so that the source is read in order.
    for (index, &row) in rows.iter().enumerate().filter(|_| whole > 0) {
        for (panel, offsets) in whole_panels[..whole].iter().enumerate() {
            let (stretches, _) = lines[panel * rows.len() + index].as_chunks_mut::<STRETCH>();
            for (stretch, offsets) in stretches.iter_mut().zip(offsets.as_chunks::<STRETCH>().0) {
                stretch.copy_from_slice(&source[row as usize + offsets[0] as usize..][..STRETCH]);
            }
        }
    }
    for (panel, offsets) in columns.chunks(WIDTH).enumerate().skip(whole) {
        let lines = &mut lines[panel * rows.len()..][..rows.len()];
        let (stretches, rest) = offsets.as_chunks::<STRETCH>();
        if rest.is_empty() && stretches.iter().all(|stretch| are_neighbours(stretch)) {
            copy_panel(source, rows, stretches, lines);
            continue;
        }
        if offsets.len() < WIDTH {
            lines.fill([0.0; WIDTH]);
        }
        gather_panel(source, rows, offsets, lines);
    }
}

/// Fills a panel whose columns are `stretches`, which may be too few for its width.
#[inline(always)]
fn copy_panel<const WIDTH: usize>(
    source: &[f32],
    rows: &[u32],
    stretches: &[[u32; STRETCH]],
    lines: &mut [[f32; WIDTH]],
) {
    for (line, &row) in lines.iter_mut().zip(rows) {
        for (index, copy) in line.as_chunks_mut::<STRETCH>().0.iter_mut().enumerate() {
            copy.copy_from_slice(match stretches.get(index) {
                Some(offsets) => &source[row as usize + offsets[0] as usize..][..STRETCH],
                None => &[0.0; STRETCH],
            });
        }
    }
}

/// Fills a panel whose columns are not adjacent in memory. Where its rows are adjacent, it
/// transposes small squares in registers; elsewhere it copies single elements.
#[inline(always)]
fn gather_panel<const WIDTH: usize>(
    source: &[f32],
    rows: &[u32],
    columns: &[u32],
    lines: &mut [[f32; WIDTH]],
) {
    for (rows, lines) in rows.chunks(STRETCH).zip(lines.chunks_mut(STRETCH)) {
        let mut done = 0;
        if let Ok(lines) = <&mut [_; STRETCH]>::try_from(&mut *lines)
            && are_neighbours(rows)
        {
            // Each column is a cache line of the source, which is used up at once.
            for offsets in columns.as_chunks::<SQUARE>().0 {
                let start = |column: usize| rows[0] as usize + offsets[column] as usize;
                let (a, b) = (squares(source, start(0)), squares(source, start(1)));
                let (c, d) = (squares(source, start(2)), squares(source, start(3)));
                for index in 0..STRETCH / SQUARE {
                    let square = transposed([a[index], b[index], c[index], d[index]]);
                    for (line, row) in lines[index * SQUARE..].iter_mut().zip(&square) {
                        line[done..][..SQUARE].copy_from_slice(row);
                    }
                }
                done += SQUARE;
            }
        }
        for (line, &row) in lines.iter_mut().zip(rows).filter(|_| done < columns.len()) {
            let row = &source[row as usize..];
            for (element, &offset) in line[done..].iter_mut().zip(&columns[done..]) {
                *element = row[offset as usize];
            }
        }
    }
}

/// The stretch at `start`, cut into one line for each square that it crosses.
#[inline(always)]
fn squares(source: &[f32], start: usize) -> &[[f32; SQUARE]] {
    source[start..][..STRETCH].as_chunks().0
}

#[inline(always)]
pub fn are_finite(values: &[f32]) -> bool {
    let largest = values
        .iter()
        .map(|value| value.abs().to_bits())
        .fold(0, u32::max);
    largest < f32::INFINITY.to_bits()
}

/// Packs a whole operand in a step of its own, for weights that several products will read.
///
/// Each panel ends with one extra line, which is NaN if any of its elements is not finite.
#[derive(Clone, PartialEq)]
pub struct Pack {
    operand: Matrices,
    width: usize,
}

/// Where the parts of a product find their rows in the output of a [`Pack`].
pub(super) struct Packed {
    /// The lines in each panel.
    pub(super) lines: usize,
    /// For each part, its rows as ranges of consecutive rows.
    pub(super) runs: Vec<Vec<Range<usize>>>,
}

impl Pack {
    /// One packing that every part can read. There is none if the parts differ in their columns, or
    /// if their rows are too scattered for it to save time.
    pub(super) fn serving(parts: &[Part], width: usize) -> Option<(Self, Packed)> {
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
            lines: rows.len() + 1,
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

    /// The shape of the output: batches, panels, lines, columns.
    pub fn shape(&self) -> [usize; 4] {
        let Matrices {
            batches,
            rows,
            columns,
        } = &self.operand;
        [
            batches.len(),
            columns.len().div_ceil(self.width),
            rows.len() + 1,
            self.width,
        ]
    }

    /// Packs `operand` into `chunk`: whole panels, from element `start` of the output on.
    pub fn fill(&self, isa: Isa, operand: &[f32], start: usize, chunk: &mut [f32]) {
        let Matrices {
            batches,
            rows,
            columns,
        } = &self.operand;
        let [_, panels, depth, width] = self.shape();
        for (index, panel) in (start / (depth * width)..).zip(chunk.chunks_mut(depth * width)) {
            let source = &operand[batches[index / panels] as usize..];
            let first = index % panels * width;
            let columns = &columns[first..columns.len().min(first + width)];
            let (panel, verdict) = panel.split_at_mut(rows.len() * width);
            vectorized!(isa, {
                match width {
                    16 => pack::<16>(source, rows, columns, panel),
                    _ => pack::<64>(source, rows, columns, panel),
                }
                verdict.fill(if are_finite(panel) { 0.0 } else { f32::NAN });
            });
        }
    }
}

/// The positions of `wanted` in the sorted `rows`, merged into ranges where they are consecutive.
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
