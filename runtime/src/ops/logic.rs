//! Comparisons, and ops on masks.

use super::{Call, Lowered, Operator};
use crate::error::ensure;
use crate::program::{Program, Value};
use crate::tensor::DType;

/// An [`Operator`] that compares two floats or two integers.
macro_rules! comparison {
    ($name:literal, $operator:tt) => {
        Operator::new($name, 2..=2, &[], |program, call| {
            compare(program, call, |a, b| i64::from(a $operator b), |a, b| i64::from(a $operator b))
        })
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    comparison!("Equal", ==),
    comparison!("Greater", >),
    comparison!("GreaterOrEqual", >=),
    comparison!("Less", <),
    comparison!("LessOrEqual", <=),
    Operator::new("And", 2..=2, &[], |program, call| {
        connect(program, call, |a, b| a & b)
    }),
    Operator::new("Not", 1..=1, &[], |program, call| {
        connect(program, call, |a, _| a ^ 1)
    }),
    Operator::new("Or", 2..=2, &[], |program, call| {
        connect(program, call, |a, b| a | b)
    }),
    Operator::new("Xor", 2..=2, &[], |program, call| {
        connect(program, call, |a, b| a ^ b)
    }),
    Operator::new("IsNaN", 1..=1, &[], |program, call| {
        call.float_type()?;
        compare(program, call, |x, _| x.is_nan().into(), |_, _| 0)
    }),
    Operator::new("Trilu", 1..=2, &["upper"], triangle),
    Operator::new("Where", 3..=3, &[], choose),
];

/// Compares two inputs to give a mask. An op with one input passes it as both arguments.
fn compare(
    program: &mut Program,
    call: &Call,
    floats: fn(f32, f32) -> i64,
    integers: fn(i64, i64) -> i64,
) -> Lowered {
    let (dtype, first) = (call.shared_type()?, call.input(0)?);
    let ([a, b], order) = program.align([first, call.optional(1).unwrap_or(first)])?;
    let mask = if dtype.is_float() {
        program.compare_floats(floats, a, b)
    } else {
        program.zip_integers(integers, a, b)
    };
    Ok(vec![program.value_in(mask, DType::Bool, &order)])
}

fn connect(program: &mut Program, call: &Call, connective: fn(i64, i64) -> i64) -> Lowered {
    require_mask(call.input(0)?)?;
    compare(program, call, |_, _| 0, connective)
}

fn require_mask(x: &Value) -> crate::Result<()> {
    ensure!(
        x.dtype == DType::Bool,
        "input 0 must hold bool, not {}",
        x.dtype
    );
    Ok(())
}

fn choose(program: &mut Program, call: &Call) -> Lowered {
    let (mask, yes, no) = (call.input(0)?, call.input(1)?, call.input(2)?);
    require_mask(mask)?;
    ensure!(
        yes.dtype == no.dtype,
        "its choices mix {} and {}; cast one",
        yes.dtype,
        no.dtype
    );
    let ([from_yes, from_no, mask], order) = program.align([yes, no, mask])?;
    let chosen = program.select(mask, from_yes, from_no);
    Ok(vec![program.value_in(chosen, yes.dtype, &order)])
}

fn triangle(program: &mut Program, call: &Call) -> Lowered {
    let (x, shift) = (call.input(0)?, call.constant_int(1)?.unwrap_or(0));
    ensure!(x.rank() >= 2, "it needs a matrix");
    let rows = program.count(&[x.shape[x.rank() - 2], 1]);
    let (columns, shift) = (
        program.count(&[x.shape[x.rank() - 1]]),
        program.integer(shift),
    );
    let diagonals = program.zip_integers(i64::wrapping_sub, columns, rows);
    let is_kept: fn(i64, i64) -> i64 = if call.flag("upper", true)? {
        |diagonal, shift| (diagonal >= shift).into()
    } else {
        |diagonal, shift| (diagonal <= shift).into()
    };
    let kept = program.zip_integers(is_kept, diagonals, shift);
    let (dense, zero) = (program.dense(x), program.whole_number(0, x.dtype.lane()));
    let result = program.select(kept, dense, zero);
    Ok(vec![program.value(result, x.dtype)])
}
