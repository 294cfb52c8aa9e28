//! Connects the coordinator's state machine to sockets and a clock.

use std::{
    io::{self, Write},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::sync::mpsc;

use super::{
    Event,
    state::{Output, State},
};
use crate::{
    Config, Error, Failure, FailureKind, Result,
    config::random_bytes,
    framing,
    mutex::lock,
    net::Socket,
    protocol::message::{Join, ToCoordinator, ToInstance},
};

const TICK: Duration = Duration::from_millis(50);
const FLUSH_TIMEOUT: Duration = Duration::from_millis(50);

enum Outgoing {
    Frame(Arc<[u8]>),
    /// The writer drops this once it has written everything before it, which is how `flush` finds
    /// out.
    Marker {
        _written: mpsc::Sender<()>,
    },
}

type Outbox = mpsc::UnboundedSender<Outgoing>;

pub struct Server {
    inner: Mutex<Inner>,
    events: mpsc::UnboundedSender<Event>,
    /// Without a launcher, the coordinator itself speaks to the user.
    prints: bool,
}

struct Inner {
    state: State,
    outboxes: Vec<Option<Outbox>>,
}

impl Inner {
    /// The connection of a lost instance may linger after a newcomer has taken its place.
    fn is_current(&self, index: usize, connection: &mpsc::WeakUnboundedSender<Outgoing>) -> bool {
        let outboxes = self.outboxes[index].as_ref().zip(connection.upgrade());
        outboxes.is_some_and(|(current, own)| current.same_channel(&own))
    }
}

impl Server {
    pub fn new(config: &Config, events: mpsc::UnboundedSender<Event>) -> Result<Self> {
        let salt = random_bytes().map_err(|cause| Error::io("draw a salt", cause))?;
        let inner = Inner {
            state: State::new(config, salt),
            outboxes: vec![None; config.topology.num_instances()],
        };
        Ok(Self {
            inner: Mutex::new(inner),
            events,
            prints: !config.launched,
        })
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut inner = lock(&self.inner);
        let result = change(&mut inner.state);
        self.dispatch(&mut inner);
        result
    }

    pub async fn flush(&self) {
        let (marker, mut all_written) = mpsc::channel(1);
        for outbox in lock(&self.inner).outboxes.iter().flatten() {
            let _written = marker.clone();
            outbox.send(Outgoing::Marker { _written }).ok();
        }
        drop(marker);
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, all_written.recv()).await;
    }

    pub async fn keep_time(self: Arc<Self>) {
        loop {
            let before = Instant::now();
            tokio::time::sleep(TICK).await;
            // A long gap means that we were stopped, and the instances probably with us.
            let elapsed = before.elapsed().min(2 * TICK);
            self.update(|state| state.tick(elapsed));
        }
    }

    pub async fn serve(self: Arc<Self>, socket: Socket) {
        let Ok(join) = socket.receive::<Join>().await else {
            return;
        };
        let index = join.index;
        let (outbox, mut queue) = mpsc::unbounded_channel();
        let connection = outbox.downgrade();
        if let Err(answer) = self.admit(join, outbox) {
            socket.send(&answer).await.ok();
            return;
        }
        let read = async {
            loop {
                let message = match socket.receive().await {
                    Ok(message) => message,
                    Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                        let message = format!("{error} from instance {index} to its coordinator");
                        let failure = Failure::new(FailureKind::Error, index, message);
                        ToCoordinator::Fail(failure)
                    }
                    Err(_) => break,
                };
                let mut inner = lock(&self.inner);
                if inner.is_current(index, &connection) {
                    inner.state.message(index, message);
                    self.dispatch(&mut inner);
                    if inner.state.has_said_goodbye(index) {
                        break;
                    }
                }
            }
        };
        // A failed write does not end the connection, because a dying instance's last message may
        // still be waiting to be read.
        let write = async {
            while let Some(outgoing) = queue.recv().await {
                if let Outgoing::Frame(frame) = outgoing {
                    socket.send_frame(&frame).await.ok();
                }
            }
        };
        tokio::select! {
            () = read => {}
            () = write => {}
        }
        let mut inner = lock(&self.inner);
        if inner.is_current(index, &connection) {
            inner.outboxes[index] = None;
            inner.state.closed(index);
            self.dispatch(&mut inner);
        }
    }

    fn admit(&self, join: Join, outbox: Outbox) -> Result<(), ToInstance> {
        let mut inner = lock(&self.inner);
        let index = join.index;
        let outcome = inner.state.join(join);
        if outcome.is_ok() {
            let seats = inner.outboxes.len().max(index + 1);
            inner.outboxes.resize(seats, None);
            inner.outboxes[index] = Some(outbox);
        }
        self.dispatch(&mut inner);
        outcome
    }

    fn dispatch(&self, inner: &mut Inner) {
        for output in inner.state.take_outputs() {
            let (outboxes, message) = match output {
                // A seat that was added has no outbox until its process has joined.
                Output::To(index, _) | Output::HangUp(index) if index >= inner.outboxes.len() => {
                    continue;
                }
                Output::To(index, message) => (&inner.outboxes[index..=index], message),
                Output::All(message) => (&inner.outboxes[..], message),
                Output::HangUp(index) => {
                    inner.outboxes[index] = None;
                    continue;
                }
                Output::Event(event) => {
                    self.publish(event);
                    continue;
                }
            };
            let frame: Arc<[u8]> = framing::frame(&message).into();
            for outbox in outboxes.iter().flatten() {
                outbox.send(Outgoing::Frame(frame.clone())).ok();
            }
        }
    }

    fn publish(&self, event: Event) {
        // The line is printed before the instances are told to abort, since a scheduler may kill
        // this process as soon as one of them exits.
        let line = match &event {
            Event::Waiting { message } => Some(format!("popdist: {message}\n")),
            Event::Failed(failure) => match failure.kind {
                FailureKind::Error | FailureKind::BadInput => Some(format!("error: {failure}\n")),
                _ => None,
            },
            _ => None,
        };
        if let Some(line) = line.filter(|_| self.prints) {
            std::io::stderr().write_all(line.as_bytes()).ok();
        }
        self.events.send(event).ok();
    }
}
