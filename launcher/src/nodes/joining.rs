//! How the launcher of another node finds node 0.

use std::io::{self, ErrorKind};
use std::time::Duration;

use popdist::net::{self, Address, Socket};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::{HANDSHAKE_WAIT, JoinOffer, JoinRequest, NOTICE_AFTER, Terms};
use crate::config::Config;
use crate::output::Console;
use crate::protocol;

const RETRY_AFTER: Duration = Duration::from_millis(50);

/// Keeps trying, since node 0 may start later, or be out of reach for a while. An error comes with
/// the status to exit with.
pub(super) async fn join(
    config: &Config,
    console: &Console,
    is_coming_back: bool,
) -> Result<Socket, (String, u8)> {
    let host = config.options.torchrun.master_host().unwrap_or("127.0.0.1");
    let port = config.options.torchrun.meeting_port();
    let patience = match &config.elastic {
        Some(elastic) if is_coming_back => elastic.join_timeout,
        Some(elastic) => elastic.first_join_timeout,
        None => config.options.join_timeout(),
    };
    let (started, mut has_noted) = (Instant::now(), is_coming_back);
    loop {
        let attempt = timeout(HANDSHAKE_WAIT.min(patience), request(config, host, port));
        let error = match attempt.await {
            Ok(Ok(socket)) => return Ok(socket),
            Ok(Err(error)) => error,
            Err(elapsed) => elapsed.into(),
        };
        let place = format!("node 0 at {host}, port {port}");
        match error.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::InvalidData if is_coming_back => {
                return Err(("node 0 has gone".into(), 1));
            }
            ErrorKind::PermissionDenied if error.raw_os_error().is_none() => {
                return Err((
                    format!("cannot join {place}: it has another POPDIST_SECRET"),
                    2,
                ));
            }
            kind if kind == ErrorKind::InvalidData || started.elapsed() >= patience => {
                return Err((format!("cannot join {place}: {error}"), 1));
            }
            _ => {}
        }
        if started.elapsed() >= NOTICE_AFTER && !std::mem::replace(&mut has_noted, true) {
            let seconds = patience.as_secs_f64();
            console.note(format!(
                "poprun-rs: waiting for {place}, up to {seconds} s: {error}"
            ));
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

async fn request(config: &Config, host: &str, port: u16) -> io::Result<Socket> {
    let mut master = BufReader::new(TcpStream::connect((host, port)).await?);
    protocol::expect_greeting(&mut master)
        .await
        .map_err(|reason| io::Error::new(ErrorKind::InvalidData, reason))?;
    let offer: JoinOffer = protocol::read(&mut master).await?;
    let address = Address::Tcp((master.into_inner().peer_addr()?.ip(), offer.port).into());
    let socket = net::dial(&[address], &super::credentials(config)).await?;
    let request = JoinRequest {
        terms: Terms::of(config),
        rank: (config.options.torchrun.node_rank).filter(|_| config.elastic.is_none()),
        instances: config.own_instances,
    };
    socket.send(&request).await?;
    Ok(socket)
}
