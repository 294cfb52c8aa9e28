//! What inference and training share: the variables, the compiled step and the other instances.

use super::compiled_step::CompiledStep;
use super::overlap::waves;
use super::peers::Peers;
use super::pipeline::Pipeline;
use super::update::Batch;
use super::variables::Variables;
use crate::compile::{Lowering, Objective, Plan};
use crate::error::{Error, Result, ensure};
use crate::graph::Graph;
use crate::link::Link;
use crate::options::{DataFlow, SessionOptions};
use crate::program::{Context, Memory, Position, Recorder};
use std::ops::Range;
use std::sync::Arc;

pub(super) struct Engine {
    pub(super) graph: Graph,
    pub(super) flow: DataFlow,
    pub(super) options: SessionOptions,
    pub(super) peers: Peers,
    pub(super) memory: Memory,
    pub(super) variables: Variables,
    pub(super) compiled: CompiledStep,
    /// The real rows of each micro-batch of a run: `[batches, accumulation, replicas]`.
    pub(super) rows: Vec<usize>,
    /// Whether the variables are exchanged in several waves.
    pub(super) has_waves: bool,
    /// The batches taken so far.
    pub(super) step: u64,
    /// The step at which the seed was last set.
    pub(super) seeded_at: u64,
    /// Whether the host wrote weights since the prologue ran.
    pub(super) weights_changed: bool,
    /// Whether an update has changed some of the state and has not finished.
    pub(super) is_half_updated: bool,
}

impl Engine {
    pub(super) fn new(
        graph: &Graph,
        flow: DataFlow,
        options: SessionOptions,
        objective: Option<Objective>,
        link: Box<dyn Link>,
    ) -> Result<Self> {
        let mut peers = Peers::new(link)?;
        // This comes first, so that an instance which then fails to prepare does not leave the
        // others waiting for it here.
        super::agreement::check(graph, &flow, &options, objective, &mut peers)?;
        let mut lowering = Lowering::new(graph, &flow, objective)?;
        let plan = Plan::new(graph, &lowering, &options)?;
        let mut memory = Memory::default();
        let waves = waves(&lowering, &peers);
        let variables = Variables::new(graph, &mut lowering, &waves, &mut memory, &peers)?;
        let compiled = CompiledStep::new(
            graph,
            &flow,
            &options,
            lowering,
            plan,
            peers.local.len(),
            &mut memory,
        )?;
        for variable in &variables.list {
            let initial = graph.tensors[variable.id.index]
                .value()
                .expect("a variable has a value");
            variables.write(
                variable,
                &variables.checked(variable, &variable.name, initial)?,
                &mut memory,
            );
        }
        Ok(Self {
            rows: vec![
                compiled.batch_size;
                flow.batches_per_step * flow.accumulation * peers.total
            ],
            graph: graph.clone(),
            has_waves: waves.iter().any(|&wave| wave > 0),
            step: 0,
            seeded_at: 0,
            weights_changed: true,
            is_half_updated: false,
            flow,
            options,
            peers,
            memory,
            variables,
            compiled,
        })
    }

    /// The step, as random draws count it.
    pub(super) fn steps_since_seed(&self) -> u64 {
        self.step.wrapping_sub(self.seeded_at)
    }

    /// Refuses to go on from weights that belong to no step.
    pub(super) fn check_whole(&self) -> Result<()> {
        if self.is_half_updated {
            return Err(Error::HalfUpdated);
        }
        Ok(())
    }

    /// Checks the inputs, and brings what depends on the weights alone up to date.
    pub(super) fn begin_run(&mut self) -> Result<()> {
        self.check_whole()?;
        for input in &self.compiled.inputs {
            let name = &self.graph.tensors[input.id.index].name;
            ensure!(
                !input.is_missing,
                "input `{name}` is missing; set it before the run"
            );
        }
        if self.weights_changed {
            let context = Context::new(
                self.options.isa,
                &self.compiled.pipeline.pool,
                self.compiled.batch_size,
            );
            self.memory
                .run(&self.compiled.prologue, &context)
                .map_err(|fault| self.graph.blame(fault))?;
            self.weights_changed = false;
        }
        Ok(())
    }

    /// The two halves of the work on batch `index` of a run.
    pub(super) fn begin_batch(
        &mut self,
        index: usize,
        loss_scale: f32,
    ) -> (Computation<'_>, Batch<'_>) {
        let (step, micro_batches) = (
            self.steps_since_seed(),
            self.flow.accumulation * self.peers.total,
        );
        let rows = &self.rows[index * micro_batches..][..micro_batches];
        let computation = Computation {
            graph: &self.graph,
            options: &self.options,
            pipeline: &self.compiled.pipeline,
            recorder: Arc::clone(&self.peers.recorder),
            local: self.peers.local.clone(),
            accumulation: self.flow.accumulation,
            batch: index,
            step,
            rows,
            loss_scale,
        };
        let batch = Batch {
            variables: &self.variables,
            memory: &mut self.memory,
            peers: &mut self.peers,
            pool: &self.compiled.pipeline.pool,
            options: &self.options,
            step,
            rows,
            batch_size: self.compiled.batch_size,
            is_half_updated: &mut self.is_half_updated,
        };
        (computation, batch)
    }

    pub(super) fn hand_back_updated(&mut self, batch: usize) -> Result<()> {
        let mut context = Context::new(
            self.options.isa,
            &self.compiled.pipeline.pool,
            self.compiled.batch_size,
        );
        for micro_batch in 0..self.flow.accumulation * self.peers.local.len() {
            context.position = position(batch, micro_batch, self.flow.accumulation);
            self.memory
                .run(&self.compiled.after_update, &context)
                .map_err(|(_, error)| error)?;
        }
        Ok(())
    }
}

/// Every local micro-batch of one batch.
pub(super) struct Computation<'a> {
    graph: &'a Graph,
    options: &'a SessionOptions,
    pipeline: &'a Pipeline,
    recorder: Arc<Recorder>,
    local: Range<usize>,
    accumulation: usize,
    batch: usize,
    step: u64,
    /// The real rows of each micro-batch: `[accumulation, replicas]`.
    rows: &'a [usize],
    loss_scale: f32,
}

impl Computation<'_> {
    /// `on_progress` hears how many instructions have run for every micro-batch.
    pub(super) fn run(
        &self,
        memory: &mut Memory,
        on_progress: Option<&(dyn Fn(usize) + Sync)>,
    ) -> Result<()> {
        let (count, replicas) = (
            self.accumulation * self.local.len(),
            self.rows.len() / self.accumulation,
        );
        let outcome = self.pipeline.run(memory, count, |micro_batch, pool| {
            let position = position(self.batch, micro_batch, self.accumulation);
            let replica = self.local.start + position.local_replica;
            Context {
                isa: self.options.isa,
                pool,
                recorder: Some(&self.recorder),
                on_progress: on_progress.filter(|_| micro_batch + 1 == count),
                position,
                rows: self.rows[position.accumulation * replicas + replica],
                loss_scale: self.loss_scale,
                coordinates: [
                    self.options.seed,
                    self.step,
                    position.accumulation as u64,
                    replica as u64,
                ],
            }
        });
        outcome.map_err(|fault| self.graph.blame(fault))
    }
}

/// A replica takes all its micro-batches before the next starts, while its gradients are in cache.
fn position(batch: usize, micro_batch: usize, accumulation: usize) -> Position {
    Position {
        batch,
        accumulation: micro_batch % accumulation,
        local_replica: micro_batch / accumulation,
        slot: 0,
    }
}
