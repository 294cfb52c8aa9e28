//! One start of the job, from reaching the hosts until nothing of it is left.

mod on_change;
mod on_loss;
mod on_mpi;
mod on_signal;
mod on_status;
mod seats;

use std::collections::BTreeSet;
use std::time::Duration;

use popdist::coordinator::{Coordinator, Event, Loss};
use popdist::{Failure, FailureKind};
use tokio::time::Instant;

use self::on_change::{Changes, Intent};
use self::on_status::{Asker, Survey};
use self::seats::Seats;
use super::Supervisor;
use super::blame::{Blame, Cause, Record};
use super::input::Input;
use super::mpi_world::World;
use super::report::{Report, Reporter};
use crate::connections::{AgentEvent, Joined};
use crate::nodes::Door;
use crate::output;
use crate::protocol::{Exit, FromAgent, ToAgent};
use crate::silence::{Silence, until};
use crate::sys::ending::Ending;
use crate::sys::signals::ends_a_job;

/// The longest wait to learn which instance failed first, before the rest get SIGTERM.
const DOUBT_WAIT: Duration = Duration::from_secs(1);

pub(super) enum Outcome {
    Ended {
        report: Report,
        /// The host of each instance that a restart may leave out.
        failed_on: Vec<usize>,
    },
    /// The launcher stopped it, to start it on other hosts.
    Resized,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Running,
    /// Something has failed, and the instances get SIGTERM by this time.
    Failing(Instant),
    Stopping,
    /// The instances have had SIGKILL, and we wait for them until this time.
    Killing(Instant),
}

pub(super) struct Attempt<'a> {
    job: &'a mut Supervisor,
    phase: Phase,
    blame: Blame,
    seats: Seats,
    changes: Changes,
    coordinator: Option<Coordinator>,
    mpi: World,
    mpi_wait: Silence,
    without_output: Silence,
    /// The instances whose debugger is open, for which every timeout waits.
    debugged: BTreeSet<u32>,
    surveys: Vec<Survey>,
    has_aborted: bool,
    uses_popdist: bool,
    has_had_ctrl_c: bool,
}

impl<'a> Attempt<'a> {
    pub fn new(job: &'a mut Supervisor) -> Self {
        Self {
            phase: Phase::Connecting,
            blame: Blame::new(job.layout.instances()),
            seats: Seats::default(),
            changes: Changes::default(),
            coordinator: None,
            mpi: World::new(job.layout.instances()),
            mpi_wait: Silence::default(),
            without_output: Silence::default(),
            debugged: BTreeSet::new(),
            surveys: Vec::new(),
            has_aborted: false,
            uses_popdist: job.config.program.is_built_in(),
            has_had_ctrl_c: false,
            job,
        }
    }

    pub async fn run(mut self) -> Outcome {
        for host in self.job.layout.clone().hosts_in_use() {
            if let Err(reason) = self.connect(host) {
                self.blame.failed(Cause::Launcher(reason));
            }
        }
        while self.advance().await {
            self.handle_next_event().await;
        }
        let cause = self.blame.cause().cloned();
        let is_fatal = matches!(cause, Some(Cause::Launcher(_) | Cause::OutputClosed));
        let intent =
            (self.changes.intent.take()).filter(|_| self.job.interrupted_by.is_none() && !is_fatal);
        let report = match (intent, &cause) {
            (Some(Intent::Resize), _) => return Outcome::Resized,
            (Some(Intent::GiveUp(problem)), _) => Report::fatal(&problem, 1),
            (None, Some(cause)) => self.report_on_failed_start(cause),
            (None, None) => self.report_without_failure(),
        };
        if report.status == 0 && !self.job.config.program.is_built_in() {
            self.name_unused_options();
        }
        let failed = self
            .seats
            .failed_instances(cause.and_then(|it| it.instance()));
        let failed_on = failed
            .iter()
            .map(|&it| self.job.layout.host_of(it))
            .collect();
        Outcome::Ended { report, failed_on }
    }

    /// Only the end of a program shows that it never came to need these.
    fn name_unused_options(&self) {
        let options = &self.job.config.options;
        if options.balance && !self.job.heals {
            self.job.announce("poprun-rs: --balance had no effect: it serves train, popdist.torch.Job and other programs that heal");
        }
        if options.replace_gloo && !self.uses_popdist && self.job.layout.instances() > 1 {
            self.job.announce("poprun-rs: --replace-gloo had no effect: the program made no group with Gloo alone, or its Python lacks the package poprun-rs");
        }
    }

    /// The signal with which the launcher has asked the instances to save and stop.
    fn stopping_signal(&self) -> Option<i32> {
        let by_intent = self.changes.intent.as_ref().map(|_| libc::SIGTERM);
        self.job.interrupted_by.or(by_intent)
    }

    fn connect(&mut self, host: usize) -> Result<(), String> {
        let Supervisor {
            agents,
            config,
            job_secret,
            ..
        } = &mut *self.job;
        let name = &config.hosts[host].name;
        let connected = agents.connect(host, config, job_secret);
        connected.map_err(|error| format!("cannot start an agent on host {name}: {error}"))
    }

    fn report(&self, cause: &Cause) -> Report {
        let Supervisor {
            config,
            layout,
            interrupted_by,
            ..
        } = &*self.job;
        Reporter {
            config,
            layout,
            blame: &self.blame,
            interrupted_by: *interrupted_by,
            is_first_of_many: self.blame.cause() == Some(cause) && !self.seats.is_regrouping(),
        }
        .report(cause)
    }

    fn report_without_failure(&self) -> Report {
        let has_succeeded = |record: &Record| {
            record
                .exit
                .as_ref()
                .is_some_and(|exit| exit.ending == Ending::Status(0))
        };
        let signal = self
            .job
            .interrupted_by
            .filter(|_| !self.blame.records.iter().all(has_succeeded));
        Report::quiet(signal.map_or(0, |signal| Ending::Signal(signal).status()))
    }

    /// Acts on what is known, and says whether there is more to wait for.
    async fn advance(&mut self) -> bool {
        if self.phase == Phase::Connecting {
            if self.blame.cause().is_some() || self.job.interrupted_by.is_some() {
                return false;
            } else if !self.has_gathered() {
                return self.blame.cause().is_none();
            }
            match self.job.start_if_ready() {
                Ok(None) => {}
                Ok(coordinator) => {
                    (self.coordinator, self.phase) = (coordinator, Phase::Running);
                    self.note_start();
                }
                Err(error) => {
                    self.blame.failed(Cause::Launcher(error.to_string()));
                    return false;
                }
            }
            return true;
        }
        self.tend_hosts();
        self.tend_seats();
        self.abort_if_failed().await;
        let now = Instant::now();
        if self.phase == Phase::Running && self.blame.cause().is_some() {
            self.phase = Phase::Failing(now + DOUBT_WAIT);
        }
        match self.phase {
            Phase::Failing(deadline) if now >= deadline || !self.blame.is_in_doubt() => {
                if let Some(instance) = self.blame.cause().and_then(Cause::unresponsive_instance) {
                    self.job.agents.tell(
                        self.job.layout.host_of(instance),
                        ToAgent::Kill { instance },
                    );
                }
                self.stop(libc::SIGTERM, self.job.config.options.grace_period());
            }
            Phase::Killing(deadline) if now >= deadline => {
                let busy: Vec<_> = self.job.agents.busy_hosts().collect();
                busy.into_iter()
                    .for_each(|host| self.lose(host, "it did not answer".into()));
            }
            _ => {}
        }
        self.job.agents.busy_hosts().next().is_some()
    }

    /// Tells the instances that the job has failed. This comes before SIGTERM, so that an instance
    /// can tell a peer's death from a request to save and stop.
    async fn abort_if_failed(&mut self) {
        let Some(cause) = self.blame.cause().filter(|_| !self.has_aborted) else {
            return;
        };
        let report = self.report(cause);
        let instance = match cause {
            Cause::HostLost { host, .. } | Cause::Refused { host, .. } => {
                self.job.layout.instances_on(*host).start
            }
            _ => cause.instance().unwrap_or(0),
        };
        let headline = report
            .text
            .lines()
            .next()
            .unwrap_or("the launcher is ending the job");
        let failure = Failure::new(
            FailureKind::Died,
            instance as usize,
            headline.trim_start_matches("poprun-rs: "),
        );
        self.has_aborted = true;
        if let Some(coordinator) = &self.coordinator {
            coordinator.abort(failure).await;
        }
    }

    fn stop(&mut self, signal: i32, grace: Duration) {
        self.coordinator.iter().for_each(Coordinator::announce_stop);
        self.job.agents.tell_all(|| ToAgent::Stop { signal, grace });
        if matches!(self.phase, Phase::Running | Phase::Failing(_)) {
            self.phase = Phase::Stopping;
        }
    }

    async fn handle_next_event(&mut self) {
        let deadline = match self.phase {
            Phase::Failing(deadline) | Phase::Killing(deadline) => Some(deadline),
            _ => self.seats.deadline(),
        };
        // The rendezvous comes before the agents, as it hears of a failure before the exits.
        tokio::select! {
            biased;
            received = self.job.signals.next() => self.on_own_signal(received.signal).await,
            event = next_event(&mut self.coordinator) => self.on_rendezvous(event),
            visit = next_visit(&mut self.job.door) => match visit {
                Ok(node) => self.on_arrival(node),
                Err(objection) => self.job.console.note(format!("poprun-rs: {objection}")),
            },
            report = self.job.console.next_report() => match report {
                output::Report::Failed(message) => self.blame.failed(Cause::Launcher(message)),
                _ => self.on_output_closed(),
            },
            () = until(deadline) => {}
            question = self.job.questions.next() => {
                self.begin_survey(Asker::Here(question.answer), question.with_stacks);
            }
            _ = self.job.ticker.tick() => self.on_tick(),
            (host, event) = self.job.agents.next() => match event {
                AgentEvent::Message(message) => self.on_message(host, message),
                AgentEvent::End(reason) => self.lose(host, reason),
            },
        }
    }

    fn on_rendezvous(&mut self, event: Event) {
        if let Event::Failed(failure) | Event::Lost(Loss { failure, .. }) = &event
            && failure.kind == FailureKind::Late
        {
            self.record_stacks(failure.instance as u32);
        }
        match event {
            Event::Joined { .. } => self.uses_popdist = true,
            Event::Waiting { message } => self.job.announce(&format!("poprun-rs: {message}")),
            Event::Failed(failure) => self.blame.failed(Cause::Reported(failure)),
            Event::Lost(loss) => self.on_loss(loss),
            Event::Regrouped {
                generation,
                admitted,
                step,
                shares,
            } => self.on_regrouped(generation, &admitted, step, shares),
            Event::WillHeal => self.fix_replicas(self.job.config.layout.replicas),
            Event::HealingBegan { replicas } => {
                self.changes.has_healed = true;
                self.fix_replicas(replicas as u32);
            }
            Event::WantsToLeave { instance } if self.phase == Phase::Running => {
                self.begin_leaving(self.job.layout.host_of(instance as u32), libc::SIGTERM);
            }
            Event::Left { instance } => self.on_left(instance as u32),
            Event::HealingEnded => self.dismiss_newcomers(),
            _ => {}
        }
    }

    fn on_tick(&mut self) {
        let timeout = self.job.config.options.timeout();
        for host in self.job.agents.tick(timeout) {
            self.lose(
                host,
                format!("it was silent for {} s (--timeout)", timeout.as_secs_f64()),
            );
        }
        if output::is_stdout_closed() {
            self.on_output_closed();
        }
        self.answer_surveys();
        if self.phase == Phase::Running && self.debugged.is_empty() {
            self.age_mpi_init();
            self.age_output();
        }
    }

    fn age_output(&mut self) {
        let options = &self.job.config.options;
        let is_over = |limit| self.without_output.tick_towards(options.timeout(), limit);
        if options.output_timeout.is_some_and(is_over) {
            self.job.agents.tell_all(|| ToAgent::RecordStacks(None));
            self.blame.failed(Cause::NoOutput);
        }
    }

    /// The agent does this before it follows any later order to end the instance.
    fn record_stacks(&self, instance: u32) {
        let host = self.job.layout.host_of(instance);
        self.job
            .agents
            .tell(host, ToAgent::RecordStacks(Some(instance)));
    }

    fn set_debugged(&mut self, instances: std::ops::Range<u32>, is_open: bool) {
        self.debugged.retain(|it| !instances.contains(it));
        self.debugged.extend(instances.filter(|_| is_open));
        if let Some(coordinator) = &self.coordinator {
            coordinator.hold(!self.debugged.is_empty());
        }
    }

    /// Ctrl-C also kills a `tee` that reads the output, which must not keep the job from saving.
    fn on_output_closed(&mut self) {
        if self.job.interrupted_by.is_none() {
            self.blame.failed(Cause::OutputClosed);
        }
    }

    fn on_message(&mut self, host: usize, message: FromAgent) {
        self.hear_coordinator_out();
        let is_outside = self.is_outside(host);
        let Supervisor {
            config,
            layout,
            agents,
            console,
            input,
            keyboard,
            ..
        } = &mut *self.job;
        let agent = agents.agent(host).expect("it was just heard");
        if config.shares_terminal_with(host) {
            keyboard.hear(&message, agent.outbox(), console);
        }
        match message {
            FromAgent::Ready(ready) => agent.set_ready(ready),
            FromAgent::Refused { reason, status } if is_outside => {
                self.turn_away(host, &reason, status)
            }
            FromAgent::Refused { reason, .. } if self.seats.has_newcomer_on(host, layout) => {
                self.on_newcomer_refused(host, reason);
            }
            FromAgent::Refused { reason, status } => self.blame.failed(Cause::Refused {
                host,
                reason,
                status,
            }),
            FromAgent::Started { instance, pid } => {
                self.blame.started(instance, pid);
                self.job.log(|| {
                    format!(
                        "started pid {pid} on {} with index {instance}",
                        self.job.config.hosts[host].name
                    )
                });
            }
            FromAgent::Output {
                instance,
                stream,
                bytes,
            } => {
                self.without_output.reset();
                console.show(config.piece(layout, instance, stream, bytes, agent.outbox()));
            }
            FromAgent::Exited { instance, exit } => self.on_exit(instance, exit),
            FromAgent::Stalled { instance } => self.on_stall(instance),
            FromAgent::Drained { starts } => agent.drained_starts = starts,
            FromAgent::WantInput => input
                .get_or_insert_with(Input::open)
                .request(agent.outbox().clone()),
            FromAgent::Signalled(signal) if config.elastic.is_some() && ends_a_job(signal) => {
                self.begin_leaving(host, signal);
            }
            FromAgent::Signalled(signal) => self.on_signal(signal),
            FromAgent::Mpi(request) => self.on_mpi(host, request),
            FromAgent::Surveyed { number, instances } => self.on_surveyed(host, number, instances),
            FromAgent::WantStatus { with_stacks } => {
                self.begin_survey(Asker::Node(host), with_stacks)
            }
            FromAgent::Printed => self.without_output.reset(),
            FromAgent::Prompt { instance, .. } => self.set_debugged(instance..instance + 1, true),
            FromAgent::Resumed { instance } => self.set_debugged(instance..instance + 1, false),
            FromAgent::Heartbeat | FromAgent::WantKeyboard => {}
        }
    }

    fn on_exit(&mut self, instance: u32, exit: Exit) {
        self.set_debugged(instance..instance + 1, false);
        let has_obeyed = self
            .stopping_signal()
            .is_some_and(|signal| Ending::Signal(signal).status() == exit.ending.status());
        let has_failed = !has_obeyed && exit.ending != Ending::Status(0);
        if self.goes_on_without(instance, has_failed) {
            return self.blame.finished(instance, exit);
        } else if has_failed {
            return self.blame.exited(instance, exit);
        }
        self.blame.finished(instance, exit);
        self.mpi.exit(instance);
        self.blame_deserter();
        if let Some(coordinator) = &self.coordinator {
            coordinator.instance_exited(instance as usize);
        }
    }

    fn lose(&mut self, host: usize, reason: String) {
        let has_finished = self.phase != Phase::Connecting
            && self
                .job
                .agents
                .agent(host)
                .is_some_and(|agent| !agent.is_busy());
        let ssh_stderr = self.job.agents.abandon(host);
        if self.is_outside(host) {
            let last_words = ssh_stderr.lines().last().filter(|it| !it.is_empty());
            return self.note_absence(host, last_words.unwrap_or(&reason), false);
        }
        let instances = self.job.layout.instances_on(host);
        self.set_debugged(instances.clone(), false);
        let cause = Cause::HostLost {
            host,
            reason: reason.clone(),
            ssh_stderr,
        };
        let has_healed = self.goes_on_without_host(host, &cause);
        if !has_healed && !has_finished {
            self.blame.host_lost(cause, instances);
        } else if self.job.can_grow() {
            self.write_off_seats_of(host);
        }
        self.note_absence(host, &reason, !has_finished);
    }
}

async fn next_visit(door: &mut Option<Door>) -> Result<Joined, String> {
    match door {
        Some(door) => door.next().await,
        None => std::future::pending().await,
    }
}

async fn next_event(coordinator: &mut Option<Coordinator>) -> Event {
    match coordinator {
        Some(coordinator) => coordinator.next_event().await,
        None => std::future::pending().await,
    }
}
