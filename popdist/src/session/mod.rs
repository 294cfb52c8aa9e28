//! An instance's membership of its job.
//!
//! One background thread keeps the connection to the coordinator, sends heartbeats and makes
//! channels to peers. It never touches a payload, so it answers even while the program computes.

mod control;
mod exit;
mod mesh;
mod rendezvous;
mod status;

use std::{
    sync::{Arc, mpsc as blocking},
    time::Duration,
};

use tokio::sync::mpsc;

pub use self::status::{Status, TICK};
use self::{control::Command, mesh::Mesh};
use crate::{
    Config, Error, Failure, FailureKind, Result,
    net::fork::Origin,
    protocol::message::{Peer, ToCoordinator},
    transport::Channel,
};

/// How long an instance waits to hear whether another failure came before its own.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Session {
    pub config: Config,
    /// Empty if this instance is alone and has no launcher.
    pub peers: Vec<Peer>,
    pub status: Arc<Status>,
    origin: Origin,
    mesh: Option<Arc<Mesh>>,
    commands: mpsc::UnboundedSender<Command>,
}

impl Session {
    pub fn join(config: Config) -> Result<Self> {
        let (commands, inbox) = mpsc::unbounded_channel();
        let mut session = Self {
            status: Arc::new(Status::new(config.interrupt)?),
            config,
            peers: Vec::new(),
            origin: Origin::here(),
            mesh: None,
            commands,
        };
        if session.config.topology.num_instances() == 1 && !session.config.launched {
            session.status.update(|state| state.has_coordinator = false);
            return Ok(session);
        }
        let (joined, outcome) = blocking::channel();
        control::spawn(&session.config, session.status.clone(), inbox, joined)?;
        exit::say_goodbye_at_exit(&session.commands);
        let mesh = loop {
            match outcome.recv_timeout(TICK) {
                Ok(mesh) => break mesh?,
                Err(blocking::RecvTimeoutError::Timeout) => session.status.poll_interrupt()?,
                Err(closed) => return Err(Error::io("join", std::io::Error::other(closed))),
            }
        };
        session.peers = mesh.peers().to_vec();
        session.mesh = Some(mesh);
        Ok(session)
    }

    pub fn index(&self) -> usize {
        self.config.topology.instance_index()
    }

    pub fn check(&self) -> Result<()> {
        if !self.origin.is_here() {
            let problem = "a forked child cannot use its parent's communicator";
            return Err(Error::Usage(problem.into()));
        }
        self.status.check()
    }

    /// Like `check`, once all that the coordinator has said so far has arrived.
    pub fn confirm(&self) -> Result<()> {
        self.check()?;
        let token = self.status.update(|state| {
            state.pings += 1;
            state.pings
        });
        self.tell(ToCoordinator::Ping(token));
        let answered = self.status.wait_for(self.config.timeout, |state| {
            state.pongs >= token || state.failure.is_some() || !state.has_coordinator
        });
        if !answered {
            let message = format!("instance {} is cut off from its job", self.index());
            self.status
                .fail(Failure::new(FailureKind::Silent, self.index(), message));
        }
        self.check()
    }

    pub fn tell(&self, message: ToCoordinator) {
        self.commands.send(Command::Tell(message)).ok();
    }

    /// Fails the job. Returns the job's first failure, which may be an earlier one than `failure`,
    /// and whether the coordinator has announced it.
    pub fn fail(&self, failure: Failure) -> (Failure, bool) {
        if !self.origin.is_here() {
            return (failure, false);
        }
        self.tell(ToCoordinator::Fail(failure.clone()));
        self.status.wait_for(VERDICT_TIMEOUT, |state| {
            state.failure.is_some() || !state.has_coordinator
        });
        // If the coordinator's own instance died, that is most likely why a channel closed.
        let orphaned = self
            .status
            .update(|state| !state.has_coordinator && state.lost.contains(&0));
        let failure = match failure.kind {
            FailureKind::Died if orphaned && failure.instance != 0 => {
                Failure::new(FailureKind::Died, 0, "instance 0 died")
            }
            _ => failure,
        };
        let first = self.status.fail(failure);
        (
            first,
            self.status.update(|state| state.is_failure_announced),
        )
    }

    /// Abandons a call because of a local `error`. Its peers cannot finish it, so the job fails.
    #[cold]
    pub fn give_up(&self, error: Error) -> Error {
        if self.peers.len() <= 1 || matches!(error, Error::Failed(_)) {
            return error;
        }
        let message = format!("instance {}: {error}", self.index());
        // The kind decides whether a launcher shows the message, and whether it restarts the job.
        let kind = match error {
            Error::Usage(_) => FailureKind::Mismatch,
            Error::Config(_) => FailureKind::BadInput,
            Error::Io { .. } => FailureKind::Error,
            Error::Interrupted | Error::Failed(_) => FailureKind::Died,
        };
        let failure = Failure::new(kind, self.index(), message);
        match self.fail(failure.clone()).0 {
            first if first != failure && matches!(error, Error::Io { .. }) => Error::Failed(first),
            _ => error,
        }
    }

    /// Starts making the channel to `peer` in `lane`, unless it exists or is being made.
    pub fn request_channel(&self, lane: u64, peer: usize) {
        self.commands.send(Command::Dial { lane, peer }).ok();
    }

    /// Waits for a requested channel. `Ok(None)` means that the peer is gone.
    pub fn take_channel(&self, lane: u64, peer: usize) -> Result<Option<Box<Channel>>> {
        let mesh = self.mesh.as_ref().expect("a job with peers has a mesh");
        loop {
            self.status.wait_for(TICK, |state| {
                state.failure.is_some() || mesh.is_settled(lane, peer)
            });
            self.check()?;
            if let Some(outcome) = mesh.take(lane, peer) {
                return outcome;
            }
            if self.status.update(|state| state.lost.contains(&peer)) {
                return Ok(None);
            }
            self.status.poll_interrupt()?;
        }
    }

    /// Whether a channel had to use TCP for want of shared memory.
    pub fn has_fallen_back(&self) -> bool {
        self.mesh
            .as_ref()
            .is_some_and(|mesh| mesh.has_fallen_back())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.origin.is_here() {
            exit::leave(&self.commands, !std::thread::panicking());
        }
    }
}
