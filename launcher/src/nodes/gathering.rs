//! Node 0 waits for the launchers of a job whose nodes are fixed.

use std::collections::BTreeSet;

use tokio::time::{Instant, sleep_until};

use super::NOTICE_AFTER;
use super::door::{Door, turn_away};
use crate::config::Config;
use crate::connections::Joined;
use crate::output::Console;
use crate::silence::until;

/// Hands each node to `admit` as it comes, with its rank. The master port is free again on return.
pub(crate) async fn gather(
    mut door: Door,
    config: &Config,
    console: &Console,
    mut admit: impl FnMut(usize, Joined),
) -> Result<(), String> {
    let (torchrun, patience) = (&config.options.torchrun, config.options.join_timeout());
    let port = torchrun.meeting_port();
    let mut missing: BTreeSet<u32> = (1..torchrun.nnodes.most).collect();
    let deadline = Instant::now() + patience;
    let mut notice_at = Some(Instant::now() + NOTICE_AFTER);
    while !missing.is_empty() {
        tokio::select! {
            visit = door.next() => {
                let objection = match visit {
                    Ok(node) => match node.rank.filter(|rank| missing.remove(rank)) {
                        Some(rank) => {
                            admit(rank as usize, node);
                            continue;
                        }
                        None => turn_away(node, "another launcher has that --node-rank").await,
                    },
                    Err(objection) => objection,
                };
                console.note(format!("poprun-rs: {objection}"));
            }
            () = until(notice_at) => {
                let missing = listed(&missing);
                console.note(format!("poprun-rs: waiting on port {port} for {missing}"));
                notice_at = None;
            }
            () = sleep_until(deadline) => {
                let (missing, seconds) = (listed(&missing), patience.as_secs_f64());
                return Err(format!("{missing} did not join on port {port} within {seconds} s (--timeout)"));
            }
        }
    }
    door.close().await;
    Ok(())
}

fn listed(ranks: &BTreeSet<u32>) -> String {
    ranks
        .iter()
        .map(|rank| format!("node {rank}"))
        .collect::<Vec<_>>()
        .join(", ")
}
