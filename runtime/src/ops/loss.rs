//! Losses. Their sums and means leave out padding rows and ignored labels.

use super::activation::{Abs, Neg, Square};
use super::arithmetic::{Sub, combine};
use super::softmax::softmax;
use super::{Call, Lowered, Operator};
use crate::cpu::math;
use crate::error::{Result, ensure};
use crate::kernels::elementwise::{Function, Saved, Scale};
use crate::kernels::reduce::sum;
use crate::program::{
    Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program, RealRows, Value,
};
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

/// `-ln(max(p, floor))`. Below the floor it keeps the floor's slope, so learning goes on.
#[derive(Clone, Copy)]
struct Surprise {
    floor: f32,
}

impl Function for Surprise {
    const SAVED: Saved = Saved::Input;

    #[inline(always)]
    fn value(self, probability: f32) -> f32 {
        -math::log(math::max(self.floor, probability))
    }

    #[inline(always)]
    fn chain(self, gradient: f32, probability: f32) -> f32 {
        -gradient / math::max(self.floor, probability)
    }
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

pub(super) fn sum_of_real_rows(program: &mut Program, x: BufferId) -> BufferId {
    emit_total(program, x, false, None)
}

fn emit_total(
    program: &mut Program,
    x: BufferId,
    mean: bool,
    counted: Option<BufferId>,
) -> BufferId {
    let kernel = Total {
        rows: program.real_rows(x),
        mean,
        has_counts: counted.is_some(),
    };
    let inputs: Vec<BufferId> = [x].into_iter().chain(counted).collect();
    let outputs = [(); 2].map(|()| program.add_buffer(Lane::Float, &[]));
    program.push(kernel, &inputs, &outputs);
    outputs[0]
}

/// Writes each sample's score for its label, and whether the sample counts.
#[derive(Clone, Copy)]
struct Pick {
    classes: usize,
    ignored: Option<i64>,
    rows: RealRows,
}

impl Pick {
    /// The samples that count, with their labels.
    fn samples(self, context: &Context, labels: &[i64]) -> impl Iterator<Item = (usize, i64)> {
        let real = labels[..self.rows.len(context, labels.len())]
            .iter()
            .copied()
            .enumerate();
        real.filter(move |&(_, label)| Some(label) != self.ignored)
    }
}

impl Kernel for Pick {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (scores, picked, counted) = (
            inputs.get::<f32>(0),
            outputs.take::<f32>(),
            outputs.take::<f32>(),
        );
        picked.fill(0.0);
        counted.fill(0.0);
        for (sample, label) in self.samples(context, inputs.get(1)) {
            let classes = self.classes;
            ensure!(
                (0..classes as i64).contains(&label),
                "label {label} of row {sample} is not one of the {classes} classes"
            );
            (picked[sample], counted[sample]) = (scores[sample * classes + label as usize], 1.0);
        }
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let shape = program.shape(flow.inputs[0]);
        Ok(vec![Some(program.emit(
            PickGradient(*self),
            &[flow.gradient(), flow.inputs[1]],
            Lane::Float,
            &shape,
        ))])
    }

    fn varies(&self) -> bool {
        true
    }
}

struct PickGradient(Pick);

impl Kernel for PickGradient {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (gradients, scores) = (inputs.get::<f32>(0), outputs.take::<f32>());
        scores.fill(0.0);
        for (sample, label) in self.0.samples(context, inputs.get(1)) {
            scores[sample * self.0.classes + label as usize] = gradients[sample];
        }
        Ok(())
    }
}

/// Zeroes the losses of the samples that do not count.
struct KeepCounted;

impl Kernel for KeepCounted {
    fn run(&self, _: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let samples = inputs.get::<f32>(0).iter().zip(inputs.get::<f32>(1));
        for (kept, (&loss, &counted)) in outputs.take::<f32>().iter_mut().zip(samples) {
            *kept = math::gated(loss, counted);
        }
        Ok(())
    }

    fn gradients(&self, _: &mut Program, flow: &Backward) -> Gradients {
        // `PickGradient` leaves those samples out.
        Ok(vec![Some(flow.gradient())])
    }
}

/// Writes the sum or mean of the real rows, and what it was divided by.
struct Total {
    rows: RealRows,
    mean: bool,
    has_counts: bool,
}

impl Kernel for Total {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let losses = inputs.get::<f32>(0);
        let real = self.rows.len(context, losses.len());
        let count = if self.has_counts {
            sum(&inputs.get(1)[..real])
        } else {
            real as f32
        };
        let divisor = if self.mean { count.max(1.0) } else { 1.0 };
        outputs.take()[0] = sum(&losses[..real]) / divisor;
        outputs.take()[0] = divisor;
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let (inputs, shape) = (
            [flow.gradient(), flow.outputs[1]],
            program.shape(flow.inputs[0]),
        );
        Ok(vec![Some(program.emit(
            TotalGradient(self.rows),
            &inputs,
            Lane::Float,
            &shape,
        ))])
    }

    fn varies(&self) -> bool {
        true
    }
}

struct TotalGradient(RealRows);

impl Kernel for TotalGradient {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let gradients = outputs.take::<f32>();
        let (real, padding) = gradients.split_at_mut(self.0.len(context, gradients.len()));
        real.fill(inputs.get::<f32>(0)[0] / inputs.get::<f32>(1)[0]);
        padding.fill(0.0);
        Ok(())
    }
}
