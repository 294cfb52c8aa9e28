//! Converts elements from one type to another.

use crate::error::Result;
use crate::program::{Context, Inputs, Kernel, Outputs};
use crate::tensor::{DType, Lane, Word};

pub struct Convert {
    pub from: Lane,
    pub to: DType,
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
