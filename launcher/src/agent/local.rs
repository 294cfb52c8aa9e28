//! Starts the agent of the launcher's own host. It gets no signal when the launcher dies, since
//! it must outlive one that is killed, to clean up.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use super::Place;
use crate::sys::spawn::{self, Child};

/// An agent that waits for its setup on `socket`.
pub(crate) struct LocalAgent {
    pub socket: UnixStream,
    pub child: Child,
}

impl LocalAgent {
    /// Forks the agent, which is faster than loading the binary again. Gives `None` if the launcher
    /// already has another thread.
    pub fn fork(name: &str) -> io::Result<Option<Self>> {
        let (socket, theirs) = UnixStream::pair()?;
        let child = spawn::fork(theirs.as_fd(), || {
            // With the launcher's end open here, its death would not close the connection.
            let _ = nix::unistd::close(socket.as_raw_fd());
            crate::error::status_of(super::run(name, Place::Local).map(|()| 0))
        })?;
        Ok(child.map(|pid| Self {
            socket,
            child: Child(pid),
        }))
    }

    pub fn spawn(name: &str) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args([super::LOCAL_AGENT_FLAG, name]);
        let detached = spawn::Detached {
            streams: [None, Some(theirs.into()), None],
            ..Default::default()
        };
        let child = Child(detached.start(&command)?);
        Ok(Self { socket, child })
    }
}
