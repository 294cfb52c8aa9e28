//! The buffers of a call, and the steps that involve no peer.

use super::{
    plan::{Local, Region, Span},
    team::part,
};
use crate::element::{Kernel, Left};

pub struct Memory<'a> {
    pub input: &'a [u8],
    pub output: &'a mut [u8],
    pub scratch: &'a mut [u8],
}

impl Memory<'_> {
    pub(super) fn read(&self, span: Span) -> &[u8] {
        match span.region {
            Region::Input => &self.input[span.range()],
            Region::Output => &self.output[span.range()],
            Region::Scratch => &self.scratch[span.range()],
        }
    }

    pub(super) fn write(&mut self, span: Span) -> &mut [u8] {
        match span.region {
            // The root of a broadcast receives headers, with no bytes after them.
            Region::Input if span.len == 0 => &mut [],
            Region::Input => unreachable!("no algorithm writes to the input"),
            Region::Output => &mut self.output[span.range()],
            Region::Scratch => &mut self.scratch[span.range()],
        }
    }

    pub(super) fn apply(&mut self, work: Local, kernel: Kernel) {
        match work {
            Local::Copy { source, target } => self.copy(source, target),
            Local::Combine { source, target } => self.combine(source, target, kernel),
            Local::Accumulate { first, pitch, rows } => {
                for source in (0..rows).map(|row| first.shifted(row * pitch)) {
                    self.combine(source, source.shifted(pitch), kernel);
                }
            }
            Local::Absorb {
                first,
                pitch,
                rows,
                target,
            } => {
                for row in 0..rows {
                    let (source, target) = self.pair(first.shifted(row * pitch), target);
                    kernel.combine(target, source, Left::Target);
                }
            }
            Local::Replicate {
                source,
                first,
                pitch,
                rows,
            } => (0..rows).for_each(|row| self.copy(source, first.shifted(row * pitch))),
            Local::Fold { rows, target } => self.fold(rows, target, kernel),
        }
    }

    fn copy(&mut self, source: Span, target: Span) {
        if source != target {
            let (source, target) = self.pair(source, target);
            target.copy_from_slice(source);
        }
    }

    fn combine(&mut self, source: Span, target: Span, kernel: Kernel) {
        let (source, target) = self.pair(source, target);
        kernel.combine(target, source, Left::Source);
    }

    fn fold(&mut self, rows: usize, target: Span, kernel: Kernel) {
        let size = kernel.data_type.size();
        let (gathered, total) = self.pair(Region::Scratch.span(0..rows * target.len), target);
        for first in 0..rows {
            let slice = part(&(0..target.len / size), first, rows);
            let bytes = slice.start * size..slice.end * size;
            if bytes.is_empty() {
                continue;
            }
            let row = |row: usize| &gathered[row * target.len..][bytes.clone()];
            let total = &mut total[bytes.clone()];
            total.copy_from_slice(row(first));
            for next in (first + 1..rows).chain(0..first) {
                kernel.combine(total, row(next), Left::Target);
            }
        }
    }

    fn pair(&mut self, source: Span, target: Span) -> (&[u8], &mut [u8]) {
        let (from, to) = (source.range(), target.range());
        match (source.region, target.region) {
            (Region::Input, Region::Output) => (&self.input[from], &mut self.output[to]),
            (Region::Input, Region::Scratch) => (&self.input[from], &mut self.scratch[to]),
            (Region::Output, Region::Scratch) => (&self.output[from], &mut self.scratch[to]),
            (Region::Scratch, Region::Output) => (&self.scratch[from], &mut self.output[to]),
            (Region::Output, Region::Output) => {
                let disjoint = self.output.get_disjoint_mut([from, to]);
                let [source, target] = disjoint.expect("rows do not overlap");
                (source, target)
            }
            regions => unreachable!("no algorithm copies between {regions:?}"),
        }
    }
}
