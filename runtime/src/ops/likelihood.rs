//! ONNX's own classification losses: the classes are on the second axis, and may have weights.

use super::gather::gather_elements;
use super::softmax::softmax;
use super::{Call, Operator};
use crate::error::{Result, ensure};
use crate::kernels::activation::Neg;
use crate::kernels::arithmetic::WeightedMean;
use crate::kernels::elementwise::Mul;
use crate::kernels::gather::take;
use crate::kernels::loss::{Labels, sum_of_real_rows};
use crate::program::{Program, Value};
use crate::tensor::Lane;

const ATTRIBUTES: &[&str] = &["ignore_index", "reduction"];

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new(
        "NegativeLogLikelihoodLoss",
        2..=3,
        ATTRIBUTES,
        |program, call| Ok(vec![likelihood_loss(program, call, call.float_input(0)?)?]),
    ),
    Operator::new(
        "SoftmaxCrossEntropyLoss",
        2..=3,
        ATTRIBUTES,
        |program, call| {
            let logarithms = softmax(program, call.float_input(0)?, 1, true)?;
            Ok(vec![
                likelihood_loss(program, call, &logarithms)?,
                logarithms,
            ])
        },
    ),
];

fn likelihood_loss(program: &mut Program, call: &Call, logarithms: &Value) -> Result<Value> {
    let (labels, mut shape) = (call.int_input(1)?, logarithms.shape.clone());
    ensure!(
        shape.len() >= 2 && labels.shape == [&shape[..1], &shape[2..]].concat(),
        "it needs scores of [batch, classes, …] and labels of [batch, …]"
    );
    let classes = std::mem::replace(&mut shape[1], 1);
    let given = program.reshaped(labels, &shape);
    let counts = match call.optional_int("ignore_index")? {
        Some(ignored) => {
            let ignored = program.integer(ignored);
            program.zip_integers(|a: i64, b| (a != b).into(), given.buffer, ignored)
        }
        None => program.integer(1),
    };
    let (first_class, zero) = (program.integer(0), program.scalar(0.0));
    let counted = program.select(counts, given.buffer, first_class);
    let stored = program.shape(counted);
    let valid = given.with_buffer(program.emit(Labels { classes }, &[counted], Lane::Int, &stored));

    let class_weights = match call.optional(2) {
        Some(weights) => {
            let fits = weights.shape == [classes] && weights.dtype == logarithms.dtype;
            ensure!(
                fits,
                "it needs one weight for each of the {classes} classes"
            );
            weights.buffer
        }
        None => {
            let one = program.scalar(1.0);
            program.expand(one, &[classes])
        }
    };
    let weights = take(program, class_weights, 0, valid.buffer);
    let picked = gather_elements(program, logarithms, 1, &valid)?;
    let weighted = program.zip(Mul, picked.buffer, weights);
    let losses = program.map(Neg, weighted);
    let [losses, weights] = [losses, weights].map(|each| program.select(counts, each, zero));
    let result = match call.choice("reduction", &["mean", "sum", "none"])? {
        "none" => program.reshape(losses, &labels.shape),
        "sum" => sum_of_real_rows(program, losses),
        _ => {
            let [total, weight] = [losses, weights].map(|each| sum_of_real_rows(program, each));
            program.zip(WeightedMean, total, weight)
        }
    };
    Ok(program.value(result, logarithms.dtype))
}
