//! The sizes at which algorithms change, picked with `benches/all_reduce.py`.

use crate::{Transport, algorithms::Tuning, protocol::message::Cores, session::Session};

const SHARED_MEMORY: Tuning = Tuning {
    small_bytes: 8 << 10,
    swap_bytes: usize::MAX,
    hub_bytes: 0,
    direct_instances: 8,
    piece_bytes: 128 << 10,
    wave_bytes: 192 << 10,
};
const LOOPBACK: Tuning = Tuning {
    small_bytes: 16 << 10,
    swap_bytes: 256 << 10,
    hub_bytes: 0,
    direct_instances: 2,
    piece_bytes: 400 << 10,
    wave_bytes: 300 << 10,
};
/// Between hosts a wave has several pieces, so that the network stays busy while one is being
/// added.
const NETWORK: Tuning = Tuning {
    piece_bytes: 256 << 10,
    wave_bytes: 1 << 20,
    ..LOOPBACK
};

/// Picks the sizes for a lane. They depend only on the roster, so every member picks the same.
pub fn tuning(session: &Session, members: &[usize]) -> Tuning {
    let host = |&member: &usize| session.peers.get(member).map(|peer| peer.host);
    let is_one_host = members
        .iter()
        .all(|member| host(member) == host(&members[0]));
    let is_crowded = |&member: &usize| {
        session
            .peers
            .get(member)
            .is_some_and(|p| p.cores != Cores::Own)
    };
    match (is_one_host, session.config.transport) {
        (true, Transport::Tcp) if members.len() <= 16 && members.iter().any(is_crowded) => Tuning {
            hub_bytes: 128 << 10,
            ..LOOPBACK
        },
        (true, Transport::Tcp) => LOOPBACK,
        (true, _) => SHARED_MEMORY,
        (false, _) => NETWORK,
    }
}
