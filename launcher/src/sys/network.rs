//! This host's interfaces, and which of the launcher's addresses it can reach.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use nix::net::if_::InterfaceFlags;
use popdist::Subnet;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::protocol::{Beacon, Route};

/// The head start of each address over the next in line.
const STAGGER: Duration = Duration::from_millis(100);

/// The name and address of each interface that is up.
fn interfaces() -> impl Iterator<Item = (String, IpAddr)> {
    nix::ifaddrs::getifaddrs()
        .into_iter()
        .flatten()
        .filter_map(|interface| {
            let address = interface
                .address
                .filter(|_| interface.flags.contains(InterfaceFlags::IFF_UP))?;
            let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
            let v6 = address
                .as_sockaddr_in6()
                .map(|address| address.ip())
                .filter(|ip| !ip.is_unicast_link_local());
            Some((interface.interface_name, v4.or(v6.map(IpAddr::from))?))
        })
}

pub(crate) fn address_in(subnet: Subnet) -> Option<IpAddr> {
    interfaces()
        .map(|(_, address)| address)
        .find(|address| subnet.contains(*address))
}

pub(crate) fn interface_with(address: IpAddr) -> Option<String> {
    interfaces()
        .find(|(_, own)| *own == address)
        .map(|(name, _)| name)
}

/// Equal for two processes when they share a network stack, and so a loopback interface.
fn network_id() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!(
        "{}{}",
        boot.trim(),
        std::fs::read_link("/proc/self/ns/net").ok()?.display()
    ))
}

/// Listens on every address, of both families where the host has both.
pub(crate) async fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).await {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await
        }
        result => result,
    }
}

/// Answers every connection with `token` for as long as the launcher runs.
pub(crate) async fn light_beacon(token: &str, subnet: Option<Subnet>) -> io::Result<Beacon> {
    let listener = listen_everywhere(0).await?;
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
    Ok(Beacon {
        addresses,
        port,
        token: token.into(),
        network_id: network_id(),
    })
}

/// Finds the way to the launcher by trying it. Names are no help: a host's own often resolves
/// to 127.0.1.1. `None` when both are on one network stack.
pub(crate) async fn find_route(
    beacon: &Beacon,
    timeout: Duration,
) -> Result<Option<Route>, String> {
    if beacon.network_id.is_some() && beacon.network_id == network_id() {
        return Ok(None);
    }
    // An address that both hosts have, such as that of a container bridge, leads nowhere.
    let own: Vec<_> = interfaces().map(|(_, address)| address).collect();
    let mut addresses: Vec<_> = beacon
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
        let probe = probe(address, beacon.port, beacon.token.clone(), STAGGER * turn);
        probes.spawn(tokio::time::timeout(timeout, probe));
    }
    while let Some(result) = probes.join_next().await {
        if let Ok(Ok(Some(route))) = result {
            return Ok(Some(route));
        }
    }
    Err(format!(
        "it cannot connect back to the launcher on port {} of any of {:?}; check the firewall, or pick a network with --host-subnet",
        beacon.port, beacon.addresses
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
