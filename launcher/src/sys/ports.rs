//! Finds a port that stays free until a program binds it.
//!
//! The system could give one of its ephemeral ports to another socket in the meantime, so the port
//! comes from below that range. An abstract socket named after the port keeps other jobs from
//! picking it, and disappears with this process.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Below torchrun's 29500, Kubernetes's node ports and Linux's usual ephemeral range.
const PORTS: Range<u16> = 20_000..29_000;

pub(crate) struct Reservation {
    pub port: u16,
    _name: UnixDatagram,
}

pub(crate) fn reserve() -> io::Result<Reservation> {
    let claim = |port| {
        let name = SocketAddr::from_abstract_name(format!("poprun-rs/port/{port}")).ok()?;
        let name = UnixDatagram::bind_addr(&name).ok()?;
        (!is_taken(port)).then_some(Reservation { port, _name: name })
    };
    let first = std::process::id() as usize % PORTS.len();
    let reservation = PORTS.cycle().skip(first).take(PORTS.len()).find_map(claim);
    reservation.ok_or_else(|| io::Error::other(format!("no port in {PORTS:?} is free")))
}

pub(crate) fn is_taken(port: u16) -> bool {
    let in_use = |bound: io::Result<TcpListener>| {
        bound.is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    in_use(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))
        || in_use(TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)))
}

pub(crate) fn taken_message(port: u16) -> String {
    format!("port {port} is already in use; choose another with --master-port")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserved_port_can_be_bound_but_not_reserved_again() {
        let (first, second) = (reserve().unwrap(), reserve().unwrap());
        assert_ne!(first.port, second.port);
        let _listener = TcpListener::bind((Ipv4Addr::LOCALHOST, first.port)).unwrap();
        assert!(is_taken(first.port));
    }
}
