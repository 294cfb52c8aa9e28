//! How replicas are laid over instances, and instances over hosts.

use std::fmt::Write;
use std::ops::Range;

use popdist::Topology;
use serde::{Deserialize, Serialize};

/// A table with more rows than this gets one row for each host instead.
const MAX_INSTANCE_ROWS: u32 = 32;

/// Hosts hold consecutive instances, and instances hold consecutive replicas.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layout {
    /// The instances on each host. A host that was left out keeps its place, with none.
    pub per_host: Vec<u32>,
    pub replicas: u32,
    /// The hosts in use, in the order of their instances.
    order: Vec<usize>,
}

impl Layout {
    /// Instances beyond the replicas are left out.
    pub fn new(mut per_host: Vec<u32>, replicas: u32) -> Self {
        let mut room = replicas;
        for count in &mut per_host {
            *count = room.min(*count);
            room -= *count;
        }
        Self {
            order: (0..per_host.len()).filter(|&it| per_host[it] > 0).collect(),
            per_host,
            replicas,
        }
    }

    /// Gives a host `count` places, if that changes the index of no instance, and returns the new
    /// ones. There may then be more places than replicas.
    pub fn extend(&mut self, host: usize, count: u32) -> Range<u32> {
        let before = self.instances();
        if self.per_host[host] == 0 {
            self.order.push(host);
        }
        if self.order.last() == Some(&host) {
            self.per_host[host] = count.max(self.per_host[host]);
        }
        before..self.instances()
    }

    pub fn instances(&self) -> u32 {
        self.per_host.iter().sum()
    }

    pub fn hosts_in_use(&self) -> impl Iterator<Item = usize> + '_ {
        self.order.iter().copied()
    }

    pub fn instances_on(&self, host: usize) -> Range<u32> {
        let before = self.hosts_in_use().take_while(|&other| other != host);
        let first = before.map(|other| self.per_host[other]).sum();
        first..first + self.per_host[host]
    }

    pub fn host_of(&self, instance: u32) -> usize {
        let mut end = 0;
        let holds_it = |&host: &usize| {
            end += self.per_host[host];
            instance < end
        };
        self.hosts_in_use()
            .find(holds_it)
            .expect("the instance is in the layout")
    }

    pub fn replicas_of(&self, instance: u32) -> Range<u32> {
        let replicas = self.topology(instance).local_replicas();
        replicas.start as u32..replicas.end as u32
    }

    pub fn local_index(&self, instance: u32) -> u32 {
        instance - self.instances_on(self.host_of(instance)).start
    }

    /// A place beyond the replicas counts as the last instance, until its newcomer is admitted.
    pub fn topology(&self, instance: u32) -> Topology {
        let instances = self.instances().min(self.replicas) as usize;
        let on_its_host = instances.min(self.per_host[self.host_of(instance)] as usize);
        Topology::new(
            instances,
            self.replicas as usize,
            (instances - 1).min(instance as usize),
        )
        .and_then(|topology| topology.with_host(self.local_index(instance) as usize, on_its_host))
        .expect("the layout was checked with the options")
    }

    /// `describe_host` gives a host's name and the threads of each of its instances.
    pub fn table(&self, describe_host: impl Fn(usize) -> (String, String)) -> String {
        let mut rows = vec![["instance", "host", "replicas", "threads"].map(String::from)];
        for host in self.hosts_in_use() {
            let (name, threads) = describe_host(host);
            let block = if self.instances() > MAX_INSTANCE_ROWS {
                self.per_host[host]
            } else {
                1
            };
            for first in self.instances_on(host).step_by(block as usize) {
                let replicas =
                    self.replicas_of(first).start..self.replicas_of(first + block - 1).end;
                rows.push([
                    span(first..first + block),
                    name.clone(),
                    span(replicas),
                    threads.clone(),
                ]);
            }
        }
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        let (first, second, third) = (width(0), width(1), width(2));
        let mut table = format!(
            "{} on {} on {}\n",
            counted(self.replicas, "replica"),
            counted(self.instances(), "instance"),
            counted(self.hosts_in_use().count() as u32, "host"),
        );
        for [instance, host, replicas, threads] in &rows {
            let _ = writeln!(
                table,
                "  {instance:first$}  {host:second$}  {replicas:third$}  {threads}"
            );
        }
        table
    }
}

/// How many instances a host takes at most, and its share of them beside the other hosts.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub slots: Option<u32>,
    pub share: u32,
}

/// Spreads `instances` by the hosts' shares, as far as their slots allow, the first hosts taking any
/// extra. `None` when the slots are too few.
pub(crate) fn spread(instances: u32, hosts: &[Capacity]) -> Option<Vec<u32>> {
    let mut per_host = vec![0; hosts.len()];
    for _ in 0..instances {
        let has_room = |&host: &usize| hosts[host].slots.is_none_or(|it| per_host[host] < it);
        let load = |host: usize| (f64::from(per_host[host]) + 0.5) / f64::from(hosts[host].share);
        let emptiest = (0..hosts.len())
            .filter(has_room)
            .min_by(|&a, &b| load(a).total_cmp(&load(b)))?;
        per_host[emptiest] += 1;
    }
    Some(per_host)
}

/// Such as "instances 0-2, 5". The indices are in order.
pub(crate) fn listed(instances: &[u32]) -> String {
    let runs = instances.chunk_by(|one, next| one + 1 == *next);
    let spans = Vec::from_iter(runs.map(|run| span(run[0]..run[0] + run.len() as u32)));
    let plural = if instances.len() == 1 { "" } else { "s" };
    format!("instance{plural} {}", spans.join(", "))
}

pub(crate) fn counted(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn span(range: Range<u32>) -> String {
    match range.len() {
        1 => range.start.to_string(),
        _ => format!("{}-{}", range.start, range.end - 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instances_are_spread_within_the_slots() {
        let spread = |instances, slots: &[Option<u32>]| {
            let capacity = |&slots| Capacity { slots, share: 1 };
            spread(instances, &Vec::from_iter(slots.iter().map(capacity)))
        };
        assert_eq!(spread(5, &[None, None]), Some(vec![3, 2]));
        assert_eq!(spread(1, &[None, None]), Some(vec![1, 0]));
        assert_eq!(spread(4, &[Some(1), Some(0), Some(3)]), Some(vec![1, 0, 3]));
        assert_eq!(spread(5, &[Some(1), Some(3)]), None);
    }

    #[test]
    fn hosts_that_come_later_get_later_places() {
        let mut layout = Layout::new(vec![0, 2, 2, 2], 3);
        assert_eq!(layout.per_host, [0, 2, 1, 0]);
        assert_eq!(
            [2, 0, 1].map(|host| layout.extend(host, 2)),
            [3..4, 4..6, 6..6]
        );
        assert_eq!(
            [1, 2, 0].map(|host| layout.instances_on(host)),
            [0..2, 2..4, 4..6]
        );
        assert_eq!(
            (layout.host_of(5), layout.topology(5).instance_index()),
            (0, 2)
        );
    }

    #[test]
    fn a_host_that_was_left_out_holds_nothing() {
        let layout = Layout::new(vec![0, 2, 0, 1], 4);
        assert_eq!(
            [0, 1, 2].map(|instance| layout.host_of(instance)),
            [1, 1, 3]
        );
        let expected = [
            "4 replicas on 3 instances on 2 hosts",
            "  instance  host  replicas  threads",
            "  0         h1    0-1       2",
            "  1         h1    2         2",
            "  2         h3    3         2\n",
        ];
        assert_eq!(
            layout.table(|host| (format!("h{host}"), "2".into())),
            expected.join("\n")
        );
    }
}
