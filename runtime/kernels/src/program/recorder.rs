//! Notes when each piece of work ran.

use crate::cpu::threads::lock;
use std::sync::Mutex;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Node {
        index: usize,
        is_backward: bool,
    },
    /// A call to the other instances, with its name.
    Exchange(&'static str),
    Update,
}

/// Collects spans while tracing is on, from any thread.
#[derive(Default)]
pub struct Recorder(Option<Mutex<Vec<(Work, Instant, Instant)>>>);

impl Recorder {
    pub fn started() -> Self {
        Self(Some(Mutex::default()))
    }

    /// Notes that `work` ran from `start` until now.
    pub fn record(&self, work: Work, start: Instant) {
        let Some(events) = &self.0 else { return };
        let (end, mut events) = (Instant::now(), lock(events));
        match events.last_mut() {
            // The kernels of one op make one span.
            Some(last) if last.0 == work && start - last.2 < Duration::from_micros(5) => {
                last.2 = end
            }
            _ => events.push((work, start, end)),
        }
    }

    /// Each piece of work with its start and end, in the order that they ended.
    pub fn take_events(&self) -> Vec<(Work, Instant, Instant)> {
        let events = self
            .0
            .as_ref()
            .map(|events| std::mem::take(&mut *lock(events)));
        events.unwrap_or_default()
    }
}
