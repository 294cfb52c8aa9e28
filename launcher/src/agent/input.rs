//! The launcher's standard input, fed to instance 0 on another host as fast as it reads.

use std::io;

use std::rc::Rc;

use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;
use tokio::sync::mpsc;

use super::pipes::LauncherOutbox;
use crate::protocol::FromAgent;

/// Asks for one piece at a time, which the caller is to send on the channel. An empty one, or
/// dropping the channel, closes the instance's input.
pub(super) fn feed(
    stdin: io::PipeWriter,
    to_launcher: Rc<LauncherOutbox>,
) -> io::Result<mpsc::UnboundedSender<Vec<u8>>> {
    let mut pipe = Sender::from_owned_fd(stdin.into())?;
    let (sender, mut pieces) = mpsc::unbounded_channel::<Vec<u8>>();
    tokio::task::spawn_local(async move {
        loop {
            to_launcher.send(FromAgent::WantInput);
            match pieces.recv().await {
                Some(piece) if !piece.is_empty() && pipe.write_all(&piece).await.is_ok() => {}
                _ => break,
            }
        }
    });
    Ok(sender)
}
