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
    /// Why this generation has ended, if the job goes on.
    pub regrouping: Option<String>,
    pub is_awaited_by_newcomer: bool,
    /// How often all members have finished healing.
    pub finishes: u64,
    pub has_coordinator: bool,
    /// Instances that vanished without a goodbye.
    pub lost: Vec<usize>,
    pub pings: u64,
    pub pongs: u64,
}

impl JobState {
    /// What every call fails with from now on, if the generation has ended.
    pub fn error(&self) -> Option<Error> {
        let failed = self.failure.clone().map(Error::Failed);
        failed.or_else(|| self.regrouping.clone().map(Error::Regrouping))
    }

    pub fn has_ended(&self) -> bool {
        self.failure.is_some() || self.regrouping.is_some()
    }
}

/// The state of one generation.
pub struct Status {
    state: Mutex<JobState>,
    changed: Condvar,
    has_ended: AtomicBool,
    /// Becomes readable when the generation ends, which wakes the threads that sleep in `poll`.
    alarm: OwnedFd,
    interrupt: Option<fn() -> bool>,
}

impl Status {
    pub fn new(interrupt: Option<fn() -> bool>) -> Result<Self> {
        let state = JobState {
            failure: None,
            is_failure_announced: false,
            regrouping: None,
            is_awaited_by_newcomer: false,
            finishes: 0,
            has_coordinator: true,
            lost: Vec::new(),
            pings: 0,
            pongs: 0,
        };
        let alarm = eventfd(0, EventfdFlags::CLOEXEC);
        Ok(Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
            has_ended: AtomicBool::new(false),
            alarm: alarm.map_err(|cause| Error::io("make an eventfd", cause))?,
            interrupt,
        })
    }

    pub fn alarm(&self) -> &OwnedFd {
        &self.alarm
    }

    pub fn check(&self) -> Result<()> {
        if !self.has_ended.load(Ordering::Acquire) {
            return Ok(());
        }
        lock(&self.state).error().map_or(Ok(()), Err)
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
            self.raise_alarm();
            state.failure.get_or_insert(failure).clone()
        })
    }

    /// Records that the job goes on in another generation.
    pub fn regroup(&self, reason: String) {
        self.update(|state| {
            self.raise_alarm();
            state.regrouping.get_or_insert(reason);
        });
    }

    fn raise_alarm(&self) {
        self.has_ended.store(true, Ordering::Release);
        rustix::io::write(&self.alarm, &1u64.to_ne_bytes()).ok();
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
