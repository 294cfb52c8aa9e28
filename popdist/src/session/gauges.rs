//! What the program's threads and the control thread share through all generations, with no lock.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// The low bits of `work` count steps, and the others microseconds, so both change at once.
const STEP_BITS: u32 = 24;

#[derive(Default)]
pub struct Gauges {
    /// The step that the program has begun, or 0.
    pub step: AtomicU64,
    /// Whether the launcher is stopping the whole job.
    pub is_stopping: AtomicBool,
    work: AtomicU64,
}

impl Gauges {
    pub fn add_step_of(&self, time: Duration) {
        let micros = time.as_micros() as u64;
        self.work.fetch_add(micros << STEP_BITS | 1, Relaxed);
    }

    /// The time and the steps that were added since the last call, if any were.
    pub fn take_work(&self) -> Option<(Duration, u32)> {
        let work = self.work.swap(0, Relaxed);
        let steps = (work % (1 << STEP_BITS)) as u32;
        (steps > 0).then_some((Duration::from_micros(work >> STEP_BITS), steps))
    }
}
