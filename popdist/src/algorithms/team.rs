//! Who takes part in a collective, and how the work is cut.

use std::ops::Range;

/// The instances of one collective in ring order, and the members (replicas) that each holds.
#[derive(Clone, Debug)]
pub struct Team {
    /// For each position, the peer that a plan names.
    peers: Vec<usize>,
    /// Holds the first member at each position, followed by the total number of members.
    first_members: Vec<usize>,
    /// This instance's position.
    pub me: usize,
    pub tuning: Tuning,
}

/// Sizes that steer the algorithms. All members of a team use the same, and none changes a result.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// A buffer up to this size takes the path with log N hops.
    pub small_bytes: usize,
    /// Two instances swap whole buffers up to this size.
    pub swap_bytes: usize,
    /// The first instance reduces a buffer up to this size for all. That takes the fewest
    /// messages, which is what counts when instances take turns on the cores.
    pub hub_bytes: usize,
    /// Up to this many instances send a small buffer straight to each other, in one hop.
    pub direct_instances: usize,
    /// The size of the pieces that the ring adds and passes on.
    pub piece_bytes: usize,
    /// How much of each slice is on its way round the ring at once.
    pub wave_bytes: usize,
}

impl Team {
    /// `holders` gives the peer that holds each member. Equal peers must be adjacent.
    /// There is no team unless `me` is among them.
    pub fn new(holders: impl Iterator<Item = usize>, me: usize, tuning: Tuning) -> Option<Self> {
        let (mut peers, mut first_members, mut members) = (Vec::new(), Vec::new(), 0);
        for holder in holders {
            if peers.last() != Some(&holder) {
                peers.push(holder);
                first_members.push(members);
            }
            members += 1;
        }
        first_members.push(members);
        Some(Self {
            me: peers.iter().position(|&peer| peer == me)?,
            peers,
            first_members,
            tuning,
        })
    }

    pub fn peers(&self) -> &[usize] {
        &self.peers
    }

    /// The number of instances.
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    pub fn members(&self) -> usize {
        self.first_members[self.size()]
    }

    /// The first member at `position`. One position past the last, it is the number of members.
    pub fn first_member(&self, position: usize) -> usize {
        self.first_members[position]
    }

    pub fn members_at(&self, position: usize) -> Range<usize> {
        self.first_members[position]..self.first_members[position + 1]
    }

    pub fn local_members(&self) -> usize {
        self.members_at(self.me).len()
    }

    /// The position `distance` places before this one.
    pub fn behind(&self, distance: usize) -> usize {
        (self.me + self.size() - distance % self.size()) % self.size()
    }

    pub fn ahead(&self, distance: usize) -> usize {
        (self.me + distance) % self.size()
    }

    pub fn peer(&self, position: usize) -> usize {
        self.peers[position]
    }
}

/// Part `index` of `whole` cut into `parts`. This rule defines the slices of a reduction.
pub fn part(whole: &Range<usize>, index: usize, parts: usize) -> Range<usize> {
    // Equal to `index * len / parts`, without the overflow.
    let (quotient, rest) = (whole.len() / parts, whole.len() % parts);
    let boundary = |index: usize| whole.start + index * quotient + index * rest / parts;
    boundary(index)..boundary(index + 1)
}
