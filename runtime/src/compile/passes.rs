//! Rewrites that make a program cheaper and leave its bits alone.

use crate::cpu::gemm::Pack;
use crate::cpu::isa::Isa;
use crate::kernels::copy::{Collect, Reshape};
use crate::kernels::gemm::Gemm;
use crate::program::{BufferId, Program, Source};
use crate::tensor::Lane;
use std::collections::HashMap;

/// Lets the readers of each reshape read its input. Buffers' shapes mean nothing afterwards.
pub(crate) fn remove_reshapes(program: &mut Program) {
    let mut origins = HashMap::new();
    program.steps.retain_mut(|step| {
        for input in &mut step.inputs {
            *input = *origins.get(input).unwrap_or(input);
        }
        let is_reshape = step.kernel_as::<Reshape>().is_some();
        if is_reshape {
            origins.insert(step.outputs[0], step.inputs[0]);
        }
        !is_reshape
    });
}

pub(super) fn reader_counts(program: &Program) -> Vec<usize> {
    let mut counts = vec![0; program.buffers.len()];
    program
        .steps
        .iter()
        .flat_map(|step| &step.inputs)
        .for_each(|input| counts[input.0] += 1);
    counts
}

/// Has each step write straight into the place that its output would only be copied to.
pub(crate) fn remove_copies(program: &mut Program) {
    let readers = reader_counts(program);
    let buffers = &mut program.buffers;
    program.steps.retain(|step| {
        if step.kernel_as() != Some(&Collect::Latest) {
            return true;
        }
        let (from, to) = (step.inputs[0].0, step.outputs[0].0);
        let movable = readers[from] == 1
            && !buffers[from].fixed
            && matches!(buffers[from].source, Source::Computed);
        if movable {
            buffers[from].source = buffers[to].source.clone();
        }
        !movable
    });
}

/// Packs the right operand of a product in a step of its own, where that saves work.
pub(crate) fn pack_operands(program: &mut Program, isa: Isa) {
    // A recurrent layer reads its weights at every step, and one packed copy serves them all.
    let mut packed: HashMap<BufferId, Vec<(Pack, BufferId)>> = HashMap::new();
    for mut step in std::mem::take(&mut program.steps) {
        let fixed = step
            .inputs
            .get(1)
            .is_some_and(|&right| program.buffer(right).fixed);
        let product = step.kernel_as_mut::<Gemm>();
        if let Some(pack) = product.and_then(|gemm| gemm.product.split_off_packing(isa, fixed)) {
            (program.node, program.is_backward) = (step.node, step.is_backward);
            let earlier = packed.entry(step.inputs[1]).or_default();
            let shared = earlier.iter().find(|(other, _)| *other == pack);
            step.inputs[1] = match shared {
                Some(&(_, buffer)) => buffer,
                None => {
                    let buffer =
                        program.emit(pack.clone(), &[step.inputs[1]], Lane::Float, &pack.shape());
                    earlier.extend(fixed.then_some((pack, buffer)));
                    buffer
                }
            };
        }
        program.steps.push(step);
    }
}
