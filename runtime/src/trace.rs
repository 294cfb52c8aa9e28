//! A record of where a session's time goes.

use crate::graph::Graph;
use crate::program::{Recorder, Work};
use std::time::{Duration, Instant, SystemTime};

/// The kind of work in a [`Span`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// An op.
    Forward,
    /// An op's gradients.
    Backward,
    /// An exchange with other instances, with the wait for them.
    Communication,
    /// The optimizer.
    Update,
}

/// One stretch of work on one stage.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Span {
    /// The op's type, or the name of a part of the update.
    pub name: &'static str,
    /// The op's first output. Ops that were fused into it have no span of their own.
    pub tensor: Option<String>,
    /// The kind of work.
    pub phase: Phase,
    /// The stage that did it.
    pub ipu: usize,
    /// When it began, by this host's clock.
    pub start: SystemTime,
    /// How long it took.
    pub duration: Duration,
}

pub(crate) fn spans(
    recorder: &Recorder,
    graph: &Graph,
    ipu_of: impl Fn(usize) -> usize,
) -> Vec<Span> {
    let (now, wall_clock) = (Instant::now(), SystemTime::now());
    let spans = recorder
        .take_events()
        .into_iter()
        .map(|(work, start, end)| {
            let (name, tensor, phase, ipu) = match work {
                Work::Exchange(name) => (name, None, Phase::Communication, 0),
                Work::Update => ("optimizer", None, Phase::Update, 0),
                Work::Node { index, is_backward } => {
                    let node = graph.nodes.get(index);
                    let tensor = node.map(|node| graph.tensors[node.outputs[0].index].name.clone());
                    let phase = if is_backward {
                        Phase::Backward
                    } else {
                        Phase::Forward
                    };
                    (
                        node.map_or("Identity", |node| node.op_type),
                        tensor,
                        phase,
                        ipu_of(index),
                    )
                }
            };
            Span {
                name,
                tensor,
                phase,
                ipu,
                start: wall_clock - (now - start),
                duration: end - start,
            }
        });
    spans.collect()
}
