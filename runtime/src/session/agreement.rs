//! Makes sure, before the first step, that every instance prepared the same thing.

use super::peers::{Peers, ReplicaTable};
use crate::compile::Objective;
use crate::error::{Result, ensure};
use crate::graph::{Graph, Role, TensorInfo};
use crate::link::ReplicaSet;
use crate::options::{DataFlow, SessionOptions};
use crate::random::{digest, digest_bytes};
use std::fmt::Debug;

fn of_text(value: impl Debug) -> u64 {
    digest_bytes(format!("{value:?}").as_bytes())
}

fn of_values<'a>(tensors: impl Iterator<Item = &'a TensorInfo>) -> u64 {
    digest(
        tensors
            .filter_map(TensorInfo::value)
            .map(|value| digest_bytes(value.to_words().bytes())),
    )
}

fn of_graph(graph: &Graph) -> u64 {
    let tensors = graph.tensors.iter().map(|info| {
        let settings = if let Role::Variable(_, settings) = info.role {
            Some(settings)
        } else {
            None
        };
        of_text((&info.name, info.dtype, &info.shape, settings))
    });
    let constants = of_values(graph.tensors.iter().filter(|info| !info.is_variable()));
    digest(tensors.chain([of_text(&graph.nodes), constants]))
}

/// Threads, stages and the kernel set may differ, since they change no result.
pub(super) fn check(
    graph: &Graph,
    flow: &DataFlow,
    options: &SessionOptions,
    objective: Option<Objective>,
    peers: &mut Peers,
) -> Result<()> {
    if peers.holds(ReplicaSet::all(peers.total)) {
        return Ok(());
    }
    let parts = [
        ("graphs", of_graph(graph)),
        ("initial weights", of_values(graph.variables())),
        ("data flows", of_text(flow)),
        (
            "session options",
            of_text((
                options.seed,
                options.stochastic_rounding,
                options.bf16_products,
                options.reduction,
            )),
        ),
        (
            "losses or optimizers",
            of_text(objective.map(|objective| (objective.loss, objective.optimizer))),
        ),
    ];
    let digests = parts.map(|(_, digest)| digest);
    let own: &[f32] = bytemuck::cast_slice(&digests);
    let mut table = ReplicaTable::new(peers.total, own.len());
    peers
        .local
        .clone()
        .for_each(|replica| table.entry_mut(replica).copy_from_slice(own));
    peers.gather_table(&mut table)?;
    for (part, (name, _)) in parts.iter().enumerate() {
        let bits =
            |replica| bytemuck::cast_slice::<f32, u32>(&table.entry(replica)[2 * part..][..2]);
        for replica in 1..peers.total {
            ensure!(
                bits(replica) == bits(0),
                "the instances that hold replicas 0 and {replica} prepared different {name}; run the same program with the same settings on each"
            );
        }
    }
    Ok(())
}
