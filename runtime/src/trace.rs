//! A record of where a session's time goes.

use crate::cpu::threads::lock;
use crate::graph::Graph;
use std::sync::Mutex;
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

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Work {
    Node { index: usize, is_backward: bool },
    Named(&'static str, Phase),
}

/// Collects spans while tracing is on, from any thread.
#[derive(Default)]
pub(crate) struct Recorder(Option<Mutex<Vec<(Work, Instant, Instant)>>>);

impl Recorder {
    pub(crate) fn started() -> Self {
        Self(Some(Mutex::default()))
    }

    /// Notes that `work` ran from `start` until now.
    pub(crate) fn record(&self, work: Work, start: Instant) {
        let Some(events) = &self.0 else { return };
        let (end, mut events) = (Instant::now(), lock(events));
        match events.last_mut() {
            // The kernels of one op make one span.
            Some(last) if last.0 == work && start - last.2 < Duration::from_micros(5) => {
                last.2 = end
            }
            _ => events.push((work, start, end)),
        }
    }

    pub(crate) fn into_spans(self, graph: &Graph, ipu_of: impl Fn(usize) -> usize) -> Vec<Span> {
        let (now, wall_clock) = (Instant::now(), SystemTime::now());
        let events = self
            .0
            .map(|events| std::mem::take(&mut *lock(&events)))
            .unwrap_or_default();
        let spans = events.into_iter().map(|(work, start, end)| {
            let (name, tensor, phase, ipu) = match work {
                Work::Named(name, phase) => (name, None, phase, 0),
                Work::Node { index, is_backward } => {
                    let node = graph.nodes.get(index);
                    let tensor = node.map(|node| graph.tensors[node.outputs[0].index].name.clone());
                    let phase = if is_backward {
                        Phase::Backward
                    } else {
                        Phase::Forward
                    };
                    (
                        node.map_or("Identity", |node| node.operator.name),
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
}
