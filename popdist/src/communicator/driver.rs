//! Runs a plan on the calling thread: makes its channels, waits, and turns faults into errors.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{lane::Lane, yielding::offer_core};
use crate::{
    Error, Failure, FailureKind, Result,
    algorithms::{Executor, Fault, Memory, Plan, Progress},
    coordinator::{NOTICE_AFTER, seconds},
    protocol::{
        call::{Call, disagreement},
        message::{Cores, ToCoordinator, Wait},
    },
    session::{Session, TICK},
    transport::{Channel, Channels},
};

/// A waiting thread looks at shared memory this many times, which takes a few microseconds, before
/// it makes a system call.
const SPINS: u32 = 128;
/// How long a waiting thread offers its core to others before it sleeps. Waking takes tens of
/// microseconds, on a virtual machine more, and a peer's usual lag is well within this.
const YIELD_FOR: Duration = Duration::from_micros(500);
/// A call of this size sleeps at once when it waits for another host. That wait is long beside the
/// time to wake, and a thread that computes meanwhile would keep the core if it were offered.
const LARGE_BYTES: usize = 256 << 10;
/// How long a call may stand still before a member that vanished is blamed for it.
const LOST_GRACE: Duration = Duration::from_millis(500);

pub struct Driver<'a> {
    pub session: &'a Session,
    pub lane: &'a Lane,
    /// The positions in the lane that take part.
    pub peers: &'a [usize],
    pub call: Call,
    pub channels: &'a mut Channels,
}

/// A stretch of time without progress.
#[derive(Default)]
struct Stall {
    polls: u32,
    since: Option<Instant>,
    /// When the last tick was counted.
    ticked: Option<Instant>,
    /// How long the call has stood still, counted in ticks. The coordinator is told of the wait at
    /// the first tick.
    waited: Duration,
}

impl Driver<'_> {
    pub fn run(
        &mut self,
        plan: &Plan,
        input: &[u8],
        output: &mut [u8],
        scratch: &mut [u8],
    ) -> Result<()> {
        if plan
            .new_peers
            .iter()
            .any(|&peer| self.channels.0[peer].is_none())
        {
            self.connect(&plan.new_peers)?;
        }
        let is_large = output.len() >= LARGE_BYTES;
        let memory = &mut Memory {
            input,
            output,
            scratch,
        };
        let mut executor = Executor::new(plan, &self.call);
        let mut stall = Stall::default();
        loop {
            let mut progress = executor.advance(memory, self.channels);
            if let Ok(blocked @ Progress::Blocked { to, from }) = progress {
                let peer = from.or(to);
                let takes_long = is_large && peer.is_some_and(|peer| self.is_on_another_host(peer));
                if !takes_long && self.stay_awake(&mut stall, peer) {
                    continue;
                }
                self.set_sleeping([to, from], true);
                progress = executor.advance(memory, self.channels);
                if progress == Ok(blocked) {
                    self.sleep(to, from);
                }
                self.set_sleeping([to, from], false);
                if progress == Ok(blocked) {
                    self.review(&mut stall, peer.unwrap_or(self.lane.position))?;
                    continue;
                }
            }
            if !std::mem::take(&mut stall).waited.is_zero() {
                self.session
                    .tell(ToCoordinator::Resumed { lane: self.lane.id });
            }
            match progress {
                Ok(Progress::Done) => return Ok(()),
                Ok(_) => self.session.status.check()?,
                Err(fault) => return Err(self.fail_with(fault)),
            }
        }
    }

    fn connect(&mut self, peers: &[usize]) -> Result<()> {
        /// At most this many channels are being made at once, since each holds a descriptor or two
        /// meanwhile.
        const BATCH: usize = 32;
        let mut missing = peers.to_vec();
        missing.retain(|&peer| self.channels.0[peer].is_none());
        let (lane, members) = (self.lane.id, &self.lane.members);
        for batch in missing.chunks(BATCH) {
            for &peer in batch {
                self.session.request_channel(lane, members[peer]);
            }
            for &peer in batch {
                match self.session.take_channel(lane, members[peer]) {
                    Ok(None) => return Err(self.fail_with(Fault::Closed { peer })),
                    Ok(channel) => self.channels.0[peer] = channel,
                    Err(error) => return Err(self.session.give_up(error)),
                }
            }
        }
        Ok(())
    }

    fn is_on_another_host(&self, peer: usize) -> bool {
        let host = |member: usize| self.session.peers.get(member).map(|it| it.host);
        host(self.lane.members[peer]) != host(self.session.index())
    }

    /// Passes a little time without sleeping, or returns false if it is time to sleep.
    fn stay_awake(&self, stall: &mut Stall, peer: Option<usize>) -> bool {
        stall.polls = stall.polls.saturating_add(1);
        let is_shm = || peer.is_some_and(|peer| matches!(self.channels.get(peer), Channel::Shm(_)));
        match self.session.peers[self.session.index()].cores {
            Cores::Rationed => false,
            Cores::Own if stall.polls <= SPINS && is_shm() => {
                std::hint::spin_loop();
                true
            }
            _ => {
                let now = Instant::now();
                now - *stall.since.get_or_insert(now) <= YIELD_FOR
                    && offer_core(now, &self.session.config.topology)
            }
        }
    }

    fn set_sleeping(&mut self, peers: [Option<usize>; 2], sleeping: bool) {
        for peer in peers.into_iter().flatten() {
            self.channels.get_mut(peer).set_sleeping(sleeping);
        }
    }

    fn sleep(&mut self, to: Option<usize>, from: Option<usize>) {
        let alarm = || PollFd::new(self.session.status.alarm(), PollFlags::IN);
        let watch = |peer: Option<usize>, interest| {
            peer.map_or_else(alarm, |peer| self.channels.get(peer).poll_fd(interest))
        };
        let mut watched = [
            watch(to, PollFlags::OUT),
            watch(from, PollFlags::IN),
            alarm(),
        ];
        // After an error, such as a signal, nothing is marked ready and the caller looks again.
        poll(&mut watched, Timespec::try_from(TICK).ok().as_ref()).ok();
        let ready = watched.map(|descriptor| !descriptor.revents().is_empty());
        for (peer, is_ready) in [to, from].into_iter().zip(ready) {
            if let Some(peer) = peer.filter(|_| is_ready) {
                self.channels.get_mut(peer).woken();
            }
        }
    }

    /// Decides, after a sleep, whether to go on waiting for `peer`.
    fn review(&self, stall: &mut Stall, peer: usize) -> Result<()> {
        let session = self.session;
        session.check()?;
        let ticked = stall.ticked.get_or_insert_with(Instant::now);
        if ticked.elapsed() < TICK {
            return Ok(());
        }
        *ticked = Instant::now();
        session
            .status
            .poll_interrupt()
            .map_err(|error| session.give_up(error))?;
        let members = || self.peers.iter().map(|&peer| self.seat_of(peer));
        let peer = self.seat_of(peer);
        if stall.waited.is_zero() {
            let is_everyone = self.peers.len() == session.peers.len();
            session.tell(ToCoordinator::Waiting(Wait {
                lane: self.lane.id,
                call: self.call,
                members: (!is_everyone).then(|| members().collect()),
                peer,
            }));
        }
        stall.waited += TICK;
        let (lost, has_coordinator) = session.status.update(|state| {
            let lost = state
                .lost
                .iter()
                .find(|&&lost| members().any(|m| m == lost));
            (lost.copied(), state.has_coordinator)
        });
        match lost {
            Some(instance) if stall.waited >= LOST_GRACE => Err(self.fail(self.death_of(instance))),
            _ if has_coordinator => Ok(()),
            _ => self.keep_time(stall.waited, peer),
        }
    }

    /// Applies the collective timeout once the coordinator has gone. Without it, the error can name
    /// only the peer that this instance is waiting for.
    fn keep_time(&self, waited: Duration, peer: usize) -> Result<()> {
        let (limit, call) = (self.session.config.collective_timeout, self.call);
        let what = format!("nothing has come from instance {peer} in {call}");
        if waited >= limit {
            let message = format!(
                "timed out after {} (the collective timeout): {what}",
                seconds(limit)
            );
            return Err(self.fail(Failure::new(FailureKind::Late, peer, message)));
        }
        if waited == NOTICE_AFTER {
            let waited = seconds(waited);
            writeln!(
                std::io::stderr(),
                "popdist: still waiting after {waited}: {what}"
            )
            .ok();
        }
        Ok(())
    }

    #[cold]
    fn fail_with(&self, fault: Fault) -> Error {
        self.fail(match fault {
            Fault::Closed { peer } => self.death_of(self.seat_of(peer)),
            Fault::Tampered { peer } => {
                let (me, peer, call) = (self.session.seat(), self.seat_of(peer), self.call);
                let message = format!(
                    "bytes were changed on the way from instance {peer} to instance {me}, in \
                     {call}: the network is faulty, or somebody tampers with it"
                );
                Failure::new(FailureKind::Error, me, message)
            }
            Fault::Mismatch { peer, theirs } => {
                let (me, peer) = (self.session.seat(), self.seat_of(peer));
                let message = match Call::decode(&theirs) {
                    Some(theirs) => disagreement([(me, self.call), (peer, theirs)]),
                    None => format!("instance {me} got garbled bytes from instance {peer}"),
                };
                Failure::new(FailureKind::Mismatch, me.max(peer), message)
            }
        })
    }

    fn death_of(&self, instance: usize) -> Failure {
        let call = self.call;
        let message =
            format!("instance {instance} died or left while its peers needed it for {call}");
        Failure::new(FailureKind::Died, instance, message)
    }

    fn fail(&self, failure: Failure) -> Error {
        self.session.blame(failure)
    }

    fn seat_of(&self, peer: usize) -> usize {
        self.session.seat_of(self.lane.members[peer])
    }
}
