//! Depthwise convolution as a step of a program. The loops themselves are in `cpu::depthwise`.

use super::gemm::{Gemm, Later};
use super::stencil::Stencil;
use super::window::Slide;
use crate::cpu::depthwise::{Depthwise, Image, Projection};
use crate::cpu::finish::{Finish, Operand};
use crate::error::Result;
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program};

/// The faster form of a [`Stencil`] for the usual windows, with its bits and its gradients.
///
/// It can take in the products before and after it, as the last of all fusions. Its inputs are then
/// those of each step in turn, without the images between them.
pub struct DepthwiseConv {
    loops: Depthwise,
    stencil: Stencil,
    finish: Vec<Finish>,
    /// Each product, and how many inputs the earlier of the two joined steps has.
    expansion: Option<(Gemm, usize)>,
    projection: Option<(Gemm, usize)>,
}

impl DepthwiseConv {
    pub(super) fn new(loops: Depthwise, stencil: Stencil) -> Self {
        Self {
            loops,
            stencil,
            finish: Vec::new(),
            expansion: None,
            projection: None,
        }
    }

    pub fn can_follow(&self, first: &Gemm) -> bool {
        self.loops.can_stream(&first.product)
    }

    /// Takes in `first`, which has `count` inputs.
    pub fn following(self, first: Gemm, count: usize) -> Self {
        let expansion = Some((first, count));
        Self { expansion, ..self }
    }

    pub fn can_feed(&self, last: &Gemm) -> bool {
        self.projection.is_none() && self.loops.can_project(&last.product)
    }

    /// Takes in `last`, after `count` inputs of its own.
    pub fn feeding(self, count: usize, mut last: Gemm) -> Self {
        last.product.read_in_blocks(self.loops.result[1]);
        let projection = Some((last, count));
        Self { projection, ..self }
    }
}

/// The loops for a result of `shape`, if there are any for these slides.
pub(super) fn loops_for(slides: &[Slide], shape: &[usize]) -> Option<Depthwise> {
    let slides = match *slides {
        [across] => [Slide::SINGLE, across],
        [down, across] => [down, across],
        _ => return None,
    };
    let loops = Depthwise {
        samples: shape[0],
        channels: shape[shape.len() - 1],
        image: slides.map(|slide| slide.input),
        result: slides.map(|slide| slide.output),
        kernel: slides.map(|slide| slide.kernel),
        strides: slides.map(|slide| slide.stride),
        before: slides.map(|slide| slide.before),
    };
    (loops.is_served() && slides.iter().all(|slide| slide.dilation == 1)).then_some(loops)
}

impl Kernel for DepthwiseConv {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (image, own) = match &self.expansion {
            Some((first, count)) => {
                let factors = [inputs.get(0), inputs.get(1)];
                (
                    Image::Streamed(&first.product, factors, &inputs),
                    Later(inputs, *count),
                )
            }
            None => (Image::Stored(inputs.get(0)), Later(inputs, 1)),
        };
        let last = (self.projection.as_ref()).map(|(last, count)| (last, Later(inputs, *count)));
        let projection = last.as_ref().map(|(last, operands)| Projection {
            product: &last.product,
            right: inputs.get(operands.1),
            operands,
        });
        let (filter, fused) = (inputs.get(own.1), context.fused(&self.finish, &own));
        self.loops.run(
            context.pool,
            image,
            filter,
            fused,
            projection,
            outputs.take(),
        );
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        self.stencil.gradients(program, flow)
    }

    fn can_finish_with(&self, operand: Operand) -> bool {
        operand.suits_rows_of(self.loops.channels)
    }

    fn finish_with(&mut self, step: Finish) {
        self.finish.push(step);
    }
}
