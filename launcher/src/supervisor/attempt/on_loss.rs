//! The launcher's part in healing. The coordinator decides whom the job goes on without. This makes
//! sure that such a process is gone, names it once, and starts its replacement, or the newcomer of a
//! host that has arrived.

use std::time::Duration;

use popdist::coordinator::{Coordinator, Loss};
use popdist::{Failure, FailureKind};
use tokio::time::Instant;

use super::seats::Seat;
use super::{Attempt, Phase};
use crate::protocol::ToAgent;
use crate::supervisor::blame::{Cause, Record, is_own_error};
use crate::supervisor::fleet::Presence;
use crate::supervisor::report::Report;

/// A lost instance that is on its way out has this long to print its error and exit.
const EXIT_WAIT: Duration = Duration::from_secs(3);

impl Attempt<'_> {
    /// Takes in what the coordinator has decided, so that news from an agent finds it done.
    pub(super) fn hear_coordinator_out(&mut self) {
        while let Some(event) = (self.coordinator.as_mut()).and_then(Coordinator::try_next_event) {
            self.on_rendezvous(event);
        }
    }

    pub(super) fn on_loss(&mut self, loss: Loss) {
        let instance = loss.failure.instance as u32;
        self.job.restart_count = loss.restarts;
        if loss.was_member && !loss.is_free {
            let first = || (Vec::new(), loss.restarts);
            let (lost, _) = self.seats.regrouping.get_or_insert_with(first);
            lost.push(instance);
        }
        let patience = match loss.failure.kind {
            FailureKind::Silent | FailureKind::Late => Duration::ZERO,
            _ => EXIT_WAIT,
        };
        let dying = Seat::Dying {
            loss,
            kill_at: Some(Instant::now() + patience),
            cause: None,
        };
        self.seats.states.insert(instance, dying);
    }

    pub(super) fn on_regrouped(
        &mut self,
        generation: u32,
        admitted: &[usize],
        step: Option<u64>,
        shares: Vec<(usize, usize)>,
    ) {
        self.job.generation = generation;
        if let Some((_, restart)) = self.seats.regrouping.take() {
            self.job.incidents.close(restart, step, true);
            self.give_up_on_deadly_step();
        }
        for &instance in admitted {
            self.seats.states.remove(&(instance as u32));
            let is_guest = self.seats.guests.remove(&(instance as u32));
            let news = if is_guest { "has joined" } else { "is back in" };
            self.job
                .announce(&format!("poprun-rs: instance {instance} {news} the job"));
        }
        self.note_shares(shares);
    }

    /// Says how the replicas lie, if `--balance` has divided them unevenly or evenly again.
    fn note_shares(&mut self, shares: Vec<(usize, usize)>) {
        let is_uneven = |shares: &[(usize, usize)]| {
            let counts = || shares.iter().map(|&(_, count)| count);
            !counts().rev().is_sorted() || counts().max() > counts().min().map(|it| it + 1)
        };
        if shares != self.seats.shares && (is_uneven(&shares) || is_uneven(&self.seats.shares)) {
            let held = shares
                .iter()
                .map(|(seat, count)| format!("{count} on instance {seat}"));
            let held = Vec::from_iter(held).join(", ");
            self.job
                .announce(&format!("poprun-rs: the replicas have moved: {held}"));
        }
        self.seats.shares = shares;
    }

    /// Starts newcomers on the hosts that are in, until each replica has an instance.
    pub(super) fn fill_seats(&mut self) {
        let (layout, fleet) = (&mut self.job.layout, &self.job.fleet);
        // The last host may have had spares from the start, whose places must follow its others.
        let (last, hosts) = (layout.hosts_in_use().last(), fleet.those(Presence::In));
        for host in last
            .filter(|it| hosts.contains(it))
            .into_iter()
            .chain(hosts)
        {
            let added = layout.extend(host, fleet.instances_of(host));
            self.seats.states.extend(added.map(|it| (it, Seat::Spare)));
        }
        self.blame.grow_to(layout.instances());
        let vacant = self
            .seats
            .those(|seat| matches!(seat, Seat::Empty | Seat::Spare));
        let mut taken = layout.instances() - vacant.len() as u32;
        for instance in vacant {
            if taken < layout.replicas
                && self.seats.is_spare(instance)
                && fleet.presence(layout.host_of(instance)) == Presence::In
                && layout.local_index(instance) < layout.replicas
                && (self.coordinator.as_ref()).is_some_and(|it| it.invite(instance as usize))
            {
                taken += 1;
                self.seats.states.insert(instance, Seat::AwaitingHost);
                self.seats.guests.insert(instance);
                self.blame.records[instance as usize] = Record::default();
            }
        }
    }

    pub(super) fn release_seats_of(&mut self, host: usize) {
        if let Some(coordinator) = &self.coordinator {
            let instances = self.job.layout.instances_on(host);
            instances.for_each(|instance| coordinator.release(instance as usize));
        }
        self.hear_coordinator_out();
    }

    /// A member exits by itself, but a newcomer may not have heard.
    pub(super) fn on_left(&mut self, instance: u32) {
        if self.seats.states.insert(instance, Seat::Spare).is_some() {
            self.kill(instance);
        }
    }

    /// From here on, the end of this host's processes is no failure.
    pub(super) fn write_off_seats_of(&mut self, host: usize) {
        let instances = self.job.layout.instances_on(host);
        self.seats
            .states
            .extend(instances.map(|it| (it, Seat::Spare)));
    }

    /// The job is at its end, and a newcomer must not run what comes after the loop.
    pub(super) fn dismiss_newcomers(&mut self) {
        for instance in self.seats.newcomers() {
            self.seats.states.insert(instance, Seat::Empty);
            self.kill(instance);
        }
    }

    /// Whether the job is none the worse for the end of this instance's process.
    pub(super) fn goes_on_without(&mut self, instance: u32, has_failed: bool) -> bool {
        let state = self.seats.states.get(&instance);
        matches!(state, Some(Seat::Dying { .. } | Seat::Empty | Seat::Spare))
            || (has_failed && self.heal(instance, FailureKind::Died, "died"))
    }

    pub(super) fn on_stall(&mut self, instance: u32) {
        match self.heal(instance, FailureKind::Silent, "was stopped") {
            true => self.explain(instance, &Cause::Stalled(instance)),
            false => self.blame.failed(Cause::Stalled(instance)),
        }
    }

    pub(super) fn goes_on_without_host(&mut self, host: usize, cause: &Cause) -> bool {
        self.hear_coordinator_out();
        let mut victims: Vec<_> = self.job.layout.instances_on(host).collect();
        victims.retain(|instance| match self.seats.states.get(instance) {
            Some(Seat::Empty | Seat::Spare) => false,
            Some(_) => true,
            None => self.blame.exit_of(*instance).is_none(),
        });
        let is_healed = |&instance: &u32| self.heal(instance, FailureKind::Silent, "lost its host");
        if !victims.iter().all(is_healed) {
            return false;
        }
        self.bury(&victims, cause);
        true
    }

    pub(super) fn on_newcomer_refused(&mut self, host: usize, reason: String) {
        if self.job.agents.ready(host).is_none() {
            return self.lose(host, reason);
        }
        let is_unstarted = |&instance: &u32| {
            self.job.layout.host_of(instance) == host
                && self.blame.records[instance as usize].pid.is_none()
        };
        let Some(instance) = self.seats.newcomers().into_iter().find(is_unstarted) else {
            return;
        };
        if self.heal(instance, FailureKind::Died, "did not start") {
            let status = 1;
            let cause = Cause::Refused {
                host,
                reason,
                status,
            };
            self.bury(&[instance], &cause);
        }
    }

    /// Takes each lost instance as far towards its replacement as it can go now.
    pub(super) fn tend_seats(&mut self) {
        let now = Instant::now();
        for instance in self.seats.those(|seat| matches!(seat, Seat::Dying { .. })) {
            let Some(Seat::Dying {
                loss,
                kill_at,
                cause,
            }) = self.seats.states.get_mut(&instance)
            else {
                continue;
            };
            if self.blame.exit_of(instance).is_some() {
                let reported = || Cause::Reported(loss.failure.clone());
                let cause = cause.take().unwrap_or_else(reported);
                self.bury(&[instance], &cause);
            } else if kill_at.take_if(|&mut then| now >= then).is_some() {
                self.kill(instance);
            }
        }
        let is_awaiting_host = |seat: &Seat| matches!(seat, Seat::AwaitingHost);
        if self.phase == Phase::Running
            && let Some(host) = (self.seats.those(is_awaiting_host).into_iter())
                .map(|instance| self.job.layout.host_of(instance))
                .find(|&host| self.job.agents.agent(host).is_none())
            && let Err(reason) = self.connect(host)
        {
            self.lose(host, reason);
        }
        for instance in self.seats.those(is_awaiting_host) {
            if self.phase == Phase::Running
                && let Some(coordinator) = &self.coordinator
                && self
                    .job
                    .replace_if_ready(instance, coordinator.local_addr())
            {
                self.seats.states.insert(instance, Seat::Newcomer);
            }
        }
    }

    /// The report on a failure that did not heal.
    pub(super) fn report_on_failed_start(&mut self, cause: &Cause) -> Report {
        let mut report = self.report(cause);
        if !report.is_transient || self.job.interrupted_by.is_some() {
            return report;
        }
        // A healing that came to nothing has paid for the restart that follows it.
        let paid = self.seats.regrouping.as_ref().map(|&(_, restart)| restart);
        let restart = paid.unwrap_or(self.job.restart_count + 1);
        self.job.restart_count -= u32::from(paid.is_some());
        let exit = cause.instance().and_then(|it| self.blame.exit_of(it));
        let step = self.coordinator.as_ref().and_then(Coordinator::step);
        let incidents = &mut self.job.incidents;
        incidents.add_victim(restart, &report, exit.is_some_and(is_own_error));
        incidents.close(restart, step, false);
        if let Some(step) = step {
            report.text += &format!("\n  The last step known to have begun is step {step}.");
        }
        incidents.verdict().unwrap_or(report)
    }

    fn heal(&mut self, instance: u32, kind: FailureKind, what: &str) -> bool {
        let message = format!("instance {instance} {what}");
        let failure = Failure::new(kind, instance as usize, message);
        let heals = self.blame.cause().is_none()
            && (self.coordinator.as_ref()).is_some_and(|coordinator| coordinator.heal(failure));
        self.hear_coordinator_out();
        heals
    }

    fn explain(&mut self, instance: u32, explanation: &Cause) {
        if let Some(Seat::Dying { cause, .. }) = self.seats.states.get_mut(&instance) {
            *cause = Some(explanation.clone());
        }
    }

    /// Names the loss of `instances`, whose processes are gone or out of reach, and says what next.
    fn bury(&mut self, instances: &[u32], cause: &Cause) {
        let report = self.report(cause);
        // The job outlives this, whatever kind of error it was.
        let mut lines = vec![match report.text.strip_prefix("error: ") {
            Some(problem) => format!("poprun-rs: {problem}"),
            None => report.text.clone(),
        }];
        let mut is_free = false;
        for &instance in instances {
            let Some(Seat::Dying { loss, .. }) = self.seats.states.insert(instance, Seat::Empty)
            else {
                continue;
            };
            self.kill(instance);
            is_free |= loss.is_free;
            if loss.was_member && !loss.is_free {
                let is_own = self.blame.exit_of(instance).is_some_and(is_own_error);
                self.job
                    .incidents
                    .add_victim(loss.restarts, &report, is_own);
                self.give_up_on_deadly_step();
            }
            if self.blame.cause().is_none() {
                lines.push(self.carry_on_after(&loss));
            }
        }
        if !instances.is_empty() && !matches!(self.blame.cause(), Some(Cause::DeadlyStep(_))) {
            self.job.announce(lines.join("\n").trim_start());
        }
        let host = instances.first().map(|&it| self.job.layout.host_of(it));
        if let Some(host) = host.filter(|_| is_free || self.job.door.is_some())
            && !self.job.config.is_own_host(host)
            && self.job.fleet.presence(host) == Presence::In
            && self.job.agents.agent(host).is_some()
            && (self.job.layout.instances_on(host)).all(|it| self.seats.is_vacant(it))
        {
            let headline = lines[0].lines().next().unwrap_or_default();
            self.turn_away(
                host,
                headline.trim_start_matches("poprun-rs: "),
                report.status,
            );
        }
    }

    /// Sees to a replacement if there is to be one, and returns the line that says so.
    fn carry_on_after(&mut self, loss: &Loss) -> String {
        let instance = loss.failure.instance as u32;
        let host = self.job.layout.host_of(instance);
        let is_replaced = loss.is_replaced
            && self.phase == Phase::Running
            && self.job.fleet.presence(host) == Presence::In
            && (self.job.agents.agent(host).is_some()
                || (self.job.can_reconnect(host) && !self.job.can_grow()))
            && (self.coordinator.as_ref()).is_some_and(|it| it.expect(instance as usize));
        let sequel = if is_replaced {
            self.seats.states.insert(instance, Seat::AwaitingHost);
            self.blame.records[instance as usize] = Record::default();
            format!("the others carry on while instance {instance} is replaced")
        } else {
            format!("the others carry on without instance {instance}")
        };
        let (count, most) = (loss.restarts, self.job.config.options.max_restarts);
        match !loss.is_free && (loss.was_member || loss.is_replaced) {
            true => format!("poprun-rs: restart {count} of {most}, in place: {sequel}"),
            false => format!("poprun-rs: {sequel}"),
        }
    }

    fn give_up_on_deadly_step(&mut self) {
        if let Some(report) = self.job.incidents.verdict() {
            self.blame.failed(Cause::DeadlyStep(report));
        }
    }

    fn kill(&self, instance: u32) {
        let host = self.job.layout.host_of(instance);
        self.job.agents.tell(host, ToAgent::Kill { instance });
    }
}
