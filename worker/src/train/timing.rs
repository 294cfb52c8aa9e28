//! Where an instance's time goes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use popdist::Communicator;
use poprun_runtime::{Link, LinkError, ReplicaSet};

use crate::JobLink;
use crate::run_folder::metrics::InstanceSeconds;

/// The time spent since the last [`Self::gather`].
#[derive(Default)]
pub struct Timing {
    pub data: Duration,
    /// In the session, its link included.
    pub session: Duration,
    link_nanoseconds: Arc<AtomicU64>,
}

impl Timing {
    pub fn link(&self, communicator: &Communicator) -> impl Link + use<> {
        TimedLink {
            link: JobLink::new(communicator),
            nanoseconds: self.link_nanoseconds.clone(),
        }
    }

    /// Forgets the link's time so far, which was not part of a step.
    pub fn skip_link<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.link_nanoseconds.load(Ordering::Relaxed);
        let result = work();
        self.link_nanoseconds.store(before, Ordering::Relaxed);
        result
    }

    /// Collects every instance's times, and starts again from zero.
    pub fn gather(&mut self, communicator: &Communicator) -> Result<Vec<InstanceSeconds>> {
        let link = Duration::from_nanos(self.link_nanoseconds.swap(0, Ordering::Relaxed));
        let own = InstanceSeconds {
            host: nix::unistd::gethostname()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            data: std::mem::take(&mut self.data).as_secs_f64(),
            compute: std::mem::take(&mut self.session)
                .saturating_sub(link)
                .as_secs_f64(),
            communication: link.as_secs_f64(),
            waiting: 0.0,
        };
        let mut all = communicator.all_gather_values(&own)?;
        // The slowest instance waits for nobody, so its time in the link is what the transfer takes.
        let transfer = all
            .iter()
            .map(|seconds| seconds.communication)
            .fold(f64::INFINITY, f64::min);
        for seconds in &mut all {
            (seconds.communication, seconds.waiting) = (transfer, seconds.communication - transfer);
        }
        Ok(all)
    }
}

struct TimedLink {
    link: JobLink,
    nanoseconds: Arc<AtomicU64>,
}

impl TimedLink {
    fn timed<T>(&mut self, call: impl FnOnce(&mut JobLink) -> T) -> T {
        let started = Instant::now();
        let result = call(&mut self.link);
        self.nanoseconds
            .fetch_add(started.elapsed().as_nanos() as u64, Ordering::Relaxed);
        result
    }
}

impl Link for TimedLink {
    fn total_replicas(&self) -> usize {
        self.link.total_replicas()
    }

    fn local_replicas(&self) -> Range<usize> {
        self.link.local_replicas()
    }

    fn reduce_scatter(
        &mut self,
        set: ReplicaSet,
        rows: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<(), LinkError> {
        self.timed(|link| link.reduce_scatter(set, rows, segments))
    }

    fn all_gather(
        &mut self,
        set: ReplicaSet,
        buffer: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<(), LinkError> {
        self.timed(|link| link.all_gather(set, buffer, segments))
    }
}
