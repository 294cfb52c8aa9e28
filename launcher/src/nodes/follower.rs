//! The launcher of any node but 0.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc;

use super::joining::join;
use crate::config::Config;
use crate::connections::{AgentEvent, Agents};
use crate::keyboard::Keyboard;
use crate::layout::Layout;
use crate::output::{self, Console};
use crate::protocol::{self, FromAgent, Outbox, ToAgent};
use crate::silence::{self, Silence};
use crate::snapshot::Snapshot;
use crate::status::{Question, Questions};
use crate::sys::ending::Ending;
use crate::sys::signals::Signals;

/// Returns the exit status, which is node 0's unless that is lost.
pub(crate) async fn follow(mut config: Config) -> io::Result<u8> {
    let rank = *config
        .node_rank
        .insert(config.node_rank.unwrap_or(0).max(1));
    let signals = Signals::catch_for_launcher()?;
    let (mut console, mut is_coming_back) = (config.open_console()?, false);
    let (status, was_interrupted) = loop {
        let socket = tokio::select! {
            joined = join(&config, &console, is_coming_back) => match joined {
                Ok(socket) => Rc::new(socket),
                Err((problem, status)) => {
                    console.note(format!("error: {problem}"));
                    break (status, false);
                }
            },
            signal = signals.next_ending() => break (Ending::Signal(signal).status(), true),
        };
        let name = crate::secret::random(8)?;
        let mut agents = Agents::new(&name, config.hosts.len())?;
        agents.connect(rank, &config, &super::shared_secret())?;
        let mut relay = Relay {
            layout: config.layout.clone(),
            leader: Outbox::over(Rc::clone(&socket)),
            leader_silence: Silence::default(),
            patience: Some(config.options.join_timeout()),
            keyboard: Keyboard::default(),
            questions: Questions::listen(&name)?,
            askers: VecDeque::new(),
            has_started: false,
            was_interrupted: false,
            has_had_ctrl_c: false,
            is_cut_off: false,
            config: &config,
            console: &mut console,
            rank,
            agents,
        };
        let from_leader = protocol::inbox(async move || socket.receive().await);
        let status = relay.run(from_leader, &signals).await;
        relay.agents.finish(status).await;
        if !relay.is_cut_off {
            break (status, relay.was_interrupted);
        }
        is_coming_back = true;
    };
    Ok(console.close(status, was_interrupted, &signals).await)
}

struct Relay<'a> {
    config: &'a Config,
    rank: usize,
    layout: Layout,
    agents: Agents,
    console: &'a mut Console,
    leader: Outbox<FromAgent>,
    leader_silence: Silence,
    /// How long node 0 may stay silent. The limit is long while node 0 waits for the other nodes,
    /// and there is none while the job is suspended.
    patience: Option<Duration>,
    keyboard: Keyboard,
    questions: Questions,
    /// Those who wait for node 0 to tell the job's status.
    askers: VecDeque<Question>,
    has_started: bool,
    was_interrupted: bool,
    has_had_ctrl_c: bool,
    /// Whether this node is to end its instances, and then to join again.
    is_cut_off: bool,
}

impl Relay<'_> {
    async fn run(&mut self, mut from_leader: mpsc::Receiver<ToAgent>, signals: &Signals) -> u8 {
        let mut ticker = silence::ticker(self.config.options.timeout());
        loop {
            let status = tokio::select! {
                biased;
                received = signals.next() => self.on_signal(received.signal),
                message = from_leader.recv() => match message {
                    Some(message) => self.on_leader(message),
                    None => self.lose_leader("has gone", "has closed the connection"),
                },
                _ = ticker.tick() => self.on_tick(),
                question = self.questions.next() => {
                    self.leader.send(FromAgent::WantStatus { with_stacks: question.with_stacks });
                    self.askers.push_back(question);
                    None
                }
                report = self.console.next_report() => match report {
                    output::Report::Failed(message) => self.fail(&message),
                    _ if self.was_interrupted => None,
                    _ => Some(Ending::Signal(libc::SIGPIPE).status()),
                },
                (_, event) = self.agents.next() => self.on_agent(event),
            };
            if let Some(status) = status {
                return status;
            }
        }
    }

    fn fail(&self, message: &str) -> Option<u8> {
        self.console.note(format!("error: {message}"));
        Some(1)
    }

    /// `verdict` and `suspicion` both finish "node 0 …".
    fn lose_leader(&mut self, verdict: &str, suspicion: &str) -> Option<u8> {
        let Some(elastic) = self
            .config
            .elastic
            .as_ref()
            .filter(|_| !self.was_interrupted)
        else {
            return self.fail(&format!("node 0 {verdict}"));
        };
        self.is_cut_off = true;
        self.console.note(format!(
            "poprun-rs: node 0 {suspicion}. This node ends its instances, and tries for {} s to join again",
            elastic.join_timeout.as_secs_f64()
        ));
        Some(1)
    }

    fn on_signal(&mut self, signal: i32) -> Option<u8> {
        let is_second_ctrl_c =
            signal == libc::SIGINT && std::mem::replace(&mut self.has_had_ctrl_c, true);
        self.was_interrupted |= crate::sys::signals::ends_a_job(signal);
        if is_second_ctrl_c || (self.was_interrupted && !self.has_started) {
            return Some(Ending::Signal(signal).status());
        }
        match signal {
            libc::SIGTSTP => self
                .console
                .note("poprun-rs: to suspend the job, press Ctrl-Z on node 0".into()),
            libc::SIGWINCH => self
                .agents
                .tell(self.rank, ToAgent::Resize(self.config.terminals())),
            _ => self.leader.send(FromAgent::Signalled(signal)),
        }
        None
    }

    fn on_leader(&mut self, message: ToAgent) -> Option<u8> {
        self.leader_silence.reset();
        self.patience =
            (!matches!(message, ToAgent::Pause)).then_some(self.config.options.timeout());
        match message {
            ToAgent::Finish { status } => return Some(status),
            ToAgent::Note(text) => self.console.note(text),
            // No node takes a command or a debugger's input from the network.
            ToAgent::Setup(_) | ToAgent::Typed { .. } => {}
            ToAgent::Status(snapshot) => {
                self.askers.retain(|it| !it.answer.is_closed());
                if let Some(question) = self.askers.pop_front() {
                    let pid = std::process::id();
                    let _ = question.answer.send(Snapshot { pid, ..snapshot });
                }
            }
            message => {
                if let ToAgent::Start(start) = &message {
                    (self.layout, self.has_started) = (start.job.layout.clone(), true);
                }
                self.agents.tell(self.rank, message);
            }
        }
        None
    }

    fn on_agent(&mut self, event: AgentEvent) -> Option<u8> {
        let agent = self.agents.agent(self.rank).expect("it was just heard");
        match event {
            AgentEvent::End(reason) => {
                self.agents.abandon(self.rank);
                return self.fail(&format!("this node failed: {reason}"));
            }
            AgentEvent::Message(FromAgent::Output {
                instance,
                stream,
                bytes,
            }) => {
                let piece =
                    self.config
                        .piece(&self.layout, instance, stream, bytes, agent.outbox());
                self.console.show(piece);
            }
            AgentEvent::Message(message) => {
                if let FromAgent::Ready(ready) = &message {
                    agent.set_ready(ready.clone());
                }
                self.keyboard.hear(&message, agent.outbox(), self.console);
                self.leader.send(message);
            }
        }
        None
    }

    fn on_tick(&mut self) -> Option<u8> {
        let patience = self.patience?;
        if !self
            .leader_silence
            .tick_towards(self.config.options.timeout(), patience)
        {
            return None;
        }
        let what = format!("was silent for {} s (--timeout)", patience.as_secs_f64());
        self.lose_leader(&what, &what)
    }
}
