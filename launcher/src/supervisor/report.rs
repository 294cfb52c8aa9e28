//! The one report that ends a failed job, and its exit status.

use popdist::{Failure, FailureKind};

use super::blame::{Blame, Cause, MpiFault};
use crate::config::Config;
use crate::layout::Layout;
use crate::protocol::Exit;
use crate::stacks;
use crate::sys::ending::Ending;
use crate::sys::signals;

const BAD_OPTIONS: u8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Report {
    /// Empty when there is nothing to say.
    pub text: String,
    pub status: u8,
    /// Whether a restart could go better.
    pub is_transient: bool,
}

impl Report {
    pub fn quiet(status: u8) -> Self {
        Self {
            text: String::new(),
            status,
            is_transient: false,
        }
    }

    fn transient(text: String, status: u8) -> Self {
        Self {
            text,
            status,
            is_transient: true,
        }
    }

    pub fn fatal(message: &str, status: u8) -> Self {
        Self {
            text: format!("error: {message}"),
            status,
            is_transient: false,
        }
    }
}

pub(super) struct Reporter<'a> {
    pub config: &'a Config,
    pub layout: &'a Layout,
    pub blame: &'a Blame,
    /// The signal that told the launcher to stop.
    pub interrupted_by: Option<i32>,
    /// Whether the other instances have failed too, and only because of this.
    pub is_first_of_many: bool,
}

impl Reporter<'_> {
    pub fn report(&self, cause: &Cause) -> Report {
        let timeout = self.config.options.timeout().as_secs_f64();
        match cause {
            Cause::Exit(instance) => self.exit(
                *instance,
                self.blame.exit_of(*instance).expect("it has exited"),
            ),
            Cause::Stalled(instance) => self.instance_failed(
                *instance,
                &format!("it was stopped for {timeout} s (--timeout)"),
                1,
            ),
            Cause::Reported(failure) => self.reported(failure),
            Cause::HostLost {
                host,
                reason,
                ssh_stderr,
            } => {
                let instances = self.layout.instances_on(*host);
                let held = match instances.len() {
                    1 => format!("instance {}", instances.start),
                    _ => format!(
                        "instance {} to instance {}",
                        instances.start,
                        instances.end - 1
                    ),
                };
                let text = format!(
                    "poprun-rs: host {} ({held}) failed: {reason}",
                    self.host_name(*host)
                );
                Report::transient(text + &quoted("the remote shell said", ssh_stderr), 1)
            }
            Cause::Refused {
                host,
                reason,
                status,
            } => Report::fatal(
                &format!("on host {}, {reason}", self.host_name(*host)),
                *status,
            ),
            Cause::OutputClosed => Report::quiet(Ending::Signal(libc::SIGPIPE).status()),
            Cause::Launcher(message) => Report::fatal(message, 1),
            Cause::DeadlyStep(report) => report.clone(),
            Cause::Mpi(instance, fault) => self.mpi(*instance, fault),
            Cause::NoOutput => {
                let limit = self
                    .config
                    .options
                    .output_timeout
                    .unwrap_or_default()
                    .as_secs_f64();
                let text = format!(
                    "poprun-rs: the job failed: it printed nothing for {limit} s (--output-timeout)"
                );
                Report::transient(text + &self.stacks(0..self.layout.instances()), 1)
            }
        }
    }

    fn mpi(&self, instance: u32, fault: &MpiFault) -> Report {
        const WITHOUT_MPI: &str = "If the instances are not one MPI job, give --mpi none";
        let (how, status) = match fault {
            // A status has eight bits, and an error must not pass for a success.
            MpiFault::Aborted(code) => (
                format!("it called MPI_Abort with code {code}"),
                (*code as u8).max((*code != 0).into()),
            ),
            MpiFault::Unserved(what) => (format!("it {what}"), 1),
            MpiFault::Deserted(call) => (
                format!("it exited without calling {call}. {WITHOUT_MPI}"),
                1,
            ),
            MpiFault::Late => {
                let limit = self.config.options.collective_timeout().as_secs_f64();
                (
                    format!(
                        "the others waited {limit} s (the collective timeout) for it to call MPI_Init. {WITHOUT_MPI}"
                    ),
                    1,
                )
            }
        };
        Report {
            is_transient: status != 0 && !matches!(fault, MpiFault::Unserved(_)),
            ..self.instance_failed(instance, &how, status)
        }
    }

    fn stacks(&self, instances: std::ops::Range<u32>) -> String {
        let recorded = |instance| Some((instance, self.blame.exit_of(instance)?.stacks.as_ref()?));
        quoted(
            "Python stacks",
            &stacks::describe(instances.filter_map(recorded)),
        )
    }

    fn exit(&self, instance: u32, exit: &Exit) -> Report {
        let status = exit.ending.status();
        if self
            .interrupted_by
            .is_some_and(|signal| Ending::Signal(signal).status() == status)
        {
            return Report::quiet(status);
        }
        let how = match exit.ending {
            Ending::Signal(libc::SIGKILL) if exit.provoked => {
                "it did not stop in time, and was killed by SIGKILL (signal 9)".into()
            }
            Ending::Signal(signal) => format!("it was killed by {}", signals::name(signal)),
            Ending::Status(status) => format!("it exited with status {status}"),
        };
        let mut report = self.instance_failed(instance, &how, status);
        // A shell passes on its child's SIGKILL as a status.
        if !exit.provoked && status == Ending::Signal(libc::SIGKILL).status() {
            report.text += "\n  If nobody killed it, the kernel's OOM killer is likely: out of memory (see dmesg).";
        }
        report.is_transient = !(self.config.program.is_built_in() && status == BAD_OPTIONS);
        report
    }

    fn reported(&self, failure: &Failure) -> Report {
        let instance = failure.instance as u32;
        let exit = self.blame.exit_of(instance);
        match (failure.kind, exit) {
            (FailureKind::Error | FailureKind::BadInput, _) => {
                let status = match exit.map(|exit| exit.ending) {
                    Some(Ending::Status(status @ 1..)) => status,
                    _ => 1,
                };
                let report = Report::fatal(
                    &format!("{failure}\n  in {}", self.whereabouts(instance)),
                    status,
                );
                Report {
                    is_transient: failure.kind == FailureKind::Error,
                    ..report
                }
            }
            (FailureKind::Died, Some(exit))
                if exit.ending == Ending::Status(0) && !exit.provoked =>
            {
                self.instance_failed(
                    instance,
                    "it exited with status 0 while its peers were waiting for it",
                    1,
                )
            }
            (FailureKind::Died, Some(exit))
                if exit.ending != Ending::Status(0)
                    && (!exit.provoked || self.interrupted_by.is_some()) =>
            {
                self.exit(instance, exit)
            }
            _ => self.instance_failed(instance, &failure.message, 1),
        }
    }

    fn instance_failed(&self, instance: u32, how: &str, status: u8) -> Report {
        let last_words = match self.blame.exit_of(instance) {
            Some(Exit {
                traceback: Some(traceback),
                ..
            }) => quoted("its recorded exception", traceback),
            Some(exit) => quoted("its last lines of standard error", &exit.stderr_tail),
            None => String::new(),
        };
        let text = format!(
            "poprun-rs: {} failed{}: {how}",
            self.whereabouts(instance),
            if self.is_first_of_many { " first" } else { "" }
        );
        Report::transient(
            text + &last_words + &self.stacks(instance..instance + 1),
            status,
        )
    }

    fn whereabouts(&self, instance: u32) -> String {
        let pid = self.blame.records[instance as usize]
            .pid
            .map_or(String::new(), |pid| format!(", pid {pid}"));
        format!(
            "instance {instance} (host {}{pid})",
            self.host_name(self.layout.host_of(instance))
        )
    }

    /// A log is often read on another machine, where "localhost" says little.
    fn host_name(&self, host: usize) -> String {
        let name = &self.config.hosts[host].name;
        match nix::unistd::gethostname() {
            Ok(own) if self.config.is_own_host(host) && own != **name => {
                format!("{name} = {}", own.display())
            }
            _ => name.clone(),
        }
    }
}

fn quoted(heading: &str, text: &str) -> String {
    let lines: String = text.lines().map(|line| format!("\n  | {line}")).collect();
    if lines.is_empty() {
        lines
    } else {
        format!("\n  {heading}:{lines}")
    }
}
