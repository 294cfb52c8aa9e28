//! Going on without a lost instance, admitting newcomers, and moving replicas.

use std::time::Duration;

use super::Communicator;
use crate::{
    Error, Handover, Result,
    mutex::lock,
    protocol::message::{Member, Standing, ToCoordinator},
    session::Session,
};

/// # Healing
///
/// A *generation* is one set of instances that share the job's replicas. Under `poprun-rs
/// --max-restarts`, a program that heals goes from one generation to the next in the same
/// processes. It numbers its *operations*, such as the sum of each step, and keeps the result of the
/// last. `examples/healing_loop.rs` is a whole program.
impl Communicator {
    /// Says that this program is going to heal, and returns the communicator to use from here on.
    /// Every instance calls this first, before it reads the topology.
    ///
    /// It matters where hosts come and go. The launcher then never restarts the program for a node
    /// that arrives. And if no replica count was given, the job gets as many replicas as it can ever
    /// have instances, in place of one for each that it has now.
    pub fn prepare_to_heal(&self) -> Result<Self> {
        let (session, replicas) = (self.session(), self.topology().num_total_replicas());
        session.tell(ToCoordinator::WillHeal);
        match session.config.elasticity.healing_replicas {
            Some(all) if all != replicas => self.rejoin(Some(0)),
            _ => Ok(self.clone()),
        }
    }

    /// Declares that this instance can heal. Once all have, a lost instance ends their calls with
    /// [`Error::Regrouping`] and no longer restarts the job.
    ///
    /// `traits` are names and values that all instances must share, such as the size of the data.
    /// A newcomer with other values is turned away, and told which.
    pub fn start_healing(&self, traits: impl IntoIterator<Item = (String, String)>) {
        self.session().start_healing(traits.into_iter().collect());
    }

    /// Says which step this instance begins, counted from 1, so that the launcher can tell a step
    /// that kills whoever runs it from bad luck. It costs one store to memory.
    pub fn begin_step(&self, step: u64) {
        self.session().begin_step(step);
    }

    /// Says how long this instance's replicas took in one step, without any wait for its peers.
    /// `poprun-rs --balance` divides the replicas by these times. It costs one atomic addition.
    pub fn record_work(&self, time: Duration) {
        self.session().record_work(time);
    }

    /// For an instance that has had a signal to stop. Returns true if the job can do without its
    /// host: carry on, until [`admit`](Self::admit) returns [`Error::Left`]. If it returns false, the
    /// whole job should stop. Ask at every vote, since the answer may change.
    pub fn ask_to_leave(&self) -> bool {
        self.session().ask_to_leave()
    }

    /// Enters the next generation, with new links and a new share of the same replicas.
    ///
    /// `finished` counts the operations that this instance has finished. It is `None` if the
    /// instance has none of the job's state, and the call then waits until the others
    /// [`admit`](Self::admit) it. Afterwards, act on the [`handover`](Self::handover). Every
    /// communicator of the old generation fails with [`Error::Regrouping`].
    pub fn rejoin(&self, finished: Option<u64>) -> Result<Self> {
        self.enter_next(finished.map_or(Standing::Empty, Standing::Holds))
    }

    /// [`rejoin`](Self::rejoin), at a point where this instance can pass its state on. If all
    /// members call this with the same count, the newcomers that are ready join them, and those
    /// that are to leave get [`Error::Left`].
    pub fn admit(&self, finished: u64) -> Result<Self> {
        self.enter_next(Standing::Admits(finished))
    }

    /// What the members lacked when this generation began.
    pub fn handover(&self) -> Handover {
        let finished = |member: &Member| member.standing.finished();
        let members = self.session().membership.members.iter();
        Handover::of(&members.map(finished).collect::<Vec<_>>())
    }

    /// Whether this process has come to a job that is under way, and has yet to be admitted.
    ///
    /// Until [`rejoin`](Self::rejoin) returns, it is never instance 0, a barrier returns at once,
    /// and any other collective is an error.
    pub fn is_newcomer(&self) -> bool {
        self.session().is_newcomer
    }

    /// Whether a newcomer waits to be admitted, or another change waits for the end of a step: a
    /// host is to leave, or replicas are to move. The members hear of it at different times, so they
    /// have to vote before they call [`admit`](Self::admit). A vote counts only in the generation in
    /// which it was held.
    pub fn has_newcomer(&self) -> bool {
        let status = &self.session().status;
        status.update(|state| state.is_awaited_by_newcomer)
    }

    /// A number that grows with each change of members, and with each restart.
    pub fn generation(&self) -> u32 {
        self.session().membership.generation
    }

    /// How many of the launcher's `--max-restarts` the job has used, in place or not.
    pub fn restarts(&self) -> u32 {
        self.session().membership.restarts
    }

    /// A barrier after which the job heals no more, and its newcomers are ended. Either all
    /// members pass it, or all get an error.
    pub fn finish_healing(&self) -> Result<()> {
        match self.session().config.launched {
            true => self
                .take_turn()
                .and_then(|()| self.session().finish_healing()),
            // Nothing heals without a launcher.
            false => self.barrier(),
        }
    }

    /// Answers an [`Error::Regrouping`] that came where the program cannot heal, by having the job
    /// restart. Returns the error to end with.
    pub fn abandon_healing(&self, reason: &str) -> Error {
        Error::Failed(self.session().abandon_healing(reason.into()))
    }

    fn enter_next(&self, standing: Standing) -> Result<Self> {
        let next = self.session().rejoin(standing)?;
        // Until now, a slower peer may still have been reading the last call.
        lock(&self.job.lanes).values().for_each(|lane| lane.close());
        Ok(Self::of(next))
    }
}

#[cold]
pub(super) fn not_admitted(session: &Session) -> Error {
    Error::Usage(format!(
        "this process has come late, as instance {}, and the others are in the middle of their \
         loop, so it can take part in no collective until they have admitted it at a step. Before \
         the loop, use only barriers, or leave the collective out in a newcomer",
        session.seat()
    ))
}
