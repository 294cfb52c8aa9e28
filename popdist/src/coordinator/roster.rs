//! Works out which instances share a host, and whether they crowd its cores.

use std::collections::HashMap;

use crate::protocol::message::{Cores, Join, Peer};

#[derive(Default)]
struct Load {
    instances: usize,
    cpus: Vec<u64>,
    quota: Option<usize>,
}

impl Load {
    fn add(&mut self, join: &Join) {
        let machine = &join.machine;
        self.instances += 1;
        self.cpus.resize(self.cpus.len().max(machine.cpus.len()), 0);
        for (all, own) in self.cpus.iter_mut().zip(&machine.cpus) {
            *all |= own;
        }
        self.quota = self.quota.into_iter().chain(machine.quota).min();
    }

    fn cores(&self) -> Cores {
        let cpus: u32 = self.cpus.iter().map(|word| word.count_ones()).sum();
        match self.quota {
            Some(quota) if self.instances > quota => Cores::Rationed,
            _ if self.instances > cpus as usize => Cores::Shared,
            _ => Cores::Own,
        }
    }
}

/// `joins` is in instance order.
pub fn peers(joins: &[Join]) -> Vec<Peer> {
    let mut loads = HashMap::<&str, Load>::new();
    for join in joins {
        loads.entry(&join.machine.boot_id).or_default().add(join);
    }
    let mut hosts = HashMap::new();
    let peers = joins.iter().map(|join| {
        let machine = &join.machine;
        // Machines that were cloned while running differ only in their addresses.
        let mut addresses = join.endpoint.addresses.clone();
        addresses.retain(|address| !address.is_loopback());
        addresses.sort_unstable();
        let identity = (&machine.boot_id, machine.network_namespace, addresses);
        let next = hosts.len();
        Peer {
            endpoint: join.endpoint.clone(),
            host: *hosts.entry(identity).or_insert(next),
            cores: loads[machine.boot_id.as_str()].cores(),
        }
    });
    peers.collect()
}
