//! What the control thread has learnt, for the threads that make calls.

use std::{
    os::fd::OwnedFd,
    sync::{
        Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use rustix::event::{EventfdFlags, eventfd};

use crate::{Error, Failure, Result, mutex::lock};

/// The longest sleep of a waiting thread. Timeouts count these, and not the wall clock, so a job
/// that was stopped and continued does not time out.
pub const TICK: Duration = Duration::from_millis(100);

pub struct JobState {
    /// The first failure. It is final.
    pub failure: Option<Failure>,
    /// Whether `failure` came from the coordinator.
    pub is_failure_announced: bool,
    pub has_coordinator: bool,
    /// Instances that vanished without a goodbye.
    pub lost: Vec<usize>,
    pub pings: u64,
    pub pongs: u64,
}

pub struct Status {
    state: Mutex<JobState>,
    changed: Condvar,
    has_failed: AtomicBool,
    /// Becomes readable when the job fails, which wakes the threads that sleep in `poll`.
    alarm: OwnedFd,
    interrupt: Option<fn() -> bool>,
}

impl Status {
    pub fn new(interrupt: Option<fn() -> bool>) -> Result<Self> {
        let state = JobState {
            failure: None,
            is_failure_announced: false,
            has_coordinator: true,
            lost: Vec::new(),
            pings: 0,
            pongs: 0,
        };
        let alarm = eventfd(0, EventfdFlags::CLOEXEC);
        Ok(Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
            has_failed: AtomicBool::new(false),
            alarm: alarm.map_err(|cause| Error::io("make an eventfd", cause))?,
            interrupt,
        })
    }

    pub fn alarm(&self) -> &OwnedFd {
        &self.alarm
    }

    pub fn check(&self) -> Result<()> {
        if !self.has_failed.load(Ordering::Acquire) {
            return Ok(());
        }
        let failure = lock(&self.state).failure.clone();
        failure.map_or(Ok(()), |failure| Err(Error::Failed(failure)))
    }

    pub fn poll_interrupt(&self) -> Result<()> {
        match self.interrupt {
            Some(is_interrupted) if is_interrupted() => Err(Error::Interrupted),
            _ => Ok(()),
        }
    }

    /// Changes the state, and wakes every thread in [`Self::wait_for`] so that it checks its
    /// condition again.
    pub fn update<T>(&self, change: impl FnOnce(&mut JobState) -> T) -> T {
        let result = change(&mut lock(&self.state));
        self.changed.notify_all();
        result
    }

    /// Records a failure that this instance found, and returns the first.
    pub fn fail(&self, failure: Failure) -> Failure {
        self.record(failure, false)
    }

    /// Records the failure that the coordinator announced.
    pub fn abort(&self, failure: Failure) {
        self.record(failure, true);
    }

    fn record(&self, failure: Failure, is_announced: bool) -> Failure {
        self.update(|state| {
            state.is_failure_announced |= is_announced;
            self.has_failed.store(true, Ordering::Release);
            rustix::io::write(&self.alarm, &1u64.to_ne_bytes()).ok();
            state.failure.get_or_insert(failure).clone()
        })
    }

    /// Returns whether `is_met` came true in time.
    pub fn wait_for(&self, timeout: Duration, is_met: impl Fn(&JobState) -> bool) -> bool {
        (0..timeout.as_millis().div_ceil(TICK.as_millis())).any(|_| {
            let unmet = |state: &mut JobState| !is_met(state);
            let outcome = self
                .changed
                .wait_timeout_while(lock(&self.state), TICK, unmet);
            !outcome
                .unwrap_or_else(PoisonError::into_inner)
                .1
                .timed_out()
        })
    }
}
