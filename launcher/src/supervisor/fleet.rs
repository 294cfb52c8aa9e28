//! Which hosts the job has, as they come and go. No I/O happens here.

use std::time::Duration;

use tokio::time::Instant;

use crate::layout::Layout;
use crate::options::MAX_INSTANCES;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A host is named after this many tries in a row have failed to reach it.
const TRIES_UNTIL_NAMED: u32 = 4;
/// A host that fails this often, each time soon after it came back, is tried no more.
const FAILURES_MAX: u32 = 3;
/// A host that has stayed this long has its earlier failures forgiven.
const GOOD_STAY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Presence {
    In,
    /// It is being reached, or is a spare.
    Waiting,
    /// It has had this signal, and must be gone by this time.
    Leaving(i32, Instant),
    /// It is tried again at this time.
    Away(Instant),
    Gone,
}

struct Host {
    instances: u32,
    presence: Presence,
    since: Instant,
    failed_tries: u32,
    failures: u32,
}

/// What is new about a host that has failed.
#[derive(Debug, PartialEq)]
pub(super) enum Prospect {
    /// Nothing: one more try has failed, or all its instances were left out before.
    Unchanged,
    WillBeTried,
    KeepsFailing,
    GivenUp,
}

pub(super) struct Fleet(Vec<Host>);

impl Host {
    fn new(instances: u32, presence: Presence) -> Self {
        Self {
            instances,
            presence,
            since: Instant::now(),
            failed_tries: 0,
            failures: 0,
        }
    }
}

impl Fleet {
    pub fn new(per_host: &[u32]) -> Self {
        let host = |&count: &u32| match count {
            0 => Host::new(0, Presence::Gone),
            _ => Host::new(count, Presence::In),
        };
        Self(per_host.iter().map(host).collect())
    }

    pub fn presence(&self, host: usize) -> Presence {
        self.0[host].presence
    }

    pub fn set(&mut self, host: usize, presence: Presence) {
        self.0[host].presence = presence;
    }

    pub fn instances_of(&self, host: usize) -> u32 {
        self.0[host].instances
    }

    pub fn all(&self) -> std::ops::Range<usize> {
        0..self.0.len()
    }

    pub fn those(&self, presence: Presence) -> Vec<usize> {
        self.all()
            .filter(|&it| self.presence(it) == presence)
            .collect()
    }

    /// Adds a node, which takes the number and the places of one that has gone if they fit it.
    pub fn add(&mut self, instances: u32, layout: &Layout) -> usize {
        let fits = |&host: &usize| {
            self.presence(host) == Presence::Gone && [0, instances].contains(&layout.per_host[host])
        };
        let node = Host::new(instances, Presence::Waiting);
        match self.all().skip(1).find(fits) {
            Some(host) => {
                self.0[host] = node;
                host
            }
            None => {
                self.0.push(node);
                self.0.len() - 1
            }
        }
    }

    pub fn take_in(&mut self, host: usize, now: Instant) {
        let entry = &mut self.0[host];
        (entry.presence, entry.since, entry.failed_tries) = (Presence::In, now, 0);
    }

    pub fn leave_out_an_instance(&mut self, host: usize) {
        let entry = &mut self.0[host];
        if entry.presence == Presence::In {
            entry.instances -= 1;
            if entry.instances == 0 {
                entry.presence = Presence::Gone;
            }
        }
    }

    /// Notes the failure of a host that can be reached again, and plans the next try.
    pub fn send_away(&mut self, host: usize, now: Instant) -> Prospect {
        let entry = &mut self.0[host];
        let was_in = entry.presence == Presence::In;
        if was_in {
            let is_forgiven = now - entry.since >= GOOD_STAY;
            entry.failures = if is_forgiven { 1 } else { entry.failures + 1 };
        } else {
            entry.failed_tries += 1;
        }
        if entry.instances == 0 {
            entry.presence = Presence::Gone;
            return Prospect::Unchanged;
        } else if entry.failures >= FAILURES_MAX {
            entry.presence = Presence::Gone;
            return Prospect::GivenUp;
        }
        let doublings = entry.failed_tries + entry.failures.saturating_sub(1);
        let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(doublings));
        entry.presence = Presence::Away(now + pause.min(LONGEST_PAUSE));
        match entry.failed_tries {
            0 => Prospect::WillBeTried,
            TRIES_UNTIL_NAMED => Prospect::KeepsFailing,
            _ => Prospect::Unchanged,
        }
    }

    /// The layout of a start on the hosts that are in. With no `replicas`, each instance has one.
    pub fn layout(&self, replicas: Option<u32>) -> Layout {
        let count = |host: &Host| host.instances * u32::from(host.presence == Presence::In);
        let per_host = Layout::new(self.0.iter().map(count).collect(), MAX_INSTANCES).per_host;
        let replicas = replicas.unwrap_or(per_host.iter().sum());
        Layout::new(per_host, replicas)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_does_not_answer_is_tried_less_and_less_and_named_once() {
        let (mut fleet, now) = (Fleet::new(&[1, 1]), Instant::now());
        let (mut pauses, mut named) = (Vec::new(), 0);
        for _ in 0..40 {
            named += u32::from(fleet.send_away(1, now) == Prospect::KeepsFailing);
            let Presence::Away(then) = fleet.presence(1) else {
                panic!("it was given up");
            };
            pauses.push((then - now).as_millis());
        }
        pauses.dedup();
        assert_eq!(
            (pauses, named),
            (vec![500, 1000, 2000, 4000, 8000, 16_000, 30_000], 1)
        );
    }

    #[test]
    fn a_host_is_given_up_only_if_its_failures_come_close_together() {
        let third_failure = |stay: u64| {
            let (mut fleet, mut now) = (Fleet::new(&[1, 1]), Instant::now());
            let fail = |_| {
                fleet.take_in(1, now);
                now += Duration::from_secs(stay);
                fleet.send_away(1, now)
            };
            Vec::from_iter((0..3).map(fail)).pop().unwrap()
        };
        assert_eq!(
            [60, 3600].map(third_failure),
            [Prospect::GivenUp, Prospect::WillBeTried]
        );
    }

    #[test]
    fn a_node_takes_the_places_of_one_of_its_size() {
        let mut fleet = Fleet::new(&[2, 2, 4]);
        let layout = fleet.layout(None);
        fleet.set(1, Presence::Gone);
        fleet.set(2, Presence::Gone);
        assert_eq!([4, 4, 2].map(|count| fleet.add(count, &layout)), [2, 3, 1]);
    }
}
