//! Functions of one float.

use super::{Call, Lowered, Operator};
use crate::kernels::activation::{
    Ceil, Cos, Erf, Exp, Floor, HardSigmoid, HardSwish, LeakyRelu, Log, Mish, Reciprocal, Selu,
    Sigmoid, Sin, Softplus, Softsign, Sqrt, Swish, Tanh, TanhGelu,
};
use crate::kernels::elementwise::{Function, Gelu, Relu};
use crate::program::Program;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Ceil", 1..=1, &[], apply::<Ceil>),
    Operator::new("Cos", 1..=1, &[], apply::<Cos>),
    Operator::new("Elu", 1..=1, &["alpha"], |program, call| {
        let alpha = call.float("alpha", 1.0)?;
        map(program, call, Selu { alpha, gamma: 1.0 })
    }),
    Operator::new("Erf", 1..=1, &[], apply::<Erf>),
    Operator::new("Exp", 1..=1, &[], apply::<Exp>),
    Operator::new("Floor", 1..=1, &[], apply::<Floor>),
    Operator::new("Gelu", 1..=1, &["approximate"], |program, call| match call
        .choice("approximate", &["none", "tanh"])?
    {
        "none" => map(program, call, Gelu),
        _ => map(program, call, TanhGelu),
    }),
    Operator::new("HardSigmoid", 1..=1, &["alpha", "beta"], |program, call| {
        let (alpha, beta) = (call.float("alpha", 0.2)?, call.float("beta", 0.5)?);
        map(program, call, HardSigmoid { alpha, beta })
    }),
    Operator::new("HardSwish", 1..=1, &[], apply::<HardSwish>),
    Operator::new("LeakyRelu", 1..=1, &["alpha"], |program, call| {
        let alpha = call.float("alpha", 0.01)?;
        map(program, call, LeakyRelu { alpha })
    }),
    Operator::new("Log", 1..=1, &[], apply::<Log>),
    Operator::new("Mish", 1..=1, &[], apply::<Mish>),
    Operator::new("Reciprocal", 1..=1, &[], apply::<Reciprocal>),
    Operator::new("Relu", 1..=1, &[], apply::<Relu>),
    Operator::new("Selu", 1..=1, &["alpha", "gamma"], |program, call| {
        let alpha = call.float("alpha", 1.673_263_2)?;
        let gamma = call.float("gamma", 1.050_701)?;
        map(program, call, Selu { alpha, gamma })
    }),
    Operator::new("Sigmoid", 1..=1, &[], apply::<Sigmoid>),
    Operator::new("Sin", 1..=1, &[], apply::<Sin>),
    Operator::new("Softplus", 1..=1, &[], apply::<Softplus>),
    Operator::new("Softsign", 1..=1, &[], apply::<Softsign>),
    Operator::new("Sqrt", 1..=1, &[], apply::<Sqrt>),
    Operator::new("Swish", 1..=1, &["alpha"], |program, call| {
        let alpha = call.float("alpha", 1.0)?;
        map(program, call, Swish { alpha })
    }),
    Operator::new("Tanh", 1..=1, &[], apply::<Tanh>),
];

fn apply<F: Function + Default>(program: &mut Program, call: &Call) -> Lowered {
    map(program, call, F::default())
}

/// `function` of the first input.
pub(super) fn map(program: &mut Program, call: &Call, function: impl Function) -> Lowered {
    let x = call.float_input(0)?;
    Ok(vec![x.with_buffer(program.map(function, x.buffer))])
}
