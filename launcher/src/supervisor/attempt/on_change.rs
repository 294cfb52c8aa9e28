//! Hosts that arrive, leave and come back. A program that heals takes each in its stride, and any
//! other is restarted on the new layout, which uses up no restart.

use std::collections::BTreeSet;

use popdist::coordinator::Coordinator;
use tokio::time::Instant;

use super::seats::Seats;
use super::{Attempt, Phase};
use crate::connections::Joined;
use crate::hosts::Host;
use crate::layout::counted;
use crate::options::START_UP_TIME;
use crate::protocol::ToAgent;
use crate::supervisor::blame::{Blame, Cause};
use crate::supervisor::fleet::{Presence, Prospect};
use crate::supervisor::mpi_world::World;
use crate::sys::ending::Ending;

#[derive(Default)]
pub(super) struct Changes {
    /// Why the launcher has stopped this start, if nothing failed.
    pub intent: Option<Intent>,
    /// No newcomer can join MPI's world.
    pub uses_mpi: bool,
    pub has_healed: bool,
    /// Since when the job has had its minimum of nodes, or has lacked it.
    quorum: Option<(bool, Instant)>,
    started: Option<Instant>,
    /// The hosts that were told why they wait, or have been let go.
    told: BTreeSet<usize>,
}

pub(super) enum Intent {
    Resize,
    GiveUp(String),
}

impl Attempt<'_> {
    pub(super) fn on_arrival(&mut self, node: Joined) {
        let job = &mut *self.job;
        let host = job.fleet.add(node.instances, &job.layout);
        if host == job.config.hosts.len() {
            job.config.hosts.push(Host::new(format!("node {host}")));
            job.layout.per_host.push(0);
        }
        let (address, instances) = (node.route.host, counted(node.instances, "instance"));
        job.agents.admit(host, node);
        job.announce(&format!(
            "poprun-rs: node {host} has arrived from {address}, with {instances}"
        ));
        self.changes.told.remove(&host);
    }

    /// A node other than node 0 has had a signal to stop.
    pub(super) fn begin_leaving(&mut self, host: usize, signal: i32) {
        if matches!(
            self.job.fleet.presence(host),
            Presence::In | Presence::Waiting
        ) {
            let grace = self.job.config.options.save_grace_period(self.uses_popdist);
            self.job
                .fleet
                .set(host, Presence::Leaving(signal, Instant::now() + grace));
            self.changes.told.remove(&host);
        }
    }

    /// Before a start: says whether the job has its hosts, and lays it out on them if so.
    pub(super) fn has_gathered(&mut self) -> bool {
        let Some(elastic) = self.job.config.elastic.clone() else {
            return true;
        };
        self.tend_absent_hosts();
        self.take_in_arrivals();
        let Some(since) = self.watch_quorum() else {
            return false;
        };
        let is_full = self.job.fleet.those(Presence::In).len() >= elastic.nodes.most as usize;
        // Only the first start waits for more, since those that run already have had their call.
        if !is_full && self.job.last_start.is_none() && since.elapsed() < elastic.last_call {
            return false;
        }
        let job = &mut *self.job;
        job.layout = job.fleet.layout(job.replicas);
        let instances = job.layout.instances();
        (self.blame, self.mpi) = (Blame::new(instances), World::new(instances));
        // What was noted of hosts that went meanwhile holds for the last layout.
        self.seats = Seats::default();
        true
    }

    pub(super) fn note_start(&mut self) {
        self.changes.started = Some(Instant::now());
        if self.job.door.is_some() && self.job.config.shows_table() {
            self.job.announce(&self.job.config.table(&self.job.layout));
        }
    }

    /// The program heals, so its replica count holds from here on.
    pub(super) fn fix_replicas(&mut self, unless_fixed: u32) {
        let is_news = self.job.replicas.is_none();
        let replicas = *self.job.replicas.get_or_insert(unless_fixed);
        (self.job.heals, self.job.layout.replicas) = (true, replicas);
        // Nodes that are larger than node 0 may have brought more instances than that.
        if is_news && self.job.layout.instances() > replicas && self.phase == Phase::Running {
            self.job.announce(&format!(
                "poprun-rs: the program heals, so it starts again on no more instances than its {}. \
                 For more, give --num-replicas",
                counted(replicas, "replica")
            ));
            self.end_start(Intent::Resize);
        }
    }

    /// Takes each host that is coming or going as far as it can go now.
    pub(super) fn tend_hosts(&mut self) {
        if self.phase != Phase::Running || self.blame.cause().is_some() || !self.job.can_grow() {
            return;
        }
        self.tend_absent_hosts();
        let is_healing = self
            .coordinator
            .as_ref()
            .is_some_and(Coordinator::is_healing);
        if is_healing && !self.changes.uses_mpi {
            self.take_in_arrivals();
            self.fill_seats();
            // The pause comes first, so that no step is taken below the minimum.
            let has_quorum = self.watch_quorum().is_some();
            if let Some(coordinator) = self
                .coordinator
                .as_ref()
                .filter(|_| self.phase == Phase::Running)
            {
                coordinator.pause(!has_quorum);
            }
            for host in self.new_leavers() {
                self.release_seats_of(host);
            }
        } else if self.is_finishing() {
            for host in self.new_leavers() {
                self.write_off_seats_of(host);
                let grace = self.job.config.options.save_grace_period(self.uses_popdist);
                let signal = libc::SIGTERM;
                self.job.agents.tell(host, ToAgent::Stop { signal, grace });
            }
        } else if !self.new_leavers().is_empty() || self.gains_by_restarting() {
            self.job.announce("poprun-rs: the hosts have changed, so the program starts again. That uses up no restart");
            self.end_start(Intent::Resize);
        }
    }

    /// Whether the program is past its loop, or an instance of it has already finished.
    fn is_finishing(&self) -> bool {
        let has_exited = self.blame.records.iter().any(|it| it.exit.is_some());
        has_exited || (self.changes.has_healed && !self.changes.uses_mpi)
    }

    fn gains_by_restarting(&mut self) -> bool {
        let elastic = self.job.config.elastic.as_ref();
        let start_up_time = elastic.map_or(START_UP_TIME, |it| it.start_up_time);
        let may_yet_heal = self.job.heals
            || self
                .changes
                .started
                .is_none_or(|it| it.elapsed() < start_up_time);
        if may_yet_heal && !self.changes.uses_mpi {
            return false;
        }
        self.take_in_arrivals();
        self.job.fleet.layout(self.job.replicas).instances() > self.job.layout.instances()
    }

    fn end_start(&mut self, intent: Intent) {
        self.changes.intent = Some(intent);
        let grace = self.job.config.options.save_grace_period(self.uses_popdist);
        self.stop(libc::SIGTERM, grace);
    }

    fn take_in_arrivals(&mut self) {
        let job = &mut *self.job;
        let most = (job.config.elastic.as_ref()).map_or(usize::MAX, |it| it.nodes.most as usize);
        for host in job.fleet.those(Presence::Waiting) {
            if job.agents.ready(host).is_none() {
                continue;
            }
            if job.fleet.those(Presence::In).len() < most {
                job.fleet.take_in(host, Instant::now());
                if job.can_reconnect(host) {
                    let name = &job.config.hosts[host].name;
                    job.announce(&format!("poprun-rs: host {name} answers again"));
                }
            } else if self.changes.told.insert(host) {
                job.announce(&format!(
                    "poprun-rs: node {host} waits as a spare, since the job has its {most} nodes"
                ));
            }
        }
    }

    /// Returns since when the job has had its minimum of nodes, and gives up after a long lack.
    fn watch_quorum(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let Some(elastic) = &self.job.config.elastic else {
            return Some(now);
        };
        let (count, least) = (
            self.job.fleet.those(Presence::In).len() as u32,
            elastic.nodes.least,
        );
        let has_quorum = count >= least;
        let is_new = self.changes.quorum.is_none_or(|(had, _)| had != has_quorum);
        self.changes.quorum.take_if(|_| is_new);
        let (_, since) = *self.changes.quorum.get_or_insert((has_quorum, now));
        if has_quorum {
            return Some(since);
        }
        let patience = match self.job.last_start {
            Some(_) => elastic.join_timeout,
            None => elastic.first_join_timeout,
        };
        let (port, seconds) = (
            self.job.config.options.torchrun.meeting_port(),
            patience.as_secs_f64(),
        );
        let lack = format!("the job has {} and needs {least}", counted(count, "node"));
        if is_new {
            self.job.announce(&format!(
                "poprun-rs: {lack}, so it waits on port {port} for up to {seconds} s"
            ));
        } else if now - since >= patience {
            let problem = format!(
                "{lack}, after a wait of {seconds} s on port {port} (--rdzv-conf join_timeout)"
            );
            match self.phase {
                Phase::Connecting => self.blame.failed(Cause::Launcher(problem)),
                _ => self.end_start(Intent::GiveUp(problem)),
            }
        }
        None
    }

    fn new_leavers(&mut self) -> Vec<usize> {
        let (fleet, told) = (&self.job.fleet, &mut self.changes.told);
        let is_new = |&host: &usize| {
            matches!(fleet.presence(host), Presence::Leaving(..)) && told.insert(host)
        };
        fleet.all().filter(is_new).collect()
    }

    /// Dismisses the nodes that are done leaving, and tries the hosts whose pause is over.
    fn tend_absent_hosts(&mut self) {
        let now = Instant::now();
        for host in self.job.fleet.all() {
            match self.job.fleet.presence(host) {
                Presence::Leaving(signal, deadline) => {
                    let is_busy = self.job.agents.agent(host).is_some_and(|it| it.is_busy());
                    let status = Ending::Signal(signal).status();
                    if !is_busy {
                        self.job
                            .announce(&format!("poprun-rs: node {host} has left the job"));
                        self.job.agents.tell(host, ToAgent::Finish { status });
                        self.job.agents.abandon(host);
                        self.job.fleet.set(host, Presence::Gone);
                        self.release_seats_of(host);
                        self.write_off_seats_of(host);
                    } else if now >= deadline {
                        self.job.agents.tell(host, ToAgent::Finish { status });
                        self.lose(
                            host,
                            "it had to leave before its step was over (--save-grace-period)".into(),
                        );
                    }
                }
                Presence::Away(then) if now >= then => {
                    self.job.fleet.set(host, Presence::Waiting);
                    if let Err(reason) = self.connect(host) {
                        self.lose(host, reason);
                    }
                }
                _ => {}
            }
        }
    }

    /// Whether the job has no work on this host, so that its failure is its own affair.
    pub(super) fn is_outside(&self, host: usize) -> bool {
        let is_gathering = self.phase == Phase::Connecting && self.job.door.is_some() && host > 0;
        is_gathering
            || self.job.fleet.presence(host) == Presence::Waiting
            || self.job.layout.per_host[host] == 0
    }

    /// Sends off a host that cannot run the job. The launcher of a node exits with `status`.
    pub(super) fn turn_away(&mut self, host: usize, reason: &str, status: u8) {
        let line = format!("error: this node was turned away: {reason}");
        self.job.agents.tell(host, ToAgent::Note(line));
        self.job.agents.tell(host, ToAgent::Finish { status });
        self.job.agents.abandon(host);
        self.write_off_seats_of(host);
        self.note_absence(host, reason, false);
    }

    /// Decides what becomes of a host whose agent is gone, and says so.
    pub(super) fn note_absence(&mut self, host: usize, reason: &str, was_named: bool) {
        let job = &mut *self.job;
        let name = &job.config.hosts[host].name;
        if job.can_reconnect(host) && job.shrink_to.is_none() && job.door.is_none() {
            return;
        } else if !job.can_reconnect(host) || !job.can_grow() {
            job.fleet.set(host, Presence::Gone);
            if !was_named && job.door.is_some() {
                job.announce(&format!(
                    "poprun-rs: the job goes on without {name}: {reason}"
                ));
            }
            return;
        }
        let news = match job.fleet.send_away(host, Instant::now()) {
            _ if job.config.options.max_restarts == 0 => return,
            Prospect::Unchanged => return,
            Prospect::WillBeTried if was_named => return,
            Prospect::WillBeTried => "will be tried again",
            Prospect::KeepsFailing => "keeps failing, so it is left out until it answers",
            Prospect::GivenUp => "keeps failing, so it is left out for good",
        };
        job.announce(&format!("poprun-rs: host {name} {news}: {reason}"));
    }
}
