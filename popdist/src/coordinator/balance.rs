//! Divides the replicas among the members: evenly, or by their measured speeds. No I/O happens here.
//!
//! Times are added up over a *window*. Replicas move only if two windows in a row say that it pays,
//! and each move makes the windows longer, so neither noise nor a load that comes and goes can keep
//! them moving.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    time::Duration,
};

const WINDOW_MIN: Duration = Duration::from_secs(1);
const WINDOW_MAX: Duration = Duration::from_secs(128);
/// The windows are halved again each time that nothing has moved for this long.
const CALM: Duration = Duration::from_secs(600);
/// A move must make the slowest member this many times as fast.
const GAIN_MIN: f64 = 1.1;

/// A number for each seat.
type BySeat<T> = BTreeMap<usize, T>;

pub struct Balance {
    pub replicas: usize,
    shares: BySeat<usize>,
    /// The time of one replica in one step, as far as it is trusted.
    costs: BySeat<Duration>,
    /// The costs of the last window, if they called for a move.
    suspected: Option<BySeat<Duration>>,
    /// The time and the steps of this window.
    work: BySeat<(Duration, u32)>,
    age: Duration,
    window: Duration,
    calm: Duration,
}

impl Balance {
    pub fn new(replicas: usize) -> Self {
        Self {
            replicas,
            shares: BySeat::new(),
            costs: BySeat::new(),
            suspected: None,
            work: BySeat::new(),
            age: Duration::ZERO,
            window: WINDOW_MIN,
            calm: Duration::ZERO,
        }
    }

    /// The shares of a new generation of these seats.
    pub fn divide(&mut self, seats: &[usize]) -> Vec<usize> {
        let (fewest, longer) = (self.replicas / seats.len(), self.replicas % seats.len());
        let even = |index| fewest + usize::from(index < longer);
        if !self.shares.keys().eq(seats) || self.shares.values().sum::<usize>() != self.replicas {
            self.shares = seats.iter().copied().zip((0..).map(even)).collect();
        }
        self.costs.retain(|seat, _| self.shares.contains_key(seat));
        if !self.costs.is_empty()
            && let Some(better) = self.better_shares(&self.costs)
        {
            self.shares = better;
        }
        (self.work, self.age, self.suspected) = Default::default();
        self.shares.values().copied().collect()
    }

    pub fn record(&mut self, seat: usize, time: Duration, steps: u32) {
        let (total, count) = self.work.entry(seat).or_default();
        (*total, *count) = (total.saturating_add(time), count.saturating_add(steps));
    }

    /// Returns whether the replicas should be divided anew.
    pub fn tick(&mut self, elapsed: Duration) -> bool {
        (self.age, self.calm) = (self.age + elapsed, self.calm + elapsed);
        if self.calm >= CALM {
            (self.window, self.calm) = (WINDOW_MIN.max(self.window / 2), Duration::ZERO);
        }
        let Some(costs) = self.close_window() else {
            return false;
        };
        let Some(better) = self.better_shares(&costs) else {
            (self.costs, self.suspected) = (costs, None);
            return false;
        };
        // What slows a member for one window alone, such as warming up, does not pass this.
        let earlier = self.suspected.replace(costs.clone());
        let pays = earlier.is_some_and(|earlier| self.gains(&better, &earlier));
        if pays {
            (self.costs, self.calm) = (costs, Duration::ZERO);
            self.window = WINDOW_MAX.min(2 * self.window);
        }
        pays
    }

    fn close_window(&mut self) -> Option<BySeat<Duration>> {
        let cost = |(&seat, &share): (&usize, &usize)| {
            let &(time, steps) = self.work.get(&seat)?;
            Some((seat, time.checked_div(steps)?.checked_div(share as u32)?))
        };
        let costs = (self.age >= self.window).then(|| self.shares.iter().map(cost).collect());
        let costs: BySeat<_> = costs.flatten()?;
        (self.work, self.age) = Default::default();
        Some(costs)
    }

    /// The best shares at these costs, if they beat the present ones clearly.
    fn better_shares(&self, costs: &BySeat<Duration>) -> Option<BySeat<usize>> {
        let time = times_at(costs);
        let mut best = BySeat::from_iter(self.shares.keys().map(|&seat| (seat, 1)));
        let mut bids = BinaryHeap::from_iter(best.keys().map(|&it| Reverse((time(it, 2), it))));
        for _ in best.len()..self.replicas {
            let Reverse((_, seat)) = bids.pop()?;
            let share = best.get_mut(&seat)?;
            *share += 1;
            bids.push(Reverse((time(seat, *share + 1), seat)));
        }
        self.gains(&best, costs).then_some(best)
    }

    fn gains(&self, shares: &BySeat<usize>, costs: &BySeat<Duration>) -> bool {
        let time = times_at(costs);
        let slowest = |shares: &BySeat<usize>| {
            let times = shares.iter().map(|(&seat, &share)| time(seat, share));
            times.max().unwrap_or_default().as_secs_f64()
        };
        slowest(shares) * GAIN_MIN < slowest(&self.shares)
    }
}

/// The time that a seat takes for a share. One with no cost is taken to be as fast as the fastest.
fn times_at(costs: &BySeat<Duration>) -> impl Fn(usize, usize) -> Duration {
    let fastest = costs.values().min().copied().unwrap_or_default();
    move |seat, share| {
        costs
            .get(&seat)
            .unwrap_or(&fastest)
            .saturating_mul(share as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    /// Runs two seats, whose replicas take `micros` at each second, and returns every move.
    fn moves(
        replicas: usize,
        seconds: u32,
        mut micros: impl FnMut(u32) -> [u64; 2],
    ) -> Vec<Vec<usize>> {
        let mut balance = Balance::new(replicas);
        let mut history = vec![balance.divide(&[0, 1])];
        for second in 0..seconds {
            for (seat, micros) in micros(second).into_iter().enumerate() {
                let share = history.last().unwrap()[seat] as u64;
                balance.record(seat, Duration::from_micros(10 * share * micros), 10);
            }
            if balance.tick(Duration::from_secs(1)) {
                history.push(balance.divide(&[0, 1]));
            }
        }
        history.split_off(1)
    }

    #[test]
    fn replicas_follow_the_speeds_and_come_back() {
        let slow_at_first = |second| [100, if second < 50 { 300 } else { 100 }];
        assert_eq!(moves(8, 100, slow_at_first), [[6, 2], [4, 4]]);
        assert_eq!(moves(8, 100, |_| [100_000, 100]), [[1, 7]]);
        assert!(moves(2, 100, |_| [100, 900]).is_empty());
    }

    #[test]
    fn noise_and_single_stalls_move_nothing() {
        let mut random = Random(1);
        let noisy = |second| {
            let stall = if second % 20 == 0 { 900 } else { 0 };
            [stall, 0].map(|extra| 93 + extra + random.below(15) as u64)
        };
        assert!(moves(64, 3600, noisy).is_empty());
    }

    #[test]
    fn a_load_that_swings_is_not_chased() {
        for period in [2, 3, 5, 10] {
            let swinging = |second: u32| [[100, 300], [300, 100]][(second / period % 2) as usize];
            let count = moves(8, 3600, swinging).len();
            assert!(
                count < 20,
                "{count} moves in an hour, at a period of {period} s"
            );
        }
    }

    #[test]
    fn a_newcomer_is_taken_to_be_fast_and_a_slow_member_stays_relieved() {
        let mut balance = Balance::new(7);
        balance.divide(&[0, 1]);
        balance.costs = [(0, Duration::from_millis(3)), (1, Duration::from_millis(1))].into();
        assert_eq!(balance.divide(&[0, 1, 5]), [1, 3, 3]);
        assert_eq!(balance.divide(&[1, 5]), [4, 3]);
    }
}
