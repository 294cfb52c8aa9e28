//! The meeting point of a job. It is public for the launcher, and not part of the stable API.
//!
//! The coordinator admits instances, tells them where their peers are, hears their heartbeats,
//! and tells all of them which failure came first. No payload passes through it. Without a
//! launcher, instance 0 runs one by itself.
//!
//! ```
//! use popdist::{Communicator, Config, Secret, Topology};
//! use popdist::coordinator::{Coordinator, Event};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> popdist::Result<()> {
//! let mut config = Config::new(Topology::single());
//! config.secret = Some(Secret::random()?);
//! config.launched = true;
//! let mut coordinator = Coordinator::bind(([127, 0, 0, 1], 0).into(), &config)?;
//! config.rendezvous = Some(coordinator.local_addr().to_string());
//!
//! // A launcher would start a process with `config.variables()`.
//! std::thread::spawn(move || Communicator::connect(config));
//! assert_eq!(coordinator.next_event().await, Event::Joined { instance: 0 });
//! # Ok(())
//! # }
//! ```

mod balance;
mod generations;
mod roster;
mod server;
#[cfg(test)]
mod simulation;
mod state;
#[cfg(test)]
mod tests;
mod wording;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::{sync::mpsc, task::JoinSet};

pub use self::generations::{Loss, Policy};
use self::server::Server;
#[cfg(feature = "fuzzing")]
pub(crate) use self::state::State;
pub(crate) use self::{state::NOTICE_AFTER, wording::seconds};
use crate::{
    Config, Error, Failure, Result, Secret,
    net::{Address, Credentials, Listener},
    protocol::handshake::Key,
};

/// What the coordinator has seen.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// An instance has reached the rendezvous.
    Joined {
        /// Its index.
        instance: usize,
    },
    /// Instances have waited for 30 s.
    Waiting {
        /// A line for the user that says who has not arrived.
        message: String,
    },
    /// The job has failed, and the instances are being told. It comes at most once.
    Failed(Failure),
    /// The job goes on without an instance, whose process must now be ended.
    Lost(Loss),
    /// A new generation has begun.
    Regrouped {
        /// Its number.
        generation: u32,
        /// The newcomers among its members.
        admitted: Vec<usize>,
        /// The step at which the last one ended, if the program counts steps.
        step: Option<u64>,
        /// Each member, and how many replicas it holds.
        shares: Vec<(usize, usize)>,
    },
    /// An instance has said that its program is going to heal.
    WillHeal,
    /// Every instance has reached the part of its program that heals.
    HealingBegan {
        /// The job's replica count.
        replicas: usize,
    },
    /// An instance whose host may leave has had a signal to stop.
    WantsToLeave {
        /// Its index.
        instance: usize,
    },
    /// The job goes on without an instance that was [released](Coordinator::release).
    Left {
        /// Its index.
        instance: usize,
    },
    /// The job heals no more, so its newcomers must be ended.
    HealingEnded,
}

/// Serves one start of a job, through all its generations. Dropping it cuts off every instance.
///
/// Its clocks leave out time in which this process was stopped.
pub struct Coordinator {
    server: Arc<Server>,
    events: mpsc::UnboundedReceiver<Event>,
    address: Option<SocketAddr>,
    _tasks: JoinSet<()>,
}

impl Coordinator {
    /// Listens at `address`, where port 0 is any free port and `[::]` is every interface.
    /// Of `config`, the instance count, secret, generation and timeouts matter.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn bind(address: SocketAddr, config: &Config) -> Result<Self> {
        if config.secret.is_none() && !address.ip().is_loopback() {
            return Err(missing_secret());
        }
        Self::listen(&Address::Tcp(address), config)
    }

    pub(crate) fn listen(address: &Address, config: &Config) -> Result<Self> {
        let listener = Listener::bind(address)
            .map_err(|cause| Error::io(format!("hold the rendezvous at {address}"), cause))?;
        let (sender, events) = mpsc::unbounded_channel();
        let server = Arc::new(Server::new(config, sender)?);
        let address = listener.tcp_address();
        let mut tasks = JoinSet::new();
        tasks.spawn(server.clone().keep_time());
        let serving = server.clone();
        tasks.spawn(listener.serve(
            rendezvous_credentials(config),
            config.topology.num_instances(),
            move |socket| serving.clone().serve(socket),
        ));
        Ok(Self {
            server,
            events,
            address,
            _tasks: tasks,
        })
    }

    /// The address that it listens at.
    pub fn local_addr(&self) -> SocketAddr {
        self.address.expect("`bind` listens on TCP")
    }

    /// Waits for the next event. Cancel safe.
    pub async fn next_event(&mut self) -> Event {
        let event = self.events.recv().await;
        event.expect("the server holds the sender")
    }

    /// Notes that an instance's process has ended. The job fails if others wait for it in the
    /// rendezvous, now or later.
    pub fn instance_exited(&self, instance: usize) {
        self.server.update(|state| state.exited(instance));
    }

    /// The next event, if one has come.
    pub fn try_next_event(&mut self) -> Option<Event> {
        self.events.try_recv().ok()
    }

    /// Lets a program that can heal do so. Without this, every loss fails the job.
    pub fn allow(&self, policy: Policy) {
        self.server.update(|state| state.allow(policy));
    }

    /// Asks the job to go on without the instance that `failure` names, and returns whether it
    /// does. If so, there is one [`Event::Lost`] for that process, from now or from before.
    pub fn heal(&self, failure: Failure) -> bool {
        self.server.update(|state| state.heal(failure))
    }

    /// Keeps a lost instance's place for a newcomer. Returns false if none could be admitted.
    pub fn expect(&self, instance: usize) -> bool {
        self.server.update(|state| state.expect(instance))
    }

    /// [`expect`](Self::expect) for a host that has arrived, whose index may be a new one. If its
    /// newcomer fails, that costs no restart.
    pub fn invite(&self, instance: usize) -> bool {
        self.server.update(|state| state.invite(instance))
    }

    /// Lets a newcomer go at once, and a member between two steps, with an [`Event::Left`]. If the
    /// member is lost before then, that costs no restart.
    pub fn release(&self, instance: usize) {
        self.server.update(|state| state.release(instance));
    }

    /// Has the members wait, between two steps or after a loss, or lets them go on.
    pub fn pause(&self, is_paused: bool) {
        self.server.update(|state| state.pause(is_paused));
    }

    /// Tells the instances that the signal on its way is meant for the whole job, and ends a pause.
    pub fn announce_stop(&self) {
        self.server.update(|state| state.announce_stop());
    }

    /// Whether the program is in the part that heals.
    pub fn is_healing(&self) -> bool {
        self.server.update(|state| state.is_healing())
    }

    /// The latest step that this generation is known to have begun.
    pub fn step(&self) -> Option<u64> {
        self.server.update(|state| state.step())
    }

    /// Stops the clocks of all timeouts, or lets them run again.
    pub fn hold(&self, is_held: bool) {
        self.server.update(|state| state.hold(is_held));
    }

    /// The call in which an instance stands still, and for how long.
    pub fn call_of(&self, instance: usize) -> Option<(String, Duration)> {
        self.server.update(|state| state.call_of(instance))
    }

    /// Fails the job, unless it has failed already. Returns once the news is on its way to every
    /// instance, or after 50 ms.
    pub async fn abort(&self, failure: Failure) {
        self.server.update(|state| state.fail(failure));
        self.server.flush().await;
    }

    /// Tells the instances that the job goes on without a coordinator.
    pub(crate) async fn retire(self) {
        self.server.update(|state| state.retire());
        self.server.flush().await;
    }
}

pub(crate) fn job_key(config: &Config) -> Key {
    Key::new(config.secret.as_ref().map_or("", Secret::expose).as_bytes())
}

pub(crate) fn rendezvous_credentials(config: &Config) -> Credentials {
    Credentials {
        key: job_key(config).derive(format!("rendezvous {}", config.generation).as_bytes()),
        encryption: config.encryption,
    }
}

pub(crate) fn missing_secret() -> Error {
    Error::Config(
        "this job spans hosts, so it needs a secret: give every instance the same POPDIST_SECRET, \
         for example with `export POPDIST_SECRET=$(openssl rand -hex 32)` before you start it \
         (mpirun also needs `-x POPDIST_SECRET`)"
            .into(),
    )
}
