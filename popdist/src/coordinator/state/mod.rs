//! The coordinator's decisions, free of sockets and clocks.

mod healing;
mod waits;

use std::{collections::HashSet, time::Duration};

use super::{Event, balance::Balance, generations::Generations, roster, wording};
use crate::{
    Config, Failure, FailureKind, Transport,
    protocol::message::{
        Join, Member, Membership, Roster, Standing, ToCoordinator, ToInstance, Wait,
    },
};

/// After this long, the user is told who is being waited for.
pub const NOTICE_AFTER: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq)]
pub enum Output {
    To(usize, ToInstance),
    /// To every connected instance.
    All(ToInstance),
    /// Closes the instance's connection, once what was sent to it has left.
    HangUp(usize),
    Event(Event),
}

#[derive(Default)]
enum Phase {
    /// Not yet here, or gone. An instance that has gone may join another round, as when a script
    /// runs two programs in turn.
    #[default]
    Absent,
    AtRendezvous,
    Running,
    Leaving,
}

#[derive(Default)]
struct Instance {
    phase: Phase,
    /// What it said when it joined, with the endpoint that it gave last.
    join: Option<Box<Join>>,
    has_exited: bool,
    silent_for: Duration,
    /// The calls in which the instance is waiting, at most one for each lane, and how long each has
    /// waited.
    waits: Vec<(Wait, Duration)>,
}

impl Instance {
    fn joined(&self) -> Option<&Join> {
        let is_waiting = matches!(self.phase, Phase::AtRendezvous);
        self.join.as_deref().filter(|_| is_waiting)
    }
}

pub struct State {
    instances: Vec<Instance>,
    /// The first seats, with which the job starts. The others are added for hosts that arrive.
    founders: usize,
    healing_replicas: Option<usize>,
    balance: Balance,
    timeout: Duration,
    collective_timeout: Duration,
    salt: [u8; 32],
    rendezvous_age: Duration,
    /// The calls that the user has been told about.
    noticed: HashSet<(u64, u64)>,
    generations: Generations,
    /// The latest step that a member of this generation is known to have begun.
    step: Option<u64>,
    is_held: bool,
    failure: Option<Failure>,
    outputs: Vec<Output>,
}

impl State {
    pub fn new(config: &Config, salt: [u8; 32]) -> Self {
        let instances = config.topology.num_instances();
        Self {
            instances: (0..instances).map(|_| Instance::default()).collect(),
            founders: instances,
            healing_replicas: config.elasticity.healing_replicas,
            balance: Balance::new(config.topology.num_total_replicas()),
            timeout: config.timeout,
            collective_timeout: config.collective_timeout,
            salt,
            rendezvous_age: Duration::ZERO,
            noticed: HashSet::new(),
            generations: Generations::new(instances, config.generation),
            step: None,
            is_held: false,
            failure: None,
            outputs: Vec::new(),
        }
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    /// Admits an instance. An error is the answer to send before its connection is closed.
    pub fn join(&mut self, join: Join) -> Result<(), ToInstance> {
        let (instance, expected) = (join.index, self.founders);
        let instances = join.settings.instances;
        let is_newcomer = instance < self.instances.len() && self.generations.is_newcomer(instance);
        if (expected..self.instances.len()).contains(&instance) && !is_newcomer {
            let reason = format!(
                "instance {instance} came late, and can join only the loop that was running"
            );
            return Err(ToInstance::Refused(reason));
        }
        if !is_newcomer && (instances != expected || instance >= expected) {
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
        if self.generations.is_vacant(instance) {
            let reason = format!("it has gone on without instance {instance}");
            return Err(ToInstance::Refused(reason));
        }
        self.instances[instance] = Instance {
            phase: Phase::AtRendezvous,
            join: Some(Box::new(join)),
            ..Instance::default()
        };
        self.outputs.push(Output::Event(Event::Joined { instance }));
        if is_newcomer {
            self.instances[instance].phase = Phase::Running;
            self.outputs
                .push(Output::To(instance, ToInstance::Newcomer));
        }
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
            ToCoordinator::Waiting(_) if !self.generations.is_at_work(instance) => {}
            ToCoordinator::Waiting(wait) => {
                self.compare_calls(instance, &wait);
                self.instances[instance].waits.push((wait, Duration::ZERO));
            }
            ToCoordinator::Resumed { lane } => entry.waits.retain(|(wait, _)| wait.lane != lane),
            ToCoordinator::Fail(failure) => self.hear_of(failure, instance),
            ToCoordinator::Goodbye => {
                entry.phase = Phase::Leaving;
                self.generations.depart(instance);
            }
            ToCoordinator::Step(step) => {
                self.step = self.step.max(Some(step));
                self.generations.note_step(instance);
            }
            ToCoordinator::Worked(time, steps) => self.balance.record(instance, time, steps),
            ToCoordinator::WillHeal => {
                self.balance.replicas = self.healing_replicas.unwrap_or(self.balance.replicas);
                self.outputs.push(Output::Event(Event::WillHeal));
            }
            ToCoordinator::WantsToLeave => {
                self.outputs
                    .push(Output::Event(Event::WantsToLeave { instance }));
            }
            ToCoordinator::Heals(traits) => self.generations.declare(instance, traits),
            ToCoordinator::Rejoin(endpoint, standing) => {
                if let Some(join) = &mut entry.join {
                    join.endpoint = endpoint;
                    self.generations.rejoin(instance, standing);
                }
            }
            ToCoordinator::Finish => self.generations.finish(instance),
            ToCoordinator::Abandon(reason) => {
                self.fail(Failure::new(FailureKind::Error, instance, reason));
            }
        }
        self.carry_out_decisions();
    }

    pub fn has_said_goodbye(&self, instance: usize) -> bool {
        matches!(self.instances[instance].phase, Phase::Leaving)
    }

    pub fn closed(&mut self, instance: usize) {
        let entry = &mut self.instances[instance];
        entry.waits.clear();
        match std::mem::take(&mut entry.phase) {
            Phase::AtRendezvous => {
                let message = format!("instance {instance} died in the rendezvous");
                self.fail(Failure::new(FailureKind::Died, instance, message));
            }
            Phase::Running if self.failure.is_none() => {
                let message = format!("instance {instance} died");
                if !self.heal(Failure::new(FailureKind::Died, instance, message)) {
                    // The instance may have finished its work, so this is not yet a failure. It
                    // becomes one when a peer needs the instance.
                    self.outputs.push(Output::All(ToInstance::Lost(instance)));
                    self.generations.depart(instance);
                    self.carry_out_decisions();
                }
            }
            _ => {}
        }
    }

    pub fn exited(&mut self, instance: usize) {
        if let Some(entry) = self.instances.get_mut(instance) {
            entry.has_exited = true;
            self.generations.depart(instance);
            self.carry_out_decisions();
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

    fn review_rendezvous(&mut self) {
        let founders = &self.instances[..self.founders];
        let present = founders.iter().filter_map(Instance::joined).count();
        let exited = founders.iter().position(|entry| entry.has_exited);
        if let Some(instance) = exited.filter(|_| present > 0) {
            let message =
                format!("instance {instance} exited while others waited for it in the rendezvous");
            self.fail(Failure::new(FailureKind::Died, instance, message));
        } else if present == self.founders {
            self.generations.begin_round(present);
            let everyone: Vec<_> = (0..present).map(|i| (i, Standing::Holds(0))).collect();
            match self.agree().and_then(|()| self.roster(&everyone)) {
                Ok(roster) => self.outputs.push(Output::All(ToInstance::Roster(roster))),
                Err(failure) => self.fail(failure),
            }
            self.instances[..present]
                .iter_mut()
                .for_each(|s| s.phase = Phase::Running);
            self.rendezvous_age = Duration::ZERO;
            self.noticed.clear();
        }
    }

    /// Checks that the founders have the same settings, and takes their replica count.
    fn agree(&mut self) -> Result<(), Failure> {
        let joins = Vec::from_iter(self.instances.iter().filter_map(Instance::joined));
        let settings = joins[0].settings;
        self.balance = Balance::new(settings.replicas);
        let Some(other) = joins.iter().find(|join| join.settings != settings) else {
            return Ok(());
        };
        let message = format!(
            "instances disagree: instance 0 has {}, but instance {} has {}",
            wording::settings(&settings),
            other.index,
            wording::settings(&other.settings),
        );
        Err(Failure::new(FailureKind::Mismatch, other.index, message))
    }

    fn roster(&mut self, seats: &[(usize, Standing)]) -> Result<Roster, Failure> {
        let join = |&(seat, _): &(usize, _)| self.instances[seat].join.as_deref().cloned();
        let joins: Vec<_> = seats.iter().filter_map(join).collect();
        let settings = joins[0].settings;
        let peers = roster::peers(&joins);
        let elsewhere = peers.iter().position(|peer| peer.host != peers[0].host);
        if let Some(instance) = elsewhere.filter(|_| settings.transport == Transport::Shm) {
            let message = format!(
                "transport shm needs one host, but instance {instance} is not on the host of \
                 instance 0: use auto or tcp"
            );
            return Err(Failure::new(FailureKind::Mismatch, instance, message));
        }
        let shares = (self.balance).divide(&Vec::from_iter(seats.iter().map(|&(seat, _)| seat)));
        let member = |((join, &(seat, standing)), replicas): ((&Join, _), _)| Member {
            replicas,
            seat,
            first_on_host: join.first_on_host,
            standing,
        };
        let membership = Membership {
            generation: self.generations.number,
            restarts: self.generations.policy.restarts,
            members: joins.iter().zip(seats).zip(shares).map(member).collect(),
        };
        Ok(Roster {
            salt: self.salt,
            peers,
            membership,
        })
    }
}
