//! How messages travel: a greeting line, then one frame of [`framing`] for each message. The
//! launchers of two nodes send the same frames over a [`Socket`] of popdist, which encrypts them.

use std::io;
use std::rc::Rc;

use popdist::framing;
use popdist::net::Socket;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt,
};
use tokio::sync::mpsc;

const GREETING_PREFIX: &str = "poprun-rs agent, ";
/// The release is part of it, since two releases need not compute the same bits.
const VERSION: &str = concat!("protocol 5, release ", env!("CARGO_PKG_VERSION"));
/// A login shell may print this much before the agent starts.
const MAX_BYTES_BEFORE_GREETING: u64 = 64 << 10;

pub(crate) async fn greet(writer: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    writer
        .write_all(format!("\n{GREETING_PREFIX}{VERSION}\n").as_bytes())
        .await
}

/// Skips whatever a login shell prints. The error says what came in place of a greeting.
pub(crate) async fn expect_greeting(
    reader: &mut (impl AsyncBufRead + Unpin),
) -> Result<(), String> {
    let mut lines = reader.take(MAX_BYTES_BEFORE_GREETING).split(b'\n');
    let mut last = String::new();
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        match line.trim().strip_prefix(GREETING_PREFIX) {
            Some(VERSION) => return Ok(()),
            Some(other) => {
                return Err(format!(
                    "it has another version of poprun-rs ({other}; this is {VERSION})"
                ));
            }
            None if line.trim().is_empty() => {}
            None => last = line.chars().take(200).collect(),
        }
    }
    let answer = if last.is_empty() {
        last
    } else {
        format!(" (the answer was {last:?})")
    };
    Err(format!(
        "no poprun-rs of this version started there{answer}"
    ))
}

pub(crate) async fn write(
    writer: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    writer.write_all(&framing::frame(message)).await
}

pub(crate) async fn read<M: DeserializeOwned>(
    reader: &mut (impl AsyncRead + Unpin),
) -> io::Result<M> {
    let garbled = |_| io::Error::new(io::ErrorKind::InvalidData, "a message was garbled");
    let mut prefix = [0; 4];
    reader.read_exact(&mut prefix).await?;
    let mut body = vec![0; framing::body_length(prefix).map_err(garbled)?];
    reader.read_exact(&mut body).await?;
    framing::parse(&body).map_err(garbled)
}

/// Sends messages in order, and never makes its user wait. What is sent on a broken connection is
/// dropped: the reading side is the one that notices.
pub(crate) struct Outbox<M>(mpsc::UnboundedSender<M>);

impl<M: Serialize + 'static> Outbox<M> {
    pub fn new(mut writer: impl AsyncWrite + Unpin + 'static) -> Self {
        Self::served_by(async move |mut messages| {
            while let Some(message) = messages.recv().await
                && write(&mut writer, &message).await.is_ok()
            {}
        })
    }

    /// The connection ends once the last clone is gone, and its messages have left.
    pub fn over(socket: Rc<Socket>) -> Self {
        Self::served_by(async move |mut messages| {
            while let Some(message) = messages.recv().await {
                let _ = socket.send(&message).await;
            }
            socket.shut_down();
        })
    }

    fn served_by(serve: impl AsyncFnOnce(mpsc::UnboundedReceiver<M>) + 'static) -> Self {
        let (sender, messages) = mpsc::unbounded_channel();
        tokio::task::spawn_local(serve(messages));
        Self(sender)
    }

    pub fn send(&self, message: M) {
        let _ = self.0.send(message);
    }
}

impl<M> Clone for Outbox<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Reads messages ahead, so that waiting for one can be cancelled. It ends with the connection.
pub(crate) fn inbox<M: 'static>(
    mut receive: impl AsyncFnMut() -> io::Result<M> + 'static,
) -> mpsc::Receiver<M> {
    let (sender, messages) = mpsc::channel(64);
    tokio::task::spawn_local(async move {
        while let Ok(message) = receive().await {
            if sender.send(message).await.is_err() {
                break;
            }
        }
    });
    messages
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::FromAgent;

    #[tokio::test]
    async fn the_greeting_is_found_after_a_login_banner() {
        let mut stream = b"Welcome \xff\nno newline".to_vec();
        greet(&mut stream).await.unwrap();
        write(&mut stream, &FromAgent::WantInput).await.unwrap();
        let mut reader = stream.as_slice();
        expect_greeting(&mut reader).await.unwrap();
        assert!(matches!(read(&mut reader).await, Ok(FromAgent::WantInput)));
    }

    #[tokio::test]
    async fn garbled_messages_are_errors() {
        let huge_text = [10, 0, 0, 0, 1, 253, 255, 255, 255, 255, 255, 255, 255, 127];
        for frame in [
            &[255, 255, 255, 255][..],
            &[1, 0, 0, 0, 99],
            &[2, 0, 0, 0, 7, 0],
            &[9, 0, 0, 0, 6],
            &huge_text,
        ] {
            assert!(
                read::<FromAgent>(&mut &frame[..]).await.is_err(),
                "{frame:?}"
            );
        }
    }
}
