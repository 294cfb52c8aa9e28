//! The launcher of any node but 0.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::{HANDSHAKE_WAIT, JoinOffer, JoinRequest, NOTICE_AFTER};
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

const RETRY_AFTER: Duration = Duration::from_millis(50);

/// Returns the exit status, which is node 0's unless that is lost.
pub(crate) async fn follow(config: Config, rank: usize) -> io::Result<u8> {
    let signals = Signals::catch_for_launcher()?;
    let console = config.open_console()?;
    let stream = tokio::select! {
        joined = join(&config, rank as u32, &console) => joined?,
        signal = signals.next_ending() => return Ok(Ending::Signal(signal).status()),
    };
    let name = crate::secret::random(8)?;
    let mut agents = Agents::new(&name, config.hosts.len())?;
    agents
        .connect(rank, &config, &super::shared_secret())
        .await?;
    let (reader, writer) = stream.into_split();
    let mut relay = Relay {
        layout: config.layout.clone(),
        leader: Outbox::new(writer),
        leader_silence: Silence::default(),
        patience: Some(super::join_timeout(&config)),
        keyboard: Keyboard::default(),
        questions: Questions::listen(&name)?,
        askers: VecDeque::new(),
        has_started: false,
        was_interrupted: false,
        has_had_ctrl_c: false,
        config,
        rank,
        agents,
        console,
    };
    let status = relay
        .run(protocol::inbox(BufReader::new(reader)), &signals)
        .await;
    relay.agents.finish(status).await;
    Ok(relay
        .console
        .close(status, relay.was_interrupted, &signals)
        .await)
}

/// Keeps trying, since node 0 may start later.
async fn join(config: &Config, rank: u32, console: &Console) -> io::Result<TcpStream> {
    let host = config.options.torchrun.master_host().unwrap_or("127.0.0.1");
    let port = config.options.torchrun.meeting_port();
    let (started, patience) = (Instant::now(), super::join_timeout(config));
    let mut has_noted = false;
    loop {
        let error = match timeout(
            HANDSHAKE_WAIT.min(patience),
            request_to_join(config, rank, host, port),
        )
        .await
        {
            Ok(Ok(stream)) => return Ok(stream),
            Ok(Err(error)) => error,
            Err(elapsed) => elapsed.into(),
        };
        let problem = format!("node 0 at {host}, port {port}: {error}");
        if started.elapsed() >= patience || error.kind() == io::ErrorKind::InvalidData {
            return Err(io::Error::other(format!("cannot join {problem}")));
        }
        if started.elapsed() >= NOTICE_AFTER && !std::mem::replace(&mut has_noted, true) {
            console.note(format!("poprun-rs: waiting for {problem}"));
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

async fn request_to_join(
    config: &Config,
    rank: u32,
    host: &str,
    port: u16,
) -> io::Result<TcpStream> {
    let mut master = BufReader::new(TcpStream::connect((host, port)).await?);
    protocol::expect_greeting(&mut master)
        .await
        .map_err(|reason| io::Error::new(io::ErrorKind::InvalidData, reason))?;
    let offer: JoinOffer = protocol::read(&mut master).await?;
    let address = master.into_inner().peer_addr()?.ip();
    let mut stream = TcpStream::connect((address, offer.port)).await?;
    stream.set_nodelay(true)?;
    let request = JoinRequest {
        rank,
        nodes: config.options.torchrun.nnodes,
        instances: config.layout.per_host[rank as usize],
        proof: super::proof(&offer.job_id, rank),
    };
    protocol::write(&mut stream, &request).await?;
    Ok(stream)
}

struct Relay {
    config: Config,
    rank: usize,
    layout: Layout,
    agents: Agents,
    console: Console,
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
}

impl Relay {
    async fn run(
        &mut self,
        mut from_leader: tokio::sync::mpsc::Receiver<ToAgent>,
        signals: &Signals,
    ) -> u8 {
        let mut ticker = silence::ticker(self.config.options.timeout());
        loop {
            let status = tokio::select! {
                biased;
                received = signals.next() => self.on_signal(received.signal),
                message = from_leader.recv() => match message {
                    Some(message) => self.on_leader(message),
                    None => self.fail("node 0 has gone"),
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
                return self.fail(&format!("node {} failed: {reason}", self.rank));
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
                self.keyboard.hear(&message, agent.outbox(), &self.console);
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
        self.fail(&format!(
            "node 0 was silent for {} s (--timeout)",
            patience.as_secs_f64()
        ))
    }
}
