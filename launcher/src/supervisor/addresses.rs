//! Which address each host uses for the rendezvous, and which it is reached at.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::protocol::Ready;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Addresses {
    /// The launcher, as this host reaches it.
    pub launcher: IpAddr,
    /// This host, as the others reach it.
    pub own: IpAddr,
}

/// Picks the addresses of each host. If all hosts have the launcher's network stack, they use
/// loopback. Otherwise those that do use an address at which another host has reached the launcher.
pub(super) fn choose(hosts: &[&Ready]) -> Vec<Addresses> {
    let proven = hosts
        .iter()
        .filter_map(|host| Some(host.route?.launcher))
        .min_by_key(IpAddr::is_loopback);
    let here = proven.unwrap_or(Ipv4Addr::LOCALHOST.into());
    let addresses = |host: &&Ready| Addresses {
        launcher: host.route.map_or(here, |route| route.launcher),
        own: host
            .subnet_address
            .or(host
                .route
                .map(|route| route.host)
                .filter(|own| !own.is_loopback()))
            .unwrap_or(here),
    };
    hosts.iter().map(addresses).collect()
}

/// The narrowest address to listen on that serves every host.
pub(super) fn to_listen_on(hosts: &[Addresses]) -> IpAddr {
    if hosts.iter().all(|host| host.launcher == hosts[0].launcher) {
        hosts[0].launcher
    } else if hosts.iter().all(|host| host.launcher.is_ipv4()) {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::route::Route;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn ready(route: Option<(&str, &str)>, in_subnet: Option<&str>) -> Ready {
        let route = route.map(|(launcher, host)| Route {
            launcher: ip(launcher),
            host: ip(host),
        });
        Ready {
            host_name: String::new(),
            route,
            subnet_address: in_subnet.map(ip),
            free_port: 1,
        }
    }

    #[test]
    fn one_host_stays_on_loopback() {
        assert_eq!(
            to_listen_on(&choose(&[&ready(None, None)])),
            ip("127.0.0.1")
        );
    }

    #[test]
    fn the_launchers_host_is_known_by_the_address_that_another_reached() {
        let far = ready(Some(("192.0.2.1", "192.0.2.2")), None);
        let farther = ready(Some(("198.51.100.1", "198.51.100.3")), Some("203.0.113.3"));
        let chosen = choose(&[&ready(None, None), &far, &farther]);
        let own: Vec<_> = chosen.iter().map(|host| host.own).collect();
        assert_eq!(own, ["192.0.2.1", "192.0.2.2", "203.0.113.3"].map(ip));
        assert_eq!(to_listen_on(&chosen), ip("0.0.0.0"));
    }
}
