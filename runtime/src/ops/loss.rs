//! Losses. Their sums and means leave out padding rows and ignored labels.

use super::arithmetic::combine;
use super::softmax::softmax;
use super::{Call, Lowered, Operator};
use crate::error::ensure;
use crate::kernels::activation::{Abs, Neg, Square, Surprise};
use crate::kernels::arithmetic::Sub;
use crate::kernels::elementwise::{Function, Scale};
use crate::kernels::loss::{KeepCounted, Pick, emit_total};
use crate::program::{BufferId, Program, Value};
use crate::tensor::{DType, Lane};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new(
        "CrossEntropyLoss",
        2..=2,
        &["ignore_index", "reduction"],
        cross_entropy,
    ),
    Operator::new("IdentityLoss", 1..=1, &["reduction"], |program, call| {
        total(program, call, call.float_input(0)?, None)
    }),
    Operator::new("L1Loss", 1..=1, &["lambda", "reduction"], l1),
    Operator::new("MseLoss", 2..=2, &["reduction"], mse),
    Operator::new(
        "NllLoss",
        2..=2,
        &["ignore_index", "input_is_log_probability", "reduction"],
        nll,
    ),
];

fn l1(program: &mut Program, call: &Call) -> Lowered {
    let x = call.float_input(0)?;
    ensure!(x.rank() > 0, "its input needs an axis");
    ensure!(
        call.attribute("lambda").is_some(),
        "attribute `lambda` is missing"
    );
    let magnitudes = program.map(Abs, x.buffer);
    let losses = program.map(Scale(call.float("lambda", 1.0)?), magnitudes);
    total(program, call, &x.with_buffer(losses), None)
}

fn mse(program: &mut Program, call: &Call) -> Lowered {
    call.float_type()?;
    let (x, target) = (call.input(0)?, call.input(1)?);
    ensure!(
        x.shape == target.shape,
        "the prediction and the target must have one shape"
    );
    let errors = combine(program, Sub, x, target)?;
    let losses = program.map(Square, errors.buffer);
    total(program, call, &errors.with_buffer(losses), None)
}

fn cross_entropy(program: &mut Program, call: &Call) -> Lowered {
    let logarithms = softmax(program, call.float_input(0)?, -1, true)?;
    labelled(program, call, &logarithms, Neg)
}

fn nll(program: &mut Program, call: &Call) -> Lowered {
    let x = call.float_input(0)?;
    if call.flag("input_is_log_probability", false)? {
        return labelled(program, call, x, Neg);
    }
    let floor = probability_floor(x.dtype);
    labelled(program, call, x, Surprise { floor })
}

/// The least probability whose logarithm `NllLoss` takes.
pub(crate) fn probability_floor(dtype: DType) -> f32 {
    if dtype == DType::F16 { 6.104e-5 } else { 1e-7 }
}

/// The loss that is `function` of each sample's score for its label.
fn labelled(
    program: &mut Program,
    call: &Call,
    scores: &Value,
    function: impl Function,
) -> Lowered {
    let labels = call.int_input(1)?;
    let fits = scores
        .shape
        .split_last()
        .is_some_and(|(&classes, samples)| {
            classes > 0 && (labels.shape == samples || labels.shape == [samples, &[1]].concat())
        });
    ensure!(fits, "it needs one label for each row of scores");
    let (classes, samples) = (
        scores.shape[scores.rank() - 1],
        &scores.shape[..scores.rank() - 1],
    );
    let inputs = [program.dense(scores), program.dense(labels)];
    let rows = program.real_rows(inputs[1]);
    let pick = Pick {
        classes,
        ignored: call.optional_int("ignore_index")?,
        rows,
    };
    let [picked, counted] = [(); 2].map(|()| program.add_buffer(Lane::Float, samples));
    program.push(pick, &inputs, &[picked, counted]);
    let losses = program.map(function, picked);
    let losses = program.emit(KeepCounted, &[losses, counted], Lane::Float, samples);
    total(
        program,
        call,
        &program.value(losses, scores.dtype),
        Some(counted),
    )
}

/// Applies the op's reduction. `counted` is 1 where a loss takes part in a mean, and else 0.
fn total(program: &mut Program, call: &Call, losses: &Value, counted: Option<BufferId>) -> Lowered {
    let reduction = call.choice("reduction", &["mean", "sum", "none"])?;
    if reduction == "none" {
        return Ok(vec![losses.clone()]);
    }
    let dense = program.dense(losses);
    let result = emit_total(program, dense, reduction == "mean", counted);
    Ok(vec![program.value(result, losses.dtype)])
}
