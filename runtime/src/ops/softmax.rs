//! Softmax and its logarithm.

use super::call::resolve_axis;
use super::{Call, Lowered, Operator};
use crate::error::Result;
use crate::kernels::softmax::Softmax;
use crate::program::{Program, Value};
use crate::tensor::Lane;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("LogSoftmax", 1..=1, &["axis"], |program, call| {
        lower(program, call, true)
    }),
    Operator::new("Softmax", 1..=1, &["axis"], |program, call| {
        lower(program, call, false)
    }),
];

fn lower(program: &mut Program, call: &Call, logarithm: bool) -> Lowered {
    Ok(vec![softmax(
        program,
        call.float_input(0)?,
        call.int("axis", -1)?,
        logarithm,
    )?])
}

pub(super) fn softmax(
    program: &mut Program,
    x: &Value,
    axis: i64,
    logarithm: bool,
) -> Result<Value> {
    let axis = resolve_axis(axis, x.rank())?;
    let order: Vec<usize> = x
        .order
        .iter()
        .copied()
        .filter(|&other| other != axis)
        .chain([axis])
        .collect();
    let rows = program.arrange(x, &order);
    let kernel = Softmax {
        len: x.shape[axis],
        logarithm,
    };
    let result = program.emit(kernel, &[rows], Lane::Float, &program.shape(rows));
    Ok(program.value_in(result, x.dtype, &order))
}
