//! Which stage each op runs on, and the memory that this puts there.

use super::lowering::{Change, Lowering, Objective};
use super::split::{proportions, split};
use crate::error::{Result, ensure};
use crate::graph::{Graph, TensorId};
use crate::optimizer::Optimizer;
use crate::options::{DataFlow, SessionOptions};
use serde::Serialize;
use std::collections::{HashMap, HashSet};
use std::fmt;

/// Bytes for one replica and one micro-batch. An `f16` element takes four, as it is held.
#[derive(Clone, Copy, Debug, Default, Serialize)]
struct Cost {
    weights: usize,
    optimizer_state: usize,
    saved_activations: usize,
}

impl Cost {
    fn total(self) -> usize {
        self.weights + self.optimizer_state + self.saved_activations
    }
}

#[derive(Clone, Debug, Serialize)]
struct PlannedTensor {
    name: String,
    shape: Vec<usize>,
}

#[derive(Clone, Debug, Serialize)]
struct Placement {
    #[serde(rename = "__ipu_number")]
    ipu: usize,
}

#[derive(Clone, Debug, Serialize)]
struct PlannedOp {
    #[serde(rename = "type")]
    op_type: &'static str,
    inputs: Vec<PlannedTensor>,
    outputs: Vec<PlannedTensor>,
    attributes: Placement,
    bytes: Cost,
}

/// A graph's split over the stages of a replica.
///
/// It displays as a table, and serialises as PopART's IR does: `maingraph` lists the ops, each
/// with `type`, `inputs[].name` and `attributes.__ipu_number`.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    maingraph: Vec<PlannedOp>,
    #[serde(rename = "ipu_bytes")]
    stages: Vec<Cost>,
}

impl Plan {
    /// The split that an inference session would use. Nothing is allocated or run.
    pub fn inference(graph: &Graph, options: &SessionOptions) -> Result<Self> {
        Self::new(
            graph,
            &Lowering::new(graph, &DataFlow::new(1), None)?,
            options,
        )
    }

    /// The split that a training session would use. Nothing is allocated or run.
    pub fn training(
        graph: &Graph,
        loss: TensorId,
        optimizer: &Optimizer,
        options: &SessionOptions,
    ) -> Result<Self> {
        let objective = Objective {
            loss,
            optimizer,
            reduction: options.reduction,
        };
        Self::new(
            graph,
            &Lowering::new(graph, &DataFlow::new(1), Some(objective))?,
            options,
        )
    }

    /// The stage of each of [`Graph::nodes`].
    pub fn ipus(&self) -> impl ExactSizeIterator<Item = usize> {
        self.maingraph.iter().map(|op| op.attributes.ipu)
    }

    /// The bytes that each stage holds for one replica and one micro-batch.
    pub fn stage_bytes(&self) -> impl ExactSizeIterator<Item = usize> {
        self.stages.iter().map(|cost| cost.total())
    }

    pub(crate) fn ipu_of(&self, node: usize) -> usize {
        self.maingraph.get(node).map_or(0, |op| op.attributes.ipu)
    }

    pub(crate) fn new(
        graph: &Graph,
        lowering: &Lowering,
        options: &SessionOptions,
    ) -> Result<Self> {
        options.check()?;
        let costs = costs(graph, lowering);
        let ipus = assign(graph, &costs, options)?;
        let mut stages = vec![Cost::default(); options.ipus_per_replica];
        for (&ipu, cost) in ipus.iter().zip(&costs) {
            stages[ipu].weights += cost.weights;
            stages[ipu].optimizer_state += cost.optimizer_state;
            stages[ipu].saved_activations += cost.saved_activations;
        }
        for (ipu, bytes) in stages.iter().map(|cost| cost.total()).enumerate() {
            let cap = options.max_stage_bytes.unwrap_or(usize::MAX);
            ensure!(
                bytes <= cap,
                "IPU {ipu} needs {bytes} bytes, over the cap of {cap}; use more IPUs per replica or a smaller batch"
            );
        }
        let tensor = |id: &TensorId| {
            let info = &graph.tensors[id.index];
            PlannedTensor {
                name: info.name.clone(),
                shape: info.shape.clone(),
            }
        };
        let ops = graph
            .nodes
            .iter()
            .zip(ipus)
            .zip(costs)
            .map(|((node, ipu), bytes)| PlannedOp {
                op_type: node.op_type,
                inputs: node.inputs.iter().flatten().map(tensor).collect(),
                outputs: node.outputs.iter().map(tensor).collect(),
                attributes: Placement { ipu },
                bytes,
            });
        Ok(Self {
            maingraph: ops.collect(),
            stages,
        })
    }
}

/// Charges each variable and each saved activation to the first op that needs it.
fn costs(graph: &Graph, lowering: &Lowering) -> Vec<Cost> {
    let program = &lowering.program;
    let mut costs = vec![Cost::default(); graph.nodes.len()];
    for variable in &lowering.variables {
        let Some(first) = graph
            .nodes
            .iter()
            .position(|node| node.inputs.contains(&Some(variable.id)))
        else {
            continue;
        };
        costs[first].weights += program.bytes(variable.home);
        if let Some((Change::Trained(rule), _)) = variable.change {
            costs[first].optimizer_state += program.bytes(variable.home) * rule.state_names().len();
        }
    }
    let (backward, forward): (Vec<_>, Vec<_>) =
        program.steps.iter().partition(|step| step.is_backward);
    let activations: HashSet<_> = forward.iter().flat_map(|step| &step.outputs).collect();
    let mut saved = HashMap::new();
    for step in backward {
        // Scalars are left out, so that a bare loss does not count as a place to cut.
        for &input in step
            .inputs
            .iter()
            .filter(|&input| activations.contains(input) && program.len(*input) > 1)
        {
            let first = saved.entry(input).or_insert(step.node);
            *first = step.node.min(*first);
        }
    }
    for (buffer, node) in saved {
        costs[node].saved_activations += program.bytes(buffer);
    }
    costs
}

fn assign(graph: &Graph, costs: &[Cost], options: &SessionOptions) -> Result<Vec<usize>> {
    let stages = options.ipus_per_replica;
    if graph.nodes.iter().all(|node| node.ipu.is_none()) {
        let totals: Vec<usize> = costs.iter().map(|cost| cost.total()).collect();
        return split(&totals, &proportions(&options.split_ratios, stages)?);
    }
    ensure!(
        options.split_ratios.is_empty(),
        "split ratios do not apply to a graph that is placed by hand"
    );
    let placed = graph.nodes.iter().map(|node| {
        let ipu = node.ipu.unwrap_or(0);
        ensure!(
            ipu < stages,
            "{} is placed on IPU {ipu}, but a replica has {stages}; raise the IPUs per replica",
            graph.describe(node.op_type(), &node.inputs)
        );
        Ok(ipu)
    });
    placed.collect()
}

fn size(bytes: usize) -> String {
    match bytes {
        ..1024 => format!("{bytes} B"),
        1024..1_048_576 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        _ => format!("{:.1} MiB", bytes as f64 / 1_048_576.0),
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        for (ipu, cost) in self.stages.iter().enumerate() {
            let [total, weights, state, saved] = [
                cost.total(),
                cost.weights,
                cost.optimizer_state,
                cost.saved_activations,
            ]
            .map(size);
            writeln!(
                formatter,
                "IPU {ipu}: {total} (weights {weights}, optimizer state {state}, saved activations {saved})"
            )?;
            for op in self.maingraph.iter().filter(|op| op.attributes.ipu == ipu) {
                let inputs: Vec<_> = op
                    .inputs
                    .iter()
                    .map(|input| input.name.escape_debug().to_string())
                    .collect();
                let (bytes, shape) = (size(op.bytes.total()), &op.outputs[0].shape);
                writeln!(
                    formatter,
                    "  {bytes:>10}  {}({}) -> {shape:?}",
                    op.op_type,
                    inputs.join(", ")
                )?;
            }
        }
        Ok(())
    }
}
