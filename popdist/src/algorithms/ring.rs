//! The ring algorithms, which send the fewest bytes. Each instance sends only to the next one.
//!
//! Each member has one *row* of the buffer, and a call reduces one or more *segments* of the rows.
//! A segment is cut into one *slice* for each member, and a slice into *pieces*.
//!
//! Slice s starts at member s and travels round the ring, taking in each following member's row. If
//! member s is not the first member of its instance, the slice returns to that instance in one more
//! hop, to take in the members before s. The finished total then travels on to whoever needs it.
//!
//! Pieces are small, so that one is added and passed on while it is still in the cache. A *wave* is
//! a few pieces of every slice. It is planned hop by hop, which fixes the order of the bytes on
//! each channel.

use std::ops::Range;

use super::{
    plan::{Local, Planner, Region, Span},
    team::{Team, part},
};
use crate::{Result, element::Left};

/// A wave holds at most this many pieces of each slice, however small they are.
const COLUMNS_MAX: usize = 32;

/// Where the rows of this instance's members lie in the output, in bytes.
#[derive(Clone, Copy)]
pub struct Rows {
    pub start: usize,
    /// The distance from one row to the next. It is zero if all local members use the same row.
    pub pitch: usize,
}

impl Rows {
    pub const SINGLE: Self = Self { start: 0, pitch: 0 };

    pub fn span(self, row: usize, bytes: Range<usize>) -> Span {
        let offset = self.start + row * self.pitch;
        Region::Output.span(bytes).shifted(offset)
    }
}

/// How far each total travels from the member that completes it.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Stay,
    NextInstance,
    Everyone,
}

/// What the ring does with the rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// They hold finished totals, which are only passed on.
    PassOn,
    ReduceInPlace,
    /// They lie in the input and stay as they are. The output is one row.
    ReduceFromInput,
}

pub struct Ring<'a> {
    pub team: &'a Team,
    pub rows: Rows,
    pub element_bytes: usize,
    pub work: Work,
    pub reach: Reach,
}

/// The same piece of every slice of one segment.
#[derive(Clone, Copy, Default)]
struct Column {
    segment: usize,
    index: usize,
    count: usize,
}

impl Ring<'_> {
    /// Plans the whole call, wave by wave. The ranges in `segments` count elements, not bytes.
    pub fn plan(&self, planner: &mut Planner, segments: &[Range<usize>]) -> Result<()> {
        let tuning = self.team.tuning;
        let mut wave = [Column::default(); COLUMNS_MAX];
        let (mut columns, mut wave_bytes) = (0, 0);
        for (segment, elements) in segments.iter().enumerate() {
            let slice_bytes = elements.len().div_ceil(self.team.members()) * self.element_bytes;
            // An odd count keeps pieces off page boundaries, where some CPUs copy slowly.
            let count = slice_bytes.div_ceil(tuning.piece_bytes) | usize::from(slice_bytes > 0);
            for index in 0..count {
                wave[columns] = Column {
                    segment,
                    index,
                    count,
                };
                columns += 1;
                wave_bytes += slice_bytes.div_ceil(count);
                if columns == COLUMNS_MAX || wave_bytes >= tuning.wave_bytes {
                    self.plan_wave(planner, segments, &wave[..columns]);
                    planner.end_wave()?;
                    (columns, wave_bytes) = (0, 0);
                }
            }
        }
        self.plan_wave(planner, segments, &wave[..columns]);
        Ok(())
    }

    fn plan_wave(&self, planner: &mut Planner, segments: &[Range<usize>], wave: &[Column]) {
        let team = self.team;
        for hop in 0..=team.size() + self.onward_hops() {
            let origin = team.members_at(team.behind(hop));
            for slice in origin.clone() {
                for column in wave {
                    let elements = part(&segments[column.segment], slice, team.members());
                    let piece = part(&elements, column.index, column.count);
                    let bytes = piece.start * self.element_bytes..piece.end * self.element_bytes;
                    let start_row = slice - origin.start;
                    match self.work {
                        _ if bytes.is_empty() => {}
                        Work::ReduceFromInput => {
                            self.plan_hop_from_input(planner, hop, start_row, bytes);
                        }
                        _ => self.plan_hop(planner, hop, start_row, bytes),
                    }
                }
            }
        }
    }

    /// Plans what this instance does with one piece. The piece started `hop` instances before this
    /// one, in row `start_row` of that instance.
    fn plan_hop(&self, planner: &mut Planner, hop: usize, start_row: usize, bytes: Range<usize>) {
        let team = self.team;
        let row = |row| self.rows.span(row, bytes.clone());
        let last_row = team.local_members() - 1;
        let complete_at = team.size() - usize::from(start_row == 0);
        let final_hop = complete_at + self.onward_hops();
        if hop > final_hop || (self.work == Work::PassOn && hop < complete_at) {
            return;
        }
        let held_in = match hop {
            _ if hop > complete_at => 0,
            _ if hop == team.size() => start_row - 1,
            _ => last_row,
        };
        let steps_needed = if hop > complete_at {
            planner.receive(team.peer(team.behind(1)), row(0), None);
            true
        } else if self.work == Work::ReduceInPlace {
            self.plan_reduction(planner, hop, start_row, held_in, &bytes)
        } else {
            false
        };
        if hop < final_hop && team.size() > 1 {
            let next = team.peer(team.ahead(1));
            match steps_needed {
                true => planner.send(next, row(held_in)),
                false => planner.send_at_once(next, row(held_in)),
            }
        }
        let is_wanted_in_every_row = self.reach == Reach::Everyone && self.rows.pitch > 0;
        if hop >= complete_at && is_wanted_in_every_row && last_row > 0 {
            planner.local(Local::Replicate {
                source: row(held_in),
                first: row(0),
                pitch: self.rows.pitch,
                rows: last_row + 1,
            });
        }
    }

    /// Plans how this instance's rows, up to row `last`, are combined into the piece. Returns false
    /// if that takes no step, so that the piece can be sent at once.
    fn plan_reduction(
        &self,
        planner: &mut Planner,
        hop: usize,
        start_row: usize,
        last: usize,
        bytes: &Range<usize>,
    ) -> bool {
        let team = self.team;
        let row = |row| self.rows.span(row, bytes.clone());
        let first = if hop == 0 { start_row } else { 0 };
        if hop > 0 && team.size() == 1 {
            planner.local(Local::Combine {
                source: row(team.members() - 1),
                target: row(0),
            });
        } else if hop > 0 {
            planner.receive(team.peer(team.behind(1)), row(0), Some(Left::Source));
        }
        if last > first {
            planner.local(Local::Accumulate {
                first: row(first),
                pitch: self.rows.pitch,
                rows: last - first,
            });
        }
        hop > 0 || last > first
    }

    /// [`Self::plan_hop`] for rows that must stay as they are: the piece grows in the output.
    fn plan_hop_from_input(
        &self,
        planner: &mut Planner,
        hop: usize,
        start_row: usize,
        bytes: Range<usize>,
    ) {
        let (team, pitch) = (self.team, self.rows.pitch);
        let row = |row: usize| Region::Input.span(bytes.clone()).shifted(row * pitch);
        let total = Region::Output.span(bytes.clone());
        let complete_at = team.size() - usize::from(start_row == 0);
        let final_hop = complete_at + self.onward_hops();
        let next = (hop < final_hop && team.size() > 1).then(|| team.peer(team.ahead(1)));
        let rows = match hop {
            _ if hop > final_hop => return,
            _ if hop > complete_at => 0..0,
            0 => start_row + 1..team.local_members(),
            _ if hop == team.size() => 0..start_row,
            _ => 0..team.local_members(),
        };
        match (hop, next) {
            (0, Some(next)) if rows.is_empty() => {
                return planner.send_at_once(next, row(start_row));
            }
            (0, _) => planner.copy(row(start_row), total),
            _ if team.size() > 1 => planner.receive(team.peer(team.behind(1)), total, None),
            _ => {}
        }
        if !rows.is_empty() {
            planner.local(Local::Absorb {
                first: row(rows.start),
                pitch,
                rows: rows.len(),
                target: total,
            });
        }
        if let Some(next) = next {
            planner.send(next, total);
        }
    }

    fn onward_hops(&self) -> usize {
        match self.reach {
            Reach::Stay => 0,
            Reach::NextInstance => 1.min(self.team.size() - 1),
            Reach::Everyone => self.team.size() - 1,
        }
    }
}

/// Passes each position's block of `region` to all others. Block p is
/// `boundary(p)..boundary(p + 1)`.
pub fn circulate(
    planner: &mut Planner,
    team: &Team,
    region: Region,
    boundary: impl Fn(usize) -> usize,
) -> Result<()> {
    let block = |position| boundary(position)..boundary(position + 1);
    let (previous, next) = (team.peer(team.behind(1)), team.peer(team.ahead(1)));
    let longest = (0..team.size()).map(|p| block(p).len()).max().unwrap_or(0);
    let waves = longest.div_ceil(team.tuning.wave_bytes);
    for wave in 0..waves {
        for hop in 0..team.size() {
            let in_wave = part(&block(team.behind(hop)), wave, waves);
            let pieces = in_wave.len().div_ceil(team.tuning.piece_bytes);
            for index in 0..pieces {
                let piece = region.span(part(&in_wave, index, pieces));
                if hop == 0 {
                    planner.send_at_once(next, piece);
                    continue;
                }
                planner.receive(previous, piece, None);
                if hop + 1 < team.size() {
                    planner.send(next, piece);
                }
            }
        }
        planner.end_wave()?;
    }
    Ok(())
}
