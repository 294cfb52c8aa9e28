//! Conversion between element types.

use super::{Call, Lowered, Operator};
use crate::error::{Result, invalid};
use crate::program::{Context, Inputs, Kernel, Outputs, Program, Value, Word};
use crate::tensor::{DType, Lane};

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

struct Convert {
    from: Lane,
    to: DType,
}

fn convert_each<S: Word, T: Word>(inputs: Inputs, mut outputs: Outputs, convert: impl Fn(S) -> T) {
    for (target, &source) in outputs.take::<T>().iter_mut().zip(inputs.get::<S>(0)) {
        *target = convert(source);
    }
}

impl Kernel for Convert {
    fn run(&self, _: &Context, inputs: Inputs, outputs: Outputs) -> Result<()> {
        let narrow = |value: i64| match self.to {
            DType::I32 => i64::from(value as i32),
            DType::U8 => i64::from(value as u8),
            DType::Bool => i64::from(value != 0),
            _ => value,
        };
        match (self.from, self.to) {
            (Lane::Float, DType::Bool) => {
                convert_each(inputs, outputs, |value: f32| i64::from(value != 0.0))
            }
            (Lane::Float, _) => convert_each(inputs, outputs, |value: f32| narrow(value as i64)),
            (Lane::Int, to) if to.is_float() => {
                convert_each(inputs, outputs, |value: i64| value as f32)
            }
            (Lane::Int, _) => convert_each(inputs, outputs, narrow),
        }
        Ok(())
    }
}
