//! A thread pool that hands out borrowed work without allocating.

use crate::error::{Error, Result};
use memmap2::MmapMut;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long an idle worker polls before it sleeps. It is long enough to outlast a slower thread,
/// because on a virtual machine waking a thread takes as long as a small kernel.
const SPIN: Duration = Duration::from_millis(1);

/// The floats of scratch memory that each thread has. Only the pages that it uses take memory.
pub const SCRATCH_LEN: usize = 1 << 20;

/// A thread's own working memory, aligned to a cache line.
pub type Scratch = [f32];

fn map_scratch() -> Result<MmapMut> {
    MmapMut::map_anon(SCRATCH_LEN * size_of::<f32>())
        .map_err(|error| Error::OutOfMemory(format!("cannot allocate a thread's memory: {error}")))
}

/// It is told the number of its thread, where the caller is 0.
type Job<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

/// How many items of one thread's share have been taken. It has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Taken(AtomicUsize);

#[derive(Default)]
struct Shared {
    /// The job on offer, or null.
    job: AtomicPtr<Job<'static>>,
    /// Counts the jobs, so that a worker notices a new one. It is also raised to stop the workers.
    round: AtomicUsize,
    /// Workers that may be holding `job`.
    busy: AtomicUsize,
    stopping: AtomicBool,
    panicked: AtomicBool,
}

/// The calling thread and `threads - 1` workers.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The caller's scratch. Its lock also admits one job at a time.
    scratch: Mutex<MmapMut>,
    taken: Box<[Taken]>,
}

/// Locks a mutex whose data stays usable after a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pool {
    pub fn new(threads: usize) -> Result<Self> {
        let mut pool = Self {
            shared: Arc::default(),
            workers: Vec::new(),
            scratch: Mutex::new(map_scratch()?),
            taken: Box::default(),
        };
        for number in 1..threads {
            let (shared, mut scratch) = (Arc::clone(&pool.shared), map_scratch()?);
            let worker = thread::Builder::new()
                .name("kernels".into())
                .spawn(move || serve(&shared, number, bytemuck::cast_slice_mut(&mut scratch)))
                .map_err(|error| {
                    Error::OutOfMemory(format!("cannot start {threads} threads: {error}"))
                })?;
            pool.workers.push(worker);
        }
        pool.taken = (0..pool.threads()).map(|_| Taken::default()).collect();
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work` on every item, on whichever thread is free. `work` must not use this pool.
    pub fn for_each<I>(&self, items: I, work: impl Fn(I::Item, &mut Scratch) + Sync)
    where
        I: Iterator + Send,
    {
        let alone = self.workers.is_empty() || items.size_hint().1.is_some_and(|most| most <= 1);
        let items = Mutex::new(items);
        let next = || lock(&items).next();
        self.run(alone, &|_, scratch| {
            while let Some(item) = next() {
                work(item, scratch);
            }
        });
    }

    /// Calls `work` on every item of every thread's `share`, which must give the same items each
    /// time. A thread does its own share, and then helps with the others. So it tends to get the
    /// same rows from one layer to the next, and finds them in its own cache.
    pub(crate) fn for_each_share<I: Iterator>(
        &self,
        share: impl Fn(usize) -> I + Sync,
        work: impl Fn(I::Item, &mut Scratch) + Sync,
    ) {
        self.run(self.workers.is_empty(), &|thread, scratch| {
            for owner in (thread..self.threads()).chain(0..thread) {
                let (mut items, mut passed) = (share(owner), 0);
                loop {
                    let index = self.taken[owner].0.fetch_add(1, SeqCst);
                    let Some(item) = items.nth(index - passed) else {
                        break;
                    };
                    passed = index + 1;
                    work(item, scratch);
                }
            }
        });
    }

    /// [`for_each_share`](Self::for_each_share) over `0..count`. A single item wakes no worker.
    pub(crate) fn for_each_index(&self, count: usize, work: impl Fn(usize, &mut Scratch) + Sync) {
        match count {
            0 | 1 => self.for_each(0..count, work),
            _ => self.for_each_share(|thread| self.share_of(count, thread), work),
        }
    }

    /// The part of `0..count` that falls to `thread`.
    pub(crate) fn share_of(&self, count: usize, thread: usize) -> Range<usize> {
        let edge = |thread: usize| (count * thread).div_ceil(self.threads());
        edge(thread)..edge(thread + 1)
    }

    /// Runs `here` on this thread, and `beside` on a worker meanwhile. The pool must have a worker.
    pub fn join(&self, here: impl FnOnce() + Send, beside: impl FnOnce() + Send) {
        fn call(work: &Mutex<Option<impl FnOnce()>>) {
            let work = lock(work).take();
            work.into_iter().for_each(|work| work());
        }
        assert!(!self.workers.is_empty(), "a worker must run the other half");
        let (here, beside) = (Mutex::new(Some(here)), Mutex::new(Some(beside)));
        self.run(false, &|thread, _| match thread {
            0 => call(&here),
            _ => call(&beside),
        });
        // No worker has come if `here` was quick.
        call(&beside);
    }

    /// Runs `job` here, and on each worker that arrives before it returns.
    fn run(&self, alone: bool, job: Job) {
        let mut mapping = lock(&self.scratch);
        let scratch = bytemuck::cast_slice_mut(&mut mapping);
        for taken in &self.taken {
            taken.0.store(0, Relaxed);
        }
        if alone {
            return job(0, scratch);
        }
        let shared = &*self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), SeqCst);
        self.wake();
        let outcome = catch_unwind(AssertUnwindSafe(|| job(0, scratch)));
        shared.job.store(std::ptr::null_mut(), SeqCst);
        while shared.busy.load(SeqCst) > 0 {
            wait_briefly(|| shared.busy.load(SeqCst) == 0);
        }
        let failed = shared.panicked.swap(false, SeqCst) || outcome.is_err();
        assert!(!failed, "a kernel panicked");
    }

    fn wake(&self) {
        self.shared.round.fetch_add(1, SeqCst);
        self.workers
            .iter()
            .for_each(|worker| worker.thread().unpark());
    }
}

/// Spins for a microsecond or two, and then gives way in case threads outnumber cores.
fn wait_briefly(is_over: impl Fn() -> bool) {
    for _ in 0..64 {
        if is_over() {
            return;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
}

fn serve(shared: &Shared, number: usize, scratch: &mut Scratch) {
    let mut served = 0;
    loop {
        let idle_since = Instant::now();
        while shared.round.load(SeqCst) == served {
            if idle_since.elapsed() < SPIN {
                wait_briefly(|| shared.round.load(SeqCst) != served)
            } else {
                thread::park()
            }
        }
        served = shared.round.load(SeqCst);
        if shared.stopping.load(SeqCst) {
            return;
        }
        shared.busy.fetch_add(1, SeqCst);
        // SAFETY: `run` clears the pointer and then waits for `busy` to reach zero, so a job that
        // is seen after `busy` was raised lives until it is lowered.
        if let Some(job) = unsafe { shared.job.load(SeqCst).as_ref() }
            && catch_unwind(AssertUnwindSafe(|| job(number, scratch))).is_err()
        {
            shared.panicked.store(true, SeqCst);
        }
        shared.busy.fetch_sub(1, SeqCst);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.wake();
        for worker in self.workers.drain(..) {
            // A worker catches its jobs' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

/// An output buffer, shared by threads that write different elements of it.
#[derive(Clone, Copy)]
pub(crate) struct Target(pub(crate) *mut f32);

// SAFETY: whoever writes through it keeps to elements of its own.
unsafe impl Send for Target {}
// SAFETY: as above.
unsafe impl Sync for Target {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_of_every_share_is_done_once() {
        for threads in [1, 2, 5] {
            let pool = Pool::new(threads).unwrap();
            for count in 0..200 {
                let done = Mutex::new(Vec::new());
                pool.for_each_share(
                    |thread| pool.share_of(count, thread),
                    |item, _| lock(&done).push(item),
                );
                let mut done = done.into_inner().unwrap();
                done.sort_unstable();
                assert_eq!(done, Vec::from_iter(0..count));
            }
        }
    }
}
