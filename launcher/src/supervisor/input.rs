//! Reads standard input for an instance 0 on another host, a piece each time it asks.

use std::io::{IsTerminal, Read};
use std::sync::mpsc;
use std::time::Duration;

use crate::protocol::{Outbox, ToAgent};

const PIECE_BYTES: usize = 64 << 10;
const BACKGROUND_RETRY: Duration = Duration::from_millis(200);

pub(super) struct Input(mpsc::Sender<Outbox<ToAgent>>);

impl Input {
    pub fn open() -> Self {
        let (requests, queue) = mpsc::channel::<Outbox<ToAgent>>();
        std::thread::spawn(move || {
            while let Ok(asker) = queue.recv() {
                let piece = read_piece();
                // If the job has restarted during the read, only the latest request comes from an
                // instance that still exists.
                queue
                    .try_iter()
                    .last()
                    .unwrap_or(asker)
                    .send(ToAgent::Input(piece));
            }
        });
        Self(requests)
    }

    pub fn request(&self, asker: Outbox<ToAgent>) {
        let _ = self.0.send(asker);
    }
}

fn read_piece() -> Vec<u8> {
    let mut piece = vec![0; PIECE_BYTES];
    let mut stdin = std::io::stdin();
    let count = loop {
        match stdin.read(&mut piece).map_err(|error| error.raw_os_error()) {
            // With SIGTTIN blocked, a job in the background gets EIO where it would be stopped.
            Err(Some(libc::EIO)) if stdin.is_terminal() => std::thread::sleep(BACKGROUND_RETRY),
            Err(Some(libc::EAGAIN | libc::EINTR)) => std::thread::sleep(BACKGROUND_RETRY),
            result => break result.unwrap_or(0),
        }
    };
    piece.truncate(count);
    piece
}
