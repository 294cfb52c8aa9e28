//! The launcher's main loop: start the job, watch it, and start it again or report.

mod addresses;
mod attempt;
mod blame;
mod deadly_step;
mod fleet;
mod input;
mod mpi_world;
mod report;
mod restart;
mod start;

use std::io;

use tokio::time::{Instant, Interval};

use self::attempt::{Attempt, Outcome};
use self::deadly_step::Incidents;
use self::fleet::Fleet;
use self::input::Input;
use self::report::Report;
use self::restart::Policy;
use crate::config::{self, Config};
use crate::connections::{Agents, Joined};
use crate::keyboard::Keyboard;
use crate::layout::{Layout, counted};
use crate::nodes::{Door, Entrance};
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
    fleet: Fleet,
    /// The replica count, once it is fixed. Until then each instance has one.
    replicas: Option<u32>,
    /// Whether the program is known to heal.
    heals: bool,
    /// Where nodes arrive, if they may come and go.
    door: Option<Door>,
    /// When set, what fails is left out, down to this many instances.
    shrink_to: Option<u32>,
    /// The restarts so far, in place or not.
    restart_count: u32,
    generation: u32,
    incidents: Incidents,
    /// What the first host was told at the last start, from which newcomers get theirs.
    last_start: Option<Start>,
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
pub(crate) fn run(config: Config, entrance: Option<Entrance>) -> io::Result<u8> {
    let job_id = secret::random(8)?;
    let mut agents = Agents::new(&job_id, config.hosts.len())?;
    // A forked agent would keep the entrance open.
    if entrance.is_none()
        && config
            .layout
            .hosts_in_use()
            .any(|host| config.is_own_host(host))
    {
        agents.fork_local_agent()?;
    }
    sys::event_loop::block_on(supervise(config, job_id, agents, entrance))
}

async fn supervise(
    config: Config,
    job_id: String,
    agents: Agents,
    entrance: Option<Entrance>,
) -> io::Result<u8> {
    let signals = Signals::catch_for_launcher()?;
    sys::spawn::raise_file_limit();
    let mut supervisor = Supervisor {
        job_secret: if config.node_rank.is_some() {
            nodes::shared_secret()
        } else {
            secret::random(32)?
        },
        layout: config.layout.clone(),
        fleet: Fleet::new(&config.layout.per_host),
        replicas: Some(config.layout.replicas),
        heals: config.program.is_known_to_heal(),
        door: None,
        shrink_to: None,
        restart_count: 0,
        generation: 0,
        incidents: Incidents::default(),
        last_start: None,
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
    let report = match supervisor.gather_nodes(entrance).await {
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
    /// With `--nnodes`, waits for the other launchers, which each bring their instances. Nodes that
    /// come and go are waited for at each start.
    async fn gather_nodes(&mut self, entrance: Option<Entrance>) -> Result<(), Report> {
        let Some(entrance) = entrance else {
            return Ok(());
        };
        let door = Door::open(entrance, &self.config, &self.console)
            .map_err(|error| Report::fatal(&format!("cannot listen for nodes: {error}"), 1))?;
        let mut per_host = vec![0; self.config.hosts.len()];
        per_host[0] = self.config.own_instances;
        if self.config.elastic.is_some() {
            let is_fixed = self.heals || self.config.options.num_replicas.is_some();
            (self.door, self.replicas) = (Some(door), self.replicas.filter(|_| is_fixed));
        } else {
            let admit = |rank: usize, node: Joined| {
                per_host[rank] = node.instances;
                self.agents.admit(rank, node);
            };
            tokio::select! {
                gathered = nodes::gather(door, &self.config, &self.console, admit) => {
                    gathered.map_err(|message| Report::fatal(&message, 1))?;
                }
                signal = self.signals.next_ending() => return Err(Report::quiet(Ending::Signal(signal).status())),
            }
            let instances = per_host.iter().sum();
            config::check_instances(&self.config.options, &(instances..=instances))
                .map_err(|error| Report::fatal(&error.to_string(), 2))?;
            self.replicas = self.config.options.num_replicas.or(Some(instances));
        }
        self.fleet = Fleet::new(&per_host);
        self.layout = self.fleet.layout(self.replicas);
        Ok(())
    }

    async fn run_until_over(&mut self) -> Report {
        let least = self.config.options.min_instances;
        self.shrink_to = least.filter(|&least| least < self.layout.instances());
        let policy = Policy {
            max_restarts: self.config.options.max_restarts,
            shrink_to: self.shrink_to,
            needed: if self.door.is_some() {
                0
            } else {
                self.layout.instances()
            },
        };
        self.show_table(None);
        loop {
            let (mut report, failed_on) = match Attempt::new(self).run().await {
                Outcome::Ended { report, failed_on } => (report, failed_on),
                Outcome::Resized => {
                    self.lay_out_again();
                    continue;
                }
            };
            if !report.is_transient || self.interrupted_by.is_some() || policy.max_restarts == 0 {
                return report;
            }
            if let Err(reason) = policy.prepare(&mut self.fleet, self.restart_count, &failed_on) {
                report.text += &format!("\npoprun-rs: {reason}");
                return report;
            }
            self.restart_count += 1;
            self.announce(&format!(
                "{}\npoprun-rs: restart {} of {}, with {}",
                report.text,
                self.restart_count,
                policy.max_restarts,
                counted(self.fleet.layout(self.replicas).instances(), "instance"),
            ));
            self.lay_out_again();
        }
    }

    fn lay_out_again(&mut self) {
        self.generation += 1;
        let before = std::mem::replace(&mut self.layout, self.fleet.layout(self.replicas));
        self.show_table(Some(&before));
    }

    /// A job whose nodes come and go shows it once it has them.
    fn show_table(&self, before: Option<&Layout>) {
        if self.config.shows_table() && self.door.is_none() && before != Some(&self.layout) {
            self.announce(&self.config.table(&self.layout));
        }
    }

    /// Whether a lost host can be given a new agent, which another node of `--nnodes` cannot.
    fn can_reconnect(&self, host: usize) -> bool {
        self.config.node_rank.is_none_or(|own| own == host)
    }

    /// Whether the job may get hosts that it does not have now.
    fn can_grow(&self) -> bool {
        self.door.is_some() || (self.shrink_to.is_some() && self.config.node_rank.is_none())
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
