//! A model of a program that heals: the loop of `examples/healing_loop.rs`, with checkpoints.

use std::collections::{HashMap, VecDeque};

use super::super::tests::join;
use crate::{
    Failure, FailureKind, Handover, Topology,
    protocol::{
        call::digest,
        message::{Membership, Standing, ToCoordinator, ToInstance},
    },
    random::Random,
};

pub const REPLICAS: usize = 8;
pub const STEPS: u64 = 12;
const STEPS_PER_CHECKPOINT: u64 = 4;

/// The job's state after some steps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Weights {
    pub steps: u64,
    pub value: u64,
}

impl Weights {
    pub fn row(self, replica: usize) -> u64 {
        digest([self.value as usize, self.steps as usize, replica])
    }

    pub fn updated(self, rows: impl Iterator<Item = u64>) -> Self {
        Self {
            steps: self.steps + 1,
            value: digest(rows.map(|row| row as usize)),
        }
    }
}

/// What a step's sum gives, which is the same on every member.
#[derive(Clone, Copy, Debug, Default)]
struct Outcome {
    weights: Weights,
    admits: bool,
}

/// What one member brings to a call.
#[derive(Clone, Debug)]
pub struct Offer {
    activity: Activity,
    weights: Option<Weights>,
    last: Outcome,
    rows: Vec<u64>,
    has_newcomer: bool,
}

/// The offers for each call, by its generation and number, and then by seat.
pub type Calls = HashMap<(u32, u32), HashMap<usize, Offer>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Importing,
    Joining,
    Rejoining,
    HandingOver,
    Summing,
    Saving,
    Finishing,
    Done,
    Failed,
}

pub struct Process {
    pub seat: usize,
    pub activity: Activity,
    pub weights: Option<Weights>,
    pub is_stopped: bool,
    pub inbox: VecDeque<ToInstance>,
    pub outbox: VecDeque<ToCoordinator>,
    last: Outcome,
    membership: Option<Membership>,
    calls: u32,
    must_rejoin: bool,
    has_newcomer: bool,
    has_complained: bool,
}

/// What a process shares with the rest of the job.
pub struct Surroundings<'a> {
    pub calls: &'a mut Calls,
    pub disk: &'a mut Weights,
    pub random: &'a mut Random,
    /// The seats whose process of this generation has died.
    pub is_dead: &'a dyn Fn(u32, usize) -> bool,
}

impl Process {
    pub fn new(seat: usize) -> Self {
        Self {
            seat,
            activity: Activity::Importing,
            weights: None,
            is_stopped: false,
            inbox: VecDeque::new(),
            outbox: VecDeque::new(),
            last: Outcome::default(),
            membership: None,
            calls: 0,
            must_rejoin: false,
            has_newcomer: false,
            has_complained: false,
        }
    }

    pub fn generation(&self) -> Option<u32> {
        self.membership.as_ref().map(|members| members.generation)
    }

    pub fn share(&self) -> Option<usize> {
        Some(self.membership.as_ref()?.members[self.index()].replicas)
    }

    pub fn is_leader(&self) -> bool {
        self.membership.is_some() && self.index() == 0
    }

    pub fn hear(&mut self, disk: Weights) {
        let is_inside = self.activity != Activity::Rejoining;
        match self.inbox.pop_front() {
            Some(ToInstance::Roster(roster)) => {
                self.membership = Some(roster.membership);
                self.calls = 0;
                (self.must_rejoin, self.has_newcomer, self.has_complained) = (false, false, false);
                if self.activity == Activity::Joining {
                    self.weights = Some(disk);
                    self.outbox.push_back(ToCoordinator::Heals([].into()));
                }
                self.activity = Activity::HandingOver;
            }
            Some(ToInstance::Newcomer) => {
                self.outbox.push_back(ToCoordinator::Heals([].into()));
                self.rejoin(Standing::Empty);
            }
            Some(ToInstance::Regroup(_)) if is_inside => self.must_rejoin = true,
            Some(ToInstance::Awaited) if is_inside => self.has_newcomer = true,
            Some(ToInstance::Finished) => self.activity = Activity::Done,
            Some(ToInstance::Left) => self.activity = Activity::Done,
            Some(ToInstance::Abort(_) | ToInstance::Refused(_)) => self.activity = Activity::Failed,
            _ => {}
        }
    }

    pub fn work(&mut self, around: Surroundings) {
        match self.activity {
            Activity::Saving => {
                if self.is_leader() {
                    *around.disk = self.weights.unwrap();
                }
                self.activity = Activity::Summing;
                if self.finished() == Some(STEPS) {
                    self.outbox.push_back(ToCoordinator::Finish);
                    self.activity = Activity::Finishing;
                }
            }
            Activity::Finishing if self.must_rejoin => self.rejoin(Standing::Holds(STEPS)),
            Activity::HandingOver | Activity::Summing => self.call(around),
            _ => {}
        }
    }

    /// A call may still succeed after a member that has made it has died, or it may fail.
    fn call(&mut self, around: Surroundings) {
        let generation = self.generation().unwrap();
        let offers = around.calls.entry((generation, self.calls)).or_default();
        offers.entry(self.seat).or_insert_with(|| self.offer());
        let seats = || self.members().map(|(seat, _)| seat);
        let all: Option<Vec<_>> = seats().map(|seat| offers.get(&seat).cloned()).collect();
        let dead = seats().find(|&seat| (around.is_dead)(generation, seat));
        let is_troubled = self.must_rejoin || dead.is_some();
        match all {
            Some(all) if !self.has_complained && (!is_troubled || around.random.below(2) == 0) => {
                assert!(all.iter().all(|offer| offer.activity == self.activity));
                self.calls += 1;
                self.conclude(&all);
            }
            _ if self.must_rejoin => {
                self.rejoin(self.finished().map_or(Standing::Empty, Standing::Holds));
            }
            _ => {
                if let Some(seat) = dead.filter(|_| !self.has_complained) {
                    let failure = Failure::new(FailureKind::Died, seat, "a channel closed");
                    self.outbox.push_back(ToCoordinator::Fail(failure));
                    self.has_complained = true;
                }
            }
        }
    }

    fn offer(&self) -> Offer {
        let members = self.membership.iter().flat_map(|all| &all.members);
        let shares = Vec::from_iter(members.map(|member| member.replicas));
        let topology = Topology::of_shares(&shares, self.index()).unwrap();
        assert!(topology.num_local_replicas() > 0 && topology.num_total_replicas() == REPLICAS);
        let row = |replica| self.weights.unwrap_or_default().row(replica);
        Offer {
            activity: self.activity,
            weights: self.weights,
            last: self.last,
            rows: topology.local_replicas().map(row).collect(),
            has_newcomer: self.has_newcomer,
        }
    }

    fn conclude(&mut self, offers: &[Offer]) {
        if self.activity == Activity::Summing {
            let rows = offers.iter().flat_map(|offer| offer.rows.iter().copied());
            return self.apply(Outcome {
                weights: self.weights.unwrap().updated(rows),
                admits: offers.iter().any(|offer| offer.has_newcomer),
            });
        }
        let finished: Vec<_> = self.members().map(|(_, finished)| finished).collect();
        let handover = Handover::of(&finished);
        assert!(handover.behind.is_empty() || handover.newcomers.is_empty());
        let source = &offers[handover.source];
        if handover.behind.contains(&self.index()) {
            // The others have acted on that step's vote, which is how this generation began.
            return self.apply(Outcome {
                admits: false,
                ..source.last
            });
        }
        if handover.newcomers.contains(&self.index()) {
            self.weights = source.weights;
        }
        // The leader may be new, and the last one may have died before its write was done.
        self.activity = Activity::Saving;
    }

    fn apply(&mut self, outcome: Outcome) {
        let steps = outcome.weights.steps;
        assert_eq!(self.finished(), Some(steps - 1), "each step is taken once");
        (self.weights, self.last) = (Some(outcome.weights), outcome);
        self.activity = match steps.is_multiple_of(STEPS_PER_CHECKPOINT) {
            true => Activity::Saving,
            false => Activity::Summing,
        };
        if outcome.admits && steps < STEPS {
            self.rejoin(Standing::Admits(steps));
        }
    }

    fn rejoin(&mut self, standing: Standing) {
        let request = ToCoordinator::Rejoin(join(self.seat).endpoint, standing);
        self.outbox.push_back(request);
        self.activity = Activity::Rejoining;
    }

    fn finished(&self) -> Option<u64> {
        self.weights.map(|weights| weights.steps)
    }

    fn members(&self) -> impl Iterator<Item = (usize, Option<u64>)> {
        let members = self.membership.iter().flat_map(|all| &all.members);
        members.map(|member| (member.seat, member.standing.finished()))
    }

    fn index(&self) -> usize {
        let mut seats = self.members().map(|(seat, _)| seat);
        seats.position(|seat| seat == self.seat).unwrap()
    }
}
