//! Merges steps into the products and convolutions beside them, with the same bits.

use super::passes::reader_counts;
use crate::cpu::finish::{Action, Cheap, Finish, Operand};
use crate::cpu::walk::Walk;
use crate::kernels::activation::{Clamp, HardSwish};
use crate::kernels::attention::Attention;
use crate::kernels::copy::Extract;
use crate::kernels::depthwise::DepthwiseConv;
use crate::kernels::elementwise::{Add, Div, Map, MapGradient, Mul, Relu, Zip};
use crate::kernels::gemm::Gemm;
use crate::kernels::softmax::Softmax;
use crate::program::{Buffer, BufferId, Kernel, Program, Source, Step};
use std::collections::HashMap;

type SameStage<'a> = &'a dyn Fn(usize, usize) -> bool;

/// What comes before the packing of operands.
pub(crate) fn fuse(program: &mut Program, same_stage: SameStage) {
    rewrite(program, same_stage, |it, step| it.finish_producer(step));
    rewrite(program, same_stage, |it, mut step| {
        for side in [0, 1] {
            while it.take_over_source(&mut step, side).is_some() {}
        }
        step
    });
    rewrite(program, same_stage, |it, step| it.write_through(step));
    rewrite(program, same_stage, |it, step| it.join_attention(step));
}

/// Joins depthwise convolutions to the products around them, whose operands have been packed.
pub(crate) fn stream_images(program: &mut Program, same_stage: SameStage) {
    rewrite(program, same_stage, |it, step| it.stream_image(step));
}

/// Replaces each step in turn by what `rule` makes of it and of earlier steps.
fn rewrite(program: &mut Program, same_stage: SameStage, rule: fn(&mut Fusion, Step) -> Step) {
    let mut fusion = Fusion {
        readers: reader_counts(program),
        buffers: &program.buffers,
        steps: Vec::new(),
        producers: HashMap::new(),
        same_stage,
    };
    for step in std::mem::take(&mut program.steps) {
        let step = rule(&mut fusion, step);
        if let [output] = step.outputs[..] {
            fusion.producers.insert(output, fusion.steps.len());
        }
        fusion.steps.push(Some(step));
    }
    program.steps = fusion.steps.into_iter().flatten().collect();
}

struct Fusion<'a> {
    buffers: &'a [Buffer],
    readers: Vec<usize>,
    /// The steps so far. One that was merged into a later one leaves a gap.
    steps: Vec<Option<Step>>,
    producers: HashMap<BufferId, usize>,
    same_stage: SameStage<'a>,
}

impl Fusion<'_> {
    /// The step that writes input `side` of `step` and nothing else, if the two run together.
    fn source(&self, step: &Step, side: usize) -> Option<(usize, &Step)> {
        let input = step.inputs.get(side)?;
        let index = *self.producers.get(input)?;
        let (source, buffer) = (self.steps[index].as_ref()?, &self.buffers[input.0]);
        let is_together = buffer.fixed == self.buffers[step.outputs[0].0].fixed
            && matches!(buffer.source, Source::Computed)
            && (self.same_stage)(source.node, step.node);
        is_together.then_some((index, source))
    }

    /// The [`source`](Self::source), if nothing else reads its output.
    fn own_source(&self, step: &Step, side: usize) -> Option<(usize, &Step)> {
        (self.source(step, side)).filter(|_| self.readers[step.inputs[side].0] == 1)
    }

    fn take(&mut self, index: usize) -> Step {
        self.steps[index].take().expect("a step that was just seen")
    }

    /// Merges a bias, a scale, a residual sum or an activation into the step before it.
    fn finish_producer(&mut self, step: Step) -> Step {
        // If both inputs of a sum are products, the sum is merged into the later one, which then
        // moves past fewer steps.
        let candidates = [0, 1].into_iter().filter_map(|side| {
            let (index, source) = self.own_source(&step, side)?;
            let fits = |operand| source.kernel.can_finish_with(operand);
            Some((
                index,
                side,
                as_finish(&step, side, source.inputs.len(), fits)?,
            ))
        });
        let Some((index, side, finish)) = candidates.max_by_key(|candidate| candidate.0) else {
            return step;
        };
        let mut merged = self.take(index);
        merged.kernel.finish_with(finish);
        merged.inputs.extend(step.inputs.get(1 - side));
        merged.outputs = step.outputs;
        merged
    }

    /// Lets a product read operand `side` from before the copy or the scale that made it.
    fn take_over_source(&mut self, step: &mut Step, side: usize) -> Option<()> {
        step.kernel_as::<Gemm>()?;
        let ((index, source), operand) = (self.source(step, side)?, step.inputs[side]);
        let (count, is_own) = (step.inputs.len(), self.readers[operand.0] == 1);
        let product = &mut step.kernel_as_mut::<Gemm>()?.product;
        if let Some(copy) = source.kernel_as::<Extract>() {
            product
                .read_through(side, &copy.relocation()?)
                .then_some(())?;
            step.inputs[side] = source.inputs[0];
        } else {
            // A fixed operand is packed ahead, and so is not prepared.
            let is_free = |own: usize| is_own && !self.buffers[source.inputs[own].0].fixed;
            let (own, finish) = (0..source.inputs.len().min(2)).find_map(|own| {
                let fits = |operand| is_free(own) && product.can_prepare(side, operand);
                // A sum of two whole tensors would only move here, and save nothing.
                let finish = as_finish(source, own, count, fits)?;
                (finish.operand != Operand::Whole).then_some((own, finish))
            })?;
            product.prepare_with(side, finish);
            step.inputs[side] = source.inputs[own];
            step.inputs.extend(source.inputs.get(1 - own));
        }
        if is_own {
            self.take(index);
        } else {
            self.readers[operand.0] -= 1;
            self.readers[step.inputs[side].0] += 1;
        }
        Some(())
    }

    /// Lets a product write its output where a permutation would move it.
    fn write_through(&mut self, step: Step) -> Step {
        let mut merge = || {
            let copy = step
                .kernel_as::<Extract>()
                .filter(|it| it.is_permutation())?;
            let index = self.own_source(&step, 0)?.0;
            let gemm = self.steps[index].as_mut()?.kernel_as_mut::<Gemm>()?;
            let is_moved = gemm.product.write_through(&copy.relocation()?.reversed());
            is_moved.then(|| self.take(index))
        };
        match merge() {
            Some(product) => Step {
                outputs: step.outputs,
                ..product
            },
            None => step,
        }
    }

    /// Joins a product, a softmax and a product. In training, the gradients read what lies between.
    fn join_attention(&mut self, step: Step) -> Step {
        let find = || {
            let (middle, softmax) = self.own_source(&step, 0)?;
            let (first, scores) = self.own_source(softmax, 0)?;
            let softmax = softmax.kernel_as::<Softmax>().filter(|it| !it.logarithm)?;
            // Fixed keys or values are packed ahead instead.
            let varies = [scores, &step].iter().all(|it| {
                let right = it.inputs.get(1);
                right.is_some_and(|right| !self.buffers[right.0].fixed)
            });
            (varies && Attention::can_join(scores.kernel_as()?, softmax, step.kernel_as()?))
                .then_some([first, middle])
        };
        let Some(indices) = find() else { return step };
        let [scores, softmax] = indices.map(|index| self.take(index));
        joined(scores, step, |scores, first_inputs, mixing| {
            Attention::new(scores, first_inputs, softmax.into_kernel(), mixing)
        })
    }

    /// Joins a depthwise convolution to the product before it, or a product to such a convolution.
    fn stream_image(&mut self, step: Step) -> Step {
        let Some((index, source)) = self.own_source(&step, 0) else {
            return step;
        };
        let pays = |convolution: &Step, product: &Step, test: fn(&DepthwiseConv, &Gemm) -> bool| {
            let both = convolution.kernel_as().zip(product.kernel_as());
            both.is_some_and(|(convolution, product)| test(convolution, product))
        };
        if pays(&step, source, DepthwiseConv::can_follow) {
            joined(
                self.take(index),
                step,
                |first, count, last: DepthwiseConv| last.following(first, count),
            )
        } else if pays(source, &step, DepthwiseConv::can_feed) {
            joined(self.take(index), step, DepthwiseConv::feeding)
        } else {
            step
        }
    }
}

/// One step for `first` and for `last`, whose input 0 it makes unnecessary.
fn joined<First: Kernel, Last: Kernel, Both: Kernel>(
    first: Step,
    last: Step,
    join: impl FnOnce(First, usize, Last) -> Both,
) -> Step {
    let (count, inputs) = (
        first.inputs.len(),
        [&first.inputs, &last.inputs[1..]].concat(),
    );
    let (outputs, node, is_backward) = (last.outputs.clone(), last.node, last.is_backward);
    Step {
        kernel: Box::new(join(first.into_kernel(), count, last.into_kernel())),
        inputs,
        outputs,
        node,
        is_backward,
    }
}

/// `step` as work on its input `side`, for a kernel that would get the other operand as `input`.
fn as_finish(
    step: &Step,
    side: usize,
    input: usize,
    fits: impl Fn(Operand) -> bool,
) -> Option<Finish> {
    let (action, operands) = if let Some(cheap) = as_cheap(step) {
        (Action::Cheap(cheap), vec![Operand::None])
    } else if let Some(function) = step.kernel.in_place() {
        (Action::Function(function), vec![Operand::None])
    } else if step.kernel_as::<MapGradient<Relu>>().is_some() && side == 0 {
        (Action::Gate, vec![Operand::Whole])
    } else if let Some(add) = step.kernel_as::<Zip<Add>>() {
        (Action::Add, other_operand(&add.walk, side))
    } else if let Some(multiply) = step.kernel_as::<Zip<Mul>>() {
        (Action::Multiply, other_operand(&multiply.walk, side))
    } else {
        let divide = step.kernel_as::<Zip<Div>>().filter(|_| side == 0)?;
        (Action::Divide, other_operand(&divide.walk, side))
    };
    let operand = operands.into_iter().find(|&operand| fits(operand))?;
    Some(Finish {
        action,
        operand,
        input,
    })
}

fn as_cheap(step: &Step) -> Option<Cheap> {
    if let Some(&Map(Clamp { low, high })) = step.kernel_as() {
        return (!low.is_nan() && !high.is_nan()).then_some(Cheap::Clamp { low, high });
    }
    let relu = step.kernel_as::<Map<Relu>>().map(|_| Cheap::Relu);
    relu.or(step.kernel_as::<Map<HardSwish>>().map(|_| Cheap::HardSwish))
}

/// The ways to describe the other operand of an elementwise step, the fastest first. There is none
/// unless operand `side` has the result's shape.
fn other_operand(walk: &Walk<2>, side: usize) -> Vec<Operand> {
    let pair = |own: usize, other: usize| {
        [0, 1].map(|operand| if operand == side { own } else { other } as isize)
    };
    let len = walk.run_len();
    match walk.outer_axes()[..] {
        [] if walk.steps() == [1, 1] => vec![Operand::Whole],
        [] if walk.steps() == pair(1, 0) => vec![Operand::Scalar],
        _ if walk.steps() != [1, 1] || len == 0 => Vec::new(),
        [(rows, by_row)] if by_row == pair(len, 0) => {
            let block = rows * len;
            vec![Operand::Row { len }, Operand::Repeated { len, block }]
        }
        [(rows, by_row), (_, by_block)]
            if [by_row, by_block] == [pair(len, 0), pair(rows * len, len)] =>
        {
            let block = rows * len;
            vec![Operand::Repeated { len, block }]
        }
        _ => Vec::new(),
    }
}
