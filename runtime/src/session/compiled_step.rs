//! The instructions of one step, and the places where the host reads and writes their data.

use super::pipeline::Pipeline;
use crate::compile::{Lowering, Plan, bf16, collect_as, fusion, passes};
use crate::error::Result;
use crate::graph::{Graph, TensorId};
use crate::options::{Anchor, AnchorKind, DataFlow, SessionOptions};
use crate::program::{AreaId, BufferId, Executable, Instruction, Memory, Program, Rows, Source};
use crate::tensor::DType;

/// An input or an anchor as the host sees it.
pub(super) struct Port {
    pub(super) area: AreaId,
    pub(super) dtype: DType,
    /// The shape of a whole run's data, without those leading axes that have length 1.
    pub(super) shape: Vec<usize>,
}

pub(super) struct Input {
    pub(super) id: TensorId,
    pub(super) port: Port,
    /// Whether the program reads it and the host has yet to write it.
    pub(super) is_missing: bool,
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

pub(super) struct CompiledStep {
    pub(super) plan: Plan,
    pub(super) inputs: Vec<Input>,
    pub(super) anchors: Vec<(Anchor, Port)>,
    /// The rows of a full micro-batch.
    pub(super) batch_size: usize,
    /// Computes what depends on the weights alone, after the host has changed them.
    pub(super) prologue: Vec<Instruction>,
    /// Computes the micro-batches.
    pub(super) pipeline: Pipeline,
    /// Hands back the updated variables.
    pub(super) after_update: Vec<Instruction>,
}

impl CompiledStep {
    /// Finishes `lowering`, whose variables have their places, for this many local `replicas`.
    pub(super) fn new(
        graph: &Graph,
        flow: &DataFlow,
        options: &SessionOptions,
        lowering: Lowering,
        plan: Plan,
        replicas: usize,
        memory: &mut Memory,
    ) -> Result<Self> {
        let Lowering {
            mut program,
            inputs,
            anchors: sinks,
            variables: homes,
            ..
        } = lowering;

        let mut ports = Ports {
            graph,
            flow,
            replicas,
            memory,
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

        if options.bf16_products {
            bf16::round_factors(&mut program);
        }
        passes::remove_copies(&mut program);
        let same_stage = &|a, b| plan.ipu_of(a) == plan.ipu_of(b);
        fusion::fuse(&mut program, same_stage);
        passes::pack_operands(&mut program, options.isa);
        fusion::stream_images(&mut program, same_stage);
        let (stages, batch_size) = (options.ipus_per_replica, program.batch_size);
        let slots = Pipeline::slots(stages, flow.accumulation * replicas);
        let Executable { prologue, body } =
            Executable::new(program, memory, slots, options.threads.div_ceil(stages))?;
        let after_update = Executable::new(after_update, memory, 1, 1)?.body;
        let stage_of = |node| plan.ipu_of(node);
        let pipeline = Pipeline::new(body, stage_of, stages, slots, options.threads)?;
        Ok(Self {
            plan,
            inputs,
            anchors,
            batch_size,
            prologue,
            pipeline,
            after_update,
        })
    }
}
