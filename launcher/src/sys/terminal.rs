//! The user's terminal, and the pseudo-terminals that stand for it in instances.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use rustix::io::Errno;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, OptionalActions, OutputModes, Termios, Winsize};
use serde::{Deserialize, Serialize};

/// What Ctrl-D sends.
pub(crate) const END_OF_INPUT: u8 = 4;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Size {
    pub rows: u16,
    pub columns: u16,
}

impl Size {
    /// `None` unless `stream` is a terminal.
    pub fn of(stream: impl AsFd) -> Option<Self> {
        let size = termios::tcgetwinsize(stream).ok()?;
        Some(Self {
            rows: size.ws_row,
            columns: size.ws_col,
        })
    }

    pub fn apply(self, terminal: impl AsFd) {
        let size = Winsize {
            ws_row: self.rows,
            ws_col: self.columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        let _ = termios::tcsetwinsize(terminal, size);
    }
}

/// Our end, which does not block, and the program's. The user's terminal does the echoing and the
/// translating of line ends, so this one does neither.
pub(crate) fn open_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    let mut settings = termios::tcgetattr(&theirs)?;
    settings.local_modes.remove(LocalModes::ECHO);
    settings.output_modes.remove(OutputModes::OPOST);
    termios::tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    Ok((ours, theirs))
}

/// Opens a terminal again so that it does not block, which a copy of the descriptor would pass on to
/// all that share it.
pub(crate) fn reopen(terminal: BorrowedFd) -> io::Result<File> {
    let mut options = File::options();
    options
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    options.open(format!("/proc/self/fd/{}", terminal.as_raw_fd()))
}

/// Whether a program waits for a line or a key. `terminal` comes from [`reopen`].
pub(crate) fn is_awaited(terminal: &File) -> bool {
    // A blocked reader holds a lock, which makes even an empty read fail. A line editor waits in
    // `select` instead, and asks for single keys.
    rustix::io::read(terminal, &mut [0u8; 0]) == Err(Errno::AGAIN)
        || termios::tcgetattr(terminal).is_ok_and(|it| !it.local_modes.contains(LocalModes::ICANON))
}

/// Puts the terminal's settings back when dropped, since a debugger that is killed leaves them raw.
pub(crate) struct Restorer(Termios);

impl Restorer {
    pub fn new() -> Option<Self> {
        let settings = termios::tcgetattr(io::stdin()).ok();
        settings.filter(|_| is_ours()).map(Self)
    }
}

impl Drop for Restorer {
    fn drop(&mut self) {
        if is_ours() {
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
        }
    }
}

/// In the background, or before a pager, the settings are another program's.
fn is_ours() -> bool {
    termios::tcgetpgrp(io::stdin()) == Ok(rustix::process::getpgrp()) && io::stdout().is_terminal()
}
