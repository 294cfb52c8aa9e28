//! Takes the questions of the job's own user.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};

use super::SOCKET_PREFIX;
use crate::protocol;
use crate::snapshot::Snapshot;

pub(crate) struct Question {
    pub with_stacks: bool,
    pub answer: oneshot::Sender<Snapshot>,
}

pub(crate) struct Questions(mpsc::UnboundedReceiver<Question>);

impl Questions {
    pub fn listen(job_id: &str) -> io::Result<Self> {
        let address = SocketAddr::from_abstract_name(format!("{SOCKET_PREFIX}{job_id}"))?;
        let listener = std::os::unix::net::UnixListener::bind_addr(&address)?;
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        let (sender, questions) = mpsc::unbounded_channel();
        tokio::task::spawn_local(async move {
            loop {
                match listener.accept().await {
                    Ok((client, _)) => {
                        drop(tokio::task::spawn_local(serve(client, sender.clone())))
                    }
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        });
        Ok(Self(questions))
    }

    pub async fn next(&mut self) -> Question {
        self.0.recv().await.expect("the listener holds a sender")
    }
}

async fn serve(
    mut client: UnixStream,
    questions: mpsc::UnboundedSender<Question>,
) -> io::Result<()> {
    if client.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    protocol::greet(&mut client).await?;
    let (with_stacks, (answer, snapshot)) =
        (protocol::read(&mut client).await?, oneshot::channel());
    let _ = questions.send(Question {
        with_stacks,
        answer,
    });
    protocol::write(&mut client, &snapshot.await.map_err(io::Error::other)?).await
}
