//! Offering the core to other threads while waiting, and two cases in which that goes wrong.
//!
//! A thread that yields to a busy neighbour loses a whole time slice, where one that slept would
//! be woken at once. And the kernel is slow to part two threads that yield to each other, even if
//! another core has less to do.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::Topology;

/// A yield that took this long went to a thread that computes.
const TIME_SLICE: Duration = Duration::from_millis(1);
const BAN_MIN: Duration = Duration::from_micros(250);
const BAN_MAX: Duration = Duration::from_millis(64);
const PLACE_EVERY: Duration = Duration::from_millis(5);

thread_local! {
    /// When the last ban on yielding ends, and its length.
    static BAN: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
    static PLACED: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Yields, or returns false if this thread had better sleep.
pub fn offer_core(now: Instant, topology: &Topology) -> bool {
    if BAN.get().is_some_and(|(end, _)| now < end) {
        return false;
    }
    if PLACED.get().is_none_or(|placed| now - placed > PLACE_EVERY) {
        PLACED.set(Some(now));
        move_to_preferred_core(topology);
        return true;
    }
    std::thread::yield_now();
    let after = Instant::now();
    if after - now > TIME_SLICE {
        let length = ban_length(BAN.get().map(|(end, length)| (now - end, length)));
        BAN.set(Some((after + length, length)));
    }
    true
}

/// How long to stop yielding after a slow yield. `last` holds the time since the previous ban
/// ended, and that ban's length. A single slow yield brings a short ban, and the ban grows only if
/// they keep coming.
fn ban_length(last: Option<(Duration, Duration)>) -> Duration {
    match last {
        Some((ago, length)) if ago < TIME_SLICE => (4 * length).min(BAN_MAX),
        _ => BAN_MIN,
    }
}

/// Moves this thread to the core that its instance prefers, without pinning it there.
fn move_to_preferred_core(topology: &Topology) -> Option<()> {
    let allowed = sched_getaffinity(None).ok()?;
    let (index, instances) = (
        topology.local_instance_index(),
        topology.num_local_instances(),
    );
    let place = preferred_core(index, instances, allowed.count() as usize)?;
    let cpu = (0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu))
        .nth(place)?;
    if cpu != sched_getcpu() {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only).ok()?;
        sched_setaffinity(None, &allowed).ok()?;
    }
    Some(())
}

/// The core that an instance prefers, if the instances fill all cores evenly. Otherwise placing
/// them is left to the kernel.
fn preferred_core(index: usize, instances: usize, cores: usize) -> Option<usize> {
    instances
        .is_multiple_of(cores)
        .then(|| index * cores / instances)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_prefer_one_core_only_on_a_full_host() {
        assert_eq!(
            [0, 1, 2, 3].map(|i| preferred_core(i, 4, 2)),
            [0, 0, 1, 1].map(Some)
        );
        assert_eq!(
            (preferred_core(1, 2, 8), preferred_core(1, 3, 2)),
            (None, None)
        );
    }

    #[test]
    fn moving_to_a_core_pins_nothing() {
        let before = sched_getaffinity(None).unwrap();
        let cores = before.count() as usize;
        for index in [0, cores - 1] {
            move_to_preferred_core(&Topology::new(cores, cores, index).unwrap()).unwrap();
            assert_eq!(sched_getaffinity(None).unwrap(), before);
        }
    }

    #[test]
    fn only_repeated_slow_yields_bring_a_long_ban() {
        let again = |length| ban_length(Some((Duration::ZERO, length)));
        assert_eq!(
            (0..9).fold(ban_length(None), |length, _| again(length)),
            BAN_MAX
        );
        assert_eq!(ban_length(Some((Duration::from_secs(1), BAN_MAX))), BAN_MIN);
    }
}
