//! Arithmetic on floats and integers, with NumPy's broadcasting.

use super::activation::map;
use super::cast::convert;
use super::{Call, Lowered, MANY, Operator};
use crate::error::{Result, ensure};
use crate::kernels::activation::{Abs, Clamp, Cube, Neg, Sigmoid, Sqrt, Square, Swish};
use crate::kernels::arithmetic::{Max, Min, Modulus, ParametricRelu, Pow, Remainder, Sub};
use crate::kernels::elementwise::{Add, Div, Map, Mul, Pair, Scale};
use crate::program::{BufferId, Program, Value};
use crate::tensor::{DType, Lane};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Abs", 1..=1, &[], |program, call| match call.input(0)? {
        x if x.dtype.is_float() => map(program, call, Abs),
        x => Ok(vec![map_integers(program, x, |x, _| x.wrapping_abs())]),
    }),
    Operator::new("Add", 2..=2, &[], |program, call| SUM.lower(program, call)),
    Operator::new("Clip", 1..=3, &[], clip),
    Operator::new("Div", 2..=2, &[], |program, call| {
        QUOTIENT.lower(program, call)
    }),
    Operator::new("Max", 1..=MANY, &[], |program, call| {
        LARGER.lower(program, call)
    }),
    Operator::new("Mean", 1..=MANY, &[], mean),
    Operator::new("Min", 1..=MANY, &[], |program, call| {
        SMALLER.lower(program, call)
    }),
    Operator::new("Mod", 2..=2, &["fmod"], |program, call| {
        let truncates = call.flag("fmod", false)?;
        if truncates { REMAINDER } else { MODULUS }.lower(program, call)
    }),
    Operator::new("Mul", 2..=2, &[], multiply),
    Operator::new("Neg", 1..=1, &[], |program, call| match call.input(0)? {
        x if x.dtype.is_float() => map(program, call, Neg),
        x => Ok(vec![map_integers(program, x, |x, _| x.wrapping_neg())]),
    }),
    Operator::new("PRelu", 2..=2, &[], parametric_relu),
    Operator::new("Pow", 2..=2, &[], power),
    Operator::new("Sub", 2..=2, &[], |program, call| {
        DIFFERENCE.lower(program, call)
    }),
    Operator::new("Sum", 1..=MANY, &[], |program, call| {
        SUM.lower(program, call)
    }),
];

/// One operation, for floats and for integers. Integers wrap, and give 0 when divided by 0.
#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    floats: fn(&mut Program, BufferId, BufferId) -> BufferId,
    integers: fn(i64, i64) -> i64,
}

pub(super) const SUM: Arithmetic = Arithmetic::of::<Add>(i64::wrapping_add);
pub(super) const PRODUCT: Arithmetic = Arithmetic::of::<Mul>(i64::wrapping_mul);
pub(super) const LARGER: Arithmetic = Arithmetic::of::<Max>(i64::max);
pub(super) const SMALLER: Arithmetic = Arithmetic::of::<Min>(i64::min);
pub(super) const QUOTIENT: Arithmetic = Arithmetic::of::<Div>(|a, b| a.checked_div(b).unwrap_or(0));
const DIFFERENCE: Arithmetic = Arithmetic::of::<Sub>(i64::wrapping_sub);
const REMAINDER: Arithmetic = Arithmetic::of::<Remainder>(|a, b| a.checked_rem(b).unwrap_or(0));
const MODULUS: Arithmetic = Arithmetic::of::<Modulus>(|a, b| {
    let rest = a.checked_rem(b).unwrap_or(0);
    if rest != 0 && (rest < 0) != (b < 0) {
        rest + b
    } else {
        rest
    }
});
const POWER: Arithmetic = Arithmetic::of::<Pow>(|base, exponent| match u32::try_from(exponent) {
    Ok(exponent) => base.wrapping_pow(exponent),
    Err(_) if base.unsigned_abs() == 1 => base.pow((exponent & 1) as u32),
    Err(_) => 0,
});

impl Arithmetic {
    const fn of<F: Pair + Default>(integers: fn(i64, i64) -> i64) -> Self {
        Self {
            floats: |program, a, b| program.zip(F::default(), a, b),
            integers,
        }
    }

    /// The operation on two buffers of one lane, whose shapes broadcast.
    pub(super) fn zip(self, program: &mut Program, a: BufferId, b: BufferId) -> BufferId {
        match program.lane(a) {
            Lane::Float => (self.floats)(program, a, b),
            Lane::Int => program.zip_integers(self.integers, a, b),
        }
    }

    fn apply(self, program: &mut Program, a: &Value, b: &Value) -> Result<Value> {
        let ([left, right], order) = program.align([a, b])?;
        let result = self.zip(program, left, right);
        let result = program.value_in(result, a.dtype, &order);
        Ok(wrapped(program, result))
    }

    /// Combines all inputs, from the left.
    fn lower(self, program: &mut Program, call: &Call) -> Lowered {
        call.shared_type()?;
        let first = call.input(0)?.clone();
        let total = (1..call.inputs.len()).try_fold(first, |total, index| {
            self.apply(program, &total, call.input(index)?)
        })?;
        Ok(vec![total])
    }
}

/// `x`, which was computed in 64 bits if it holds integers, within the range of its type.
pub(super) fn wrapped(program: &mut Program, x: Value) -> Value {
    match x.dtype {
        dtype if dtype.is_float() => x,
        dtype => convert(
            program,
            &Value {
                dtype: DType::I64,
                ..x
            },
            dtype,
        ),
    }
}

fn map_integers(program: &mut Program, x: &Value, function: fn(i64, i64) -> i64) -> Value {
    let result = x.with_buffer(program.zip_integers(function, x.buffer, x.buffer));
    wrapped(program, result)
}

/// `function` of two float tensors.
pub(super) fn combine(
    program: &mut Program,
    function: impl Pair,
    a: &Value,
    b: &Value,
) -> Result<Value> {
    let ([left, right], order) = program.align([a, b])?;
    let result = program.zip(function, left, right);
    Ok(program.value_in(result, a.dtype, &order))
}

/// Exporters write a SiLU as `x × sigmoid(x)`. As one function it is faster, and can be
/// fused into the layer before it.
fn multiply(program: &mut Program, call: &Call) -> Lowered {
    call.shared_type()?;
    let (a, b) = (call.input(0)?, call.input(1)?);
    let is_gated = |[x, gate]: &[&Value; 2]| {
        let step = program
            .producer(gate.buffer)
            .filter(|_| gate.order == x.order);
        step.is_some_and(|step| {
            step.kernel_as::<Map<Sigmoid>>().is_some() && step.inputs == [x.buffer]
        })
    };
    match [[a, b], [b, a]].into_iter().find(is_gated) {
        Some([x, _]) => Ok(vec![
            x.with_buffer(program.map(Swish { alpha: 1.0 }, x.buffer)),
        ]),
        None => PRODUCT.lower(program, call),
    }
}

fn mean(program: &mut Program, call: &Call) -> Lowered {
    call.float_type()?;
    let (total, count) = (
        &SUM.lower(program, call)?[0],
        program.scalar(call.inputs.len() as f32),
    );
    Ok(vec![total.with_buffer(program.zip(
        Div,
        total.buffer,
        count,
    ))])
}

fn clip(program: &mut Program, call: &Call) -> Lowered {
    call.shared_type()?;
    let bound = |index, default| {
        call.optional(index)
            .map_or(Some(default), |_| call.known_number(index))
    };
    let mut x = call.input(0)?.clone();
    let known = (bound(1, f32::NEG_INFINITY), bound(2, f32::INFINITY));
    if let (true, (Some(low), Some(high))) = (x.dtype.is_float(), known) {
        return map(program, call, Clamp { low, high });
    }
    for (index, limit) in [(1, LARGER), (2, SMALLER)] {
        if let Some(bound) = call.optional(index) {
            ensure!(bound.len() == 1, "input {index} must be one number");
            let bound = program.reshaped(bound, &[]);
            x = limit.apply(program, &x, &bound)?;
        }
    }
    Ok(vec![x])
}

fn parametric_relu(program: &mut Program, call: &Call) -> Lowered {
    call.float_type()?;
    let x = call.input(0)?;
    let result = combine(program, ParametricRelu, x, call.input(1)?)?;
    ensure!(
        result.shape == x.shape,
        "the slope must broadcast to the input"
    );
    Ok(vec![result])
}

fn power(program: &mut Program, call: &Call) -> Lowered {
    let (base, exponent) = (call.input(0)?, call.input(1)?);
    let common = base.dtype.is_float() && exponent.rank() <= base.rank();
    match call.known_number(1).filter(|_| common) {
        Some(0.5) => return map(program, call, Sqrt),
        Some(1.0) => return map(program, call, Scale(1.0)),
        Some(2.0) => return map(program, call, Square),
        Some(3.0) => return map(program, call, Cube),
        _ => {}
    }
    let whole = !base.dtype.is_float() && !exponent.dtype.is_float();
    let [a, b] =
        [base, exponent].map(|x| convert(program, x, if whole { DType::I64 } else { DType::F32 }));
    let result = POWER.apply(program, &a, &b)?;
    Ok(vec![convert(program, &result, base.dtype)])
}
