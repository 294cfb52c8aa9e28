//! Sorts failures into those that heal and those that end the job, and acts on what
//! [`Generations`](crate::coordinator::generations::Generations) decides.

use std::time::Duration;

use super::{Instance, Output, State};
use crate::{
    Failure, FailureKind,
    coordinator::{
        Event,
        generations::{Decision, Policy},
    },
    protocol::message::{Standing, ToInstance},
};

impl State {
    pub fn allow(&mut self, policy: Policy) {
        self.generations.policy = policy;
    }

    pub fn expect(&mut self, instance: usize) -> bool {
        self.failure.is_none() && self.generations.expect(instance)
    }

    pub fn invite(&mut self, instance: usize) -> bool {
        let count = self.instances.len().max(instance + 1);
        self.instances.resize_with(count, Instance::default);
        self.generations.grow_to(count);
        self.failure.is_none() && self.generations.invite(instance)
    }

    pub fn release(&mut self, instance: usize) {
        if instance < self.instances.len() {
            self.generations.release(instance);
            self.carry_out_decisions();
        }
    }

    pub fn pause(&mut self, is_paused: bool) {
        self.generations.pause(is_paused);
        self.carry_out_decisions();
    }

    pub fn announce_stop(&mut self) {
        self.outputs.push(Output::All(ToInstance::Stopping));
        self.pause(false);
    }

    pub fn is_healing(&self) -> bool {
        self.failure.is_none() && self.generations.is_on()
    }

    pub(super) fn weigh_replicas(&mut self, elapsed: Duration) {
        let is_weighing = self.generations.policy.balances && self.generations.is_steady();
        if is_weighing && self.balance.tick(elapsed) {
            self.generations.call_for_move();
            self.carry_out_decisions();
        }
    }

    pub fn step(&self) -> Option<u64> {
        self.step
    }

    /// Returns whether the job goes on without the instance that `failure` names.
    pub fn heal(&mut self, failure: Failure) -> bool {
        let heals = self.failure.is_none() && self.generations.lose(failure);
        self.carry_out_decisions();
        heals
    }

    pub(super) fn suffer(&mut self, failure: Failure) {
        if !self.heal(failure.clone()) {
            self.fail(failure);
        }
    }

    pub(super) fn hear_of(&mut self, failure: Failure, sender: usize) {
        match failure.kind {
            FailureKind::BadInput if failure.instance == sender => {
                if !self.generations.turn_away(failure.clone()) {
                    self.fail(failure);
                }
            }
            FailureKind::Mismatch | FailureKind::BadInput => self.fail(failure),
            // When a generation ends, its channels close, which is nobody's fault.
            _ if failure.instance != sender && self.has_left_its_generation(sender) => {}
            _ => self.suffer(failure),
        }
    }

    fn has_left_its_generation(&self, instance: usize) -> bool {
        !self.generations.is_at_work(instance)
    }

    pub(super) fn carry_out_decisions(&mut self) {
        for decision in self.generations.take_decisions() {
            match decision {
                _ if self.failure.is_some() => {}
                Decision::Tell(seat, message) => self.outputs.push(Output::To(seat, message)),
                Decision::Lose(loss) => {
                    self.dismiss(
                        loss.failure.instance,
                        ToInstance::Abort(loss.failure.clone()),
                    );
                    self.outputs.push(Output::Event(Event::Lost(loss)));
                }
                Decision::Release(instance) => {
                    self.dismiss(instance, ToInstance::Left);
                    self.outputs.push(Output::Event(Event::Left { instance }));
                }
                Decision::Begin => {
                    let replicas = self.balance.replicas;
                    self.outputs
                        .push(Output::Event(Event::HealingBegan { replicas }));
                }
                Decision::Form(members) => self.begin_generation(&members),
                Decision::End => self.end_healing(),
                Decision::Fail(failure) => self.fail(failure),
            }
        }
    }

    fn dismiss(&mut self, seat: usize, notice: ToInstance) {
        self.instances[seat] = Instance {
            has_exited: true,
            ..Instance::default()
        };
        if self.generations.is_regrouping() {
            self.forget_waits();
        }
        self.outputs
            .extend([Output::To(seat, notice), Output::HangUp(seat)]);
    }

    fn begin_generation(&mut self, members: &[(usize, Standing)]) {
        // The launcher is about to start the job again, on fewer instances.
        if members.len() > self.balance.replicas {
            return;
        }
        let roster = match self.roster(members) {
            Ok(roster) => roster,
            Err(failure) => return self.fail(failure),
        };
        self.forget_waits();
        let seats = || members.iter().map(|&(seat, _)| seat);
        let has_state = |&seat: &usize| !members.contains(&(seat, Standing::Empty));
        self.outputs.push(Output::Event(Event::Regrouped {
            generation: self.generations.number,
            admitted: seats().filter(|seat| !has_state(seat)).collect(),
            step: self.step.take(),
            shares: Vec::from_iter(
                roster
                    .membership
                    .members
                    .iter()
                    .map(|it| (it.seat, it.replicas)),
            ),
        }));
        let send = |seat| Output::To(seat, ToInstance::Roster(roster.clone()));
        self.outputs.extend(seats().map(send));
    }

    fn end_healing(&mut self) {
        // A later program of the same job must not wait for those that nobody will replace.
        for (seat, entry) in self.instances.iter_mut().enumerate() {
            entry.has_exited |= self.generations.is_vacant(seat);
        }
        self.outputs.push(Output::Event(Event::HealingEnded));
    }

    fn forget_waits(&mut self) {
        for entry in &mut self.instances {
            entry.waits.clear();
        }
        self.noticed.clear();
    }
}
