//! Sorts failures into those that heal and those that end the job, and acts on what
//! [`Generations`](crate::coordinator::generations::Generations) decides.

use super::{Instance, Output, State};
use crate::{
    Failure, FailureKind,
    coordinator::{
        Event,
        generations::{Decision, Loss, Policy},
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
                Decision::Lose(loss) => self.dismiss(loss),
                Decision::Form(members) => self.begin_generation(&members),
                Decision::End => self.end_healing(),
                Decision::Fail(failure) => self.fail(failure),
            }
        }
    }

    fn dismiss(&mut self, loss: Loss) {
        let seat = loss.failure.instance;
        self.instances[seat] = Instance {
            has_exited: true,
            ..Instance::default()
        };
        if self.generations.is_regrouping() {
            self.forget_waits();
        }
        let notice = ToInstance::Abort(loss.failure.clone());
        self.outputs.extend([
            Output::To(seat, notice),
            Output::HangUp(seat),
            Output::Event(Event::Lost(loss)),
        ]);
    }

    fn begin_generation(&mut self, members: &[(usize, Standing)]) {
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
