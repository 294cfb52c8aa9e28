//! What inference and training share: a prepared program with its memory and threads.

use super::peers::Peers;
use super::pipeline::Pipeline;
use super::variables::Variables;
use crate::compile::{Lowering, Objective, Plan, collect_as, passes};
use crate::error::{Result, ensure};
use crate::graph::{Graph, TensorId};
use crate::link::Link;
use crate::options::{Anchor, AnchorKind, DataFlow, SessionOptions};
use crate::program::{
    AreaId, BufferId, Context, Executable, Instruction, Memory, Position, Program, Rows, Source,
};
use crate::tensor::DType;

/// An input or an anchor as the host sees it.
pub(super) struct Port {
    pub(super) area: AreaId,
    pub(super) dtype: DType,
    /// With the leading axes of length 1 dropped.
    pub(super) shape: Vec<usize>,
}

pub(super) struct Input {
    pub(super) id: TensorId,
    pub(super) port: Port,
    /// Whether the program reads it and the host has yet to write it.
    pub(super) is_missing: bool,
}

pub(super) struct Engine {
    pub(super) graph: Graph,
    pub(super) flow: DataFlow,
    pub(super) options: SessionOptions,
    pub(super) plan: Plan,
    pub(super) peers: Peers,
    pub(super) memory: Memory,
    pub(super) variables: Variables,
    pub(super) inputs: Vec<Input>,
    pub(super) anchors: Vec<(Anchor, Port)>,
    pub(super) pipeline: Pipeline,
    /// The real rows of each micro-batch of a run: `[batches, accumulation, replicas]`.
    pub(super) rows: Vec<usize>,
    pub(super) batch_size: usize,
    /// The batches taken so far.
    pub(super) step: u64,
    /// Whether the host wrote weights since the prologue ran.
    pub(super) weights_changed: bool,
    prologue: Vec<Instruction>,
    /// Hands back the updated variables.
    after_update: Vec<Instruction>,
}

/// Makes the ports of a session.
struct Ports<'a> {
    graph: &'a Graph,
    flow: &'a DataFlow,
    replicas: usize,
    memory: &'a mut Memory,
}

impl Ports<'_> {
    /// Places `buffer`, which holds `tensor` or its gradient, where the host can reach it.
    fn add(
        &mut self,
        program: &mut Program,
        buffer: BufferId,
        tensor: TensorId,
        kind: AnchorKind,
    ) -> Result<Port> {
        let (batches, accumulation, replicas) = (
            self.flow.batches_per_step,
            self.flow.accumulation,
            self.replicas,
        );
        let sampled = |every| {
            (
                vec![batches / every, accumulation, replicas],
                Rows::PerMicroBatch {
                    batches,
                    every,
                    accumulation,
                    replicas,
                },
            )
        };
        let (mut shape, rows) = match kind {
            AnchorKind::All => sampled(1),
            AnchorKind::EveryN(every) => sampled(every),
            AnchorKind::Final | AnchorKind::Sum => {
                (vec![replicas], Rows::PerReplica((0..replicas).collect()))
            }
        };
        let info = &self.graph.tensors[tensor.index];
        shape.retain(|&size| size != 1);
        shape.extend(&info.shape);
        let area = self.memory.add_area(program.bytes(buffer), rows)?;
        program.place(buffer, area, 0);
        Ok(Port {
            area,
            dtype: info.dtype,
            shape,
        })
    }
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
        // First of all, so that an instance which cannot prepare does not leave the others waiting.
        super::agreement::check(graph, &flow, &options, objective, &mut peers)?;
        let mut lowering = Lowering::new(graph, &flow, objective)?;
        let plan = Plan::new(graph, &lowering, &options)?;
        let mut memory = Memory::default();
        let variables = Variables::new(graph, &mut lowering, &mut memory, &peers)?;
        let Lowering {
            mut program,
            inputs,
            anchors: sinks,
            variables: homes,
            ..
        } = lowering;

        let mut ports = Ports {
            graph,
            flow: &flow,
            replicas: peers.local.len(),
            memory: &mut memory,
        };
        let inputs = inputs.into_iter().map(|(id, buffer)| {
            let is_missing = program
                .steps
                .iter()
                .any(|step| step.inputs.contains(&buffer));
            Ok(Input {
                id,
                port: ports.add(&mut program, buffer, id, AnchorKind::All)?,
                is_missing,
            })
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let mut after_update = Program::new(true, program.batch_size);
        let mut anchors = Vec::new();
        for &(anchor, kind) in &flow.anchors {
            let port = if let Some(&(_, sink)) = sinks.iter().find(|(known, _)| *known == anchor) {
                ports.add(&mut program, sink, anchor.tensor(), kind)?
            } else {
                let variable = homes
                    .iter()
                    .find(|home| home.id == anchor.tensor())
                    .expect("an updated variable");
                let home = program.buffer(variable.home);
                let stored =
                    after_update.add_source(home.lane, &home.shape, Source::clone(&home.source));
                let dense =
                    after_update.dense(&after_update.value_in(stored, DType::F32, &variable.order));
                let sink = after_update.collect(dense, collect_as(kind));
                ports.add(&mut after_update, sink, anchor.tensor(), kind)?
            };
            anchors.push((anchor, port));
        }

        passes::remove_copies(&mut program);
        passes::fuse(&mut program, |a, b| plan.ipu_of(a) == plan.ipu_of(b));
        passes::pack_operands(&mut program, options.isa);
        let (stages, batch_size) = (options.ipus_per_replica, program.batch_size);
        let slots = Pipeline::slots(stages, flow.accumulation * peers.local.len());
        let Executable { prologue, body } = Executable::new(program, &mut memory, slots)?;
        let after_update = Executable::new(after_update, &mut memory, 1)?.body;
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
            pipeline: Pipeline::new(
                body,
                |node| plan.ipu_of(node),
                stages,
                slots,
                options.threads,
            )?,
            rows: vec![batch_size; flow.batches_per_step * flow.accumulation * peers.total],
            graph: graph.clone(),
            step: 0,
            weights_changed: true,
            flow,
            options,
            plan,
            peers,
            memory,
            variables,
            inputs,
            anchors,
            batch_size,
            prologue,
            after_update,
        })
    }

    /// Checks the inputs, and brings what depends on the weights alone up to date.
    pub(super) fn begin_run(&mut self) -> Result<()> {
        for input in &self.inputs {
            let name = &self.graph.tensors[input.id.index].name;
            ensure!(
                !input.is_missing,
                "input `{name}` is missing; set it before the run"
            );
        }
        if self.weights_changed {
            let context = Context::new(self.options.isa, &self.pipeline.pool, self.batch_size);
            self.memory
                .run(&self.prologue, &context)
                .map_err(|fault| self.graph.blame(fault))?;
            self.weights_changed = false;
        }
        Ok(())
    }

    /// Computes every local micro-batch of one batch.
    pub(super) fn compute(&mut self, batch: usize, loss_scale: f32) -> Result<()> {
        let (accumulation, replicas) = (self.flow.accumulation, self.peers.total);
        let (first_replica, count) = (
            self.peers.local.start,
            accumulation * self.peers.local.len(),
        );
        let (options, rows, step) = (&self.options, &self.rows, self.step);
        let outcome = self
            .pipeline
            .run(&mut self.memory, count, |micro_batch, pool| {
                let position = position(batch, micro_batch, accumulation);
                let replica = first_replica + position.local_replica;
                Context {
                    isa: options.isa,
                    pool,
                    recorder: Some(&self.peers.recorder),
                    position,
                    rows: rows[(batch * accumulation + position.accumulation) * replicas + replica],
                    loss_scale,
                    coordinates: [
                        options.seed,
                        step,
                        position.accumulation as u64,
                        replica as u64,
                    ],
                }
            });
        outcome.map_err(|fault| self.graph.blame(fault))
    }

    pub(super) fn hand_back_updated(&mut self, batch: usize) -> Result<()> {
        let mut context = Context::new(self.options.isa, &self.pipeline.pool, self.batch_size);
        for micro_batch in 0..self.flow.accumulation * self.peers.local.len() {
            context.position = position(batch, micro_batch, self.flow.accumulation);
            self.memory
                .run(&self.after_update, &context)
                .map_err(|(_, error)| error)?;
        }
        Ok(())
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
