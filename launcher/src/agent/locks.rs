//! Keeps the instances' file locks while the job restarts.
//!
//! A `flock` lasts until the last copy of its descriptor is closed. So an instance sends a copy to
//! its agent, which outlives it, and which the kernel still cleans up after.

use std::collections::HashMap;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

/// Takes one descriptor from each connection to the abstract socket whose name it returns.
pub(super) fn start_keeper() -> io::Result<String> {
    let name = format!("poprun-locks-{}", crate::secret::random(8)?);
    let listener = UnixListener::bind(format!("\0{name}"))?;
    tokio::task::spawn_local(keep(listener));
    Ok(name)
}

async fn keep(listener: UnixListener) {
    // Each start sends its locks again, and one for each file is enough.
    let mut locks = HashMap::new();
    while let Ok((connection, _)) = listener.accept().await {
        if is_from_our_user(&connection)
            && let Ok(Some(lock)) = receive(&connection).await
            && let Ok(file) = nix::sys::stat::fstat(&lock)
        {
            locks.insert((file.st_dev, file.st_ino), lock);
        }
    }
    // Accepting fails when descriptors run out. The task stays, so that the locks that it has are
    // kept.
    std::future::pending().await
}

/// An abstract socket has no permissions of its own.
fn is_from_our_user(connection: &UnixStream) -> bool {
    let user = rustix::process::geteuid().as_raw();
    connection.peer_cred().is_ok_and(|peer| peer.uid() == user)
}

async fn receive(connection: &UnixStream) -> io::Result<Option<OwnedFd>> {
    let attempt = || {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attached = RecvAncillaryBuffer::new(&mut room);
        recvmsg(
            connection,
            &mut [IoSliceMut::new(&mut [0])],
            &mut attached,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        Ok(match attached.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut locks)) => locks.next(),
            _ => None,
        })
    };
    connection.async_io(Interest::READABLE, attempt).await
}
