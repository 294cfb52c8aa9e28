//! Rewrites that make a program cheaper and leave its bits alone.

use crate::cpu::gemm::{Action, Finish, Operand, Pack};
use crate::cpu::isa::Isa;
use crate::cpu::walk::Walk;
use crate::kernels::copy::{Collect, Reshape};
use crate::kernels::elementwise::{Add, Div, Gelu, Map, MapGradient, Mul, Relu, Zip};
use crate::kernels::gemm::Gemm;
use crate::program::{BufferId, Program, Source, Step};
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

fn reader_counts(program: &Program) -> Vec<usize> {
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

/// Merges biases, scales, residual sums and activations into the products that they follow.
pub(crate) fn fuse(program: &mut Program, same_stage: impl Fn(usize, usize) -> bool) {
    let readers = reader_counts(program);
    let mut steps: Vec<Option<Step>> = Vec::new();
    let mut products: HashMap<BufferId, usize> = HashMap::new();
    for mut step in std::mem::take(&mut program.steps) {
        // If both inputs of a sum are products, the sum is merged into the later one, which then
        // moves past fewer steps.
        let candidates = step.inputs.iter().enumerate().filter_map(|(side, input)| {
            let earlier = *products.get(input).filter(|_| readers[input.0] == 1)?;
            let product = steps[earlier]
                .as_ref()
                .filter(|product| same_stage(product.node, step.node))?;
            Some((earlier, side, finish_for(program, &step, side, product)?))
        });
        if let Some((earlier, side, finish)) = candidates.max_by_key(|candidate| candidate.0) {
            let mut merged = steps[earlier].take().expect("seen above");
            merged
                .kernel_as_mut::<Gemm>()
                .expect("seen above")
                .product
                .finish_with(finish);
            merged.inputs.extend(step.inputs.get(1 - side));
            merged.outputs = step.outputs;
            step = merged;
        }
        if step.kernel_as::<Gemm>().is_some() {
            products.insert(step.outputs[0], steps.len());
        }
        steps.push(Some(step));
    }
    program.steps = steps.into_iter().flatten().collect();
}

/// How `product`, which writes input `side` of `step`, could do that step's work.
fn finish_for(program: &Program, step: &Step, side: usize, product: &Step) -> Option<Finish> {
    if program.buffer(product.outputs[0]).fixed != program.buffer(step.outputs[0]).fixed {
        return None;
    }
    let (action, operand) = if step.kernel_as::<Map<Relu>>().is_some() {
        (Action::Relu, Operand::None)
    } else if step.kernel_as::<Map<Gelu>>().is_some() {
        (Action::Gelu, Operand::None)
    } else if step.kernel_as::<MapGradient<Relu>>().is_some() && side == 0 {
        (Action::Gate, Operand::Whole)
    } else {
        let (action, walk) = if let Some(add) = step.kernel_as::<Zip<Add>>() {
            (Action::Add, &add.walk)
        } else if let Some(multiply) = step.kernel_as::<Zip<Mul>>() {
            (Action::Multiply, &multiply.walk)
        } else {
            let divide = step.kernel_as::<Zip<Div>>().filter(|_| side == 0)?;
            (Action::Divide, &divide.walk)
        };
        (action, other_operand(walk, side, product.kernel_as()?)?)
    };
    Some(Finish {
        action,
        operand,
        input: product.inputs.len(),
    })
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

/// How the other operand of an elementwise step repeats, where `gemm` writes operand `side`. It is
/// `None` if `gemm` cannot follow that pattern.
fn other_operand(walk: &Walk<2>, side: usize, gemm: &Gemm) -> Option<Operand> {
    let pair = |own: usize, other: usize| {
        [0, 1].map(|operand| if operand == side { own } else { other } as isize)
    };
    if walk.is_flat([1, 1]) {
        return Some(Operand::Whole);
    } else if walk.is_flat(pair(1, 0)) {
        return Some(Operand::Scalar);
    }
    let len = walk.run_len();
    let operand = match walk.outer_axes()[..] {
        [(_, by_row)] if by_row == pair(len, 0) => Operand::Row,
        [(rows, by_row), (_, by_block)]
            if [by_row, by_block] == [pair(len, 0), pair(rows * len, len)] =>
        {
            Operand::RowPerBlock {
                len,
                block: rows * len,
            }
        }
        _ => return None,
    };
    (walk.steps() == [1, 1] && len > 0 && gemm.product.has_rows_of(len)).then_some(operand)
}
