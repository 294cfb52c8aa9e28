//! Starting a child in a session of its own, where the terminal's signals do not reach it
//! and it cannot change the terminal by opening `/dev/tty`.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::OnceLock;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use super::signals;

static USERS_FILE_LIMIT: OnceLock<(rlim_t, rlim_t)> = OnceLock::new();

/// Lets this process open as many files as it may. Its children get the user's limit back.
pub(crate) fn raise_file_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        USERS_FILE_LIMIT.get_or_init(|| (soft, hard));
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Starts `command`, to be reaped through [`super::descendants`]. It gets `on_our_death` when
/// the calling thread ends, so call this on the main thread.
pub(crate) fn detached(
    command: &mut Command,
    on_our_death: Option<Signal>,
    cpus: Option<CpuSet>,
) -> io::Result<Child> {
    let parent = Pid::this();
    let file_limit = USERS_FILE_LIMIT.get().copied();
    let prepare = move || {
        nix::unistd::setsid()?;
        nix::sys::prctl::set_pdeathsig(on_our_death)?;
        if Pid::parent() != parent {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if let Some(cpus) = &cpus {
            sched_setaffinity(Pid::from_raw(0), cpus)?;
        }
        if let Some((soft, hard)) = file_limit {
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        }
        // A shell starts a background job with SIGINT ignored, and the child could not trap it.
        for signal in [
            Signal::SIGINT,
            Signal::SIGTERM,
            Signal::SIGUSR1,
            Signal::SIGUSR2,
        ] {
            signals::restore_default(signal);
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: `prepare` only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) }.spawn()
}

pub(crate) fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}
