//! What the launcher and an agent say to each other: a greeting line, then messages, each
//! a little-endian `u32` length and that many bytes of bincode.

use std::ffi::OsString;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use popdist::{Subnet, Transport};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt,
};
use tokio::sync::mpsc;

use crate::layout::Layout;
use crate::options::Binding;
use crate::program::Program;

const GREETING_PREFIX: &str = "poprun-rs agent, ";
/// The release is part of it, since two releases need not compute the same bits.
const VERSION: &str = concat!("protocol 1, release ", env!("CARGO_PKG_VERSION"));
/// A login shell may print this much before the agent starts.
const MAX_BYTES_BEFORE_GREETING: u64 = 64 << 10;
const MAX_MESSAGE_BYTES: usize = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToAgent {
    /// The first message, answered by `Ready` or `Refused`.
    Setup(Box<Setup>),
    Start(Box<Start>),
    /// Sends `signal` to the instances, and kills what is left after `grace`.
    Stop {
        signal: i32,
        grace: Duration,
    },
    /// Kills one instance, which would not answer a signal.
    Kill {
        instance: u32,
    },
    /// Passes on a signal that does not end the job.
    Signal(i32),
    Pause,
    Resume,
    /// This many bytes of output have been written.
    Written(usize),
    /// The answer to `WantInput`; empty at the end of the input.
    Input(Vec<u8>),
    Heartbeat,
    /// A line for the user, shown by the launcher of another node.
    Note(String),
    /// The job is over. The launcher of another node exits with this status.
    Finish {
        status: u8,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FromAgent {
    Ready(Ready),
    /// The host cannot run the job, and trying again would not help.
    Refused {
        reason: String,
        status: u8,
    },
    Started {
        instance: u32,
        pid: u32,
    },
    /// Whole lines, or a part of a line that should not wait.
    Output {
        instance: u32,
        stream: Stream,
        bytes: Vec<u8>,
    },
    Exited {
        instance: u32,
        exit: Exit,
    },
    /// The instance has been stopped by a signal for longer than the timeout.
    Stalled {
        instance: u32,
    },
    /// Every process of the last `Start` is gone, and all its output has been sent.
    Drained,
    WantInput,
    Heartbeat,
    /// The launcher of another node got this signal.
    Signalled(i32),
}

/// What holds for a host through the whole job.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub program: Program,
    pub folder: Option<OsString>,
    pub exports: Vec<Export>,
    pub job_secret: String,
    pub threads: Option<u32>,
    pub binding: Binding,
    pub timeout: Duration,
    pub subnet: Option<Subnet>,
    /// For a host behind `--rsh`.
    pub beacon: Option<Beacon>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Export {
    pub name: OsString,
    pub value: OsString,
    pub only_instance: Option<u32>,
}

/// A port of the launcher's that answers with `token`, to try its addresses on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Beacon {
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    pub token: String,
    pub network_id: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Ready {
    /// `None` on the launcher's own network stack.
    pub route: Option<Route>,
    /// The host's address in `--host-subnet`.
    pub subnet_address: Option<IpAddr>,
    /// A port that is free and stays so, to be `MASTER_PORT`.
    pub free_port: u16,
}

/// The two ends of a connection that worked.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Route {
    pub launcher: IpAddr,
    pub host: IpAddr,
}

/// What one start of the job has in common on every host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    pub id: String,
    pub layout: Layout,
    pub restart_count: u32,
    pub max_restarts: u32,
    /// Makes this start's secret from the job's.
    pub nonce: String,
    pub ipus_per_replica: u32,
    pub transport: Transport,
    pub timeout: Duration,
    pub collective_timeout: Duration,
    pub subnet: Option<Subnet>,
}

impl Job {
    pub fn settings_of(&self, instance: u32, job_secret: &str) -> popdist::Config {
        let topology = self
            .layout
            .topology(instance)
            .with_ipus_per_replica(self.ipus_per_replica as usize);
        let mut settings = popdist::Config::new(topology.expect("the option is at least 1"));
        settings.secret = Some(popdist::Secret::new(crate::secret::derive(
            job_secret,
            &self.nonce,
        )));
        settings.generation = self.restart_count;
        settings.transport = self.transport;
        settings.timeout = self.timeout;
        settings.collective_timeout = self.collective_timeout;
        settings.host_subnet = self.subnet;
        settings.launched = true;
        settings
    }
}

/// One start of a host's instances.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Start {
    pub job: Job,
    pub host: usize,
    pub rendezvous: std::net::SocketAddr,
    /// Where other hosts reach this one, when there are others.
    pub address: Option<IpAddr>,
    pub master_host: String,
    pub master_port: u16,
    /// The user chose `master_port`, so it may be taken.
    pub check_master_port: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub fn name(self) -> &'static str {
        match self {
            Stream::Stdout => "stdout",
            Stream::Stderr => "stderr",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Exit {
    pub ending: Ending,
    /// It was still running when its agent signalled it.
    pub provoked: bool,
    /// Its last lines of standard error.
    pub last_words: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    Status(u8),
    Signal(i32),
}

impl Ending {
    pub fn status(self) -> u8 {
        match self {
            Ending::Status(status) => status,
            Ending::Signal(signal) => 128 | signal as u8,
        }
    }
}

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

fn encoding() -> impl bincode::config::Config {
    bincode::config::standard().with_limit::<MAX_MESSAGE_BYTES>()
}

pub(crate) async fn write(
    writer: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let mut frame = vec![0; 4];
    let length = bincode::serde::encode_into_std_write(message, &mut frame, encoding())
        .map_err(io::Error::other)?;
    frame[..4].copy_from_slice(&(length as u32).to_le_bytes());
    writer.write_all(&frame).await
}

pub(crate) async fn read<M: DeserializeOwned>(
    reader: &mut (impl AsyncRead + Unpin),
) -> io::Result<M> {
    let garbled = || io::Error::new(io::ErrorKind::InvalidData, "a message was garbled");
    let length = reader.read_u32_le().await? as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(garbled());
    }
    let mut frame = vec![0; length];
    reader.read_exact(&mut frame).await?;
    match bincode::serde::decode_from_slice(&frame, encoding()) {
        Ok((message, used)) if used == length => Ok(message),
        _ => Err(garbled()),
    }
}

/// Sends messages in order, and never makes its user wait. What is sent on a broken link is
/// dropped: the reading side is the one that notices.
pub(crate) struct Outbox<M>(mpsc::UnboundedSender<M>);

impl<M: Serialize + 'static> Outbox<M> {
    pub fn new(mut writer: impl AsyncWrite + Unpin + 'static) -> Self {
        let (sender, mut messages) = mpsc::unbounded_channel::<M>();
        tokio::task::spawn_local(async move {
            while let Some(message) = messages.recv().await {
                if write(&mut writer, &message).await.is_err() {
                    break;
                }
            }
        });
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

/// Reads messages ahead, so that waiting for one can be cancelled. Closes when the link does.
pub(crate) fn inbox<M: DeserializeOwned + 'static>(
    mut reader: impl AsyncRead + Unpin + 'static,
) -> mpsc::Receiver<M> {
    let (sender, messages) = mpsc::channel(64);
    tokio::task::spawn_local(async move {
        while let Ok(message) = read(&mut reader).await {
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

    #[tokio::test]
    async fn the_greeting_is_found_after_a_login_banner() {
        let mut stream = b"Welcome \xff\nno newline".to_vec();
        greet(&mut stream).await.unwrap();
        write(&mut stream, &FromAgent::Drained).await.unwrap();
        let mut reader = stream.as_slice();
        expect_greeting(&mut reader).await.unwrap();
        assert!(matches!(read(&mut reader).await, Ok(FromAgent::Drained)));
    }

    #[tokio::test]
    async fn garbled_messages_are_errors() {
        let huge_text = [10, 0, 0, 0, 1, 253, 255, 255, 255, 255, 255, 255, 255, 127];
        for frame in [
            &[255, 255, 255, 255][..],
            &[1, 0, 0, 0, 99],
            &[2, 0, 0, 0, 6, 0],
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
