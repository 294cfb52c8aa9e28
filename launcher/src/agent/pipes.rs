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

const PARTIAL_LINE_WAIT: Duration = Duration::from_millis(500);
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
    pub fn new(
        descriptor: OwnedFd,
        instance: u32,
        stream: Stream,
        to_launcher: Rc<LauncherOutbox>,
    ) -> io::Result<Self> {
        let receiver = Receiver::from_owned_fd(descriptor)?;
        let reader = Rc::new(Reader {
            receiver,
            instance,
            stream,
            to_launcher,
            lines: RefCell::default(),
            tail: RefCell::default(),
        });
        Ok(Self {
            task: tokio::task::spawn_local(Rc::clone(&reader).pump()),
            reader,
        })
    }

    /// Sends all that has been written so far. It does not wait for the end of the stream,
    /// which a background child can put off for ever.
    pub fn drain(&self) {
        let capacity = fcntl(&self.reader.receiver, FcntlArg::F_GETPIPE_SZ)
            .map_or(READ_BYTES, |bytes| bytes as usize);
        for _ in 0..capacity.div_ceil(READ_BYTES) {
            let _ = self.reader.read();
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
    instance: u32,
    stream: Stream,
    to_launcher: Rc<LauncherOutbox>,
    lines: RefCell<Lines>,
    tail: RefCell<Tail>,
}

enum Progress {
    Sent,
    Held,
    Ended,
}

impl Reader {
    async fn pump(self: Rc<Self>) {
        let mut show_partial_at: Option<Instant> = None;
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
            show_partial_at =
                is_holding.then(|| show_partial_at.unwrap_or(Instant::now() + PARTIAL_LINE_WAIT));
            tokio::task::yield_now().await;
        }
    }

    fn read(&self) -> io::Result<Progress> {
        let mut buffer = self.to_launcher.buffer.borrow_mut();
        let bytes = match nix::unistd::read(&self.receiver, &mut buffer)? {
            0 => return Ok(Progress::Ended),
            count => &buffer[..count],
        };
        if self.stream == Stream::Stderr {
            self.tail.borrow_mut().push(bytes);
        }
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
