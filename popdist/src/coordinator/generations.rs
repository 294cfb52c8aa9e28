//! Who belongs to a job that heals, from one generation to the next. No I/O happens here.
//!
//! A seat holds a *member*, a *newcomer* or nobody. A generation ends when a member is lost, or when
//! the members meet between two steps: to admit a newcomer, to let one of them leave, to move
//! replicas or to pause. The next one begins once every member has asked to rejoin.

use std::time::Duration;

use super::wording;
use crate::{
    Failure, FailureKind,
    protocol::message::{Standing, ToInstance, Traits},
};

/// A seat stays empty after this many newcomers in a row have failed to be admitted.
const FAILED_STARTS_MAX: u8 = 2;

/// What a job may heal.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// The restarts that the job has used, in place or not.
    pub restarts: u32,
    /// The most that it may use.
    pub max_restarts: u32,
    /// When set, a lost instance is left out, down to this many. Otherwise it is replaced.
    pub shrink_to: Option<usize>,
    /// Whether faster instances get more replicas.
    pub balances: bool,
}

/// An instance that the job goes on without.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    /// Who it was, and what happened.
    pub failure: Failure,
    /// The restarts used so far. Members that are lost in one regrouping share one.
    pub restarts: u32,
    /// False for a newcomer, whose loss disturbs nobody.
    pub was_member: bool,
    /// Whether another process is to take its seat.
    pub is_replaced: bool,
    /// Whether it costs no restart, because it was leaving anyway or had only just arrived.
    pub is_free: bool,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Tell(usize, ToInstance),
    Lose(Loss),
    /// The seat's process leaves, as was asked.
    Release(usize),
    /// Every member has said that it heals.
    Begin,
    /// These seats make up the next generation.
    Form(Vec<(usize, Standing)>),
    /// The job heals no more, so its newcomers will never be admitted.
    End,
    Fail(Failure),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Role {
    #[default]
    Working,
    Rejoining(Standing),
    Finishing,
    /// The member has left the job in good order. That is a loss only once the others need it.
    Departed,
    Vacant,
    /// A newcomer that has yet to ask for admission.
    Starting,
    Ready,
}

impl Role {
    fn is_member(self) -> bool {
        !matches!(self, Self::Vacant | Self::Starting | Self::Ready)
    }

    fn is_waiting(self) -> bool {
        matches!(self, Self::Rejoining(_) | Self::Finishing)
    }
}

#[derive(Clone, Default)]
struct Seat {
    role: Role,
    can_heal: bool,
    failed_starts: u8,
    /// Its host has just arrived, and it has yet to begin a step.
    is_guest: bool,
    is_leaving: bool,
}

pub struct Generations {
    pub policy: Policy,
    pub number: u32,
    seats: Vec<Seat>,
    /// Those of the first member to say that it heals.
    traits: Option<Traits>,
    /// Whether every member has said that it heals, and not all have finished.
    is_on: bool,
    /// Whether a loss has ended this generation.
    is_regrouping: bool,
    /// Whether a restart was counted for that.
    is_paid: bool,
    /// Whether no generation may begin.
    is_paused: bool,
    is_move_due: bool,
    /// How long members have waited for the others to rejoin or finish.
    waited: Duration,
    decisions: Vec<Decision>,
}

impl Generations {
    pub fn new(seats: usize, number: u32) -> Self {
        Self {
            policy: Policy::default(),
            number,
            seats: vec![Seat::default(); seats],
            traits: None,
            is_on: false,
            is_regrouping: false,
            is_paid: false,
            is_paused: false,
            is_move_due: false,
            waited: Duration::ZERO,
            decisions: Vec::new(),
        }
    }

    pub fn take_decisions(&mut self) -> Vec<Decision> {
        std::mem::take(&mut self.decisions)
    }

    /// The first `founders` seats have met in the rendezvous, for the job's first program or a later
    /// one.
    pub fn begin_round(&mut self, founders: usize) {
        self.seats[..founders].fill(Seat::default());
        (self.traits, self.is_on) = (None, false);
    }

    pub fn is_regrouping(&self) -> bool {
        self.is_regrouping
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    /// Adds vacant seats, until there are `count`.
    pub fn grow_to(&mut self, count: usize) {
        let vacant = Seat {
            role: Role::Vacant,
            ..Seat::default()
        };
        self.seats.resize(self.seats.len().max(count), vacant);
    }

    pub fn members(&self) -> Vec<usize> {
        self.seats_that(Role::is_member).collect()
    }

    pub fn is_newcomer(&self, seat: usize) -> bool {
        matches!(self.seats[seat].role, Role::Starting | Role::Ready)
    }

    pub fn is_vacant(&self, seat: usize) -> bool {
        self.seats[seat].role == Role::Vacant
    }

    /// Whether what `seat` says about its calls concerns a generation that still runs.
    pub fn is_at_work(&self, seat: usize) -> bool {
        !self.is_regrouping && self.seats[seat].role == Role::Working
    }

    /// Gives an empty seat to a process that is about to start, unless it would be of no use.
    pub fn expect(&mut self, seat: usize) -> bool {
        let is_wanted = self.is_on && self.is_vacant(seat);
        if is_wanted {
            self.seats[seat].role = Role::Starting;
        }
        is_wanted
    }

    /// [`Self::expect`] for a host that has just arrived. Nothing that befalls such a newcomer
    /// costs a restart.
    pub fn invite(&mut self, seat: usize) -> bool {
        let is_wanted = self.expect(seat);
        self.seats[seat].is_guest |= is_wanted;
        is_wanted
    }

    pub fn note_step(&mut self, seat: usize) {
        self.seats[seat].is_guest &= self.is_newcomer(seat);
    }

    /// Lets a newcomer go now, and a member once the others can take over between two steps.
    pub fn release(&mut self, seat: usize) {
        if self.is_newcomer(seat) {
            self.let_go(seat);
        } else if !self.is_vacant(seat) {
            self.seats[seat].is_leaving = true;
            self.announce_changes();
        }
    }

    /// While paused, the members wait between two steps.
    pub fn pause(&mut self, is_paused: bool) {
        if std::mem::replace(&mut self.is_paused, is_paused) != is_paused {
            self.announce_changes();
            self.review();
        }
    }

    /// Has the members meet, so that the replicas are divided anew.
    pub fn call_for_move(&mut self) {
        self.is_move_due = true;
        self.announce_changes();
    }

    /// Whether the members' times are those of a generation that is to go on.
    pub fn is_steady(&self) -> bool {
        self.is_on && !self.is_regrouping && !self.is_move_due && !self.is_paused
    }

    /// Returns whether the job goes on without the instance that has this complaint about its own
    /// input. It does so for a guest, whose host must not bring the job down.
    pub fn turn_away(&mut self, failure: Failure) -> bool {
        let seat = failure.instance;
        if self.is_newcomer(seat) {
            self.vacate(seat);
            self.report(failure, false, false, true);
        } else if self.seats[seat].is_guest && self.can_spare(true) {
            self.lose_member(failure, true);
        } else {
            return false;
        }
        true
    }

    pub fn declare(&mut self, seat: usize, traits: Traits) {
        let known = self.traits.get_or_insert_with(|| traits.clone());
        if let Some(difference) = wording::difference(known, &traits) {
            let message = format!("instance {seat} cannot take part in this job: {difference}");
            let failure = Failure::new(FailureKind::BadInput, seat, message);
            if !self.turn_away(failure.clone()) {
                self.decisions.push(Decision::Fail(failure));
            }
            return;
        }
        self.seats[seat].can_heal = true;
        let is_ready = |seat: &Seat| seat.can_heal || !seat.role.is_member();
        if !self.is_on && self.seats.iter().all(is_ready) {
            self.is_on = true;
            self.decisions.push(Decision::Begin);
        }
    }

    pub fn rejoin(&mut self, seat: usize, standing: Standing) {
        let entry = &mut self.seats[seat];
        match entry.role {
            Role::Working | Role::Finishing => entry.role = Role::Rejoining(standing),
            Role::Starting => {
                entry.role = Role::Ready;
                self.announce_changes();
            }
            _ => {}
        }
        self.review();
    }

    pub fn finish(&mut self, seat: usize) {
        // During a regrouping, the news of that is the answer.
        if self.is_at_work(seat) {
            self.seats[seat].role = Role::Finishing;
            self.review();
        }
    }

    pub fn depart(&mut self, seat: usize) {
        let entry = &mut self.seats[seat];
        match entry.role {
            Role::Ready => entry.role = Role::Starting,
            role if role.is_member() => entry.role = Role::Departed,
            _ => {}
        }
        self.review();
    }

    /// Returns whether the job goes on without the instance that `failure` names.
    pub fn lose(&mut self, failure: Failure) -> bool {
        let Some(seat) = self.seats.get(failure.instance) else {
            return false;
        };
        match (seat.role, seat.is_leaving) {
            (Role::Vacant, _) => {}
            (Role::Starting | Role::Ready, _) => self.lose_newcomer(failure),
            (_, is_free) if !self.can_spare(is_free) => return false,
            (_, is_free) => self.lose_member(failure, is_free),
        }
        true
    }

    /// Returns how long members have waited for the others, and who those are.
    pub fn tick(&mut self, elapsed: Duration) -> Option<(Duration, Vec<usize>)> {
        self.seats_that(Role::is_waiting).next()?;
        self.waited += elapsed;
        let missing: Vec<_> = self.seats_that(|role| role == Role::Working).collect();
        (!missing.is_empty()).then_some((self.waited, missing))
    }

    /// Whether the job can go on with one member less.
    fn can_spare(&self, is_free: bool) -> bool {
        let Policy {
            restarts,
            max_restarts,
            shrink_to,
            ..
        } = self.policy;
        self.is_on
            && (is_free || self.is_paid || restarts < max_restarts)
            && self.seats_that(Role::is_member).count() > shrink_to.unwrap_or(1)
    }

    fn lose_member(&mut self, failure: Failure, is_free: bool) {
        self.vacate(failure.instance);
        if !is_free && !std::mem::replace(&mut self.is_paid, true) {
            self.policy.restarts += 1;
        }
        if !std::mem::replace(&mut self.is_regrouping, true) {
            self.waited = Duration::ZERO;
            for seat in self.members() {
                let entry = &mut self.seats[seat];
                if matches!(entry.role, Role::Working | Role::Finishing) {
                    entry.role = Role::Working;
                    let notice = ToInstance::Regroup(failure.message.clone());
                    self.decisions.push(Decision::Tell(seat, notice));
                }
            }
        }
        let is_replaced = !is_free && self.policy.shrink_to.is_none();
        self.report(failure, true, is_replaced, is_free);
        self.review();
    }

    fn lose_newcomer(&mut self, failure: Failure) {
        let is_free = self.seats[failure.instance].is_guest;
        self.vacate(failure.instance);
        let failed_starts = &mut self.seats[failure.instance].failed_starts;
        *failed_starts = failed_starts.saturating_add(1);
        let is_replaced = !is_free
            && *failed_starts < FAILED_STARTS_MAX
            && self.policy.restarts < self.policy.max_restarts;
        self.policy.restarts += u32::from(is_replaced);
        self.report(failure, false, is_replaced, is_free);
    }

    fn let_go(&mut self, seat: usize) {
        self.vacate(seat);
        self.decisions.push(Decision::Release(seat));
    }

    fn vacate(&mut self, seat: usize) {
        self.seats[seat] = Seat {
            role: Role::Vacant,
            failed_starts: self.seats[seat].failed_starts,
            ..Seat::default()
        };
    }

    fn report(&mut self, failure: Failure, was_member: bool, is_replaced: bool, is_free: bool) {
        self.decisions.push(Decision::Lose(Loss {
            failure,
            restarts: self.policy.restarts,
            was_member,
            is_replaced,
            is_free,
        }));
    }

    /// Acts if the members have nobody left to wait for, or wait for one that has left.
    fn review(&mut self) {
        let count = |wanted: fn(Role) -> bool| self.seats_that(wanted).count();
        let members = count(Role::is_member);
        let departed = self.seats_that(|role| role == Role::Departed).next();
        if let Some(seat) = departed {
            if self.is_regrouping || count(Role::is_waiting) > 0 {
                let message = format!("instance {seat} left while its peers needed it");
                let failure = Failure::new(FailureKind::Died, seat, message);
                if !self.lose(failure.clone()) {
                    self.decisions.push(Decision::Fail(failure));
                }
            } else if self.is_on && count(|role| role == Role::Departed) == members {
                self.end();
            }
        } else if count(|role| matches!(role, Role::Rejoining(_))) == members {
            self.form();
        } else if count(|role| role == Role::Finishing) == members {
            for seat in self.members() {
                self.seats[seat].role = Role::Working;
                let answer = Decision::Tell(seat, ToInstance::Finished);
                self.decisions.push(answer);
            }
            self.end();
        }
    }

    fn form(&mut self) {
        let standing = |seat: &Seat| match seat.role {
            Role::Rejoining(standing) => Some(standing),
            Role::Ready => Some(Standing::Empty),
            _ => None,
        };
        let present = self.seats.iter().enumerate();
        let mut members: Vec<_> = present
            .filter_map(|(index, seat)| Some((index, standing(seat)?)))
            .collect();
        let standings = members.iter().map(|&(_, standing)| standing);
        let mut holders = standings.filter(|&standing| standing != Standing::Empty);
        let Some(first) = holders.next() else {
            let message = "every instance that held the job's state was lost";
            let failure = Failure::new(FailureKind::Error, members[0].0, message);
            return self.decisions.push(Decision::Fail(failure));
        };
        // State can be passed on only if all stand at the same boundary between two steps.
        let admits = matches!(first, Standing::Admits(_)) && holders.all(|other| other == first);
        let is_heir = |&(seat, standing): &(usize, Standing)| {
            standing != Standing::Empty && !self.seats[seat].is_leaving
        };
        if admits && members.iter().any(is_heir) {
            for (seat, _) in
                Vec::from_iter(members.extract_if(.., |it| self.seats[it.0].is_leaving))
            {
                self.let_go(seat);
            }
        }
        if self.is_paused {
            return;
        }
        members.retain(|&(index, standing)| {
            let seat = &mut self.seats[index];
            seat.role = Role::Ready;
            if admits || standing != Standing::Empty {
                (seat.role, seat.failed_starts) = (Role::Working, 0);
            }
            seat.role == Role::Working
        });
        (self.is_regrouping, self.is_paid, self.is_move_due) = (false, false, false);
        self.waited = Duration::ZERO;
        self.number += 1;
        self.decisions.push(Decision::Form(members));
        self.announce_changes();
    }

    fn end(&mut self) {
        for seat in &mut self.seats {
            seat.can_heal = false;
            if !seat.role.is_member() {
                seat.role = Role::Vacant;
            }
        }
        (self.traits, self.is_on, self.waited) = (None, false, Duration::ZERO);
        self.decisions.push(Decision::End);
    }

    fn announce_changes(&mut self) {
        let leaves = |seat: usize| self.seats[seat].is_leaving;
        let members = || self.seats_that(Role::is_member);
        let can_one_leave = members().any(leaves) && !members().all(leaves);
        let has_newcomer = self.seats_that(|role| role == Role::Ready).next().is_some();
        if has_newcomer || can_one_leave || self.is_paused || self.is_move_due {
            let working: Vec<_> = self.seats_that(|role| role == Role::Working).collect();
            let tell = |seat| Decision::Tell(seat, ToInstance::Awaited);
            self.decisions.extend(working.into_iter().map(tell));
        }
    }

    fn seats_that(&self, wanted: fn(Role) -> bool) -> impl Iterator<Item = usize> {
        (0..self.seats.len()).filter(move |&seat| wanted(self.seats[seat].role))
    }
}
