//! The launcher's connections to its agents, one for each host.

mod connection;

use std::io;
use std::time::Duration;

use nix::unistd::Pid;
use popdist::net::Socket;
use tokio::sync::mpsc;

pub(crate) use self::connection::AgentEvent;
use self::connection::{Connection, EventSender};
use crate::agent::LocalAgent;
use crate::config::Config;

use crate::protocol::{Outbox, Ready, Start, ToAgent};
use crate::route::{self, ProbeTarget, Route};
use crate::silence::Silence;
use crate::sys::descendants;

/// How long the agents get to clean up and go.
const EXIT_WAIT: Duration = Duration::from_secs(5);
/// A host that never became ready gets only this much of that time. It may be unreachable. But its
/// agent may also be just starting, and killing ssh at once would let that agent outlive the
/// launcher.
const UNREADY_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Agents {
    job_id: String,
    agents: Vec<Option<Agent>>,
    /// The agent of this host, if it was forked before the runtime started and is not yet
    /// connected.
    forked: Option<LocalAgent>,
    events: EventSender,
    queue: mpsc::UnboundedReceiver<(u32, AgentEvent)>,
    probe_target: Option<ProbeTarget>,
    /// The children that this process had before it became the launcher, such as the `tee` in `>
    /// >(tee log)`. They are not part of the job.
    inherited: Vec<Pid>,
    /// The names of the agents that were lost, and so may have left their scratch folders.
    lost: Vec<String>,
}

pub(crate) struct Agent {
    connection: Connection,
    serial: u32,
    name: String,
    silence: Silence,
    /// The route to another node of `--nnodes`, which is known from that node's connection.
    route: Option<Route>,
    pub ready: Option<Ready>,
    /// How often the agent has been told to start instances.
    starts: u32,
    /// Of how many of those starts it has said that nothing is left.
    pub drained_starts: u32,
}

/// The launcher of another node, once node 0 has accepted it.
pub(crate) struct Joined {
    /// Only a node of a job with fixed hosts has one.
    pub rank: Option<u32>,
    pub instances: u32,
    pub route: Route,
    pub socket: Socket,
}

impl Agents {
    pub fn new(job_id: &str, hosts: usize) -> io::Result<Self> {
        let inherited = descendants::all()
            .into_iter()
            .map(|process| process.pid)
            .collect();
        descendants::adopt_orphans()?;
        let (sender, queue) = mpsc::unbounded_channel();
        Ok(Self {
            job_id: job_id.into(),
            agents: (0..hosts).map(|_| None).collect(),
            forked: None,
            events: EventSender {
                serial: 0,
                queue: sender,
            },
            queue,
            probe_target: None,
            inherited,
            lost: Vec::new(),
        })
    }

    pub fn fork_local_agent(&mut self) -> io::Result<()> {
        self.forked = LocalAgent::fork(&self.job_id)?;
        Ok(())
    }

    /// Starts an agent on `host`, unless it has one.
    pub fn connect(&mut self, host: usize, config: &Config, job_secret: &str) -> io::Result<()> {
        if self.agents[host].is_some() {
            return Ok(());
        }
        let events = self.next_sender();
        let (name, connection, probe_target);
        if config.is_own_host(host) {
            // An agent that replaces this one finds the same scratch folder.
            name = self.job_id.clone();
            let agent = self
                .forked
                .take()
                .map_or_else(|| LocalAgent::spawn(&name), Ok)?;
            (connection, probe_target) = (Connection::local(agent, events)?, None);
        } else {
            if self.probe_target.is_none() {
                self.probe_target = Some(route::answer_probes(&self.job_id, config.subnet())?);
            }
            // Each remote agent gets a new name. An earlier one that was cut off may still be
            // running, and will remove the scratch folder of its own name.
            name = format!("{}-{}", self.job_id, events.serial);
            (connection, probe_target) = (
                Connection::remote(config, &config.hosts[host].name, &name, events)?,
                self.probe_target.clone(),
            );
        }
        connection
            .outbox
            .send(connection::setup(config, job_secret, probe_target)?);
        self.insert(host, connection, name, None);
        Ok(())
    }

    pub fn admit(&mut self, host: usize, node: Joined) {
        let connection = Connection::node(node.socket, self.next_sender());
        self.agents
            .resize_with(self.agents.len().max(host + 1), || None);
        self.insert(
            host,
            connection,
            format!("{}-node", self.job_id),
            Some(node.route),
        );
    }

    fn next_sender(&mut self) -> EventSender {
        self.events.serial += 1;
        self.events.clone()
    }

    fn insert(&mut self, host: usize, connection: Connection, name: String, route: Option<Route>) {
        let serial = self.events.serial;
        self.agents[host] = Some(Agent {
            connection,
            serial,
            name,
            silence: Silence::default(),
            route,
            ready: None,
            starts: 0,
            drained_starts: 0,
        });
    }

    /// The next thing heard from a host. Nothing more is heard from an agent that was dropped.
    pub async fn next(&mut self) -> (usize, AgentEvent) {
        loop {
            let (serial, event) = self.queue.recv().await.expect("this holds a sender");
            if let Some((host, agent)) = self.agents_mut().find(|(_, agent)| agent.serial == serial)
            {
                agent.silence.reset();
                return (host, event);
            }
        }
    }

    pub fn agent(&mut self, host: usize) -> Option<&mut Agent> {
        self.agents[host].as_mut()
    }

    fn agents_mut(&mut self) -> impl Iterator<Item = (usize, &mut Agent)> {
        self.agents
            .iter_mut()
            .enumerate()
            .filter_map(|(host, agent)| Some((host, agent.as_mut()?)))
    }

    pub fn ready(&self, host: usize) -> Option<&Ready> {
        self.agents[host].as_ref()?.ready.as_ref()
    }

    pub fn busy_hosts(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.agents.len())
            .filter(|&host| self.agents[host].as_ref().is_some_and(Agent::is_busy))
    }

    pub fn tell(&self, host: usize, message: ToAgent) {
        if let Some(Some(agent)) = self.agents.get(host) {
            agent.connection.outbox.send(message);
        }
    }

    pub fn tell_all(&self, message: impl Fn() -> ToAgent) {
        (0..self.agents.len()).for_each(|host| self.tell(host, message()));
    }

    /// Sends heartbeats, and returns the hosts that have been silent for `timeout`.
    pub fn tick(&mut self, timeout: Duration) -> Vec<usize> {
        self.tell_all(|| ToAgent::Heartbeat);
        self.agents_mut()
            .filter_map(|(host, agent)| agent.silence.tick(timeout).then_some(host))
            .collect()
    }

    /// Gives up an agent, and returns what ssh had to say.
    pub fn abandon(&mut self, host: usize) -> String {
        let Some(agent) = self.agents[host].take() else {
            return String::new();
        };
        let ssh_stderr = agent.connection.ssh_stderr();
        drop(agent.connection);
        self.lost.push(agent.name);
        // This process has adopted whatever a dead agent left, and now kills it. An ssh that
        // detached itself is spared, since it is a master connection that the user's other commands
        // may be using.
        let connections: Vec<_> = self
            .agents
            .iter()
            .flatten()
            .filter_map(|agent| agent.connection.pid())
            .collect();
        descendants::sweep(|child| {
            connections.contains(&child.pid)
                || self.inherited.contains(&child.pid)
                || child.name == "ssh"
        });
        ssh_stderr
    }

    /// Dismisses the agents, and waits until they have cleaned up.
    pub async fn finish(&mut self, status: u8) {
        self.forked = None;
        self.tell_all(|| ToAgent::Finish { status });
        self.await_exits(UNREADY_WAIT).await;
        let unready: Vec<_> = self
            .agents_mut()
            .filter(|(_, agent)| agent.ready.is_none() && agent.route.is_none())
            .map(|(host, _)| host)
            .collect();
        unready
            .into_iter()
            .for_each(|host| drop(self.abandon(host)));
        self.await_exits(EXIT_WAIT - UNREADY_WAIT).await;
        (0..self.agents.len()).for_each(|host| drop(self.abandon(host)));
        for name in &self.lost {
            let _ = std::fs::remove_dir_all(crate::agent::scratch_folder(name));
        }
    }

    async fn await_exits(&mut self, patience: Duration) {
        let exits = async {
            while self.agents.iter().any(Option::is_some) {
                if let (host, AgentEvent::End(_)) = self.next().await {
                    self.agents[host] = None;
                }
            }
        };
        let _ = tokio::time::timeout(patience, exits).await;
    }
}

impl Agent {
    pub fn outbox(&self) -> &Outbox<ToAgent> {
        &self.connection.outbox
    }

    pub fn start(&mut self, start: Start) {
        self.starts += 1;
        self.outbox().send(ToAgent::Start(Box::new(start)));
    }

    pub fn is_busy(&self) -> bool {
        self.drained_starts < self.starts
    }

    pub fn set_ready(&mut self, ready: Ready) {
        self.ready = Some(Ready {
            route: self.route.or(ready.route),
            ..ready
        });
    }
}
