//! Answers `poprun-rs status`, from what the agents see and what the coordinator knows.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Attempt;
use crate::protocol::ToAgent;
use crate::snapshot::{Instance, Snapshot, State};

/// A host that takes longer is shown as unknown.
const HOST_PATIENCE: Duration = Duration::from_secs(5);

pub(super) enum Asker {
    Here(oneshot::Sender<Snapshot>),
    /// The launcher of this node.
    Node(usize),
}

pub(super) struct Survey {
    number: u32,
    asker: Asker,
    deadline: Instant,
    awaited_hosts: BTreeSet<usize>,
    seen: Vec<Instance>,
}

impl Attempt<'_> {
    pub(super) fn begin_survey(&mut self, asker: Asker, with_stacks: bool) {
        self.job.survey_count += 1;
        let number = self.job.survey_count;
        let awaited_hosts = BTreeSet::from_iter(self.job.agents.busy_hosts());
        for &host in &awaited_hosts {
            let survey = ToAgent::Survey {
                number,
                with_stacks,
            };
            self.job.agents.tell(host, survey);
        }
        self.surveys.push(Survey {
            number,
            asker,
            deadline: Instant::now() + HOST_PATIENCE,
            awaited_hosts,
            seen: Vec::new(),
        });
        self.answer_surveys();
    }

    pub(super) fn on_surveyed(&mut self, host: usize, number: u32, seen: Vec<Instance>) {
        if let Some(survey) = self.surveys.iter_mut().find(|it| it.number == number) {
            survey.awaited_hosts.remove(&host);
            survey.seen.extend(seen);
        }
        self.answer_surveys();
    }

    pub(super) fn answer_surveys(&mut self) {
        let now = Instant::now();
        let is_over = |it: &mut Survey| it.awaited_hosts.is_empty() || now >= it.deadline;
        for survey in Vec::from_iter(self.surveys.extract_if(.., is_over)) {
            let snapshot = self.snapshot(survey.seen);
            match survey.asker {
                Asker::Here(answer) => drop(answer.send(snapshot)),
                Asker::Node(host) => self.job.agents.tell(host, ToAgent::Status(snapshot)),
            }
        }
    }

    fn snapshot(&self, seen: Vec<Instance>) -> Snapshot {
        let job = &*self.job;
        let mut instances = vec![Instance::default(); job.layout.instances() as usize];
        for own in seen {
            if let Some(place) = instances.get_mut(own.instance as usize) {
                *place = own;
            }
        }
        let absent_from_mpi = self.mpi.absent();
        for ((index, it), record) in (0..).zip(&mut instances).zip(&self.blame.records) {
            it.instance = index;
            it.host = job.config.hosts[job.layout.host_of(index)].name.clone();
            it.exit_status = record.exit.as_ref().map(|exit| exit.ending.status());
            if it.exit_status.is_some() {
                it.state = State::Exited;
            } else if it.pid.is_none() && record.pid.is_some() {
                it.state = State::Unknown;
            }
            it.pid = record.pid;
            let call = self
                .coordinator
                .as_ref()
                .and_then(|it| it.call_of(index as usize));
            if let Some((call, waited)) = call {
                (it.collective, it.seconds_in_collective) =
                    (Some(call), Some(waited.as_secs_f64()));
            } else if !absent_from_mpi.is_empty() && !absent_from_mpi.contains(&index) {
                it.collective = Some("MPI_Init".into());
            }
        }
        instances.retain(|it| !self.seats.is_spare(it.instance));
        Snapshot {
            pid: std::process::id(),
            command: job.config.program.command_line(),
            seconds: job.started.elapsed().as_secs_f64(),
            restarts: job.restart_count,
            instances,
        }
    }
}
