//! Attention in one step: the scores, their softmax, and the product with the values.

use super::gemm::{Gemm, Later};
use super::softmax::Softmax;
use crate::cpu::gemm::Chain;
use crate::error::Result;
use crate::program::{Context, Inputs, Kernel, Outputs};

/// It gives the bits of the three steps. Its inputs are those of the first product, and then those
/// of the second without its left operand.
pub struct Attention {
    chain: Chain,
    softmax: Softmax,
    first_inputs: usize,
}

impl Attention {
    pub fn can_join(scores: &Gemm, softmax: &Softmax, mixing: &Gemm) -> bool {
        Chain::links(&scores.product, &mixing.product, softmax.len)
    }

    pub fn new(scores: Gemm, first_inputs: usize, softmax: Softmax, mixing: Gemm) -> Self {
        Self {
            chain: Chain::new(scores.product, mixing.product, softmax.len),
            softmax,
            first_inputs,
        }
    }
}

impl Kernel for Attention {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        self.chain.run(
            (context.isa, context.pool),
            [0, 1, self.first_inputs].map(|input| inputs.get(input)),
            [&inputs, &Later(inputs, self.first_inputs)],
            &|scores| self.softmax.in_place(context.isa, scores),
            outputs.take(),
        );
        Ok(())
    }
}
