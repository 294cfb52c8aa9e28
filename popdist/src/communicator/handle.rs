//! Calls that run in the background.

use std::{
    collections::VecDeque,
    panic::{self, AssertUnwindSafe},
    pin::Pin,
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll, Waker},
    thread,
    time::Duration,
};

use crate::{
    Error, Result,
    mutex::lock,
    session::{Status, TICK},
};

/// How long a lane's thread stays for more work.
const LINGER: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

/// The work that was started on one lane. It runs in order, on a thread that exists on demand.
#[derive(Default)]
pub(super) struct Queue {
    backlog: Mutex<Backlog>,
    changed: Condvar,
    /// The number of jobs that are queued or running. Blocking calls read it without taking the
    /// lock.
    unfinished: AtomicUsize,
}

#[derive(Default)]
struct Backlog {
    jobs: VecDeque<Job>,
    has_thread: bool,
}

impl Queue {
    pub fn start<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        let mut backlog = lock(&self.backlog);
        if !backlog.has_thread {
            let queue = self.clone();
            let thread = thread::Builder::new().name("popdist-calls".into());
            if let Err(cause) = thread.spawn(move || queue.serve()) {
                return Handle::failed(Error::io("start a thread", cause));
            }
            backlog.has_thread = true;
        }
        let handle = Handle::new(None);
        let (slot, queue) = (handle.0.clone(), self.clone());
        backlog.jobs.push_back(Box::new(move || {
            let outcome = panic::catch_unwind(AssertUnwindSafe(work));
            queue.finish_one();
            slot.complete(outcome);
        }));
        self.unfinished.fetch_add(1, Ordering::Relaxed);
        self.changed.notify_all();
        handle
    }

    pub fn wait_until_idle(&self, status: &Status) -> Result<()> {
        let is_busy = || self.unfinished.load(Ordering::Acquire) > 0;
        while is_busy() {
            drop(
                self.changed
                    .wait_timeout_while(lock(&self.backlog), TICK, |_| is_busy()),
            );
            status.poll_interrupt()?;
        }
        Ok(())
    }

    fn finish_one(&self) {
        let _backlog = lock(&self.backlog);
        self.unfinished.fetch_sub(1, Ordering::Release);
        self.changed.notify_all();
    }

    fn serve(&self) {
        while let Some(job) = self.next_job() {
            job();
        }
    }

    fn next_job(&self) -> Option<Job> {
        let is_empty = |backlog: &mut Backlog| backlog.jobs.is_empty();
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.backlog), LINGER, is_empty);
        let (mut backlog, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let job = backlog.jobs.pop_front();
        backlog.has_thread = job.is_some();
        job
    }
}

/// Work that runs in the background. [`wait`](Self::wait) for it, or `.await` it on any executor.
///
/// Dropping the handle does not cancel the work, since the other instances depend on it.
#[must_use = "the result, and any error, is in the handle"]
pub struct Handle<T>(Arc<OutcomeSlot<T>>);

type Outcome<T> = thread::Result<Result<T>>;

struct OutcomeSlot<T> {
    slot: Mutex<(Option<Outcome<T>>, Option<Waker>)>,
    filled: Condvar,
}

impl<T> OutcomeSlot<T> {
    fn complete(&self, outcome: Outcome<T>) {
        let (_, waker) = std::mem::replace(&mut *lock(&self.slot), (Some(outcome), None));
        self.filled.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Handle<T> {
    fn new(outcome: Option<Outcome<T>>) -> Self {
        Self(Arc::new(OutcomeSlot {
            slot: Mutex::new((outcome, None)),
            filled: Condvar::new(),
        }))
    }

    pub(super) fn failed(error: Error) -> Self {
        Self::new(Some(Ok(Err(error))))
    }

    /// Blocks until the work has finished. If it panicked, so does this.
    pub fn wait(self) -> Result<T> {
        let waited = self
            .0
            .filled
            .wait_while(lock(&self.0.slot), |slot| slot.0.is_none());
        let outcome = waited.unwrap_or_else(PoisonError::into_inner).0.take();
        unwind(outcome.expect("the wait ended"))
    }
}

impl<T> Future for Handle<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let mut slot = lock(&self.0.slot);
        slot.1 = Some(context.waker().clone());
        slot.0
            .take()
            .map_or(Poll::Pending, |outcome| Poll::Ready(unwind(outcome)))
    }
}

fn unwind<T>(outcome: Outcome<T>) -> Result<T> {
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
}
