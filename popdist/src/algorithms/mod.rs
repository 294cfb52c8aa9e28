//! The collective algorithms, which decide which bytes go where and when. They do no I/O, so the
//! same code runs on real channels and in the simulation.
//!
//! Every call begins with a header that describes it, and the receiver compares that with its own.
//! Each algorithm is arranged so that an instance can finish only after such a check has reached
//! it, directly or through others, from every other instance. So if one instance made a different
//! call, none of them returns a result.

mod doubling;
mod executor;
mod memory;
mod plan;
mod ring;
#[cfg(test)]
mod simulation;
mod team;

use std::ops::Range;

pub use self::{
    doubling::agree,
    executor::{Executor, Fault, Progress, Wire},
    memory::Memory,
    plan::{Plan, Planner, Workspace},
    ring::Rows,
    team::{Team, Tuning, part},
};
use self::{
    plan::{Local, Region},
    ring::{Reach, Ring, Work},
};
use crate::{Result, element::Left};

/// The algorithms for small buffers gather everything in a scratch buffer of at most this size.
const SCRATCH_BYTES_MAX: usize = 2 << 20;

/// A collective, with its sizes in bytes unless they say otherwise.
#[derive(Clone, Copy)]
pub enum Collective<'a> {
    Barrier,
    /// Leaves the total in every row.
    AllReduce {
        rows: Rows,
        elements: usize,
    },
    /// Reads one row for each local member from the input, and leaves the total in the output.
    AllReduceFromInput {
        elements: usize,
    },
    /// Cuts the buffer into one slice for each instance, and leaves the total of slice p with the
    /// instance at position p.
    ReduceScatter {
        elements: usize,
    },
    ReduceScatterSegments {
        rows: Rows,
        segments: &'a [Range<usize>],
    },
    AllGatherSegments {
        segments: &'a [Range<usize>],
    },
    /// Works in place. Each instance has already put its own block where it belongs in the output.
    AllGather(Blocks<'a>),
    /// The root only reads its input, and the others only write their output.
    Broadcast {
        root: usize,
        bytes: usize,
    },
    Gather {
        root: usize,
        blocks: Blocks<'a>,
    },
    Scatter {
        root: usize,
        bytes: usize,
    },
    AllToAll {
        bytes: usize,
    },
    Send {
        bytes: usize,
    },
    Receive {
        bytes: usize,
    },
}

/// How a buffer is divided among the positions of a team.
#[derive(Clone, Copy)]
pub enum Blocks<'a> {
    Even(usize),
    /// Holds the offset at which each block starts, followed by the end of the last block.
    Uneven(&'a [usize]),
}

impl Blocks<'_> {
    fn boundary(self, position: usize) -> usize {
        match self {
            Self::Even(bytes) => position * bytes,
            Self::Uneven(boundaries) => boundaries[position],
        }
    }

    fn block(self, position: usize) -> Range<usize> {
        self.boundary(position)..self.boundary(position + 1)
    }
}

/// Plans this instance's part in `collective`.
pub fn plan(
    planner: &mut Planner,
    team: &Team,
    element_bytes: usize,
    collective: Collective,
) -> Result<()> {
    let mut algorithms = Algorithms {
        planner,
        team,
        element_bytes,
    };
    let other = || team.peer(team.ahead(1));
    match collective {
        Collective::Barrier => agree(planner, team),
        Collective::AllReduce { rows, elements } => return algorithms.all_reduce(rows, elements),
        Collective::AllReduceFromInput { elements } => {
            let (whole, pitch) = (0..elements, elements * element_bytes);
            let rows = Rows { start: 0, pitch };
            return algorithms.ring(rows, &[whole], Work::ReduceFromInput, Reach::Everyone);
        }
        Collective::ReduceScatter { elements } => return algorithms.reduce_scatter(elements),
        Collective::ReduceScatterSegments { rows, segments } => {
            return algorithms.ring(rows, segments, Work::ReduceInPlace, Reach::Stay);
        }
        Collective::AllGatherSegments { segments } => {
            return algorithms.ring(Rows::SINGLE, segments, Work::PassOn, Reach::Everyone);
        }
        Collective::AllGather(blocks) => {
            return algorithms.all_gather(Region::Output, |p| blocks.boundary(p));
        }
        Collective::Broadcast { root, bytes } => {
            let region = if team.me == root {
                Region::Input
            } else {
                Region::Output
            };
            return algorithms.all_gather(region, only(root, bytes));
        }
        Collective::Gather { root, blocks } => algorithms.gather(root, blocks),
        Collective::Scatter { root, bytes } => algorithms.scatter(root, bytes),
        Collective::AllToAll { bytes } => algorithms.all_to_all(bytes),
        Collective::Send { bytes } => planner.send(other(), Region::Input.span(0..bytes)),
        Collective::Receive { bytes } => {
            planner.receive(other(), Region::Output.span(0..bytes), None);
        }
    }
    Ok(())
}

/// The boundaries of blocks that are all empty but the root's.
fn only(root: usize, bytes: usize) -> impl Fn(usize) -> usize {
    move |position| if position > root { bytes } else { 0 }
}

struct Algorithms<'a, 'b> {
    planner: &'a mut Planner<'b>,
    team: &'a Team,
    element_bytes: usize,
}

impl Algorithms<'_, '_> {
    /// Whether `blocks` blocks of `bytes` each should be gathered everywhere in log N hops.
    fn is_small(&self, bytes: usize, blocks: usize) -> bool {
        bytes <= self.team.tuning.small_bytes && bytes * blocks <= SCRATCH_BYTES_MAX
    }

    fn all_reduce(&mut self, rows: Rows, elements: usize) -> Result<()> {
        let (team, bytes) = (self.team, elements * self.element_bytes);
        if team.size() == 2 && team.members() == 2 && bytes <= team.tuning.swap_bytes {
            self.swap_and_combine(rows, elements);
        } else if team.size() > 2
            && bytes < team.tuning.hub_bytes
            && bytes * team.members() <= SCRATCH_BYTES_MAX
        {
            self.fold_at_hub(rows, bytes);
        } else if team.size() > 1 && self.is_small(bytes, team.members()) {
            self.gather_and_fold(rows, bytes);
        } else {
            let whole = 0..elements;
            return self.ring(rows, &[whole], Work::ReduceInPlace, Reach::Everyone);
        }
        Ok(())
    }

    fn reduce_scatter(&mut self, elements: usize) -> Result<()> {
        if self.is_small(elements * self.element_bytes, self.team.members()) {
            return self.all_reduce(Rows::SINGLE, elements);
        }
        let whole = 0..elements;
        self.ring(
            Rows::SINGLE,
            &[whole],
            Work::ReduceInPlace,
            Reach::NextInstance,
        )
    }

    /// With two members, each sends its whole buffer and combines what arrives straight into it.
    fn swap_and_combine(&mut self, rows: Rows, elements: usize) {
        let other = self.team.peer(1 - self.team.me);
        let middle = elements / 2 * self.element_bytes;
        let end = elements * self.element_bytes;
        self.planner.send_at_once(other, rows.span(0, 0..end));
        for (slice, bytes) in [0..middle, middle..end].into_iter().enumerate() {
            let left = match slice == self.team.me {
                true => Left::Target,
                false => Left::Source,
            };
            self.planner
                .combine_behind_send(other, rows.span(0, bytes), left);
        }
    }

    /// Everybody gets every row, and reduces them in the order that the ring would.
    fn gather_and_fold(&mut self, rows: Rows, bytes: usize) {
        let team = self.team;
        self.stage_rows(rows, bytes);
        let boundary = |position| team.first_member(position) * bytes;
        doubling::all_gather(self.planner, team, Region::Scratch, boundary);
        self.fold(rows, bytes);
        self.replicate(rows, bytes);
    }

    /// The first instance gets every row, and sends the total back.
    fn fold_at_hub(&mut self, rows: Rows, bytes: usize) {
        let team = self.team;
        let total = rows.span(0, 0..bytes);
        if team.me == 0 {
            self.stage_rows(rows, bytes);
            for from in 1..team.size() {
                let members = team.members_at(from);
                let target = Region::Scratch.span(members.start * bytes..members.end * bytes);
                self.planner.receive(team.peer(from), target, None);
            }
            self.fold(rows, bytes);
            (1..team.size()).for_each(|to| self.planner.send(team.peer(to), total));
        } else {
            for row in 0..team.local_members() {
                self.planner
                    .send_at_once(team.peer(0), rows.span(row, 0..bytes));
            }
            self.planner.receive(team.peer(0), total, None);
        }
        self.replicate(rows, bytes);
    }

    /// Puts the local rows in their places among all rows, in the scratch buffer.
    fn stage_rows(&mut self, rows: Rows, bytes: usize) {
        self.planner.reserve_scratch(self.team.members() * bytes);
        for (row, member) in self.team.members_at(self.team.me).enumerate() {
            let place = Region::Scratch.span(Blocks::Even(bytes).block(member));
            self.planner.copy(rows.span(row, 0..bytes), place);
        }
    }

    fn fold(&mut self, rows: Rows, bytes: usize) {
        self.planner.local(Local::Fold {
            rows: self.team.members(),
            target: rows.span(0, 0..bytes),
        });
    }

    fn replicate(&mut self, rows: Rows, bytes: usize) {
        for row in 1..self.team.local_members() {
            self.planner
                .copy(rows.span(0, 0..bytes), rows.span(row, 0..bytes));
        }
    }

    fn ring(
        &mut self,
        rows: Rows,
        segments: &[Range<usize>],
        work: Work,
        reach: Reach,
    ) -> Result<()> {
        // An empty slice sends nothing round the ring, not even a header, so the members have to
        // check separately that they made the same call.
        let members = self.team.members();
        if segments.iter().all(|segment| segment.len() < members) {
            agree(self.planner, self.team);
        }
        let ring = Ring {
            team: self.team,
            rows,
            element_bytes: self.element_bytes,
            work,
            reach,
        };
        ring.plan(self.planner, segments)
    }

    fn all_gather(&mut self, region: Region, boundary: impl Fn(usize) -> usize) -> Result<()> {
        let team = self.team;
        let lengths = || (0..team.size()).map(|p| boundary(p + 1) - boundary(p));
        if team.size() <= 2 || lengths().all(|bytes| bytes <= team.tuning.small_bytes) {
            doubling::all_gather(self.planner, team, region, boundary);
            return Ok(());
        }
        if lengths().any(|bytes| bytes == 0) {
            agree(self.planner, team);
        }
        ring::circulate(self.planner, team, region, boundary)
    }

    fn gather(&mut self, root: usize, blocks: Blocks) {
        let team = self.team;
        let own = blocks.block(team.me);
        let input = Region::Input.span(0..own.len());
        let all = 0..blocks.boundary(team.size());
        if self.is_small(all.len() / team.size(), team.size()) {
            self.gather_to_scratch(blocks);
            if team.me == root {
                let source = Region::Scratch.span(all.clone());
                self.planner.copy(source, Region::Output.span(all));
            }
            return;
        }
        agree(self.planner, team);
        if team.me != root {
            return self.planner.send_at_once(team.peer(root), input);
        }
        self.planner.copy(input, Region::Output.span(own));
        for from in (1..team.size()).map(|distance| team.behind(distance)) {
            let target = Region::Output.span(blocks.block(from));
            self.planner.receive(team.peer(from), target, None);
        }
    }

    fn scatter(&mut self, root: usize, bytes: usize) {
        let team = self.team;
        let block = |region: Region, position| region.span(Blocks::Even(bytes).block(position));
        let output = Region::Output.span(0..bytes);
        let all = team.size() * bytes;
        if self.is_small(all, 1) {
            self.planner.reserve_scratch(all);
            if team.me == root {
                let source = Region::Input.span(0..all);
                self.planner.copy(source, Region::Scratch.span(0..all));
            }
            doubling::all_gather(self.planner, team, Region::Scratch, only(root, all));
            return self.planner.copy(block(Region::Scratch, team.me), output);
        }
        agree(self.planner, team);
        if team.me != root {
            return self.planner.receive(team.peer(root), output, None);
        }
        for to in (1..team.size()).map(|distance| team.ahead(distance)) {
            let source = block(Region::Input, to);
            self.planner.send_at_once(team.peer(to), source);
        }
        self.planner.copy(block(Region::Input, root), output);
    }

    fn all_to_all(&mut self, bytes: usize) {
        let team = self.team;
        let block = |region: Region, index| region.span(Blocks::Even(bytes).block(index));
        if self.is_small(team.size() * bytes, team.size()) {
            self.gather_to_scratch(Blocks::Even(team.size() * bytes));
            for from in 0..team.size() {
                let source = block(Region::Scratch, from * team.size() + team.me);
                self.planner.copy(source, block(Region::Output, from));
            }
            return;
        }
        let own = block(Region::Input, team.me);
        self.planner.copy(own, block(Region::Output, team.me));
        for distance in 1..team.size() {
            let (from, to) = (team.behind(distance), team.ahead(distance));
            let (source, target) = (block(Region::Input, to), block(Region::Output, from));
            self.planner.send_at_once(team.peer(to), source);
            self.planner.receive(team.peer(from), target, None);
        }
    }

    /// Collects the input of every instance in the scratch buffer of each.
    fn gather_to_scratch(&mut self, blocks: Blocks) {
        let (team, own) = (self.team, blocks.block(self.team.me));
        self.planner.reserve_scratch(blocks.boundary(team.size()));
        let input = Region::Input.span(0..own.len());
        self.planner.copy(input, Region::Scratch.span(own));
        doubling::all_gather(self.planner, team, Region::Scratch, |p| blocks.boundary(p));
    }
}
