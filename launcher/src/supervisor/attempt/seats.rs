//! What the launcher knows of each instance's place, in a job that heals. No I/O happens here.

use std::collections::{BTreeMap, BTreeSet};

use popdist::coordinator::Loss;
use tokio::time::Instant;

use crate::layout::Layout;
use crate::supervisor::blame::Cause;

/// The instances that are not simply at work.
#[derive(Default)]
pub(super) struct Seats {
    pub states: BTreeMap<u32, Seat>,
    /// The members that were lost since the last generation began, and the restart that they cost.
    pub regrouping: Option<(Vec<u32>, u32)>,
    /// The newcomers that replace nobody.
    pub guests: BTreeSet<u32>,
    /// Each member of this generation, and how many replicas it holds.
    pub shares: Vec<(usize, usize)>,
}

pub(super) enum Seat {
    /// The job goes on without it, and its process may still be there.
    Dying {
        loss: Loss,
        kill_at: Option<Instant>,
        /// What to report, if that is not the instance's own end.
        cause: Option<Cause>,
    },
    /// Its newcomer starts once its host has an agent.
    AwaitingHost,
    Newcomer,
    /// What was there has failed, and nothing takes its place.
    Empty,
    /// It gets a newcomer once its host is in the job, and a replica is free.
    Spare,
}

impl Seats {
    pub fn is_regrouping(&self) -> bool {
        self.regrouping.is_some()
    }

    pub fn is_spare(&self, instance: u32) -> bool {
        matches!(self.states.get(&instance), Some(Seat::Spare))
    }

    pub fn is_vacant(&self, instance: u32) -> bool {
        matches!(self.states.get(&instance), Some(Seat::Empty | Seat::Spare))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let kill_at = |seat: &Seat| match seat {
            Seat::Dying { kill_at, .. } => *kill_at,
            _ => None,
        };
        self.states.values().filter_map(kill_at).min()
    }

    pub fn has_newcomer_on(&self, host: usize, layout: &Layout) -> bool {
        let mut newcomers = self.newcomers().into_iter();
        newcomers.any(|instance| layout.host_of(instance) == host)
    }

    /// Those that the job had gone on without, and the first victim of the failure that ended it.
    pub fn failed_instances(&self, blamed: Option<u32>) -> Vec<u32> {
        let last_victims = self.regrouping.as_ref().map_or(&[][..], |(lost, _)| lost);
        let mut failed = self.those(|seat| !matches!(seat, Seat::Spare));
        failed.retain(|instance| !self.guests.contains(instance));
        failed.retain(|instance| !last_victims.contains(instance));
        let first = last_victims.first().copied().or(blamed);
        failed.extend(first.filter(|first| !failed.contains(first)));
        failed
    }

    pub fn newcomers(&self) -> Vec<u32> {
        self.those(|seat| matches!(seat, Seat::AwaitingHost | Seat::Newcomer))
    }

    pub fn those(&self, wanted: impl Fn(&Seat) -> bool) -> Vec<u32> {
        let states = self.states.iter().filter(|(_, seat)| wanted(seat));
        states.map(|(&instance, _)| instance).collect()
    }
}
