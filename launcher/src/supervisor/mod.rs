//! The launcher's main loop: start the job, watch it, and start it again or report.

mod addresses;
mod attempt;
mod blame;
mod deadly_step;
mod input;
mod mpi_world;
mod report;
mod restart;
mod start;

use std::collections::HashMap;
use std::io;

use tokio::time::{Instant, Interval};

use self::attempt::Attempt;
use self::deadly_step::Incidents;
use self::input::Input;
use self::report::Report;
use self::restart::{Losses, Policy};
use crate::config::{self, Config};
use crate::connections::{Agents, Joined};
use crate::keyboard::Keyboard;
use crate::layout::{Layout, counted};
use crate::output::Console;
use crate::protocol::{Start, ToAgent};
use crate::status::Questions;
use crate::sys::ending::Ending;
use crate::sys::signals::Signals;
use crate::{nodes, secret, silence, sys};

/// What lasts from one start of the job to the next.
struct Supervisor {
    config: Config,
    job_id: String,
    job_secret: String,
    layout: Layout,
    /// When set, what fails is left out, down to this many instances.
    shrink_to: Option<u32>,
    /// The restarts so far, in place or not.
    restart_count: u32,
    generation: u32,
    incidents: Incidents,
    /// What each host was told at the last start, which its newcomers get too.
    starts: HashMap<usize, Start>,
    agents: Agents,
    console: Console,
    signals: Signals,
    ticker: Interval,
    input: Option<Input>,
    keyboard: Keyboard,
    questions: Questions,
    survey_count: u32,
    started: Instant,
    /// The signal that told the launcher to stop.
    interrupted_by: Option<i32>,
}

/// Returns the exit status.
pub(crate) fn run(config: Config) -> io::Result<u8> {
    let job_id = secret::random(8)?;
    let mut agents = Agents::new(&job_id, config.hosts.len())?;
    if config
        .layout
        .hosts_in_use()
        .any(|host| config.is_own_host(host))
    {
        agents.fork_local_agent()?;
    }
    sys::event_loop::block_on(supervise(config, job_id, agents))
}

async fn supervise(config: Config, job_id: String, agents: Agents) -> io::Result<u8> {
    let signals = Signals::catch_for_launcher()?;
    sys::spawn::raise_file_limit();
    let mut supervisor = Supervisor {
        job_secret: if config.node_rank.is_some() {
            nodes::shared_secret()
        } else {
            secret::random(32)?
        },
        layout: config.layout.clone(),
        shrink_to: None,
        restart_count: 0,
        generation: 0,
        incidents: Incidents::default(),
        starts: HashMap::new(),
        agents,
        console: config.open_console()?,
        ticker: silence::ticker(config.options.timeout()),
        input: None,
        keyboard: Keyboard::default(),
        questions: Questions::listen(&job_id)?,
        survey_count: 0,
        started: Instant::now(),
        interrupted_by: None,
        config,
        job_id,
        signals,
    };
    let report = match supervisor.gather_nodes().await {
        Ok(()) => supervisor.run_until_over().await,
        Err(report) => report,
    };
    supervisor.announce(&report.text);
    supervisor.agents.finish(report.status).await;
    Ok(supervisor
        .console
        .close(
            report.status,
            supervisor.interrupted_by.is_some(),
            &supervisor.signals,
        )
        .await)
}

impl Supervisor {
    /// With `--nnodes`, waits for the other launchers, which each bring their instances.
    async fn gather_nodes(&mut self) -> Result<(), Report> {
        if self.config.node_rank.is_none() {
            return Ok(());
        }
        let mut per_host = self.layout.per_host.clone();
        let admit = |node: Joined| {
            per_host[node.rank] = node.instances;
            self.agents.admit(node);
        };
        tokio::select! {
            gathered = nodes::gather(&self.config, &self.job_id, &self.console, admit) => {
                gathered.map_err(|message| Report::fatal(&message, 1))?;
            }
            signal = self.signals.next_ending() => return Err(Report::quiet(Ending::Signal(signal).status())),
        }
        self.layout = config::layout_of(&self.config.options, per_host);
        let instances = self.layout.instances();
        config::check_instances(&self.config.options, &(instances..=instances))
            .map_err(|error| Report::fatal(&error.to_string(), 2))
    }

    async fn run_until_over(&mut self) -> Report {
        let least = self.config.options.min_instances;
        self.shrink_to = least.filter(|&least| least < self.layout.instances());
        let policy = Policy {
            max_restarts: self.config.options.max_restarts,
            shrink_to: self.shrink_to,
            can_reconnect: self.can_reconnect(),
        };
        if self.config.shows_table() {
            self.announce(&self.config.table(&self.layout));
        }
        loop {
            let outcome = Attempt::new(self).run().await;
            let mut report = outcome.report;
            if !report.is_transient || self.interrupted_by.is_some() || policy.max_restarts == 0 {
                return report;
            }
            let losses = Losses {
                failed_instances: &outcome.failed_instances,
                lost_hosts: &outcome.lost_hosts,
            };
            match policy.next_layout(&self.layout, self.restart_count, &losses) {
                Ok(layout) => self.restart_on(layout, &report),
                Err(reason) => {
                    report.text += &format!("\npoprun-rs: {reason}");
                    return report;
                }
            }
        }
    }

    /// Whether a lost host can be given a new agent, which a node of `--nnodes` cannot.
    fn can_reconnect(&self) -> bool {
        self.config.node_rank.is_none()
    }

    fn restart_on(&mut self, layout: Layout, report: &Report) {
        self.restart_count += 1;
        self.generation += 1;
        self.announce(&format!(
            "{}\npoprun-rs: restart {} of {}, with {}",
            report.text,
            self.restart_count,
            self.config.options.max_restarts,
            counted(layout.instances(), "instance"),
        ));
        if layout != self.layout && self.config.shows_table() {
            self.announce(&self.config.table(&layout));
        }
        self.layout = layout;
    }

    /// Prints `text` here, and on every other node of `--nnodes`.
    fn announce(&self, text: &str) {
        if text.is_empty() {
            return;
        }
        self.console.note(text.into());
        if self.config.node_rank.is_some() {
            self.agents.tell_all(|| ToAgent::Note(text.into()));
        }
    }

    fn log(&self, text: impl FnOnce() -> String) {
        if self.config.options.verbose > 0 {
            self.console.note(format!("poprun-rs: {}", text()));
        }
    }
}
