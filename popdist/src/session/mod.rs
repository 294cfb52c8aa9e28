//! An instance's membership of one generation of its job.
//!
//! One background thread keeps the connection to the coordinator, sends heartbeats and makes
//! channels to peers. It never touches a payload, so it answers even while the program computes.

mod command;
mod connection;
mod control;
mod exit;
mod gauges;
mod healing;
mod mesh;
mod rendezvous;
mod status;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc as blocking,
    },
    time::Duration,
};

use tokio::sync::mpsc;

pub use self::status::{Status, TICK};
use self::{
    command::{Applicant, Command, Entry},
    gauges::Gauges,
    mesh::Mesh,
};
use crate::{
    Config, Error, Failure, FailureKind, Result,
    net::fork::Origin,
    protocol::message::{Membership, Peer, ToCoordinator},
    transport::Channel,
};

/// How long an instance waits to hear whether another failure came before its own.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Session {
    /// Its topology is that of this generation.
    pub config: Config,
    /// Empty if this instance is a newcomer, or is alone and has no launcher.
    pub peers: Vec<Peer>,
    pub membership: Membership,
    pub status: Arc<Status>,
    pub is_newcomer: bool,
    mesh: Option<Arc<Mesh>>,
    link: Arc<Link>,
}

/// What the sessions of one instance share. The instance leaves the job when this is dropped.
struct Link {
    origin: Origin,
    seat: usize,
    commands: mpsc::UnboundedSender<Command>,
    gauges: Arc<Gauges>,
    can_heal: AtomicBool,
    has_asked_to_leave: AtomicBool,
}

impl Session {
    pub fn join(config: Config) -> Result<Self> {
        let (commands, inbox) = mpsc::unbounded_channel();
        let link = Link {
            origin: Origin::here(),
            seat: config.seat(),
            commands,
            gauges: Arc::default(),
            has_asked_to_leave: AtomicBool::new(false),
            can_heal: AtomicBool::new(false),
        };
        let session = Self::outside(config, Arc::new(link))?;
        if session.is_alone() {
            session.status.update(|state| state.has_coordinator = false);
            return Ok(session);
        }
        let (applicant, answer) = session.applicant();
        let Link {
            commands, gauges, ..
        } = &*session.link;
        control::spawn(&session.config, applicant, gauges.clone(), inbox)?;
        exit::say_goodbye_at_exit(commands);
        session.enter(&answer)
    }

    /// A session that belongs to no generation yet.
    fn outside(config: Config, link: Arc<Link>) -> Result<Self> {
        Ok(Self {
            status: Arc::new(Status::new(config.interrupt)?),
            peers: Vec::new(),
            membership: Membership {
                generation: config.generation,
                restarts: 0,
                members: Vec::new(),
            },
            is_newcomer: false,
            mesh: None,
            config,
            link,
        })
    }

    fn applicant(&self) -> (Applicant, blocking::Receiver<Result<Option<Entry>>>) {
        let (answer, answered) = blocking::channel();
        let status = self.status.clone();
        (Applicant { status, answer }, answered)
    }

    fn enter(mut self, answer: &blocking::Receiver<Result<Option<Entry>>>) -> Result<Self> {
        let entry = loop {
            match answer.recv_timeout(TICK) {
                Ok(entry) => break entry?,
                Err(blocking::RecvTimeoutError::Timeout) => self.status.poll_interrupt()?,
                Err(closed) => return Err(Error::io("join", std::io::Error::other(closed))),
            }
        };
        self.is_newcomer = entry.is_none();
        if let Some(entry) = entry {
            (self.peers, self.membership) = (entry.roster.peers, entry.roster.membership);
            (self.config.topology, self.mesh) = (entry.topology, Some(entry.mesh));
        }
        Ok(self)
    }

    /// Whether the job has neither a second instance nor a launcher, and so no coordinator.
    fn is_alone(&self) -> bool {
        self.config.topology.num_instances() == 1 && !self.config.launched
    }

    pub fn index(&self) -> usize {
        self.config.topology.instance_index()
    }

    /// The number by which the coordinator and every message know this instance.
    pub fn seat(&self) -> usize {
        self.link.seat
    }

    /// The seat of this generation's instance `index`.
    pub fn seat_of(&self, index: usize) -> usize {
        let member = self.membership.members.get(index);
        member.map_or(index, |member| member.seat)
    }

    pub fn check(&self) -> Result<()> {
        if !self.link.origin.is_here() {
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
            state.pongs >= token || state.has_ended() || !state.has_coordinator
        });
        if !answered {
            let message = format!("instance {} is cut off from its job", self.seat());
            self.status
                .fail(Failure::new(FailureKind::Silent, self.seat(), message));
        }
        self.check()
    }

    pub fn tell(&self, message: ToCoordinator) {
        self.link.commands.send(Command::Tell(message)).ok();
    }

    /// Fails the job. Returns the job's first failure, which may be an earlier one than `failure`,
    /// and whether the coordinator has announced it.
    pub fn fail(&self, failure: Failure) -> (Failure, bool) {
        // A newcomer's troubles are its own.
        if !self.link.origin.is_here() || self.is_newcomer {
            return (failure, false);
        }
        self.tell(ToCoordinator::Fail(failure.clone()));
        self.await_verdict(failure)
    }

    /// Ends a call that a peer has let down. The job either fails or regroups.
    pub fn blame(&self, failure: Failure) -> Error {
        if !self.link.can_heal.load(Ordering::Relaxed) {
            return Error::Failed(self.fail(failure).0);
        }
        if self.status.check().is_ok() {
            self.tell(ToCoordinator::Fail(failure.clone()));
        }
        // Giving up early would turn one loss into two.
        self.status.wait_for(self.config.timeout, |state| {
            state.has_ended() || !state.has_coordinator
        });
        let error = self.status.update(|state| state.error());
        error.unwrap_or_else(|| Error::Failed(self.await_verdict(failure).0))
    }

    fn await_verdict(&self, failure: Failure) -> (Failure, bool) {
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
        if self.peers.len() <= 1 || matches!(error, Error::Failed(_) | Error::Regrouping(_)) {
            return error;
        }
        let message = format!("instance {}: {error}", self.seat());
        // The kind decides whether a launcher shows the message, and whether it restarts the job.
        let kind = match error {
            Error::Usage(_) => FailureKind::Mismatch,
            Error::Config(_) => FailureKind::BadInput,
            Error::Io { .. } => FailureKind::Error,
            Error::Interrupted | Error::Failed(_) | Error::Regrouping(_) | Error::Left => {
                FailureKind::Died
            }
        };
        let failure = Failure::new(kind, self.seat(), message);
        match self.fail(failure.clone()).0 {
            first if first != failure && matches!(error, Error::Io { .. }) => Error::Failed(first),
            _ => error,
        }
    }

    /// Starts making the channel to `peer` in `lane`, unless it exists or is being made.
    pub fn request_channel(&self, lane: u64, peer: usize) {
        let dial = Command::Dial {
            mesh: self.mesh().clone(),
            lane,
            peer,
            seat: self.seat_of(peer),
        };
        self.link.commands.send(dial).ok();
    }

    /// Waits for a requested channel. `Ok(None)` means that the peer is gone.
    pub fn take_channel(&self, lane: u64, peer: usize) -> Result<Option<Box<Channel>>> {
        let (mesh, seat) = (self.mesh(), self.seat_of(peer));
        loop {
            self.status.wait_for(TICK, |state| {
                state.has_ended() || mesh.is_settled(lane, peer)
            });
            self.check()?;
            if let Some(outcome) = mesh.take(lane, peer) {
                return outcome;
            }
            if self.status.update(|state| state.lost.contains(&seat)) {
                return Ok(None);
            }
            self.status.poll_interrupt()?;
        }
    }

    fn mesh(&self) -> &Arc<Mesh> {
        self.mesh.as_ref().expect("a job with peers has a mesh")
    }

    /// Whether a channel had to use TCP for want of shared memory.
    pub fn has_fallen_back(&self) -> bool {
        self.mesh
            .as_ref()
            .is_some_and(|mesh| mesh.has_fallen_back())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.origin.is_here() {
            exit::leave(&self.commands, !std::thread::panicking());
        }
    }
}
