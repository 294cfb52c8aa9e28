//! Finds out which of the launcher's addresses another host can reach, by trying them.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use popdist::Subnet;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::sys::network::{interfaces, listen_everywhere, network_id, register};

/// The head start of each address over the next in line.
const STAGGER: Duration = Duration::from_millis(100);

/// A port on which the launcher answers with `token`. An agent connects to it at each of
/// `addresses`, to find one that leads to the launcher.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ProbeTarget {
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    pub token: String,
    pub network_id: Option<String>,
}

/// The two ends of a connection that worked.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Route {
    pub launcher: IpAddr,
    pub host: IpAddr,
}

/// Answers every connection with `token` for as long as the launcher runs.
pub(crate) fn answer_probes(token: &str, subnet: Option<Subnet>) -> io::Result<ProbeTarget> {
    let listener = register(listen_everywhere(0)?)?;
    let mut addresses: Vec<_> = interfaces()
        .map(|(_, address)| address)
        .filter(|ip| !ip.is_loopback())
        .collect();
    if let Some(subnet) = subnet.filter(|subnet| addresses.iter().any(|ip| subnet.contains(*ip))) {
        addresses.retain(|ip| subnet.contains(*ip));
    }
    let port = listener.local_addr()?.port();
    let answer = token.to_owned();
    tokio::task::spawn_local(async move {
        loop {
            match listener.accept().await {
                Ok((mut stream, _)) => drop(stream.write_all(answer.as_bytes()).await),
                Err(_) => tokio::time::sleep(STAGGER).await,
            }
        }
    });
    Ok(ProbeTarget {
        addresses,
        port,
        token: token.into(),
        network_id: network_id(),
    })
}

/// Finds the way to the launcher by trying it. Names are no help: a host's own often resolves
/// to 127.0.1.1. `None` when both are on one network stack.
pub(crate) async fn find_route(
    probe_target: &ProbeTarget,
    timeout: Duration,
) -> Result<Option<Route>, String> {
    if probe_target.network_id.is_some() && probe_target.network_id == network_id() {
        return Ok(None);
    }
    // An address that both hosts have, such as that of a container bridge, leads nowhere.
    let own: Vec<_> = interfaces().map(|(_, address)| address).collect();
    let mut addresses: Vec<_> = probe_target
        .addresses
        .iter()
        .copied()
        .filter(|ip| !own.contains(ip))
        .collect();
    let ssh_client = std::env::var("SSH_CONNECTION")
        .ok()
        .and_then(|ends| ends.split(' ').next()?.parse().ok());
    addresses.sort_by_key(|&address| Some(address) != ssh_client);

    let mut probes = JoinSet::new();
    for (turn, &address) in (0..).zip(&addresses) {
        let probe = probe(
            address,
            probe_target.port,
            probe_target.token.clone(),
            STAGGER * turn,
        );
        probes.spawn(tokio::time::timeout(timeout, probe));
    }
    while let Some(result) = probes.join_next().await {
        if let Ok(Ok(Some(route))) = result {
            return Ok(Some(route));
        }
    }
    Err(format!(
        "it cannot connect back to the launcher on port {} of any of {:?}; check the firewall, or pick a network with --host-subnet",
        probe_target.port, probe_target.addresses
    ))
}

async fn probe(address: IpAddr, port: u16, token: String, delay: Duration) -> Option<Route> {
    tokio::time::sleep(delay).await;
    let mut stream = TcpStream::connect((address, port)).await.ok()?;
    let mut answer = vec![0; token.len()];
    stream.read_exact(&mut answer).await.ok()?;
    let host = stream.local_addr().ok()?.ip();
    (answer == token.as_bytes()).then_some(Route {
        launcher: address,
        host,
    })
}
