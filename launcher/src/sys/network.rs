//! This host's network interfaces.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};

use nix::net::if_::InterfaceFlags;
use popdist::Subnet;

/// The name and address of each interface that is up.
pub(crate) fn interfaces() -> impl Iterator<Item = (String, IpAddr)> {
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
pub(crate) fn network_id() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!(
        "{}{}",
        boot.trim(),
        std::fs::read_link("/proc/self/ns/net").ok()?.display()
    ))
}

/// Listens on every address, of both families where the host has both.
pub(crate) fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
        }
        result => result,
    }
}

/// Hands a listener to the event loop.
pub(crate) fn register(listener: TcpListener) -> io::Result<tokio::net::TcpListener> {
    listener.set_nonblocking(true)?;
    // The standard library's queue is too short for a large job's hosts, which all dial at once.
    rustix::net::listen(&listener, i32::MAX)?;
    tokio::net::TcpListener::from_std(listener)
}
