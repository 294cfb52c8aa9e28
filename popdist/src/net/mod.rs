//! Sockets for the control plane: listening, dialling and proving the secret. This is public for
//! the launcher, and not part of the stable API.

mod address;
pub(crate) mod fork;
mod listener;
mod socket;

use std::{io, time::Duration};

use tokio::task::JoinSet;

pub use self::{
    address::{Address, local_addresses},
    listener::Listener,
    socket::{Credentials, Descriptor, Socket},
};
pub use crate::protocol::handshake::Key;

/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(50);

/// Returns the first of `addresses` at which a listener proves that it has our key.
///
/// Trying them all is what copes with interfaces that lead nowhere, or back to this host.
pub async fn dial(addresses: &[Address], ours: &Credentials) -> io::Result<Socket> {
    let mut attempts = JoinSet::new();
    let mut untried = addresses.iter().cloned().peekable();
    let mut error = io::Error::other("no address to try");
    loop {
        if let Some(address) = untried.next() {
            attempts.spawn(dial_one(address, ours.clone()));
        }
        let outcome = tokio::select! {
            outcome = attempts.join_next() => outcome,
            () = tokio::time::sleep(STAGGER), if untried.peek().is_some() => continue,
        };
        match outcome {
            None => return Err(error),
            Some(Ok(Ok(socket))) => return Ok(socket),
            // A refusal is kept over any later error, since it tells the user more than an address
            // that leads nowhere.
            Some(Ok(Err(latest))) if error.kind() != io::ErrorKind::PermissionDenied => {
                error = latest;
            }
            Some(_) => {}
        }
    }
}

async fn dial_one(address: Address, ours: Credentials) -> io::Result<Socket> {
    let mut retries = 5;
    loop {
        let mut socket = Socket::connect(&address).await?;
        match socket.authenticate_as_dialler(&ours).await {
            // A listener that is flooded by strangers drops its oldest handshakes.
            Err(error) if error.kind() != io::ErrorKind::PermissionDenied && retries > 0 => {
                retries -= 1;
            }
            outcome => return outcome.map(|()| socket),
        }
    }
}

/// Sleeps for `duration` in short naps, so that a stop of the process counts as one nap at most.
pub async fn sleep_while_running(mut duration: Duration) {
    while !duration.is_zero() {
        let nap = duration.min(Duration::from_millis(250));
        tokio::time::sleep(nap).await;
        duration -= nap;
    }
}
