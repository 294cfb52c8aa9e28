//! The launcher's part in an MPI job: it joins the hosts' data, and ends a job that would hang.

use popdist::coordinator::Policy;

use super::Attempt;
use crate::layout::listed;
use crate::mpi::{Reply, Request};
use crate::protocol::ToAgent;
use crate::silence::NOTICE_AFTER;
use crate::supervisor::blame::{Cause, MpiFault};

impl Attempt<'_> {
    pub(super) fn on_mpi(&mut self, host: usize, request: Request) {
        let layout = &self.job.layout;
        let replies = match request {
            Request::Initialized(instance) => return self.on_mpi_init(instance),
            Request::Finalized(instance) => return self.mpi.finalize(instance),
            Request::Aborted { instance, code } => {
                return self
                    .blame
                    .failed(Cause::Mpi(instance, MpiFault::Aborted(code)));
            }
            Request::Unserved { instance, what } => {
                return self
                    .blame
                    .failed(Cause::Mpi(instance, MpiFault::Unserved(what)));
            }
            Request::Fence(group, data) => self.mpi.fence(layout, host, group, data),
            Request::Fetch(instance) if instance < layout.instances() => {
                let asker = host;
                vec![(layout.host_of(instance), Reply::Fetch { asker, instance })]
            }
            Request::Fetch(instance) => {
                let data = None;
                vec![(host, Reply::Fetched { instance, data })]
            }
            Request::Fetched {
                asker,
                instance,
                data,
            } => vec![(asker, Reply::Fetched { instance, data })],
        };
        for (host, reply) in replies {
            self.job.agents.tell(host, ToAgent::Mpi(reply));
        }
    }

    fn on_mpi_init(&mut self, instance: u32) {
        self.mpi.initialize(instance);
        self.changes.uses_mpi = true;
        // No newcomer can join MPI's world, so from here on a loss restarts the whole job.
        if let Some(coordinator) = &self.coordinator {
            coordinator.allow(Policy {
                restarts: self.job.restart_count,
                ..Policy::default()
            });
        }
        self.blame_deserter();
    }

    pub(super) fn blame_deserter(&mut self) {
        let deserter = self
            .mpi
            .deserter()
            .filter(|_| self.stopping_signal().is_none());
        if let Some((instance, call)) = deserter {
            self.blame
                .failed(Cause::Mpi(instance, MpiFault::Deserted(call)));
        }
    }

    /// Counts one tick of the wait in `MPI_Init`.
    pub(super) fn age_mpi_init(&mut self) {
        let (absent, options) = (self.mpi.absent(), &self.job.config.options);
        let Some(&first) = absent.first() else {
            return self.mpi_wait.reset();
        };
        let was_young = !self.mpi_wait.has_lasted(NOTICE_AFTER);
        let is_late = (self.mpi_wait).tick_towards(options.timeout(), options.collective_timeout());
        if is_late {
            self.record_stacks(first);
            self.blame.failed(Cause::Mpi(first, MpiFault::Late));
        } else if was_young && self.mpi_wait.has_lasted(NOTICE_AFTER) {
            self.job.announce(&format!(
                "poprun-rs: still waiting after {} s for {} to call MPI_Init",
                NOTICE_AFTER.as_secs(),
                listed(&absent)
            ));
        }
    }
}
