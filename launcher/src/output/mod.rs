//! The launcher's standard output and error, and the log files. A thread of its own writes
//! them, since any of them can block.

mod logs;
mod screen;
mod tail;

use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::Instant;

use self::logs::Logs;
use self::screen::{Screen, Source};
pub(crate) use self::tail::Tail;
use crate::protocol::{Outbox, Stream, ToAgent};
use crate::sys::ending::Ending;
use crate::sys::signals::Signals;

const INTERRUPTED_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tags {
    None,
    /// `[3] `
    Index,
    /// `[1,3]<stdout>:`
    Poprun,
}

impl Tags {
    pub fn of(self, instance: u32, stream: Stream) -> String {
        match self {
            Tags::None => String::new(),
            Tags::Index => format!("[{instance}] "),
            Tags::Poprun => format!("[1,{instance}]<{}>:", stream.name()),
        }
    }
}

/// What the writing thread has to tell.
pub(crate) enum Report {
    /// Nobody reads the output any more.
    Closed,
    Failed(String),
    /// Everything before [`Console::close`] has been written.
    Flushed,
}

/// A piece of an instance's output.
pub(crate) struct Piece {
    pub instance: u32,
    pub stream: Stream,
    pub bytes: Vec<u8>,
    /// Whether it is printed. Either way it goes to the log files.
    pub is_shown: bool,
    /// What torchrun would put before its lines, if `--tee` names it.
    pub tee_tag: Option<String>,
    /// The agent to tell once it is written.
    pub from: Outbox<ToAgent>,
}

enum Task {
    Piece(Piece),
    Note(String),
    /// Shows an instance's prompt again.
    Prompt(u32, String),
    Flush,
}

pub(crate) struct Console {
    tasks: mpsc::Sender<Task>,
    reports: UnboundedReceiver<Report>,
}

/// Lets another task speak on the console.
pub(crate) struct Notes(mpsc::Sender<Task>);

impl Notes {
    pub fn add(&self, text: String) {
        let _ = self.0.send(Task::Note(text));
    }

    pub fn prompt(&self, instance: u32, text: &str) {
        let _ = self.0.send(Task::Prompt(instance, text.into()));
    }
}

impl Console {
    /// `filters` are those of [`Logs::create`].
    pub fn open(tags: Tags, log_dir: Option<&Path>, filters: [Vec<String>; 2]) -> io::Result<Self> {
        let (tasks, queue) = mpsc::channel();
        let (reporter, reports) = unbounded_channel();
        let writer = Writer {
            screen: Screen::new(
                tags,
                is_same_file(io::stdout().as_fd(), io::stderr().as_fd()),
                [io::stdout().is_terminal(), io::stderr().is_terminal()],
            ),
            logs: log_dir.map(|it| Logs::create(it, filters)).transpose()?,
            is_broken: [false; 2],
            reporter,
        };
        std::thread::Builder::new()
            .name("output".into())
            .spawn(move || writer.serve(&queue))?;
        Ok(Self { tasks, reports })
    }

    pub fn show(&self, piece: Piece) {
        let _ = self.tasks.send(Task::Piece(piece));
    }

    pub fn notes(&self) -> Notes {
        Notes(self.tasks.clone())
    }

    /// Prints the launcher's own words, on lines of their own.
    pub fn note(&self, text: String) {
        let _ = self.tasks.send(Task::Note(text));
    }

    /// Waits until everything is written. A stalled reader can put that off, but not for long
    /// once the user has interrupted. Returns `status`, or 1 in place of 0 if output was lost.
    pub async fn close(mut self, mut status: u8, was_interrupted: bool, signals: &Signals) -> u8 {
        let give_up_at = was_interrupted.then(|| Instant::now() + INTERRUPTED_WAIT);
        let _ = self.tasks.send(Task::Flush);
        loop {
            tokio::select! {
                report = self.next_report() => match report {
                    Report::Flushed => return status,
                    Report::Closed => {}
                    Report::Failed(message) => {
                        let _ = writeln!(io::stderr(), "error: {message}");
                        status = status.max(1);
                    }
                },
                () = crate::silence::until(give_up_at) => return status.max(1),
                signal = signals.next_ending() => return Ending::Signal(signal).status(),
            }
        }
    }

    pub async fn next_report(&mut self) -> Report {
        self.reports.recv().await.unwrap_or(Report::Flushed)
    }
}

/// Whether the reader of standard output has gone, which a quiet job would never find out
/// by writing.
pub(crate) fn is_stdout_closed() -> bool {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
    let has_error = poll(&mut watched, PollTimeout::ZERO).is_ok()
        && watched[0].revents() == Some(PollFlags::POLLERR);
    has_error
        && nix::sys::stat::fstat(&stdout)
            .is_ok_and(|file| file.st_mode & libc::S_IFMT == libc::S_IFIFO)
}

fn is_same_file(one: BorrowedFd, other: BorrowedFd) -> bool {
    let identity =
        |descriptor| nix::sys::stat::fstat(descriptor).map(|file| (file.st_dev, file.st_ino));
    identity(one) == identity(other)
}

struct Writer {
    screen: Screen,
    logs: Option<Logs>,
    is_broken: [bool; 2],
    reporter: UnboundedSender<Report>,
}

impl Writer {
    fn serve(mut self, queue: &mpsc::Receiver<Task>) {
        for task in queue {
            match task {
                Task::Piece(piece) => self.write_piece(&piece),
                Task::Note(text) => self.write_note(&text),
                Task::Prompt(instance, text) => {
                    let source = Source::Instance(instance, None);
                    let text = self.screen.render(source, Stream::Stdout, text.as_bytes());
                    self.write(Stream::Stdout, &text);
                }
                Task::Flush => {
                    self.end_lines();
                    let _ = self.reporter.send(Report::Flushed);
                }
            }
        }
    }

    fn write_piece(&mut self, piece: &Piece) {
        let Piece {
            instance,
            stream,
            bytes,
            ..
        } = piece;
        if let Some(Err(error)) = self.logs.as_mut().map(|logs| logs.append(piece)) {
            self.logs = None;
            self.write_note(&format!("poprun-rs: {error}; the job goes on without logs"));
        }
        if piece.is_shown {
            let text = self.screen.render(
                Source::Instance(*instance, piece.tee_tag.as_deref()),
                *stream,
                bytes,
            );
            self.write(*stream, &text);
        }
        piece.from.send(ToAgent::Written(bytes.len()));
    }

    fn write_note(&mut self, text: &str) {
        self.end_lines();
        let text = self.screen.render(
            Source::Launcher,
            Stream::Stderr,
            format!("{}\n", text.trim_end()).as_bytes(),
        );
        self.write(Stream::Stderr, &text);
    }

    fn end_lines(&mut self) {
        for stream in [Stream::Stdout, Stream::Stderr] {
            let ending = self.screen.end_tagged_line(stream);
            self.write(stream, ending);
        }
    }

    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        let result = match stream {
            _ if self.is_broken[stream as usize] => return,
            Stream::Stdout => write_all(io::stdout().as_fd(), bytes),
            Stream::Stderr => write_all(io::stderr().as_fd(), bytes),
        };
        let Err(error) = result else { return };
        self.is_broken[stream as usize] = true;
        let _ = self.reporter.send(match error {
            // EIO is a terminal that has hung up.
            Errno::EPIPE | Errno::ECONNRESET | Errno::EIO => Report::Closed,
            _ => Report::Failed(format!(
                "cannot write to {}: {}",
                stream.name(),
                error.desc()
            )),
        });
    }
}

/// Another program may have left the descriptor non-blocking.
fn write_all(descriptor: BorrowedFd, mut bytes: &[u8]) -> nix::Result<()> {
    while !bytes.is_empty() {
        match nix::unistd::write(descriptor, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::EINTR | Errno::EAGAIN) => {
                let _ = poll(
                    &mut [PollFd::new(descriptor, PollFlags::POLLOUT)],
                    PollTimeout::NONE,
                );
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
