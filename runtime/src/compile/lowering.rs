//! Turns a graph, its anchors and its loss into one program for a micro-batch.

use super::autodiff::differentiate;
use super::narrowing::Narrowing;
use super::passes::remove_reshapes;
use crate::error::{Result, ensure, invalid};
use crate::graph::{Graph, Role, TensorId, TensorInfo};
use crate::kernels::copy::{Collect, Duplicate};
use crate::kernels::elementwise::{Mul, RoundHalf};
use crate::kernels::loss::Seed;
use crate::optimizer::{Optimizer, UpdateRule};
use crate::options::{Anchor, AnchorKind, DataFlow, GradientReduction};
use crate::program::{BufferId, Program, Source, Value};
use crate::tensor::{DType, Lane};
use std::sync::Arc;

/// What a training session minimises, and how.
#[derive(Clone, Copy)]
pub(crate) struct Objective<'a> {
    pub(crate) loss: TensorId,
    pub(crate) optimizer: &'a Optimizer,
    pub(crate) reduction: GradientReduction,
}

/// What a step does to a variable.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    Trained(UpdateRule),
    /// A running average that keeps this fraction of its old value.
    Averaged(f32),
}

pub(crate) struct LoweredVariable {
    pub(crate) id: TensorId,
    pub(crate) home: BufferId,
    /// The home's axis `i` is the variable's axis `order[i]`.
    pub(crate) order: Vec<usize>,
    /// What a step does to it, and the buffer that receives one replica's gradient or sample for
    /// that.
    pub(crate) change: Option<(Change, BufferId)>,
}

/// A program whose external buffers still need their places.
pub(crate) struct Lowering {
    pub(crate) program: Program,
    pub(crate) inputs: Vec<(TensorId, BufferId)>,
    pub(crate) variables: Vec<LoweredVariable>,
    /// Where each anchored value and gradient arrives.
    pub(crate) anchors: Vec<(Anchor, BufferId)>,
    /// Where the loss arrives, weighted by its rows.
    pub(crate) loss: Option<BufferId>,
    values: Vec<Value>,
}

pub(crate) fn collect_as(kind: AnchorKind) -> Collect {
    if kind == AnchorKind::Sum {
        Collect::SumOverRun
    } else {
        Collect::Latest
    }
}

impl Lowering {
    pub(crate) fn new(
        graph: &Graph,
        flow: &DataFlow,
        objective: Option<Objective>,
    ) -> Result<Self> {
        flow.check(graph, objective.is_some())?;
        let mut lowering = Self {
            program: Program::new(objective.is_some(), graph.batch_size()),
            inputs: Vec::new(),
            variables: Vec::new(),
            anchors: Vec::new(),
            loss: None,
            values: Vec::new(),
        };
        lowering.forward(graph, flow, objective.map(|objective| objective.optimizer))?;
        if let Some(objective) = objective {
            lowering.backward(graph, flow, objective)?;
        }
        lowering.program.remove_dead_steps();
        remove_reshapes(&mut lowering.program);
        Ok(lowering)
    }

    fn forward(
        &mut self,
        graph: &Graph,
        flow: &DataFlow,
        optimizer: Option<&Optimizer>,
    ) -> Result<()> {
        let narrowing = match optimizer {
            Some(_) => Narrowing::none(graph),
            None => Narrowing::new(graph, flow),
        };
        // Tensors are numbered in the order that they were added, and so are the nodes.
        let mut nodes = graph.nodes.iter().enumerate();
        while let Some(info) = graph.tensors.get(self.values.len()) {
            if let Some(value) = self.source(info, optimizer) {
                self.values.push(value);
                continue;
            }
            let (index, node) = nodes.next().expect("a node for each computed tensor");
            self.program.node = index;
            let inputs: Vec<_> = node
                .inputs
                .iter()
                .map(|input| input.map(|id| self.values[id.index].clone()))
                .collect();
            let outputs = narrowing.lower(&mut self.program, graph, node, inputs);
            for (mut value, &id) in outputs
                .map_err(|error| graph.blame((index, error)))?
                .into_iter()
                .zip(&node.outputs)
            {
                // A tensor may share its buffer with others, but must not share their gradients.
                if flow
                    .anchors
                    .iter()
                    .any(|(anchor, _)| *anchor == Anchor::Gradient(id))
                {
                    let shape = self.program.shape(value.buffer);
                    value.buffer =
                        self.program
                            .emit(Duplicate, &[value.buffer], Lane::Float, &shape);
                }
                self.values.push(value);
            }
        }
        for &(anchor, kind) in &flow.anchors {
            if let Anchor::Value(id) = anchor {
                self.hand_back(anchor, kind, &self.values[id.index].clone());
            }
        }
        let homes = self
            .program
            .variables()
            .map(|(index, home, order)| LoweredVariable {
                id: graph.tensors[index].id,
                home,
                order: order.to_vec(),
                change: None,
            });
        self.variables = homes.collect();
        self.variables.sort_by_key(|variable| variable.id.index);
        Ok(())
    }

    /// The value of a tensor that no node computes.
    fn source(&mut self, info: &TensorInfo, optimizer: Option<&Optimizer>) -> Option<Value> {
        let (program, lane) = (&mut self.program, info.dtype.lane());
        let buffer = match &info.role {
            Role::Computed => return None,
            Role::Constant(value) => program.constant(Arc::clone(value)),
            Role::Variable(_, settings) => {
                let source = Source::Variable {
                    index: info.id.index,
                    order: (0..info.shape.len()).collect(),
                };
                let buffer = program.add_source(lane, &info.shape, source);
                program.buffer_mut(buffer).fixed = !program.is_training && settings.copies() == 1;
                program.buffer_mut(buffer).frozen =
                    optimizer.is_some_and(|optimizer| optimizer.rule_for(info.id).is_none());
                buffer
            }
            Role::Input => {
                let buffer = program.add_source(lane, &info.shape, Source::External);
                program.buffer_mut(buffer).from_input = true;
                self.inputs.push((info.id, buffer));
                // The host may have written any f32.
                if info.dtype == DType::F16 {
                    program.map(RoundHalf, buffer)
                } else {
                    buffer
                }
            }
        };
        Some(program.value(buffer, info.dtype))
    }

    fn hand_back(&mut self, anchor: Anchor, kind: AnchorKind, value: &Value) {
        let dense = self.program.dense(value);
        self.anchors
            .push((anchor, self.program.collect(dense, collect_as(kind))));
    }

    /// A tensor in the buffer at which all of its gradient arrives.
    fn home_of(&self, id: TensorId) -> Value {
        let value = &self.values[id.index];
        match self.variables.iter().find(|variable| variable.id == id) {
            Some(variable) => self
                .program
                .value_in(variable.home, value.dtype, &variable.order),
            None => value.clone(),
        }
    }

    fn backward(&mut self, graph: &Graph, flow: &DataFlow, objective: Objective) -> Result<()> {
        objective.optimizer.check(graph)?;
        let TensorInfo {
            name, dtype, shape, ..
        } = graph
            .info(objective.loss)
            .map_err(|error| error.within("loss"))?;
        let loss = self.values[objective.loss.index].clone();
        ensure!(
            dtype.is_float() && loss.len() == 1,
            "the loss `{name}` must be one float, not {dtype}{shape:?}"
        );
        let how = if flow.accumulation == 1 {
            Collect::Latest
        } else {
            Collect::SumOverStep
        };

        let program = &mut self.program;
        program.is_backward = true;
        let [seed, weight] = [&program.shape(loss.buffer)[..], &[]]
            .map(|shape| program.add_buffer(Lane::Float, shape));
        program.push(
            Seed {
                batch_size: program.batch_size,
                is_mean: objective.reduction == GradientReduction::Mean,
            },
            &[],
            &[seed, weight],
        );
        let collect_weighted = |program: &mut Program, buffer| {
            let weighted = program.zip(Mul, buffer, weight);
            program.collect(weighted, how)
        };
        self.loss = Some(collect_weighted(program, loss.buffer));

        let statistics = std::mem::take(&mut program.statistics);
        let mut trained = Vec::new();
        for (index, variable) in self.variables.iter_mut().enumerate() {
            let Some(rule) = objective.optimizer.rule_for(variable.id) else {
                continue;
            };
            match statistics
                .iter()
                .find(|statistic| statistic.variable == variable.home)
            {
                Some(statistic) => {
                    variable.change = Some((
                        Change::Averaged(statistic.momentum),
                        collect_weighted(program, statistic.sample),
                    ));
                }
                None => trained.push((index, rule)),
            }
        }

        let anchored: Vec<_> = flow
            .anchors
            .iter()
            .filter(|(anchor, _)| matches!(anchor, Anchor::Gradient(_)))
            .collect();
        let of_anchors = anchored
            .iter()
            .map(|(anchor, _)| self.home_of(anchor.tensor()).buffer);
        let wanted: Vec<_> = trained
            .iter()
            .map(|&(index, _)| self.variables[index].home)
            .chain(of_anchors)
            .collect();
        let gradients = differentiate(&mut self.program, loss.buffer, seed, wanted)
            .map_err(|fault| graph.blame(fault))?;
        for (index, rule) in trained {
            let variable = &mut self.variables[index];
            let sink = gradients
                .get(&variable.home)
                .map(|&gradient| self.program.collect(gradient, how));
            variable.change = sink.map(|sink| (Change::Trained(rule), sink));
        }
        for &(anchor, kind) in anchored {
            let (home, described) = (self.home_of(anchor.tensor()), anchor.describe(graph)?);
            let gradient = gradients.get(&home.buffer);
            let gradient = gradient.ok_or_else(|| {
                invalid!("cannot anchor {described}: the loss does not depend on it")
            })?;
            self.hand_back(anchor, kind, &home.with_buffer(*gradient));
        }
        Ok(())
    }
}
