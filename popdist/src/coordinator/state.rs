//! The coordinator's decisions, free of sockets and clocks.

use std::{collections::HashSet, time::Duration};

use super::{Event, roster, wording};
use crate::{
    Config, Failure, FailureKind, Transport,
    protocol::{
        call,
        message::{Join, Roster, ToCoordinator, ToInstance, Wait},
    },
};

/// After this long, the user is told who is being waited for.
pub const NOTICE_AFTER: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq)]
pub enum Output {
    To(usize, ToInstance),
    /// To every connected instance.
    All(ToInstance),
    Event(Event),
}

#[derive(Default)]
enum Phase {
    /// Not yet here, or gone. An instance that has gone may join another round, as when a script
    /// runs two programs in turn.
    #[default]
    Absent,
    AtRendezvous(Box<Join>),
    Running,
    Leaving,
}

#[derive(Default)]
struct Instance {
    phase: Phase,
    has_exited: bool,
    silent_for: Duration,
    /// The calls in which the instance is waiting, at most one for each lane, and how long each has
    /// waited.
    waits: Vec<(Wait, Duration)>,
}

impl Instance {
    fn joined(&self) -> Option<&Join> {
        match &self.phase {
            Phase::AtRendezvous(join) => Some(join),
            _ => None,
        }
    }
}

pub struct State {
    instances: Vec<Instance>,
    timeout: Duration,
    collective_timeout: Duration,
    salt: [u8; 32],
    rendezvous_age: Duration,
    /// The calls that the user has been told about.
    noticed: HashSet<(u64, u64)>,
    failure: Option<Failure>,
    outputs: Vec<Output>,
}

impl State {
    pub fn new(config: &Config, salt: [u8; 32]) -> Self {
        let instances = config.topology.num_instances();
        Self {
            instances: (0..instances).map(|_| Instance::default()).collect(),
            timeout: config.timeout,
            collective_timeout: config.collective_timeout,
            salt,
            rendezvous_age: Duration::ZERO,
            noticed: HashSet::new(),
            failure: None,
            outputs: Vec::new(),
        }
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    /// Admits an instance. An error is the answer to send before its connection is closed.
    pub fn join(&mut self, join: Join) -> Result<(), ToInstance> {
        let (instance, expected) = (join.index, self.instances.len());
        let instances = join.settings.instances;
        if instances != expected || instance >= expected {
            let reason = format!("the job there has {expected} instances, not {instances}");
            return Err(ToInstance::Refused(reason));
        }
        if !matches!(self.instances[instance].phase, Phase::Absent) {
            let reason = format!("another process has joined as instance {instance}");
            return Err(ToInstance::Refused(reason));
        }
        if let Some(failure) = &self.failure {
            return Err(ToInstance::Abort(failure.clone()));
        }
        self.instances[instance] = Instance {
            phase: Phase::AtRendezvous(Box::new(join)),
            ..Instance::default()
        };
        self.outputs.push(Output::Event(Event::Joined { instance }));
        self.review_rendezvous();
        Ok(())
    }

    pub fn message(&mut self, instance: usize, message: ToCoordinator) {
        let entry = &mut self.instances[instance];
        entry.silent_for = Duration::ZERO;
        match message {
            ToCoordinator::Ping(token) => {
                self.outputs
                    .push(Output::To(instance, ToInstance::Pong(token)));
            }
            ToCoordinator::Waiting(wait) => {
                self.compare_calls(instance, &wait);
                self.instances[instance].waits.push((wait, Duration::ZERO));
            }
            ToCoordinator::Resumed { lane } => entry.waits.retain(|(wait, _)| wait.lane != lane),
            ToCoordinator::Fail(failure) => self.fail(failure),
            ToCoordinator::Goodbye => entry.phase = Phase::Leaving,
        }
    }

    pub fn has_said_goodbye(&self, instance: usize) -> bool {
        matches!(self.instances[instance].phase, Phase::Leaving)
    }

    pub fn closed(&mut self, instance: usize) {
        let entry = &mut self.instances[instance];
        entry.waits.clear();
        match std::mem::take(&mut entry.phase) {
            Phase::AtRendezvous(_) => {
                let message = format!("instance {instance} died in the rendezvous");
                self.fail(Failure::new(FailureKind::Died, instance, message));
            }
            // The instance may have finished its work, so this is not yet a failure. It becomes one
            // when a peer needs the instance.
            Phase::Running if self.failure.is_none() => {
                self.outputs.push(Output::All(ToInstance::Lost(instance)));
            }
            _ => {}
        }
    }

    pub fn exited(&mut self, instance: usize) {
        if let Some(entry) = self.instances.get_mut(instance) {
            entry.has_exited = true;
            self.review_rendezvous();
        }
    }

    pub fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            self.failure = Some(failure.clone());
            self.outputs
                .push(Output::Event(Event::Failed(failure.clone())));
            self.outputs.push(Output::All(ToInstance::Abort(failure)));
        }
    }

    pub fn retire(&mut self) {
        self.outputs.push(Output::All(ToInstance::Goodbye));
    }

    pub fn tick(&mut self, elapsed: Duration) {
        if self.failure.is_none() {
            self.age_heartbeats(elapsed);
            self.age_rendezvous(elapsed);
            self.age_waits(elapsed);
        }
    }

    fn review_rendezvous(&mut self) {
        let present = self.instances.iter().filter_map(Instance::joined).count();
        let exited = self.instances.iter().position(|entry| entry.has_exited);
        if let Some(instance) = exited.filter(|_| present > 0) {
            let message =
                format!("instance {instance} exited while others waited for it in the rendezvous");
            self.fail(Failure::new(FailureKind::Died, instance, message));
        } else if present == self.instances.len() {
            let joins: Vec<_> = self
                .instances
                .iter()
                .filter_map(Instance::joined)
                .cloned()
                .collect();
            match self.roster(&joins) {
                Ok(roster) => self.outputs.push(Output::All(ToInstance::Roster(roster))),
                Err(failure) => self.fail(failure),
            }
            self.instances
                .iter_mut()
                .for_each(|s| s.phase = Phase::Running);
            self.rendezvous_age = Duration::ZERO;
            self.noticed.clear();
        }
    }

    fn roster(&self, joins: &[Join]) -> Result<Roster, Failure> {
        let settings = joins[0].settings;
        let mismatch = |instance, message| Failure::new(FailureKind::Mismatch, instance, message);
        if let Some(other) = joins.iter().find(|join| join.settings != settings) {
            let message = format!(
                "instances disagree: instance 0 has {}, but instance {} has {}",
                wording::settings(&settings),
                other.index,
                wording::settings(&other.settings),
            );
            return Err(mismatch(other.index, message));
        }
        let peers = roster::peers(joins);
        let elsewhere = peers.iter().position(|peer| peer.host != peers[0].host);
        if let Some(instance) = elsewhere.filter(|_| settings.transport == Transport::Shm) {
            let message = format!(
                "transport shm needs one host, but instance {instance} is not on the host of \
                 instance 0: use auto or tcp"
            );
            return Err(mismatch(instance, message));
        }
        let salt = self.salt;
        Ok(Roster { salt, peers })
    }

    /// Finds instances whose calls differ so much that neither sends to the other.
    fn compare_calls(&mut self, instance: usize, wait: &Wait) {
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
                Phase::AtRendezvous(_) | Phase::Running => entry.silent_for += elapsed,
                Phase::Absent | Phase::Leaving => entry.silent_for = Duration::ZERO,
            }
        }
        let is_silent = |entry: &Instance| entry.silent_for > self.timeout;
        if let Some(instance) = self.instances.iter().position(is_silent) {
            let message = format!(
                "instance {instance} has been silent for {}: it is stopped, or its host is cut off",
                wording::seconds(self.timeout)
            );
            self.fail(Failure::new(FailureKind::Silent, instance, message));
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
            let missing: Vec<_> = (0..self.instances.len()).filter(is_missing).collect();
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

    /// Who holds up `wait`, and a sentence that says so.
    fn explain(&self, instance: usize, wait: &Wait) -> (usize, String) {
        let call = wait.call.to_string();
        let everyone = || (0..self.instances.len()).collect();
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
            self.fail(Failure::new(FailureKind::Late, culprit, message));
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
