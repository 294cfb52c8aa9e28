//! Starting a child outside the terminal's session, where the terminal's signals do not reach it
//! and it cannot change the terminal by opening `/dev/tty`.
//!
//! `posix_spawn` cannot set a parent-death signal, and `fork` copies page tables only for `exec`
//! to tear them down, which doubles the cost of starting a small program. So the child borrows
//! this process's memory until it calls `exec`, as with `vfork`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString, c_char};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CloneFlags, CpuSet, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{AccessFlags, ForkResult, Pid};

use super::signals;

const CHILD_STACK_BYTES: usize = 64 << 10;
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

static USERS_FILE_LIMIT: OnceLock<(rlim_t, rlim_t)> = OnceLock::new();

thread_local! {
    /// Kept from one child to the next, since fresh pages are slow to touch.
    static CHILD_STACK: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Lets this process open as many files as it may. Its children get the user's limit back.
pub(crate) fn raise_file_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        USERS_FILE_LIMIT.get_or_init(|| (soft, hard));
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// What a child gets besides its arguments and its environment.
#[derive(Default)]
pub(crate) struct Detached {
    /// Standard input, output and error. `None` is this process's own.
    pub streams: [Option<OwnedFd>; 3],
    /// One more descriptor, which the child gets under the same number.
    pub inherited: Option<OwnedFd>,
    /// The child gets this when the thread that started it ends, so use the main thread.
    pub on_our_death: Option<Signal>,
    pub cpus: Option<CpuSet>,
    /// If set, the child gets its own process group but no session of its own. Instances need that:
    /// the kernel divides CPU time evenly between sessions, so one that yielded its core to another
    /// session would get it straight back.
    pub shares_our_session: bool,
}

impl Detached {
    /// Takes the program, the arguments and the variables from `command`. The caller reaps.
    pub fn start(self, command: &Command) -> io::Result<Pid> {
        let path = match command.get_envs().find(|(name, _)| *name == "PATH") {
            Some((_, own)) => own.map(OsString::from),
            None => std::env::var_os("PATH"),
        };
        let file = find_program(command.get_program().as_ref(), path.as_deref());
        let file = CString::new(file.ok_or(Errno::ENOENT)?.as_os_str().as_bytes())?;
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let arguments = CStrings::new(words.map(|word| [word]))?;
        let variables = environment_of(command)?;

        let parent = Pid::this();
        let mut failure = None;
        let become_program = || -> nix::Result<Infallible> {
            self.prepare(parent)?;
            // SAFETY: these are a C string and two null-terminated arrays of them.
            unsafe {
                libc::execvpe(
                    file.as_ptr(),
                    arguments.pointers.as_ptr(),
                    variables.pointers.as_ptr(),
                )
            };
            Err(Errno::last())
        };
        let child = Box::new(|| {
            failure = become_program().err();
            127
        });
        // To run a script that has no `#!` line, `execvpe` copies the arguments to the stack.
        let mut stack = CHILD_STACK.take();
        stack.resize(CHILD_STACK_BYTES + size_of_val(&arguments.pointers[..]), 0);
        let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
        // SAFETY: this thread sleeps until the child has called `exec` or exited, so all that the
        // child borrows outlives it. The child only makes system calls: it neither allocates,
        // takes a lock nor recurses. Signals are read from a descriptor, so no handler runs in it.
        let pid = unsafe { nix::sched::clone(child, &mut stack, flags, Some(libc::SIGCHLD)) }?;
        CHILD_STACK.set(stack);
        match failure {
            None => Ok(pid),
            Some(error) => {
                wait(pid);
                Err(error.into())
            }
        }
    }

    /// Runs in the child.
    fn prepare(&self, parent: Pid) -> nix::Result<()> {
        if self.shares_our_session {
            nix::unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        } else {
            nix::unistd::setsid()?;
        }
        nix::sys::prctl::set_pdeathsig(self.on_our_death)?;
        if Pid::parent() != parent {
            return Err(Errno::ESRCH);
        }
        for (number, stream) in (0..).zip(&self.streams) {
            if let Some(stream) = stream {
                // SAFETY: the child has a table of descriptors of its own, so none of ours closes.
                Errno::result(unsafe { libc::dup2(stream.as_raw_fd(), number) })?;
            }
        }
        if let Some(inherited) = &self.inherited {
            fcntl(inherited, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        if let Some(cpus) = &self.cpus {
            sched_setaffinity(Pid::from_raw(0), cpus)?;
        }
        if let Some(&(soft, hard)) = USERS_FILE_LIMIT.get() {
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        }
        // Rust ignores SIGPIPE, and a shell starts a background job with SIGINT ignored.
        for signal in [
            Signal::SIGPIPE,
            Signal::SIGINT,
            Signal::SIGQUIT,
            Signal::SIGTERM,
            Signal::SIGUSR1,
            Signal::SIGUSR2,
        ] {
            signals::restore_default(signal);
        }
        SigSet::empty().thread_set_mask()
    }
}

/// Runs `work` in a copy of this process, in a session of its own and with `stdout` as its output,
/// which saves loading the binary again. Gives `None` if another thread is running.
pub(crate) fn fork(stdout: BorrowedFd, work: impl FnOnce() -> u8) -> io::Result<Option<Pid>> {
    // This folder has two hard links of its own, and one more for each thread.
    if !std::fs::metadata("/proc/self/task").is_ok_and(|threads| threads.nlink() == 3) {
        return Ok(None);
    }
    // SAFETY: this is the only thread, so the child finds no lock held and no write half done.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(Some(child)),
        ForkResult::Child => {
            let is_ready =
                nix::unistd::setsid().is_ok() && nix::unistd::dup2_stdout(stdout).is_ok();
            // A panic must not unwind into what the parent was doing.
            let status = is_ready.then(|| catch_unwind(AssertUnwindSafe(work)).ok());
            std::process::exit(status.flatten().unwrap_or(1).into())
        }
    }
}

/// A child that is killed, with its process group, and reaped when this is dropped.
pub(crate) struct Child(pub Pid);

impl Drop for Child {
    fn drop(&mut self) {
        // It may not lead a group yet.
        signals::send(self.0, libc::SIGKILL);
        signals::send_to_group(self.0, libc::SIGKILL);
        wait(self.0);
    }
}

/// Blocks until the child has ended, and reaps it.
pub(crate) fn wait(child: Pid) {
    while nix::sys::wait::waitpid(child, None) == Err(Errno::EINTR) {}
}

/// The file that a shell with this `PATH` would run.
pub(crate) fn find_program(name: &Path, path: Option<&OsStr>) -> Option<PathBuf> {
    if name.as_os_str().as_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let folders = std::env::split_paths(path.unwrap_or(DEFAULT_PATH.as_ref()));
    folders
        .map(|folder| Path::new(".").join(folder).join(name))
        .find(|file| is_executable(file))
}

pub(crate) fn is_executable(file: &Path) -> bool {
    nix::unistd::access(file, AccessFlags::X_OK).is_ok() && file.is_file()
}

fn environment_of(command: &Command) -> io::Result<CStrings> {
    // Neither a launcher nor an agent changes its own.
    static INHERITED: LazyLock<Vec<(OsString, OsString)>> =
        LazyLock::new(|| std::env::vars_os().collect());
    let own: BTreeMap<_, _> = command.get_envs().collect();
    let inherited = INHERITED
        .iter()
        .map(|(name, value)| (name.as_os_str(), value.as_os_str()))
        .filter(|(name, _)| !own.contains_key(name));
    let set = own
        .iter()
        .filter_map(|(&name, &value)| Some((name, value?)));
    CStrings::new(
        inherited
            .chain(set)
            .map(|(name, value)| [name, "=".as_ref(), value]),
    )
}

/// Strings as `exec` takes them.
struct CStrings {
    /// Ends with a null pointer.
    pointers: Vec<*const c_char>,
    _bytes: Vec<u8>,
}

impl CStrings {
    /// Each string comes in parts.
    fn new<'a, const N: usize>(strings: impl Iterator<Item = [&'a OsStr; N]>) -> io::Result<Self> {
        let (mut bytes, mut starts) = (Vec::new(), Vec::new());
        for parts in strings {
            let start = bytes.len();
            parts
                .iter()
                .for_each(|part| bytes.extend_from_slice(part.as_bytes()));
            if bytes[start..].contains(&0) {
                return Err(io::Error::other("an argument or a variable has a NUL byte"));
            }
            bytes.push(0);
            starts.push(start);
        }
        let pointers = starts.iter().map(|&start| bytes[start..].as_ptr().cast());
        Ok(Self {
            pointers: pointers.chain([std::ptr::null()]).collect(),
            _bytes: bytes,
        })
    }
}
