//! Where an instance's time goes.

use std::time::Duration;

use anyhow::Result;
use popdist::Communicator;

use poprun_run::folder::metrics::InstanceSeconds;

/// The time spent in steps since the last [`Self::gather`].
#[derive(Default)]
pub struct Timing {
    pub data: Duration,
    /// The time in the session, including its exchanges with other instances.
    pub session: Duration,
    pub link: Duration,
}

impl Timing {
    /// Collects every instance's times, and starts again from zero.
    pub fn gather(&mut self, communicator: &Communicator) -> Result<Vec<InstanceSeconds>> {
        let Self {
            data,
            session,
            link,
        } = std::mem::take(self);
        let own = InstanceSeconds {
            host: host_name(),
            data: data.as_secs_f64(),
            compute: session.saturating_sub(link).as_secs_f64(),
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

pub fn host_name() -> String {
    nix::unistd::gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}
