//! Matrices described by tables of offsets, so that one kernel reads any layout in place.

use crate::finish::Operand;
use crate::walk::Relocation;
use std::ops::Deref;
use std::sync::Arc;

/// Where each index of one axis starts in a buffer.
#[derive(Clone, PartialEq)]
pub struct Offsets {
    values: Arc<[u32]>,
    largest: usize,
    contiguous: bool,
}

impl Offsets {
    pub fn new(values: impl IntoIterator<Item = usize>) -> Self {
        // A tensor has at most 2^31 elements.
        let values: Arc<[u32]> = values.into_iter().map(|value| value as u32).collect();
        let largest = values.iter().max().map_or(0, |&value| value as usize);
        let contiguous = values
            .iter()
            .enumerate()
            .all(|(index, &value)| index == value as usize);
        Self {
            values,
            largest,
            contiguous,
        }
    }

    pub fn strided(count: usize, stride: usize) -> Self {
        Self::new((0..count).map(|index| index * stride))
    }

    /// Every sum of one offset from each axis, the last axis varying fastest.
    pub fn grid(axes: impl IntoIterator<Item = Self>) -> Self {
        let sums = axes.into_iter().fold(vec![0], |outer, axis| {
            let cells = outer
                .iter()
                .flat_map(|base| axis.iter().map(move |&step| base + step as usize));
            cells.collect()
        });
        Self::new(sums)
    }

    /// Whether the offsets are 0, 1, 2, …
    pub fn is_contiguous(&self) -> bool {
        self.contiguous
    }
}

impl Deref for Offsets {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.values
    }
}

/// A batch of matrices: element `(batch, row, column)` lies at the sum of the three offsets.
#[derive(Clone, PartialEq)]
pub struct Matrices {
    pub batches: Offsets,
    pub rows: Offsets,
    pub columns: Offsets,
}

impl Matrices {
    pub fn transposed(&self) -> Self {
        Self {
            batches: self.batches.clone(),
            rows: self.columns.clone(),
            columns: self.rows.clone(),
        }
    }

    /// The same elements after each has moved, if tables of offsets can still describe them.
    pub(super) fn relocated(&self, to: &Relocation) -> Option<Self> {
        let moved = |axis: &Offsets, start: usize| {
            Offsets::new(axis.iter().map(|&at| start + to.distance(at as usize)))
        };
        let is_separable =
            !self.is_empty() && to.keeps_sums_of([&self.batches, &self.rows, &self.columns]);
        is_separable.then(|| Self {
            batches: moved(&self.batches, to.start()),
            rows: moved(&self.rows, 0),
            columns: moved(&self.columns, 0),
        })
    }

    /// Whether `operand` has adjacent values for each row. The columns are contiguous.
    pub(super) fn suits(&self, operand: Operand) -> bool {
        let ends_within = |start: u32, len: usize| start as usize % len + self.columns.len() <= len;
        match operand {
            Operand::Row { len } => {
                self.rows
                    .iter()
                    .all(|&row| (row as usize).is_multiple_of(len))
                    && self.batches.iter().all(|&batch| ends_within(batch, len))
            }
            Operand::Repeated { len, .. } => (self.batches.iter())
                .all(|batch| self.rows.iter().all(|row| ends_within(batch + row, len))),
            _ => true,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.batches.is_empty() || self.rows.is_empty() || self.columns.is_empty()
    }

    /// Whether every element lies within a buffer of `len`.
    pub(super) fn fits(&self, len: usize) -> bool {
        self.is_empty() || self.batches.largest + self.rows.largest + self.columns.largest < len
    }
}

/// One `c = a × b` for each batch.
///
/// No two elements of `c`, in this or another part of the same product, may share an offset.
#[derive(Clone)]
pub struct Part {
    pub a: Matrices,
    pub b: Matrices,
    pub c: Matrices,
}

impl Part {
    /// `cᵀ = bᵀ × aᵀ`: the same bits, with the operands in each other's place.
    pub fn swapped(&self) -> Self {
        Self {
            a: self.b.transposed(),
            b: self.a.transposed(),
            c: self.c.transposed(),
        }
    }

    pub(super) fn is_well_formed(&self) -> bool {
        let Self { a, b, c } = self;
        c.columns.is_contiguous()
            && [a.batches.len(), b.batches.len()] == [c.batches.len(); 2]
            && a.rows.len() == c.rows.len()
            && a.columns.len() == b.rows.len()
            && b.columns.len() == c.columns.len()
    }

    pub(super) fn multiply_adds(&self) -> usize {
        self.c.batches.len() * self.c.rows.len() * self.c.columns.len() * self.b.rows.len()
    }

    /// Its time in multiply-adds. With few rows, reading the right operand takes longer than they do.
    pub(super) fn work(&self) -> usize {
        const LEAST_ROWS: usize = 8;
        self.c.batches.len()
            * self.c.rows.len().max(LEAST_ROWS)
            * self.c.columns.len()
            * self.b.rows.len()
    }
}

/// Whether no two elements of the parts' outputs have the same offset. The parts are well formed.
pub(super) fn outputs_are_disjoint(parts: &[Part]) -> bool {
    const BITS: usize = u64::BITS as usize;
    let end = |c: &Matrices| c.batches.largest + c.rows.largest + c.columns.len();
    let len = parts.iter().map(|part| end(&part.c)).max().unwrap_or(0);
    // A bit for each element of the output says whether an earlier row covers it.
    let mut covered = vec![0u64; len.div_ceil(BITS)];
    for Part { c, .. } in parts {
        for &batch in c.batches.iter() {
            for &row in c.rows.iter() {
                let mut at = batch as usize + row as usize;
                let end = at + c.columns.len();
                while at < end {
                    let count = (BITS - at % BITS).min(end - at);
                    let mask = u64::MAX >> (BITS - count) << (at % BITS);
                    if covered[at / BITS] & mask != 0 {
                        return false;
                    }
                    covered[at / BITS] |= mask;
                    at += count;
                }
            }
        }
    }
    true
}
