//! The control thread: joins the job, then serves it until the instance leaves.

use std::{
    cell::{Cell, OnceCell},
    io,
    sync::{Arc, mpsc as blocking},
    time::Duration,
};

use tokio::sync::mpsc::UnboundedReceiver;

use super::{
    Status,
    mesh::{Listeners, Mesh},
    rendezvous::{Rendezvous, this_machine},
};
use crate::{
    Config, Error, Failure, FailureKind, Result,
    coordinator::{Coordinator, seconds},
    net::Socket,
    protocol::message::{Join, Settings, ToCoordinator, ToInstance},
};

pub enum Command {
    Tell(ToCoordinator),
    Dial {
        lane: u64,
        peer: usize,
    },
    /// `_done` is dropped once the instance has left.
    Leave {
        with_goodbye: bool,
        _done: blocking::Sender<()>,
    },
}

type Joined = blocking::Sender<Result<Arc<Mesh>>>;

pub fn spawn(
    config: &Config,
    status: Arc<Status>,
    commands: UnboundedReceiver<Command>,
    joined: Joined,
) -> Result<()> {
    let rendezvous = Rendezvous::new(config)?;
    let mut control = Control {
        config: config.clone(),
        status,
        joined,
        commands,
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .enable_time()
        .build();
    let thread = std::thread::Builder::new().name("popdist-control".into());
    let started = runtime.and_then(|runtime| {
        thread.spawn(move || {
            let leave = runtime.block_on(control.run(rendezvous));
            // The listeners and channels close before the program goes on.
            runtime.shutdown_background();
            drop(leave);
        })
    });
    started
        .map(drop)
        .map_err(|e| Error::io("start a thread", e))
}

struct Control {
    config: Config,
    status: Arc<Status>,
    joined: Joined,
    commands: UnboundedReceiver<Command>,
}

/// What to do once a connection to the coordinator has ended.
enum End {
    Leave(Option<Command>),
    /// The coordinator of an earlier program was just closing.
    TryAgain,
}

impl Control {
    /// Takes part in the job until the instance leaves, and returns the command that told it to.
    async fn run(&mut self, mut rendezvous: Rendezvous) -> Option<Command> {
        let mut coordinator = None;
        let outcome = self.attend(&mut rendezvous, &mut coordinator).await;
        let leave = match outcome {
            Ok(leave) => leave,
            Err(error) => {
                self.joined.send(Err(error)).ok();
                self.commands.recv().await
            }
        };
        if let Some(coordinator) = coordinator.filter(|_| says_goodbye(&leave)) {
            coordinator.retire().await;
        }
        leave
    }

    async fn attend(
        &mut self,
        rendezvous: &mut Rendezvous,
        coordinator: &mut Option<Coordinator>,
    ) -> Result<Option<Command>> {
        if !self.config.launched && self.config.topology.instance_index() == 0 {
            *coordinator = Some(rendezvous.hold(&self.config).await?);
        }
        loop {
            let socket = tokio::select! {
                socket = rendezvous.reach(&self.config) => socket?,
                leave = self.commands.recv() => return Ok(leave),
            };
            if let End::Leave(leave) = self.serve(socket).await? {
                return Ok(leave);
            }
        }
    }

    async fn serve(&mut self, socket: Socket) -> Result<End> {
        let listeners = Listeners::bind(&self.config, socket.tcp_address())?;
        let topology = self.config.topology;
        let join = Join {
            index: topology.instance_index(),
            settings: Settings {
                instances: topology.num_instances(),
                replicas: topology.num_total_replicas(),
                transport: self.config.transport,
            },
            endpoint: listeners.endpoint(),
            machine: this_machine(),
        };
        socket.send(&join).await.ok();
        let connection = ControlConnection {
            socket,
            config: &self.config,
            status: &self.status,
            joined: &self.joined,
            mesh: OnceCell::new(),
            silence: Cell::default(),
        };
        let mut listening = std::pin::pin!(connection.listen(listeners));
        let mut speaking = std::pin::pin!(connection.speak(&mut self.commands));
        tokio::select! {
            leave = &mut speaking => {
                if says_goodbye(&leave) && connection.mesh.get().is_some() {
                    connection.socket.send(&ToCoordinator::Goodbye).await.ok();
                    // The coordinator hangs up once this index is free for another program.
                    tokio::time::timeout(Duration::from_secs(1), listening).await.ok();
                }
                return Ok(End::Leave(leave));
            }
            outcome = &mut listening => connection.coordinator_ended(outcome?)?,
        }
        match connection.mesh.get() {
            Some(_) => Ok(End::Leave(speaking.await)),
            None => Ok(End::TryAgain),
        }
    }
}

fn says_goodbye(command: &Option<Command>) -> bool {
    matches!(
        command,
        Some(Command::Leave {
            with_goodbye: true,
            ..
        })
    )
}

struct ControlConnection<'a> {
    socket: Socket,
    config: &'a Config,
    status: &'a Arc<Status>,
    joined: &'a Joined,
    /// Set once all instances have joined.
    mesh: OnceCell<Arc<Mesh>>,
    /// How long the coordinator has said nothing.
    silence: Cell<Duration>,
}

impl ControlConnection<'_> {
    /// Returns whether the coordinator said goodbye before it hung up. Fails only while joining.
    async fn listen(&self, listeners: Listeners) -> Result<bool> {
        let mut listeners = Some(listeners);
        while let Ok(message) = self.socket.receive().await {
            self.silence.take();
            match message {
                ToInstance::Roster(roster) => {
                    if let Some(listeners) = listeners.take() {
                        let mesh = Mesh::start(self.config, roster, listeners, self.status.clone());
                        self.joined
                            .send(Ok(self.mesh.get_or_init(|| mesh).clone()))
                            .ok();
                    }
                }
                ToInstance::Refused(reason) => {
                    return Err(Error::io("join the job", io::Error::other(reason)));
                }
                ToInstance::Abort(failure) if listeners.is_some() => {
                    return Err(Error::Failed(failure));
                }
                ToInstance::Abort(failure) => self.status.abort(failure),
                ToInstance::Pong(token) => self.status.update(|n| n.pongs = n.pongs.max(token)),
                ToInstance::Lost(instance) if listeners.is_none() => {
                    self.status.update(|state| state.lost.push(instance));
                }
                ToInstance::Lost(_) => {}
                ToInstance::Goodbye => return Ok(true),
            }
        }
        Ok(false)
    }

    fn coordinator_ended(&self, said_goodbye: bool) -> Result<()> {
        let index = self.config.topology.instance_index();
        let failure = match self.config.launched {
            true => Failure::new(
                FailureKind::Silent,
                index,
                format!("instance {index} lost its launcher"),
            ),
            false => Failure::new(FailureKind::Died, 0, "instance 0 died in the rendezvous"),
        };
        if self.mesh.get().is_none() {
            return if said_goodbye {
                Ok(())
            } else {
                Err(Error::Failed(failure))
            };
        }
        if self.config.launched {
            self.status.fail(failure);
        }
        self.status.update(|state| {
            state.has_coordinator = false;
            state.lost.extend((!said_goodbye).then_some(0));
        });
        Ok(())
    }

    /// Sends heartbeats and carries out commands. Returns the command to leave.
    async fn speak(&self, commands: &mut UnboundedReceiver<Command>) -> Option<Command> {
        let period =
            (self.config.timeout / 8).clamp(Duration::from_millis(10), Duration::from_secs(1));
        let mut heartbeat = tokio::time::interval(period);
        heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let command = tokio::select! {
                command = commands.recv() => command,
                _ = heartbeat.tick() => {
                    self.watch_coordinator(period);
                    Some(Command::Tell(ToCoordinator::Ping(0)))
                }
            };
            match (command, self.mesh.get()) {
                (Some(Command::Tell(message)), _) => drop(self.socket.send(&message).await),
                (Some(Command::Dial { lane, peer }), Some(mesh)) => mesh.dial(lane, peer),
                (leave, _) => return leave,
            }
        }
    }

    /// Fails the job if the coordinator has gone silent. Without a launcher it runs in instance 0,
    /// whose silence nobody else would notice.
    fn watch_coordinator(&self, elapsed: Duration) {
        let silence = self.silence.replace(self.silence.get() + elapsed);
        let is_expected =
            !self.config.launched && self.status.update(|state| state.has_coordinator);
        if is_expected && silence > self.config.timeout {
            let message = format!(
                "instance 0 has been silent for {}: it is stopped, or its host is cut off",
                seconds(self.config.timeout)
            );
            let failure = self
                .status
                .fail(Failure::new(FailureKind::Silent, 0, message));
            self.joined.send(Err(Error::Failed(failure))).ok();
        }
    }
}
