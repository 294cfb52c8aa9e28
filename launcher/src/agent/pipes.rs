//! Carries the instances' output to the launcher, no faster than the launcher can write it.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::lines::Lines;
use crate::output::Tail;
use crate::protocol::{FromAgent, Outbox, Stream};
use crate::silence::until;
use crate::sys::terminal::{self, Size};

const PARTIAL_LINE_WAIT: Duration = Duration::from_millis(500);
/// On a terminal, somebody may be waiting for a prompt or for the echo of a key.
const TERMINAL_LINE_WAIT: Duration = Duration::from_millis(30);
/// A read from a pseudo-terminal gives at most 4 KiB of what it holds.
const TERMINAL_READS: usize = 64;
const READ_BYTES: usize = 64 << 10;
/// No pipe is read while this much output is not yet written.
const WINDOW_BYTES: usize = 1 << 20;
/// What a message costs besides its bytes, so that tiny ones are bounded too.
const MESSAGE_OVERHEAD_BYTES: usize = 128;

/// Sends messages to the launcher, and counts the output that it has not yet written. Only output
/// is ever held back, so a stalled reader delays neither a failure nor a heartbeat.
pub(super) struct LauncherOutbox {
    outbox: Outbox<FromAgent>,
    unwritten_bytes: Cell<usize>,
    has_printed: Cell<bool>,
    written: tokio::sync::Notify,
    /// Pipes wait for room in the order that they came, so that none is starved.
    turn: Semaphore,
    /// Every pipe is read into this in turn.
    buffer: RefCell<Vec<u8>>,
}

impl LauncherOutbox {
    pub fn new(outbox: Outbox<FromAgent>) -> Self {
        Self {
            outbox,
            unwritten_bytes: Cell::new(0),
            has_printed: Cell::new(false),
            written: tokio::sync::Notify::new(),
            turn: Semaphore::new(1),
            buffer: RefCell::new(vec![0; READ_BYTES]),
        }
    }

    pub fn send(&self, message: FromAgent) {
        if let FromAgent::Output { bytes, .. } = &message {
            self.unwritten_bytes
                .update(|unwritten| unwritten + bytes.len() + MESSAGE_OVERHEAD_BYTES);
        }
        self.outbox.send(message);
    }

    pub fn report_printing(&self) {
        if self.has_printed.take() || self.unwritten_bytes.get() > 0 {
            self.outbox.send(FromAgent::Printed);
        }
    }

    /// One message of `bytes` has been written.
    pub fn acknowledge(&self, bytes: usize) {
        self.unwritten_bytes
            .update(|unwritten| unwritten.saturating_sub(bytes + MESSAGE_OVERHEAD_BYTES));
        self.written.notify_one();
    }

    async fn room(&self) {
        let _turn = self.turn.acquire().await;
        while self.unwritten_bytes.get() >= WINDOW_BYTES {
            self.written.notified().await;
        }
    }
}

/// One output stream of one instance. It is read until it is dropped.
pub(super) struct Pipe {
    reader: Rc<Reader>,
    task: JoinHandle<()>,
}

impl Pipe {
    /// Also returns the end that the instance writes to, which is a terminal if it has a `size`.
    pub fn open(
        instance: u32,
        stream: Stream,
        size: Option<Size>,
        to_launcher: &Rc<LauncherOutbox>,
    ) -> io::Result<(Self, OwnedFd)> {
        let pair = size.and_then(|_| terminal::open_pair().ok());
        let is_terminal = pair.is_some();
        let (receiver, writer) = match pair {
            Some((ours, theirs)) => (Receiver::from_owned_fd_unchecked(ours)?, theirs),
            None => {
                let (ours, theirs) = io::pipe()?;
                (Receiver::from_owned_fd(ours.into())?, theirs.into())
            }
        };
        let reader = Rc::new(Reader {
            receiver,
            is_terminal,
            instance,
            stream,
            to_launcher: Rc::clone(to_launcher),
            lines: RefCell::default(),
            tail: RefCell::default(),
            last_read: Cell::default(),
        });
        let task = tokio::task::spawn_local(Rc::clone(&reader).pump());
        let pipe = Self { task, reader };
        pipe.resize(size);
        Ok((pipe, writer))
    }

    pub fn resize(&self, size: Option<Size>) {
        if let Some(size) = size {
            size.apply(&self.reader.receiver);
        }
    }

    pub fn last_read(&self) -> Option<Instant> {
        self.reader.last_read.get()
    }

    /// Sends all that has been written so far. It does not wait for the end of the stream,
    /// which a background child can put off for ever.
    pub fn drain(&self) {
        let reads = fcntl(&self.reader.receiver, FcntlArg::F_GETPIPE_SZ)
            .map_or(TERMINAL_READS, |bytes| {
                (bytes as usize).div_ceil(READ_BYTES)
            });
        for _ in 0..reads {
            if self.reader.read().is_err() {
                break;
            }
        }
        self.reader.flush();
    }

    pub fn last_lines(&self) -> String {
        self.reader.tail.borrow().text()
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Reader {
    receiver: Receiver,
    is_terminal: bool,
    instance: u32,
    stream: Stream,
    to_launcher: Rc<LauncherOutbox>,
    lines: RefCell<Lines>,
    tail: RefCell<Tail>,
    last_read: Cell<Option<Instant>>,
}

enum Progress {
    Sent,
    Held,
    Ended,
}

impl Reader {
    async fn pump(self: Rc<Self>) {
        let mut show_partial_at: Option<Instant> = None;
        let wait = if self.is_terminal {
            TERMINAL_LINE_WAIT
        } else {
            PARTIAL_LINE_WAIT
        };
        loop {
            tokio::select! {
                biased;
                _ = self.receiver.readable() => {}
                () = until(show_partial_at) => self.flush(),
            }
            // The instance is not to blame for time spent waiting for room, so an unfinished line
            // gets that much longer.
            let asked = Instant::now();
            self.to_launcher.room().await;
            show_partial_at = show_partial_at.map(|then| then + asked.elapsed());
            match self.receiver.try_io(|| self.read()) {
                Ok(Progress::Sent) => show_partial_at = None,
                Ok(Progress::Held) => {}
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) => {}
                Ok(Progress::Ended) | Err(_) => return self.flush(),
            }
            let is_holding = self.lines.borrow().is_holding();
            show_partial_at = is_holding.then(|| show_partial_at.unwrap_or(Instant::now() + wait));
            tokio::task::yield_now().await;
        }
    }

    fn read(&self) -> io::Result<Progress> {
        let mut buffer = self.to_launcher.buffer.borrow_mut();
        let bytes = match nix::unistd::read(&self.receiver, &mut buffer)? {
            0 => return Ok(Progress::Ended),
            count => &buffer[..count],
        };
        self.tail.borrow_mut().push(bytes);
        self.last_read.set(Some(Instant::now()));
        self.to_launcher.has_printed.set(true);
        let ready = self.lines.borrow_mut().push(bytes);
        Ok(self.send(ready))
    }

    fn flush(&self) {
        self.send(self.lines.borrow_mut().take());
    }

    fn send(&self, bytes: Vec<u8>) -> Progress {
        if bytes.is_empty() {
            return Progress::Held;
        }
        self.to_launcher.send(FromAgent::Output {
            instance: self.instance,
            stream: self.stream,
            bytes,
        });
        Progress::Sent
    }
}
