//! What an instance asks of the coordinator in order to heal.

use std::{sync::atomic::Ordering, time::Duration};

use super::{Session, TICK, command::Command};
use crate::{
    Error, Failure, FailureKind, Result,
    protocol::message::{Standing, ToCoordinator, Traits},
};

impl Session {
    pub fn start_healing(&self, traits: Traits) {
        self.link.can_heal.store(true, Ordering::Relaxed);
        self.tell(ToCoordinator::Heals(traits));
    }

    pub fn begin_step(&self, step: u64) {
        self.link.gauges.step.store(step, Ordering::Relaxed);
    }

    pub fn record_work(&self, time: Duration) {
        self.link.gauges.add_step_of(time);
    }

    pub fn ask_to_leave(&self) -> bool {
        let is_stopping = self.link.gauges.is_stopping.load(Ordering::Relaxed);
        let may_leave = self.config.elasticity.may_leave && !is_stopping;
        if may_leave && !self.link.has_asked_to_leave.swap(true, Ordering::Relaxed) {
            self.tell(ToCoordinator::WantsToLeave);
        }
        may_leave
    }

    /// Leaves this generation, and waits for the next that has this instance as a member.
    pub fn rejoin(&self, standing: Standing) -> Result<Self> {
        match self.check() {
            Ok(()) | Err(Error::Regrouping(_)) => {}
            Err(error) => return Err(error),
        }
        let reason = "this communicator belongs to an earlier generation";
        self.status.regroup(reason.into());
        let next = Self::outside(self.config.clone(), self.link.clone())?;
        if next.is_alone() {
            next.status.update(|state| state.has_coordinator = false);
            return Ok(next);
        }
        let (applicant, answer) = next.applicant();
        let command = Command::Rejoin(standing, applicant);
        self.link.commands.send(command).ok();
        next.enter(&answer).inspect_err(|error| {
            // The caller will report it through the communicator that it has.
            if let Error::Failed(failure) = error {
                self.status.abort(failure.clone());
            }
        })
    }

    /// Waits until the coordinator has heard this from every member of one generation.
    pub fn finish_healing(&self) -> Result<()> {
        self.check()?;
        let before = self.status.update(|state| state.finishes);
        self.tell(ToCoordinator::Finish);
        loop {
            self.status
                .wait_for(TICK, |state| state.finishes > before || state.has_ended());
            if self.status.update(|state| state.finishes > before) {
                self.link.can_heal.store(false, Ordering::Relaxed);
                return Ok(());
            }
            self.check()?;
            self.status
                .poll_interrupt()
                .map_err(|error| self.give_up(error))?;
        }
    }

    /// Fails the job in a way that a restart mends, and returns its first failure.
    pub fn abandon_healing(&self, reason: String) -> Failure {
        self.tell(ToCoordinator::Abandon(reason.clone()));
        let failure = Failure::new(FailureKind::Error, self.seat(), reason);
        self.await_verdict(failure).0
    }
}
