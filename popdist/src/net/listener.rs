//! Accepts connections, and passes on those that prove the secret.

use std::{
    collections::VecDeque,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use rustix::{
    io::Errno,
    net::{self, sockopt},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    task::{AbortHandle, JoinSet},
};

use super::{Address, Credentials, Descriptor, Socket, socket::FLAGS};

/// How many connections may be in the handshake, beyond those that the job needs. The oldest is
/// dropped to make room for a new one, so idle strangers cannot use up the descriptors or delay the
/// job.
const STRANGERS_MAX: usize = 64;

pub struct Listener(AsyncFd<Descriptor>);

impl Listener {
    /// `[::]` stands for every address of both families, or of IPv4 on a host without IPv6.
    pub fn bind(address: &Address) -> io::Result<Self> {
        match (Self::bind_exactly(address), address) {
            (Err(error), Address::Tcp(any))
                if any.ip() == Ipv6Addr::UNSPECIFIED
                    && error.kind() != io::ErrorKind::AddrInUse =>
            {
                Self::bind_exactly(&Address::Tcp((Ipv4Addr::UNSPECIFIED, any.port()).into()))
            }
            (outcome, _) => outcome,
        }
    }

    fn bind_exactly(address: &Address) -> io::Result<Self> {
        let raw = address.to_raw()?;
        let descriptor = Descriptor::open(&raw)?;
        if let Address::Tcp(address) = address {
            sockopt::set_socket_reuseaddr(&descriptor, address.port() != 0)?;
            if address.is_ipv6() {
                sockopt::set_ipv6_v6only(&descriptor, false)?;
            }
        }
        net::bind(&descriptor, &raw)?;
        net::listen(&descriptor, i32::MAX)?;
        descriptor.register().map(Self)
    }

    pub fn tcp_address(&self) -> Option<SocketAddr> {
        self.0.get_ref().tcp_address()
    }

    /// Runs `serve` on each proven connection. Dropping the future closes them all.
    pub async fn serve<F>(self, ours: Credentials, expected: usize, serve: impl Fn(Socket) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (mut handshakes, mut proven) = (JoinSet::new(), JoinSet::new());
        let mut oldest_first = VecDeque::<AbortHandle>::new();
        loop {
            tokio::select! {
                biased;
                Some(outcome) = handshakes.join_next() => {
                    if let Ok(Ok(socket)) = outcome {
                        proven.spawn(serve(socket));
                    }
                }
                Some(_) = proven.join_next() => {}
                accepted = self.accept() => {
                    oldest_first.retain(|handshake| !handshake.is_finished());
                    let is_full = oldest_first.len() >= expected + STRANGERS_MAX;
                    if (is_full || accepted.is_err()) && let Some(oldest) = oldest_first.pop_front() {
                        oldest.abort();
                    }
                    match accepted {
                        Ok(descriptor) => {
                            oldest_first.push_back(handshakes.spawn(admit(descriptor, ours.clone())));
                            tokio::task::yield_now().await;
                        }
                        // Descriptors have run out.
                        Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                    }
                }
            }
        }
    }

    async fn accept(&self) -> io::Result<Descriptor> {
        let accept = |listener: &Descriptor| loop {
            match net::accept_with(listener, FLAGS) {
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                outcome => return Ok(Descriptor::new(outcome?)),
            }
        };
        self.0.async_io(Interest::READABLE, accept).await
    }
}

async fn admit(descriptor: Descriptor, ours: Credentials) -> io::Result<Socket> {
    let mut socket = Socket::new(descriptor)?;
    socket.authenticate_as_listener(&ours).await?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn both_ends_of_a_loopback_connection_start_with_reno() -> io::Result<()> {
        let listener = Listener::bind(&Address::Tcp((Ipv4Addr::LOCALHOST, 0).into()))?;
        let dialled = Socket::connect(&Address::Tcp(listener.tcp_address().unwrap())).await?;
        for end in [dialled.into_parts().0, listener.accept().await?] {
            assert_eq!(sockopt::tcp_congestion(&end)?, "reno");
        }
        Ok(())
    }
}
