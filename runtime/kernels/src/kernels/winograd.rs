//! Winograd's convolution as steps of a program. The loops themselves are in `cpu::winograd`.

use super::copy::Window;
use super::gemm::GradientRule;
use super::window::Slide;
use crate::cpu::finish::{Finish, Operand};
use crate::cpu::winograd::Winograd;
use crate::error::Result;
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::Lane;

/// The loops for a convolution with one group, if they pay.
pub(super) fn loops_for(
    slides: &[Slide],
    samples: usize,
    [channels, features]: [usize; 2],
) -> Option<Winograd> {
    let slides: [Slide; 2] = slides.try_into().ok()?;
    let is_plain = |it: &Slide| (it.kernel, it.stride, it.dilation) == (3, 1, 1) && it.before <= 2;
    let loops = Winograd {
        samples,
        channels,
        features,
        image: slides.map(|slide| slide.input),
        result: slides.map(|slide| slide.output),
        before: slides.map(|slide| slide.before),
    };
    (slides.iter().all(is_plain) && loops.pays()).then_some(loops)
}

/// Convolves `image` with `filter`. The `rule` gets these two as the step's first inputs.
pub(super) fn emit(
    program: &mut Program,
    loops: Winograd,
    [image, filter]: [BufferId; 2],
    rule: GradientRule,
) -> BufferId {
    let transformed = program.emit(
        Transform(loops),
        &[filter],
        Lane::Float,
        &[loops.transformed_len()],
    );
    let shape = [
        loops.samples,
        loops.result[0],
        loops.result[1],
        loops.features,
    ];
    let kernel = Convolve {
        loops,
        rule,
        finish: Vec::new(),
    };
    program.emit(kernel, &[image, filter, transformed], Lane::Float, &shape)
}

/// The image's gradient, if it pays to compute it this way. It is the convolution of the result's
/// gradient with the filter turned by half a circle, and with channels and features swapped.
pub(super) fn image_gradient(
    program: &mut Program,
    forward: Winograd,
    [gradient, filter]: [BufferId; 2],
) -> Option<BufferId> {
    let Winograd {
        channels, features, ..
    } = forward;
    let loops = Some(Winograd {
        channels: features,
        features: channels,
        image: forward.result,
        result: forward.image,
        before: forward.before.map(|before| 2 - before),
        ..forward
    });
    let loops = loops.filter(Winograd::pays)?;
    let turned = Window {
        shape: vec![9, features, channels],
        strides: vec![-((channels * features) as isize), 1, features as isize],
        offset: 8 * channels * features,
    };
    let turned = program.extract(filter, turned);
    let rule = Box::new(|_: &mut Program, _: &Backward| unreachable!("a gradient has none"));
    Some(emit(program, loops, [gradient, turned], rule))
}

/// In inference this runs once, since it depends on the weights alone.
struct Transform(Winograd);

impl Kernel for Transform {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        (self.0).transform_filter(context.isa, context.pool, inputs.get(0), outputs.take());
        Ok(())
    }

    fn factors(&self) -> &'static [usize] {
        &[0]
    }
}

/// Its inputs are the image, the filter and the transformed filter. Only the gradients pass through
/// the second, and only the values through the third.
struct Convolve {
    loops: Winograd,
    rule: GradientRule,
    finish: Vec<Finish>,
}

impl Kernel for Convolve {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (factors, fused) = (
            [inputs.get(0), inputs.get(2)],
            context.fused(&self.finish, &inputs),
        );
        self.loops.run(context.pool, factors, fused, outputs.take());
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        (self.rule)(program, flow)
    }

    fn factors(&self) -> &'static [usize] {
        &[0]
    }

    fn can_finish_with(&self, operand: Operand) -> bool {
        operand.suits_rows_of(self.loops.features)
    }

    fn finish_with(&mut self, step: Finish) {
        self.finish.push(step);
    }
}
