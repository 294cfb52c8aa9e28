//! A *lane* is a list of instances, the channels between them, and one order of calls.
//!
//! The whole job, each subgroup, each duplicate and each direction of messages is a lane of its
//! own, so calls on one never wait for calls on another.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use rustix::event::{PollFlags, Timespec, poll};

use super::{driver::Driver, handle::Queue, tuning::tuning};
use crate::{
    ReplicaSet, Result,
    algorithms::{Fault, Plan, Planner, Team, Wire, Workspace},
    mutex::lock,
    protocol::call::{Call, digest},
    session::{Session, TICK},
    transport::Channels,
};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Collectives,
    /// Messages from the first member to the second.
    Messages,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LaneKey {
    pub purpose: Purpose,
    /// Distinguishes a duplicate from other communicators that have the same members.
    pub label: u64,
    /// The indices of the member instances, of which this instance must be one.
    pub members: Vec<usize>,
}

pub struct Lane {
    pub id: u64,
    pub label: u64,
    /// Instance indices. A peer, in a plan, is a position in this list.
    pub members: Vec<usize>,
    pub position: usize,
    pub queue: Arc<Queue>,
    engine: Mutex<Engine>,
}

/// What a look at a channel has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// Nothing yet.
    Silence,
    /// A receive would not have to wait for the sender to call.
    Message,
    /// The peer has gone, and has left nothing to read.
    Gone,
}

/// The instances that make one sequence of calls.
struct Context {
    id: u64,
    sequence: u64,
    team: Team,
}

/// What a lane keeps between calls.
struct Engine {
    channels: Channels,
    workspace: Workspace,
    scratch: Vec<u8>,
    /// The context of calls in which every instance of the lane is one member.
    whole: Context,
    sets: HashMap<ReplicaSet, Context>,
}

/// The teams that a call can plan for.
pub struct Teams<'a> {
    pub whole: &'a Team,
    sets: &'a HashMap<ReplicaSet, Context>,
}

impl Teams<'_> {
    /// The team of `set`, which must have been passed to [`Lane::learn`] before.
    pub fn of(&self, set: ReplicaSet) -> &Team {
        &self.sets[&set].team
    }
}

pub struct Request<'a> {
    pub call: Call,
    pub input: &'a [u8],
    pub output: &'a mut [u8],
    /// If given, only the instances that hold a member take part.
    pub only: Option<ReplicaSet>,
}

impl Lane {
    pub fn new(session: &Session, key: LaneKey) -> Self {
        let LaneKey {
            purpose,
            label,
            members,
        } = key;
        let id = digest(
            [purpose as usize, label as usize]
                .into_iter()
                .chain(members.iter().copied()),
        );
        let position = members.iter().position(|&member| member == session.index());
        let position = position.expect("checked by the caller");
        let team = Team::new(0..members.len(), position, tuning(session, &members));
        let engine = Engine {
            channels: Channels(members.iter().map(|_| None).collect()),
            workspace: Workspace::new(members.len()),
            scratch: Vec::new(),
            whole: Context {
                id,
                sequence: 0,
                team: team.expect("the position is in range"),
            },
            sets: HashMap::new(),
        };
        Self {
            id,
            label,
            members,
            position,
            queue: Arc::default(),
            engine: Mutex::new(engine),
        }
    }

    /// Makes the team of `set` known. Returns false if this instance holds none of its members.
    pub fn learn(&self, session: &Session, set: ReplicaSet) -> bool {
        let mut engine = lock(&self.engine);
        if engine.sets.contains_key(&set) {
            return true;
        }
        let holders = set
            .members()
            .map(|r| session.config.topology.instance_of(r));
        let Some(team) = Team::new(holders, self.position, engine.whole.team.tuning) else {
            return false;
        };
        let context = Context {
            id: digest([self.id as usize, set.first, set.stride, set.size]),
            sequence: 0,
            team,
        };
        engine.sets.insert(set, context);
        true
    }

    /// Frees the channels of a generation that has ended, however long its communicators are kept.
    pub fn close(&self) {
        lock(&self.engine).channels.0.fill_with(|| None);
    }

    /// Waits up to one tick for bytes from the member at position `peer`.
    pub fn probe(&self, session: &Session, peer: usize) -> Result<Probe> {
        let channels = &mut lock(&self.engine).channels;
        if channels.0[peer].is_none() {
            session.request_channel(self.id, self.members[peer]);
            match session.take_channel(self.id, self.members[peer])? {
                None => return Ok(Probe::Gone),
                channel => channels.0[peer] = channel,
            }
        }
        let look = |channels: &mut Channels| match channels.peek(peer, 1) {
            Ok([]) => Probe::Silence,
            Err(Fault::Closed { .. }) => Probe::Gone,
            _ => Probe::Message,
        };
        channels.get_mut(peer).set_sleeping(true);
        let mut found = look(channels);
        if found == Probe::Silence {
            let watched = &mut [channels.get(peer).poll_fd(PollFlags::IN)];
            if poll(watched, Timespec::try_from(TICK).ok().as_ref()) == Ok(1) {
                channels.get_mut(peer).woken();
            }
            found = look(channels);
        }
        channels.get_mut(peer).set_sleeping(false);
        Ok(found)
    }

    /// Numbers the call, has `make_plan` plan it, and runs the plan.
    pub fn run(
        &self,
        session: &Session,
        request: Request,
        make_plan: impl FnOnce(&mut Planner, Teams) -> Result<()>,
    ) -> Result<()> {
        let engine = &mut *lock(&self.engine);
        // If the set has members on every instance of the lane, its calls are numbered together
        // with the lane's other calls. An instance that makes them in another order is then found
        // out.
        let part = request
            .only
            .filter(|set| engine.sets[set].team.size() < self.members.len());
        let context = part.and_then(|set| engine.sets.get_mut(&set));
        let context = context.unwrap_or(&mut engine.whole);
        let call = Call {
            context: context.id,
            sequence: context.sequence,
            ..request.call
        };
        context.sequence = context.sequence.wrapping_add(1);
        let teams = Teams {
            whole: &engine.whole.team,
            sets: &engine.sets,
        };
        let mut driver = Driver {
            session,
            lane: self,
            peers: part
                .map_or(teams.whole, |set| &engine.sets[&set].team)
                .peers(),
            call,
            channels: &mut engine.channels,
        };
        let mut run = |plan: &Plan| {
            if engine.scratch.len() < plan.scratch_bytes {
                engine.scratch.resize(plan.scratch_bytes, 0);
            }
            driver.run(plan, request.input, request.output, &mut engine.scratch)
        };
        let mut planner = engine.workspace.planner(&mut run);
        let outcome = make_plan(&mut planner, teams).and_then(|()| planner.finish());
        if outcome.is_err() {
            // Closing the channels tells the peers of the failure, even if the coordinator has
            // gone.
            engine.channels.0.fill_with(|| None);
        }
        outcome
    }
}
