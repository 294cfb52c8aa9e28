//! Node 0 waits for the launchers of the other nodes.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr};

use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::{HANDSHAKE_WAIT, JoinOffer, JoinRequest, NOTICE_AFTER};
use crate::config::Config;
use crate::connections::Joined;
use crate::options::MAX_INSTANCES;
use crate::output::Console;
use crate::protocol::{self, ToAgent};
use crate::route::Route;
use crate::silence::until;
use crate::sys::{network, ports};

/// Hands each node to `admit` as it comes. The master port is free again on return.
pub(crate) async fn gather(
    config: &Config,
    job_id: &str,
    console: &Console,
    mut admit: impl FnMut(Joined),
) -> Result<(), String> {
    let (nodes, master_port) = (
        config.options.torchrun.nnodes,
        config.options.torchrun.meeting_port(),
    );
    let cannot_listen = |error: io::Error| match error.kind() {
        io::ErrorKind::AddrInUse => ports::taken_message(master_port),
        _ => format!("cannot listen on port {master_port} (--master-port): {error}"),
    };
    // The program will need the master port. So a node connects there only to learn a second
    // port, on which it joins and stays connected.
    let master = listen(config, master_port).await.map_err(cannot_listen)?;
    let joining = listen(config, 0).await.map_err(cannot_listen)?;
    let offer = JoinOffer {
        port: joining.local_addr().map_err(cannot_listen)?.port(),
        job_id: job_id.into(),
    };

    let mut missing: BTreeSet<u32> = (1..nodes).collect();
    let (mut offers, mut requests) = (JoinSet::new(), JoinSet::new());
    let deadline = Instant::now() + super::join_timeout(config);
    let mut notice_at = Some(Instant::now() + NOTICE_AFTER);
    while !missing.is_empty() {
        tokio::select! {
            Ok((stream, _)) = master.accept() => {
                offers.spawn(timeout(HANDSHAKE_WAIT, send_offer(stream, offer.clone())));
            }
            Ok((stream, _)) = joining.accept() => {
                requests.spawn(timeout(HANDSHAKE_WAIT, read_request(stream)));
            }
            Some(_) = offers.join_next() => {}
            Some(heard) = requests.join_next() => {
                let Ok(Ok(Ok((request, node)))) = heard else { continue };
                match objection(&request, nodes, &missing, job_id) {
                    Some(objection) => turn_away(node.stream, objection, console).await,
                    None => {
                        missing.remove(&request.rank);
                        admit(node);
                    }
                }
            }
            () = until(notice_at) => {
                let missing = listed(&missing);
                console.note(format!("poprun-rs: waiting on port {master_port} for {missing}"));
                notice_at = None;
            }
            () = sleep_until(deadline) => {
                let seconds = super::join_timeout(config).as_secs_f64();
                return Err(format!(
                    "{} did not join on port {master_port} within {seconds} s (--timeout)",
                    listed(&missing)
                ));
            }
        }
    }
    offers.shutdown().await;
    Ok(())
}

/// Listens on loopback only if the master address is `localhost` or a loopback address. Any other
/// name could resolve to 127.0.1.1 here and to the real address elsewhere.
async fn listen(config: &Config, port: u16) -> io::Result<TcpListener> {
    let master = config
        .options
        .torchrun
        .master_host()
        .filter(|&host| host != "localhost");
    match master.map_or(Ok(Ipv4Addr::LOCALHOST.into()), str::parse::<IpAddr>) {
        Ok(address) if address.is_loopback() => TcpListener::bind((address, port)).await,
        _ => network::listen_everywhere(port).await,
    }
}

async fn send_offer(mut stream: TcpStream, offer: JoinOffer) -> io::Result<()> {
    protocol::greet(&mut stream).await?;
    protocol::write(&mut stream, &offer).await?;
    // Wait for the other end to close. The end that closes first stays in TIME_WAIT, which would
    // keep the program from binding the master port.
    stream.read_u8().await.map(drop)
}

async fn read_request(mut stream: TcpStream) -> io::Result<(JoinRequest, Joined)> {
    stream.set_nodelay(true)?;
    let request: JoinRequest = protocol::read(&mut stream).await?;
    let route = Route {
        launcher: stream.local_addr()?.ip().to_canonical(),
        host: stream.peer_addr()?.ip().to_canonical(),
    };
    let node = Joined {
        rank: request.rank as usize,
        instances: request.instances,
        route,
        stream,
    };
    Ok((request, node))
}

fn objection(
    request: &JoinRequest,
    nodes: u32,
    missing: &BTreeSet<u32>,
    job_id: &str,
) -> Option<String> {
    let rank = request.rank;
    let reason = if request.proof != super::proof(job_id, rank) {
        "its POPDIST_SECRET is not that of node 0".into()
    } else if request.nodes != nodes {
        format!("it has --nnodes {}, and node 0 has {nodes}", request.nodes)
    } else if !missing.contains(&rank) {
        "another launcher has that --node-rank".into()
    } else if !(1..=MAX_INSTANCES).contains(&request.instances) {
        format!("it asks for {} instances", request.instances)
    } else {
        return None;
    };
    Some(format!("node {rank} cannot join: {reason}"))
}

async fn turn_away(mut stream: TcpStream, objection: String, console: &Console) {
    for message in [
        ToAgent::Note(format!("error: {objection}")),
        ToAgent::Finish { status: 2 },
    ] {
        let _ = protocol::write(&mut stream, &message).await;
    }
    console.note(format!("poprun-rs: {objection}"));
}

fn listed(ranks: &BTreeSet<u32>) -> String {
    ranks
        .iter()
        .map(|rank| format!("node {rank}"))
        .collect::<Vec<_>>()
        .join(", ")
}
