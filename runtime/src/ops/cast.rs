//! Conversion between element types.

use super::{Call, Lowered, Operator};
use crate::error::invalid;
use crate::kernels::cast::Convert;
use crate::program::{Program, Value};
use crate::tensor::DType;

// `round_mode` and `saturate` concern only 8-bit floats, which are refused.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Cast", 1..=1, &["round_mode", "saturate", "to"], cast),
    Operator::new(
        "CastLike",
        2..=2,
        &["round_mode", "saturate"],
        |program, call| Ok(vec![convert(program, call.input(0)?, call.input(1)?.dtype)]),
    ),
];

fn cast(program: &mut Program, call: &Call) -> Lowered {
    let code = call
        .optional_int("to")?
        .ok_or_else(|| invalid!("attribute `to` is missing"))?;
    Ok(vec![convert(
        program,
        call.input(0)?,
        DType::from_onnx_code(code)?,
    )])
}

pub(super) fn convert(program: &mut Program, x: &Value, to: DType) -> Value {
    // Every float is held as f32, and the op's result is rounded if it is f16.
    let held_alike = x.dtype == to || (x.dtype.is_float() && to.is_float());
    let kernel = Convert {
        from: x.dtype.lane(),
        to,
    };
    let shape = program.shape(x.buffer);
    let buffer = if held_alike {
        x.buffer
    } else {
        program.emit(kernel, &[x.buffer], to.lane(), &shape)
    };
    Value {
        dtype: to,
        ..x.with_buffer(buffer)
    }
}
