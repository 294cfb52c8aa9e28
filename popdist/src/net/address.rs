//! Where to listen or dial.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
};

use nix::net::if_::InterfaceFlags;
use rustix::net::{SocketAddrAny, SocketAddrUnix};

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Tcp(SocketAddr),
    /// An abstract Unix socket: it has no file, and only this network namespace can reach it.
    Unix(String),
}

impl Address {
    /// The addresses behind one `host:port` or `@name`.
    pub async fn resolve(text: &str) -> io::Result<Vec<Self>> {
        Ok(match text.strip_prefix('@') {
            Some(name) => vec![Self::Unix(name.into())],
            None => tokio::net::lookup_host(text)
                .await?
                .map(Self::Tcp)
                .collect(),
        })
    }

    pub(super) fn to_raw(&self) -> io::Result<SocketAddrAny> {
        Ok(match self {
            Self::Tcp(address) => (*address).into(),
            Self::Unix(name) => SocketAddrUnix::new_abstract_name(name.as_bytes())?.into(),
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(formatter, "{address}"),
            Self::Unix(name) => write!(formatter, "@{name}"),
        }
    }
}

/// The addresses at which other hosts might reach this one: those of every interface that is up,
/// without loopback and IPv6 link-local addresses.
pub fn local_addresses() -> Vec<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    interfaces
        .filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP))
        .filter_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
            let v6 = address.as_sockaddr_in6().map(|v6| v6.ip());
            v4.or(v6.filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::V6))
        })
        .filter(|address| !address.is_loopback())
        .collect()
}
