//! The instance's end of its connection to the coordinator, which lasts through every generation.

use std::{
    cell::{Cell, RefCell},
    io,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::{sync::mpsc::UnboundedReceiver, task::JoinSet};

use super::{
    Status,
    command::{Applicant, Command, Entry},
    gauges::Gauges,
    mesh::{Listeners, Mesh},
};
use crate::{
    Config, Error, Failure, FailureKind, Result, Topology,
    coordinator::seconds,
    net::Socket,
    protocol::message::{Membership, Roster, Standing, ToCoordinator, ToInstance},
};

pub struct Connection<'a> {
    socket: Socket,
    config: &'a Config,
    /// That of the newest generation, which may not have begun.
    applicant: RefCell<Applicant>,
    /// They wait here for the roster.
    listeners: RefCell<Option<Listeners>>,
    accepting: RefCell<JoinSet<()>>,
    has_joined: Cell<bool>,
    gauges: &'a Gauges,
    told_step: Cell<u64>,
    /// How long the coordinator has said nothing.
    silence: Cell<Duration>,
}

impl<'a> Connection<'a> {
    pub fn new(
        socket: Socket,
        config: &'a Config,
        applicant: Applicant,
        listeners: Listeners,
        gauges: &'a Gauges,
    ) -> Self {
        Self {
            socket,
            config,
            applicant: RefCell::new(applicant),
            listeners: RefCell::new(Some(listeners)),
            accepting: RefCell::default(),
            has_joined: Cell::new(false),
            gauges,
            told_step: Cell::default(),
            silence: Cell::default(),
        }
    }

    pub fn has_joined(&self) -> bool {
        self.has_joined.get()
    }

    fn status(&self) -> Arc<Status> {
        self.applicant.borrow().status.clone()
    }

    fn answer(&self, answer: Result<Option<Entry>>) {
        self.applicant.borrow().answer.send(answer).ok();
    }

    /// Returns whether the coordinator said goodbye before it hung up. Fails only while joining.
    pub async fn listen(&self) -> Result<bool> {
        while let Ok(message) = self.socket.receive().await {
            self.silence.take();
            let status = self.status();
            // News of a generation that this instance has left is of no use to the next.
            let is_inside = self.listeners.borrow().is_none();
            match message {
                ToInstance::Roster(roster) => self.enter(roster),
                ToInstance::Newcomer => {
                    self.listeners.take();
                    self.has_joined.set(true);
                    self.answer(Ok(None));
                }
                ToInstance::Refused(reason) => {
                    return Err(Error::io("join the job", io::Error::other(reason)));
                }
                ToInstance::Abort(failure) if !self.has_joined.get() => {
                    return Err(Error::Failed(failure));
                }
                ToInstance::Abort(failure) => {
                    status.abort(failure.clone());
                    self.answer(Err(Error::Failed(failure)));
                }
                ToInstance::Pong(token) => status.update(|n| n.pongs = n.pongs.max(token)),
                ToInstance::Goodbye => return Ok(true),
                ToInstance::Left => self.answer(Err(Error::Left)),
                ToInstance::Stopping => self.gauges.is_stopping.store(true, Ordering::Relaxed),
                _ if !is_inside => {}
                ToInstance::Lost(seat) => status.update(|state| state.lost.push(seat)),
                ToInstance::Regroup(reason) => status.regroup(reason),
                ToInstance::Awaited => status.update(|state| state.is_awaited_by_newcomer = true),
                ToInstance::Finished => status.update(|state| state.finishes += 1),
            }
        }
        Ok(false)
    }

    fn enter(&self, roster: Roster) {
        let Some(listeners) = self.listeners.take() else {
            return;
        };
        self.has_joined.set(true);
        self.told_step.take();
        self.gauges.take_work();
        let entry = topology_in(&roster.membership, self.config).map(|topology| {
            let config = Config {
                topology,
                ..self.config.clone()
            };
            let (mesh, accepting) = Mesh::start(&config, &roster, listeners, self.status());
            self.accepting.replace(accepting);
            Entry {
                topology,
                roster,
                mesh,
            }
        });
        self.answer(entry.map(Some));
    }

    async fn rejoin(&self, standing: Standing, applicant: Applicant) {
        let last = self.applicant.replace(applicant).status;
        let (failure, has_coordinator) = last.update(|s| (s.failure.clone(), s.has_coordinator));
        if let Some(failure) = failure {
            return self.answer(Err(Error::Failed(failure)));
        } else if !has_coordinator {
            return self.answer(Err(Error::Failed(self.coordinators_death())));
        }
        // The first topology decides, since it tells whether a newcomer may be on another host.
        match Listeners::bind(self.config, self.socket.tcp_address()) {
            Ok(listeners) => {
                let request = ToCoordinator::Rejoin(listeners.endpoint(), standing);
                self.listeners.replace(Some(listeners));
                self.tell(request).await;
            }
            Err(error) => self.answer(Err(error)),
        }
    }

    /// The step goes ahead of other messages, so that counting steps wakes nobody.
    pub async fn tell(&self, message: ToCoordinator) {
        let step = self.gauges.step.load(Ordering::Relaxed);
        if self.told_step.replace(step) != step {
            self.socket.send(&ToCoordinator::Step(step)).await.ok();
        }
        self.socket.send(&message).await.ok();
    }

    fn coordinators_death(&self) -> Failure {
        let seat = self.config.seat();
        match self.config.launched {
            true => Failure::new(
                FailureKind::Silent,
                seat,
                format!("instance {seat} lost its launcher"),
            ),
            false => Failure::new(FailureKind::Died, 0, "instance 0 died in the rendezvous"),
        }
    }

    pub fn coordinator_ended(&self, said_goodbye: bool) -> Result<()> {
        let failure = self.coordinators_death();
        if !self.has_joined.get() {
            return if said_goodbye {
                Ok(())
            } else {
                Err(Error::Failed(failure))
            };
        }
        if self.config.launched {
            self.status().fail(failure.clone());
        }
        self.status().update(|state| {
            state.has_coordinator = false;
            state.lost.extend((!said_goodbye).then_some(0));
        });
        self.answer(Err(Error::Failed(failure)));
        Ok(())
    }

    /// Sends heartbeats and carries out commands. Returns the command to leave.
    pub async fn speak(&self, commands: &mut UnboundedReceiver<Command>) -> Option<Command> {
        let period =
            (self.config.timeout / 8).clamp(Duration::from_millis(10), Duration::from_secs(1));
        let mut heartbeat = tokio::time::interval(period);
        heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let command = tokio::select! {
                command = commands.recv() => command,
                _ = heartbeat.tick() => {
                    self.watch_coordinator(period);
                    if let Some((time, steps)) = self.gauges.take_work() {
                        self.tell(ToCoordinator::Worked(time, steps)).await;
                    }
                    Some(Command::Tell(ToCoordinator::Ping(0)))
                }
            };
            match command {
                Some(Command::Tell(message)) => self.tell(message).await,
                Some(Command::Dial {
                    mesh,
                    lane,
                    peer,
                    seat,
                }) => mesh.dial(lane, peer, seat),
                Some(Command::Rejoin(standing, applicant)) => {
                    self.rejoin(standing, applicant).await;
                }
                leave => return leave,
            }
        }
    }

    /// Fails the job if the coordinator has gone silent. Without a launcher it runs in instance 0,
    /// whose silence nobody else would notice.
    fn watch_coordinator(&self, elapsed: Duration) {
        let silence = self.silence.replace(self.silence.get() + elapsed);
        let status = self.status();
        let is_expected = !self.config.launched && status.update(|state| state.has_coordinator);
        if is_expected && silence > self.config.timeout {
            let message = format!(
                "instance 0 has been silent for {}: it is stopped, or its host is cut off",
                seconds(self.config.timeout)
            );
            let failure = status.fail(Failure::new(FailureKind::Silent, 0, message));
            self.answer(Err(Error::Failed(failure)));
        }
    }
}

/// The share of the job that `membership` gives to the instance that started with `config`.
fn topology_in(membership: &Membership, config: &Config) -> Result<Topology> {
    let (first, members) = (config.topology, &membership.members);
    let index = members.partition_point(|member| member.seat < config.seat());
    let shares = Vec::from_iter(members.iter().map(|member| member.replicas));
    let topology =
        Topology::of_shares(&shares, index)?.with_ipus_per_replica(first.num_ipus_per_replica())?;
    // Only our launcher is sure to give each host consecutive seats, and only it loses any.
    if !config.launched {
        return topology.with_host(first.local_instance_index(), first.num_local_instances());
    }
    let on_this_host = |up_to: usize| {
        let hosts = members[..up_to].iter().map(|member| member.first_on_host);
        hosts
            .filter(|&host| host == members[index].first_on_host)
            .count()
    };
    topology.with_host(on_this_host(index), on_this_host(members.len()))
}
