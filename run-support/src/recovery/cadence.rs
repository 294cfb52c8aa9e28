//! When a checkpoint is due, and when the instances vote on it.

use std::time::Duration;

/// No run needs checkpoints closer together than this.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// Training goes on for this many times a checkpoint's cost, so that checkpoints take 1%.
const INTERVAL_PER_COST: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cadence {
    Never,
    EverySteps(u64),
    /// The interval follows from how long the last checkpoint took to write.
    ByCost,
}

impl Cadence {
    /// Whether `step` has a checkpoint whatever the clocks say.
    pub fn is_fixed_at(self, step: u64) -> bool {
        matches!(self, Cadence::EverySteps(steps) if step.is_multiple_of(steps))
    }

    /// `cost` is that of the last checkpoint, or `None` while it is still being written.
    pub fn is_due(self, step: u64, since_last: Duration, cost: Option<Duration>) -> bool {
        match self {
            Cadence::Never | Cadence::EverySteps(_) => self.is_fixed_at(step),
            Cadence::ByCost => cost
                .is_some_and(|cost| since_last >= SHORTEST_INTERVAL.max(cost * INTERVAL_PER_COST)),
        }
    }
}

/// Spaces the votes, each of which is a collective, so that short steps do not each pay for one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Votes {
    skipped: u32,
    to_skip: u32,
}

impl Votes {
    /// A vote that comes longer than this after the last one is late.
    pub const SPACING: Duration = Duration::from_millis(20);
    const SKIPPED_MAX: u32 = 15;

    pub fn is_due_after_this_step(&mut self) -> bool {
        self.skipped += 1;
        self.skipped > self.to_skip
    }

    /// Every instance must give the same `late`, so that they go on voting after the same steps.
    pub fn held(&mut self, late: bool) {
        self.skipped = 0;
        self.to_skip = if late {
            self.to_skip / 2
        } else {
            Self::SKIPPED_MAX.min(self.to_skip + 1)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_steps_each_get_a_vote_and_short_ones_share_one() {
        let votes_in_1000_steps = |late| {
            let mut votes = Votes::default();
            (0..1000)
                .filter(|_| {
                    votes
                        .is_due_after_this_step()
                        .then(|| votes.held(late))
                        .is_some()
                })
                .count()
        };
        assert_eq!(votes_in_1000_steps(true), 1000);
        assert_eq!(votes_in_1000_steps(false), 70);
    }

    #[test]
    fn checkpoints_wait_for_a_hundred_times_their_cost() {
        let due = |since_ms, cost_ms: Option<u64>| {
            let since_last = Duration::from_millis(since_ms);
            Cadence::ByCost.is_due(7, since_last, cost_ms.map(Duration::from_millis))
        };
        assert!(!due(999, Some(0)));
        assert!(due(1_000, Some(0)));
        assert!(!due(4_999, Some(50)));
        assert!(due(5_000, Some(50)));
        assert!(!due(3_600_000, None));
    }
}
