//! The launcher's view of an MPI job: who has called `MPI_Init`, and which fences are open. No I/O
//! happens here.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::layout::Layout;
use crate::mpi::{Group, Reply};

#[derive(Clone, Default)]
struct Rank {
    /// A wrapper script may run several MPI programs in turn.
    inits: u32,
    is_inside: bool,
    has_exited: bool,
}

pub(super) struct World {
    ranks: Vec<Rank>,
    /// The data of the hosts that have arrived.
    fences: HashMap<Group, BTreeMap<usize, Vec<u8>>>,
}

impl World {
    pub fn new(instances: u32) -> Self {
        Self {
            ranks: vec![Rank::default(); instances as usize],
            fences: HashMap::new(),
        }
    }

    pub fn initialize(&mut self, instance: u32) {
        if let Some(rank) = self.ranks.get_mut(instance as usize) {
            (rank.inits, rank.is_inside) = (rank.inits + 1, true);
        }
    }

    pub fn finalize(&mut self, instance: u32) {
        if let Some(rank) = self.ranks.get_mut(instance as usize) {
            rank.is_inside = false;
        }
    }

    pub fn exit(&mut self, instance: u32) {
        if let Some(rank) = self.ranks.get_mut(instance as usize) {
            rank.has_exited = true;
        }
    }

    /// The instances for which the others wait in `MPI_Init`.
    pub fn absent(&self) -> Vec<u32> {
        let most = self.ranks.iter().map(|it| it.inits).max().unwrap_or(0);
        let ranks = (0..).zip(&self.ranks);
        ranks
            .filter(|(_, it)| it.inits < most)
            .map(|it| it.0)
            .collect()
    }

    /// An instance that has exited and would leave its peers waiting, and the call that it owes.
    pub fn deserter(&self) -> Option<(u32, &'static str)> {
        let has_exited = |&instance: &u32| self.ranks[instance as usize].has_exited;
        let absent = self.absent().into_iter().find(has_exited);
        let unfinished = || {
            let is_one = |it: &Rank| it.has_exited && it.is_inside && self.ranks.len() > 1;
            Some((self.ranks.iter().position(is_one)? as u32, "MPI_Finalize"))
        };
        absent.map(|it| (it, "MPI_Init")).or_else(unfinished)
    }

    /// Returns what to tell each host, once the last has arrived.
    pub fn fence(
        &mut self,
        layout: &Layout,
        host: usize,
        group: Group,
        data: Vec<u8>,
    ) -> Vec<(usize, Reply)> {
        let hosts: BTreeSet<_> = match &group {
            Group::Pmix(ranks) if !ranks.is_empty() => {
                let known = ranks.iter().filter(|&&rank| rank < layout.instances());
                known.map(|&rank| layout.host_of(rank)).collect()
            }
            _ => layout.hosts_in_use().collect(),
        };
        let arrived = self.fences.entry(group.clone()).or_default();
        arrived.insert(host, data);
        if !hosts.iter().all(|host| arrived.contains_key(host)) {
            return Vec::new();
        }
        let whole = Vec::from_iter(std::mem::take(arrived).into_values()).concat();
        let reply = |host| (host, Reply::Fenced(group.clone(), whole.clone()));
        hosts.into_iter().map(reply).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fence_waits_only_for_the_hosts_of_its_group() {
        let layout = Layout::new(vec![2, 1, 1], 4);
        let (mut world, group) = (World::new(4), Group::Pmix(vec![0, 1, 3]));
        assert!(world.fence(&layout, 2, group.clone(), vec![7]).is_empty());
        assert!(world.fence(&layout, 1, Group::Pmi, vec![9]).is_empty());
        let replies = world.fence(&layout, 0, group, vec![5]);
        assert!(
            matches!(&replies[..], [(0, Reply::Fenced(_, data)), (2, _)] if data == &[5, 7]),
            "{replies:?}"
        );
    }
}
