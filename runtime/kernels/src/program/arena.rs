//! Finds room for buffers, reusing that of the ones that are no longer needed.

use super::memory::ALIGNMENT;
use std::ops::Range;

#[derive(Default)]
pub(super) struct Arena {
    /// The byte ranges in use, sorted by their start.
    taken: Vec<Range<usize>>,
    pub(super) peak: usize,
}

impl Arena {
    /// The offset of the tightest gap that holds `bytes`.
    pub(super) fn take(&mut self, bytes: usize) -> usize {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let ends = std::iter::once(0).chain(self.taken.iter().map(|range| range.end));
        let starts = self
            .taken
            .iter()
            .map(|range| range.start)
            .chain([usize::MAX]);
        let gaps = ends
            .zip(starts)
            .enumerate()
            .filter(|(_, (from, to))| to - from >= bytes);
        let (index, (offset, _)) = gaps
            .min_by_key(|(_, (from, to))| to - from)
            .expect("the last gap is endless");
        self.taken.insert(index, offset..offset + bytes);
        self.peak = self.peak.max(offset + bytes);
        offset
    }

    pub(super) fn release(&mut self, offset: usize) {
        if let Ok(index) = self
            .taken
            .binary_search_by_key(&offset, |range| range.start)
        {
            self.taken.remove(index);
        }
    }
}
