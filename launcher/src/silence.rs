//! Timeouts counted in ticks. A process that was suspended gets one tick when it wakes, however
//! long it slept, so Ctrl-Z never causes a timeout.

use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior};

/// After this long, the user is told who is being waited for.
pub(crate) const NOTICE_AFTER: Duration = Duration::from_secs(30);

fn period(timeout: Duration) -> Duration {
    (timeout / 10).min(Duration::from_millis(250))
}

/// Ticks often enough to send heartbeats and to notice a silence of `timeout`.
pub(crate) fn ticker(timeout: Duration) -> Interval {
    let mut ticker = tokio::time::interval_at(Instant::now() + period(timeout), period(timeout));
    ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticker
}

#[derive(Debug, Default)]
pub(crate) struct Silence(Duration);

impl Silence {
    pub fn reset(&mut self) {
        self.0 = Duration::ZERO;
    }

    pub fn has_lasted(&self, limit: Duration) -> bool {
        self.0 >= limit
    }

    /// Counts one tick of `ticker(timeout)`, and says whether the silence has lasted too long.
    pub fn tick(&mut self, timeout: Duration) -> bool {
        self.tick_towards(timeout, timeout)
    }

    /// The same for a silence that may last until `limit`.
    pub fn tick_towards(&mut self, timeout: Duration, limit: Duration) -> bool {
        self.0 += period(timeout);
        self.has_lasted(limit)
    }
}

/// Waits until `deadline`, or for ever.
pub(crate) async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
