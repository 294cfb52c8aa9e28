//! A session's memory, and the kernels' view of it.

use super::Position;
use crate::error::{Error, Result};
use crate::tensor::Word;
use memmap2::MmapMut;
use std::sync::Arc;

/// Buffers start on a cache line.
pub const ALIGNMENT: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct AreaId(usize);

/// Which row of an area a micro-batch uses.
#[derive(Clone)]
pub enum Rows {
    Single,
    /// There is a row for each micro-batch in flight.
    PerSlot(usize),
    /// The row of each local replica.
    PerReplica(Vec<usize>),
    /// The rows are `[batches / every, accumulation, replicas]`. Each `every` consecutive batches
    /// write the same rows, so the last of them remains.
    PerMicroBatch {
        batches: usize,
        every: usize,
        accumulation: usize,
        replicas: usize,
    },
}

impl Rows {
    fn count(&self) -> usize {
        match *self {
            Self::Single => 1,
            Self::PerSlot(slots) => slots,
            Self::PerReplica(ref rows) => rows.iter().max().map_or(0, |last| last + 1),
            Self::PerMicroBatch {
                batches,
                every,
                accumulation,
                replicas,
            } => (batches / every)
                .saturating_mul(accumulation)
                .saturating_mul(replicas),
        }
    }

    #[inline]
    fn at(&self, position: Position) -> usize {
        match *self {
            Self::Single => 0,
            Self::PerSlot(_) => position.slot,
            Self::PerReplica(ref rows) => rows[position.local_replica],
            Self::PerMicroBatch {
                every,
                accumulation,
                replicas,
                ..
            } => {
                (position.batch / every * accumulation + position.accumulation) * replicas
                    + position.local_replica
            }
        }
    }
}

/// Rows of equal length, zeroed at first.
#[derive(Clone)]
struct Area {
    /// Keeps `base` mapped.
    _map: Arc<MmapMut>,
    base: *mut u8,
    len: usize,
    row_bytes: usize,
    rows: Rows,
}

// SAFETY: the area keeps its mapping alive, and `Memory` says who may touch it when.
unsafe impl Send for Area {}
// SAFETY: as above.
unsafe impl Sync for Area {}

/// Where a buffer lies: the same range of bytes in each row of an area.
#[derive(Clone, Copy)]
pub struct Place {
    pub area: AreaId,
    pub offset: usize,
    pub bytes: usize,
}

impl Place {
    pub(super) fn overlaps(self, other: Self) -> bool {
        self.area == other.area
            && self.offset.max(other.offset)
                < (self.offset + self.bytes).min(other.offset + other.bytes)
    }
}

#[derive(Default)]
pub struct Memory {
    areas: Vec<Area>,
}

impl Memory {
    pub fn add_area(&mut self, row_bytes: usize, rows: Rows) -> Result<AreaId> {
        let len = row_bytes.saturating_mul(rows.count());
        let slack = if len >= HUGE_PAGE / 2 {
            2 * HUGE_PAGE
        } else {
            ALIGNMENT
        };
        let mut map = MmapMut::map_anon(len.saturating_add(slack)).map_err(|error| {
            Error::OutOfMemory(format!(
                "cannot allocate {len} bytes ({error}); try a smaller batch"
            ))
        })?;
        let start = map.as_mut_ptr();
        let base = start.wrapping_add(start.align_offset(slack / 2));
        #[cfg(target_os = "linux")]
        if slack > ALIGNMENT {
            // Only a hint: huge pages spare the strided reads of a product their TLB misses.
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        self.areas.push(Area {
            _map: Arc::new(map),
            base,
            len,
            row_bytes,
            rows,
        });
        Ok(AreaId(self.areas.len() - 1))
    }

    /// A second way into the same areas, for another thread.
    ///
    /// # Safety
    ///
    /// While one of the two writes an area or lends it out mutably, the other keeps away from it.
    pub unsafe fn alias(&self) -> Self {
        Self {
            areas: self.areas.clone(),
        }
    }

    /// All rows of an area.
    pub fn area<T: Word>(&self, id: AreaId) -> &[T] {
        let area = &self.areas[id.0];
        // SAFETY: the mapping covers `len`. It is written only under `&mut self`, or under
        // `Memory::views`, whose callers hold no such borrow.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(area.base, area.len) })
    }

    pub fn area_mut<T: Word>(&mut self, id: AreaId) -> &mut [T] {
        let [area] = self.areas_mut([id]);
        area
    }

    /// All rows of several different areas.
    pub fn areas_mut<T: Word, const N: usize>(&mut self, ids: [AreaId; N]) -> [&mut [T]; N] {
        let areas = self
            .areas
            .get_disjoint_mut(ids.map(|id| id.0))
            .expect("different areas");
        areas.map(|area| {
            // SAFETY: each mapping covers its `len`, and is borrowed exclusively.
            bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(area.base, area.len) })
        })
    }

    /// The buffers of one step for the micro-batch at `position`.
    ///
    /// # Safety
    ///
    /// While the views live, nothing else may write `inputs` or touch `outputs` in that
    /// micro-batch's rows, and no output may overlap another place of the step.
    pub(super) unsafe fn views<'a>(
        &'a self,
        position: Position,
        inputs: &'a [Place],
        outputs: &'a [Place],
    ) -> (Inputs<'a>, Outputs<'a>) {
        let view = |places| View {
            memory: self,
            position,
            places,
        };
        (Inputs(view(inputs)), Outputs(view(outputs)))
    }
}

#[derive(Clone, Copy)]
struct View<'a> {
    memory: &'a Memory,
    position: Position,
    places: &'a [Place],
}

impl View<'_> {
    #[inline]
    fn bytes(&self, index: usize) -> *mut [u8] {
        let place = self.places[index];
        let area = &self.memory.areas[place.area.0];
        let start = area.rows.at(self.position) * area.row_bytes + place.offset;
        assert!(start + place.bytes <= area.len, "a buffer lies in its area");
        std::ptr::slice_from_raw_parts_mut(area.base.wrapping_add(start), place.bytes)
    }
}

/// The buffers that a kernel reads.
#[derive(Clone, Copy)]
pub struct Inputs<'a>(View<'a>);

impl<'a> Inputs<'a> {
    pub fn get<T: Word>(&self, index: usize) -> &'a [T] {
        // SAFETY: the bytes are mapped, and the contract of `Memory::views` keeps writers away.
        bytemuck::cast_slice(unsafe { &*self.0.bytes(index) })
    }
}

/// The buffers that a kernel writes.
pub struct Outputs<'a>(View<'a>);

impl<'a> Outputs<'a> {
    /// The next output.
    pub fn take<T: Word>(&mut self) -> &'a mut [T] {
        let bytes = self.0.bytes(0);
        self.0.places = &self.0.places[1..];
        // SAFETY: the bytes are mapped, each output is handed out once, and the contract of
        // `Memory::views` keeps everyone else away.
        bytemuck::cast_slice_mut(unsafe { &mut *bytes })
    }
}
