//! Counts what training does with a model's values.

use std::collections::HashSet;
use std::fmt;

use anyhow::Result;
use poprun_runtime::{Graph, Node, TensorId, TensorInfo};

use crate::scoring::first_output;
use crate::scoring::rewrite::needed_by;

#[derive(Clone, Debug, Default)]
pub struct Census {
    pub trained: usize,
    /// The trained variables outside a new head.
    pub inherited: Vec<TensorId>,
    /// The running means and variances that follow the batches.
    pub statistics: usize,
    /// Their names.
    pub moving: Vec<String>,
    /// What is frozen, and what the loss does not depend on.
    pub fixed: usize,
    /// Whether a batch norm that follows the batches has one value for each channel of a batch.
    pub normalises_single_values: bool,
}

impl Census {
    pub fn new(graph: &Graph, frozen: &[TensorId], new_head: &[String]) -> Result<Self> {
        let (nodes, needed) = needed_by(graph, &[first_output(graph)?]);
        let is_free = |id: &TensorId| needed.contains(id) && !frozen.contains(id);
        let statistics_of =
            |node: &Node| Vec::from_iter(node.inputs().iter().skip(3).flatten().copied());
        let (mut census, mut statistics, mut moving) =
            (Self::default(), HashSet::new(), HashSet::new());
        for node in nodes
            .iter()
            .filter(|node| node.op_type() == "BatchNormalization")
        {
            let own = statistics_of(node);
            if own.iter().all(is_free) {
                let shape = graph.info(node.outputs()[0])?.shape();
                census.normalises_single_values |= shape.iter().product::<usize>() == shape[1];
                moving.extend(own.clone());
            }
            statistics.extend(own);
        }
        for variable in graph.variables() {
            let (id, len) = (variable.id(), len_of(variable));
            if moving.contains(&id) {
                census.statistics += len;
                census.moving.push(variable.name().into());
            } else if statistics.contains(&id) || !is_free(&id) {
                census.fixed += len;
            } else {
                census.trained += len;
                let is_new = new_head.iter().any(|name| name == variable.name());
                census.inherited.extend((!is_new).then_some(id));
            }
        }
        Ok(census)
    }
}

pub fn len_of(variable: &TensorInfo) -> usize {
    variable.shape().iter().product()
}

impl fmt::Display for Census {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} trained, {} fixed", self.trained, self.fixed)?;
        match self.statistics {
            0 => Ok(()),
            count => write!(out, ", {count} running statistics"),
        }
    }
}
