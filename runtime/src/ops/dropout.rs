//! Dropout. Its mask depends on the seed, the step, the micro-batch and the node, and nothing else.

use super::{Call, Lowered, Operator};
use crate::error::{ensure, invalid};
use crate::kernels::dropout::Factors;
use crate::kernels::elementwise::Mul;
use crate::program::{Program, Value};
use crate::random::{digest, digest_bytes};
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
    let mask = program.compare_floats(|factor: f32, _| (factor > 0.0).into(), factors, factors);
    let mask = Value {
        dtype: DType::Bool,
        ..x.with_buffer(mask)
    };
    Ok(vec![x.with_buffer(result), mask])
}
