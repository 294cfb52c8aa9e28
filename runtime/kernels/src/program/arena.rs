//! Finds room for buffers, reusing that of the ones that are no longer needed.

use super::memory::ALIGNMENT;
use std::collections::HashMap;
use std::ops::Range;

#[derive(Default)]
pub(super) struct Arena {
    /// The byte ranges in use, sorted by their start.
    taken: Vec<Range<usize>>,
    pub(super) peak: usize,
    /// The free offsets, if each place only ever holds buffers of one size.
    free_by_size: Option<HashMap<usize, Vec<usize>>>,
}

impl Arena {
    /// An arena that takes more room, so that a thread's share of a place is always the same. A
    /// write is slow while another core's cache holds the line.
    pub(super) fn by_size() -> Self {
        Self {
            free_by_size: Some(HashMap::new()),
            ..Self::default()
        }
    }

    /// The offset of the tightest gap that holds `bytes`, or of a place of just that size.
    pub(super) fn take(&mut self, bytes: usize) -> usize {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        if let Some(free) = &mut self.free_by_size {
            let reused = free.get_mut(&bytes).and_then(Vec::pop);
            let offset = reused.unwrap_or(self.peak);
            let index = self.taken.partition_point(|range| range.start < offset);
            return self.insert(index, offset..offset + bytes);
        }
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
        self.insert(index, offset..offset + bytes)
    }

    fn insert(&mut self, index: usize, range: Range<usize>) -> usize {
        self.peak = self.peak.max(range.end);
        self.taken.insert(index, range.clone());
        range.start
    }

    pub(super) fn release(&mut self, offset: usize) {
        if let Ok(index) = self
            .taken
            .binary_search_by_key(&offset, |range| range.start)
        {
            let bytes = self.taken.remove(index).len();
            if let Some(free) = &mut self.free_by_size {
                free.entry(bytes).or_default().push(offset);
            }
        }
    }
}
