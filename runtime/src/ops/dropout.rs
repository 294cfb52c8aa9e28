//! Dropout. Its mask depends on the seed, the step, the micro-batch and the node, and nothing else.

use super::{Call, Lowered, Operator};
use crate::cpu::isa::vectorized;
use crate::error::{Result, ensure, invalid};
use crate::kernels::elementwise::Mul;
use crate::program::{Context, Inputs, Kernel, Outputs, Program, Value};
use crate::random::{Stream, digest, digest_bytes};
use crate::tensor::{DType, Lane};

pub(super) const OPERATORS: &[Operator] = &[Operator::new("Dropout", 1..=3, &["seed"], dropout)];

fn dropout(program: &mut Program, call: &Call) -> Lowered {
    let x = call.float_input(0)?;
    let ratio = call.optional(1).map_or(Some(0.5), |_| call.known_number(1));
    let ratio = ratio.ok_or_else(|| invalid!("its ratio must be one constant number"))?;
    ensure!(
        (0.0..1.0).contains(&ratio),
        "its ratio must be from 0 to below 1, not {ratio}"
    );
    let is_enabled = call.constant_int(2)? != Some(0);
    let shape = program.shape(x.buffer);
    let (result, factors) = if program.is_training && is_enabled && ratio > 0.0 {
        let seed = call.int("seed", 0)? as u64;
        let purpose = digest([digest_bytes(b"dropout"), program.node as u64, seed]);
        let factors = program.emit(Factors { ratio, purpose }, &[], Lane::Float, &shape);
        (program.zip(Mul, x.buffer, factors), factors)
    } else {
        let one = program.scalar(1.0);
        (x.buffer, program.expand(one, &shape))
    };
    let mask = program.zip_to_integers(|factor: f32, _| (factor > 0.0).into(), factors, factors);
    let mask = Value {
        dtype: DType::Bool,
        ..x.with_buffer(mask)
    };
    Ok(vec![x.with_buffer(result), mask])
}

/// Writes zero with the probability `ratio`, and elsewhere what keeps the mean at 1.
struct Factors {
    ratio: f32,
    purpose: u64,
}

impl Kernel for Factors {
    fn run(&self, context: &Context, _: Inputs, mut outputs: Outputs) -> Result<()> {
        let stream = Stream::new(&[digest(context.coordinates), self.purpose]);
        let threshold = (f64::from(self.ratio) * 4_294_967_296.0) as u32;
        let kept = 1.0 / (1.0 - self.ratio);
        context.split_weighted(outputs.take::<f32>(), 1, 2, |start, chunk| {
            vectorized!(context.isa, {
                for (index, factor) in chunk.iter_mut().enumerate() {
                    let drops = stream.bits((start + index) as u32) < threshold;
                    *factor = if drops { 0.0 } else { kept };
                }
            });
        });
        Ok(())
    }

    fn varies(&self) -> bool {
        true
    }
}
