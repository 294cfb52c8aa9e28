//! The sockets on which instances speak PMI-1.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::agent::Host;
use crate::agent::pipes::LauncherOutbox;
use crate::mpi::pmi::{Answer, BARRIER_OUT, MAX_LINE_BYTES, Server};
use crate::mpi::{Protocols, Request};
use crate::protocol::{FromAgent, Start};

pub(super) struct Pmi {
    shared: Rc<Shared>,
    connections: JoinSet<io::Result<()>>,
}

struct Shared {
    server: RefCell<Server>,
    /// If not, the socket only catches a library that would make a job of one without it.
    is_offered: bool,
    fence_ended: Notify,
    to_launcher: Rc<LauncherOutbox>,
}

impl Pmi {
    pub fn new(host: &Host, start: &Start) -> Self {
        let name = format!("poprun-{}-{}", start.job.id, start.job.generation);
        let shared = Shared {
            server: Server::new(&name, &start.job.layout, start.host).into(),
            is_offered: host.setup.mpi != Protocols::Pmix,
            fence_ended: Notify::new(),
            to_launcher: Rc::clone(&host.to_launcher),
        };
        Self {
            shared: Rc::new(shared),
            connections: JoinSet::new(),
        }
    }

    /// Returns the instance's end.
    pub fn connect(&mut self, instance: u32) -> io::Result<OwnedFd> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let serving = Rc::clone(&self.shared).serve(instance, UnixStream::from_std(ours)?);
        self.connections.spawn_local(serving);
        Ok(theirs.into())
    }

    pub fn end_fence(&self, data: &[u8]) {
        self.shared.server.borrow_mut().end_fence(data);
        self.shared.fence_ended.notify_waiters();
    }
}

impl Shared {
    async fn serve(self: Rc<Self>, instance: u32, socket: UnixStream) -> io::Result<()> {
        let mut socket = BufReader::with_capacity(256, socket);
        loop {
            let mut line = Vec::new();
            if (&mut socket)
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut line)
                .await?
                == 0
            {
                return Ok(());
            }
            let line = String::from_utf8_lossy(&line);
            let mut outcome = self.server.borrow_mut().serve(instance, line.trim_end());
            if !self.is_offered {
                let what = "asks for PMI-1, as MPICH does: leave out --mpi pmix".into();
                outcome.request = Some(Request::Unserved { instance, what });
                outcome.answer = Answer::Never;
            }
            if let Some(request) = outcome.request {
                self.to_launcher.send(FromAgent::Mpi(request));
            }
            let answer = match outcome.answer {
                Answer::Now(answer) => answer,
                Answer::AfterFence => {
                    self.fence_ended.notified().await;
                    BARRIER_OUT.into()
                }
                // Closing the socket would only add the library's complaint to the report.
                Answer::Never => std::future::pending().await,
            };
            socket.write_all(format!("{answer}\n").as_bytes()).await?;
        }
    }
}
