//! Rounds the factors of every matrix product to bf16.

use crate::kernels::elementwise::RoundBf16;
use crate::kernels::gemm::Gemm;
use crate::program::Program;
use std::collections::HashMap;

/// Each buffer is rounded once, by a step of its own that [`fuse`](super::fusion::fuse) may merge.
pub(crate) fn round_factors(program: &mut Program) {
    let mut rounded = HashMap::new();
    for mut step in std::mem::take(&mut program.steps) {
        (program.node, program.is_backward) = (step.node, step.is_backward);
        for &index in step.kernel.factors() {
            let factor = step.inputs[index];
            step.inputs[index] = *rounded
                .entry(factor)
                .or_insert_with(|| program.map(RoundBf16, factor));
        }
        if let Some(gemm) = step.kernel_as_mut::<Gemm>() {
            gemm.product.is_bf16 = true;
        }
        program.steps.push(step);
    }
}
