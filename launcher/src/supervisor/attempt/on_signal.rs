//! What a signal to the launcher does to the job.

use std::time::Duration;

use tokio::time::Instant;

use super::{Attempt, Phase};
use crate::protocol::ToAgent;
use crate::supervisor::Supervisor;
use crate::sys::signals;

/// After a second Ctrl-C, a host that takes longer than this is left to its agent.
const KILL_WAIT: Duration = Duration::from_secs(1);
/// Time for the connections to carry a pause before this process stops.
const PAUSE_WAIT: Duration = Duration::from_millis(20);

impl Attempt<'_> {
    pub(super) async fn on_own_signal(&mut self, signal: i32) {
        match signal {
            libc::SIGTSTP => self.suspend().await,
            libc::SIGWINCH => {
                let Supervisor { config, agents, .. } = &*self.job;
                let is_ours = |&host: &usize| config.shares_terminal_with(host);
                for host in agents.busy_hosts().filter(is_ours) {
                    agents.tell(host, ToAgent::Resize(config.terminals()));
                }
            }
            libc::SIGINT if std::mem::replace(&mut self.has_had_ctrl_c, true) => {
                self.on_signal(libc::SIGKILL)
            }
            _ => self.on_signal(signal),
        }
    }

    /// `signal` came to this launcher, or to that of another node.
    pub(super) fn on_signal(&mut self, signal: i32) {
        match signal {
            libc::SIGUSR1 | libc::SIGUSR2 => self.job.agents.tell_all(|| ToAgent::Signal(signal)),
            libc::SIGKILL if self.phase != Phase::Connecting => {
                self.stop(signal, Duration::ZERO);
                self.phase = Phase::Killing(Instant::now() + KILL_WAIT);
            }
            // Slurm signals the launcher of every node, and once is enough.
            _ if signals::ends_a_job(signal) && self.job.interrupted_by != Some(signal) => {
                self.job.interrupted_by.get_or_insert(signal);
                self.stop(
                    signal,
                    self.job.config.options.save_grace_period(self.uses_popdist),
                );
            }
            _ => {}
        }
    }

    /// Stops the whole job, and returns when the shell continues this process.
    async fn suspend(&mut self) {
        self.job.agents.tell_all(|| ToAgent::Pause);
        tokio::time::sleep(PAUSE_WAIT).await;
        signals::send(nix::unistd::Pid::this(), libc::SIGSTOP);
        self.job.agents.tell_all(|| ToAgent::Resume);
    }
}
