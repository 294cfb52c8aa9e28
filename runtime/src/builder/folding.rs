//! Shape inference and constant folding. Both lower the op on its own and look at the result.

use crate::cpu::threads::Pool;
use crate::error::Result;
use crate::graph::{Graph, Node, Role};
use crate::kernels::copy::Collect;
use crate::program::{Context, Executable, Memory, Program, Rows, Source, Value};
use crate::tensor::{DType, Tensor};
use std::sync::Arc;

pub(super) enum Outcome {
    Constants(Vec<Tensor>),
    Computed(Vec<(DType, Vec<usize>)>),
}

pub(super) fn infer(graph: &Graph, node: &Node, output_count: usize) -> Result<Outcome> {
    // In their training form, dropout and batch norm show that they are no constants: one varies,
    // and the other keeps statistics. So they are left for the session, which knows its mode.
    let mut program = Program::new(true, graph.batch_size());
    let mut lower_input = |index: usize| {
        let info = &graph.tensors[index];
        let buffer = match &info.role {
            Role::Constant(value) => program.constant(Arc::clone(value)),
            _ => program.add_source(info.dtype.lane(), &info.shape, Source::External),
        };
        program.value(buffer, info.dtype)
    };
    let inputs: Vec<_> = node
        .inputs
        .iter()
        .map(|input| input.map(|id| lower_input(id.index)))
        .collect();
    let outputs = crate::ops::lower(&mut program, graph, node, &inputs, output_count)?;
    let is_fixed = |output: &Value| program.buffer(output.buffer).fixed;
    if outputs.iter().all(is_fixed) && program.statistics.is_empty() {
        return evaluate(program, &outputs).map(Outcome::Constants);
    }
    Ok(Outcome::Computed(
        outputs
            .into_iter()
            .map(|output| (output.dtype, output.shape))
            .collect(),
    ))
}

fn evaluate(mut program: Program, outputs: &[Value]) -> Result<Vec<Tensor>> {
    let mut memory = Memory::default();
    let dense: Vec<_> = outputs.iter().map(|output| program.dense(output)).collect();
    let sinks: Vec<_> = dense
        .into_iter()
        .map(|buffer| program.collect(buffer, Collect::Latest))
        .collect();
    program.remove_dead_steps();
    let mut areas = Vec::new();
    for sink in sinks {
        let area = memory.add_area(program.bytes(sink), Rows::Single)?;
        program.place(sink, area, 0);
        areas.push(area);
    }
    let (rows, pool) = (program.batch_size, Pool::new(1)?);
    let executable = Executable::new(program, &mut memory, 1, 1)?;
    let context = Context::new(crate::Isa::default(), &pool, rows);
    for instructions in [&executable.prologue, &executable.body] {
        memory
            .run(instructions, &context)
            .map_err(|(_, error)| error)?;
    }
    let read = |(output, area): (&Value, _)| {
        Tensor::from_words(output.dtype, &output.shape, memory.area(area))
    };
    Ok(outputs.iter().zip(areas).map(read).collect())
}
