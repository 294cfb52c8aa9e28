//! The control thread: joins the job, then serves it until the instance leaves.

use std::{sync::Arc, time::Duration};

use tokio::sync::mpsc::UnboundedReceiver;

use super::{
    command::{Applicant, Command},
    connection::Connection,
    gauges::Gauges,
    mesh::Listeners,
    rendezvous::{Rendezvous, this_machine},
};
use crate::{
    Config, Error, Result,
    coordinator::Coordinator,
    net::Socket,
    protocol::message::{Join, Settings, ToCoordinator},
};

pub fn spawn(
    config: &Config,
    applicant: Applicant,
    gauges: Arc<Gauges>,
    commands: UnboundedReceiver<Command>,
) -> Result<()> {
    let rendezvous = Rendezvous::new(config)?;
    let mut control = Control {
        config: config.clone(),
        applicant,
        gauges,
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
    applicant: Applicant,
    gauges: Arc<Gauges>,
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
                self.applicant.answer.send(Err(error)).ok();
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
            index: self.config.seat(),
            first_on_host: (self.config.seat()).saturating_sub(topology.local_instance_index()),
            settings: Settings {
                instances: topology.num_instances(),
                replicas: topology.num_total_replicas(),
                transport: self.config.transport,
            },
            endpoint: listeners.endpoint(),
            machine: this_machine(),
        };
        socket.send(&join).await.ok();
        let applicant = self.applicant.clone();
        let connection = Connection::new(socket, &self.config, applicant, listeners, &self.gauges);
        let mut listening = std::pin::pin!(connection.listen());
        let mut speaking = std::pin::pin!(connection.speak(&mut self.commands));
        tokio::select! {
            leave = &mut speaking => {
                if says_goodbye(&leave) && connection.has_joined() {
                    connection.tell(ToCoordinator::Goodbye).await;
                    // The coordinator hangs up once this index is free for another program.
                    tokio::time::timeout(Duration::from_secs(1), listening).await.ok();
                }
                return Ok(End::Leave(leave));
            }
            outcome = &mut listening => connection.coordinator_ended(outcome?)?,
        }
        match connection.has_joined() {
            true => Ok(End::Leave(speaking.await)),
            false => Ok(End::TryAgain),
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
