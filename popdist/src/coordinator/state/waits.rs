//! Who waits for whom and for how long: heartbeats, the rendezvous, calls and regroupings.

use std::{collections::HashSet, time::Duration};

use super::{Instance, NOTICE_AFTER, Output, Phase, State};
use crate::{
    Failure, FailureKind,
    coordinator::{Event, wording},
    protocol::{call, message::Wait},
};

impl State {
    pub fn tick(&mut self, elapsed: Duration) {
        if self.failure.is_none() && !self.is_held {
            self.age_heartbeats(elapsed);
            self.age_rendezvous(elapsed);
            self.age_waits(elapsed);
            self.age_regrouping(elapsed);
            self.weigh_replicas(elapsed);
        }
    }

    pub fn hold(&mut self, is_held: bool) {
        self.is_held = is_held;
    }

    pub fn call_of(&self, instance: usize) -> Option<(String, Duration)> {
        let entry = self.instances.get(instance)?;
        let in_call = entry
            .waits
            .first()
            .map(|(wait, age)| (wait.call.to_string(), *age));
        in_call.or(entry
            .joined()
            .map(|_| ("the rendezvous".into(), self.rendezvous_age)))
    }

    /// Finds instances whose calls differ so much that neither sends to the other.
    pub(super) fn compare_calls(&mut self, instance: usize, wait: &Wait) {
        let rival = self
            .waits()
            .find(|(_, other, _)| other.call != wait.call && call_id(other) == call_id(wait));
        if let Some((other, rival, _)) = rival {
            let message = call::disagreement([(instance, wait.call), (other, rival.call)]);
            self.fail(Failure::new(
                FailureKind::Mismatch,
                instance.max(other),
                message,
            ));
        }
    }

    fn age_heartbeats(&mut self, elapsed: Duration) {
        for entry in &mut self.instances {
            match entry.phase {
                Phase::AtRendezvous | Phase::Running => entry.silent_for += elapsed,
                Phase::Absent | Phase::Leaving => entry.silent_for = Duration::ZERO,
            }
        }
        let is_silent = |entry: &Instance| entry.silent_for > self.timeout;
        if let Some(instance) = self.instances.iter().position(is_silent) {
            let message = format!(
                "instance {instance} has been silent for {}: it is stopped, or its host is cut off",
                wording::seconds(self.timeout)
            );
            self.suffer(Failure::new(FailureKind::Silent, instance, message));
        }
    }

    fn age_rendezvous(&mut self, elapsed: Duration) {
        if self.instances.iter().all(|entry| entry.joined().is_none()) {
            return;
        }
        let was_young = self.rendezvous_age < NOTICE_AFTER;
        self.rendezvous_age += elapsed;
        let age = self.rendezvous_age;
        if age >= self.collective_timeout || (was_young && age >= NOTICE_AFTER) {
            let is_missing = |&instance: &usize| self.instances[instance].joined().is_none();
            let missing: Vec<_> = (0..self.founders).filter(is_missing).collect();
            let message = wording::have_not_arrived(&missing, "the rendezvous");
            self.complain(age, missing[0], &message);
        }
    }

    fn age_waits(&mut self, elapsed: Duration) {
        let waits = self.instances.iter_mut().flat_map(|entry| &mut entry.waits);
        waits.for_each(|(_, age)| *age += elapsed);
        let is_due = |(_, wait, age): &(usize, &Wait, Duration)| {
            *age >= self.collective_timeout
                || (*age >= NOTICE_AFTER && !self.noticed.contains(&call_id(wait)))
        };
        let due = self.waits().find(is_due);
        if let Some((instance, wait, age)) = due {
            let (culprit, message) = self.explain(instance, wait);
            self.noticed.insert(call_id(wait));
            self.complain(age, culprit, &message);
        }
    }

    fn age_regrouping(&mut self, elapsed: Duration) {
        let Some((age, missing)) = self.generations.tick(elapsed) else {
            return;
        };
        let has_just_aged = age >= NOTICE_AFTER && age - elapsed < NOTICE_AFTER;
        if age >= self.collective_timeout || has_just_aged {
            let message = wording::have_not_arrived(&missing, "the end of this generation");
            self.complain(age, missing[0], &message);
        }
    }

    /// Who holds up `wait`, and a sentence that says so.
    fn explain(&self, instance: usize, wait: &Wait) -> (usize, String) {
        let call = wait.call.to_string();
        let everyone = || self.generations.members();
        let mut missing: Vec<usize> = wait.members.clone().unwrap_or_else(everyone);
        let here = self
            .waits()
            .filter(|(_, other, _)| call_id(other) == call_id(wait));
        let here: HashSet<_> = here.map(|(instance, ..)| instance).collect();
        missing.retain(|member| !here.contains(member));
        let Some(&culprit) = missing.first() else {
            let peer = wait.peer;
            let stuck = format!("no data moves between instance {instance} and instance {peer}");
            return (peer, format!("{stuck} in {call}"));
        };
        let mut message = wording::have_not_arrived(&missing, &call);
        if let Some((_, other, _)) = self.waits().find(|(waiter, ..)| *waiter == culprit) {
            message += &format!("; instance {culprit} waits in {}", other.call);
        }
        (culprit, message)
    }

    fn complain(&mut self, age: Duration, culprit: usize, what: &str) {
        if age >= self.collective_timeout {
            let limit = wording::seconds(self.collective_timeout);
            let message = format!("timed out after {limit} (the collective timeout): {what}");
            self.suffer(Failure::new(FailureKind::Late, culprit, message));
        } else {
            let waited = wording::seconds(NOTICE_AFTER);
            let message = format!("still waiting after {waited}: {what}");
            self.outputs.push(Output::Event(Event::Waiting { message }));
        }
    }

    fn waits(&self) -> impl Iterator<Item = (usize, &Wait, Duration)> {
        self.instances
            .iter()
            .enumerate()
            .flat_map(|(instance, entry)| {
                let waits = entry.waits.iter();
                waits.map(move |(wait, age)| (instance, wait, *age))
            })
    }
}

/// Identifies a call by its context and number, on which its members agree even if they disagree
/// about what the call is.
fn call_id(wait: &Wait) -> (u64, u64) {
    (wait.call.context, wait.call.sequence)
}
