//! Ops that make a tensor from shapes and numbers. They become constants as the graph is built.

use super::arithmetic::{PRODUCT, SUM};
use super::cast::convert;
use super::{Call, Lowered, Operator};
use crate::error::{Result, ensure, invalid};
use crate::graph::Attribute;
use crate::program::Program;
use crate::tensor::{DType, Tensor, Words};
use ndarray::{Array1, arr0};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("ConstantOfShape", 1..=1, &["value"], constant_of_shape),
    // Whatever `stash_type` says, f16 is computed in f32.
    Operator::new("Range", 3..=3, &["stash_type"], range),
    Operator::new("Shape", 1..=1, &["end", "start"], shape),
    Operator::new("Size", 1..=1, &[], |program, call| {
        Ok(known(program, arr0(call.input(0)?.len() as i64).into()))
    }),
];

fn known(program: &mut Program, value: Tensor) -> Vec<crate::program::Value> {
    let (dtype, buffer) = (value.dtype(), program.constant(value));
    vec![program.value(buffer, dtype)]
}

fn shape(program: &mut Program, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let rank = x.rank() as i64;
    let clamped = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let axes = clamped(call.int("start", 0)?)..clamped(call.int("end", rank)?);
    let sizes = Array1::from_iter(axes.map(|axis| x.shape[axis] as i64));
    Ok(known(program, sizes.into()))
}

fn constant_of_shape(program: &mut Program, call: &Call) -> Lowered {
    let value = match call.attribute("value") {
        None => arr0(0f32).into(),
        Some(Attribute::Tensor(value)) if value.shape().iter().all(|&size| size == 1) => {
            value.clone()
        }
        Some(_) => {
            return Err(invalid!(
                "attribute `value` must be a tensor of one element"
            ));
        }
    };
    let (shape, dtype, value) = (
        call.constant_shape(0)?,
        value.dtype(),
        program.constant(value),
    );
    let scalar = program.reshape(value, &[]);
    let filled = program.expand(scalar, &shape);
    Ok(vec![program.value(filled, dtype)])
}

fn range(program: &mut Program, call: &Call) -> Lowered {
    let (dtype, len) = (call.shared_type()?, range_len(call)?);
    call.checked_len(&[len])?;
    let counts = program.count(&[len]);
    let counts = convert(program, &program.value(counts, DType::I64), dtype);
    let [start, step] = [call.input(0)?, call.input(2)?].map(|x| program.reshaped(x, &[]).buffer);
    let distances = PRODUCT.zip(program, counts.buffer, step);
    Ok(vec![counts.with_buffer(SUM.zip(program, distances, start))])
}

fn range_len(call: &Call) -> Result<usize> {
    let number = |index| match call.constant(index)? {
        Some(Words::Float(values)) if values.len() == 1 => Ok(f64::from(values[0])),
        Some(Words::Int(values)) if values.len() == 1 => Ok(values[0] as f64),
        _ => Err(invalid!("input {index} must be one number")),
    };
    let (start, limit, step) = (number(0)?, number(1)?, number(2)?);
    ensure!(step != 0.0, "its step must not be zero");
    Ok(((limit - start) / step).ceil() as usize)
}
