//! The steps of a loss. They leave out padding rows and ignored labels.

use super::reduce::sum;
use crate::cpu::math;
use crate::error::{Result, ensure};
use crate::program::{
    Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program, RealRows,
};
use crate::tensor::Lane;

pub fn sum_of_real_rows(program: &mut Program, x: BufferId) -> BufferId {
    emit_total(program, x, false, None)
}

pub fn emit_total(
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
pub struct Pick {
    pub classes: usize,
    pub ignored: Option<i64>,
    pub rows: RealRows,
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
pub struct KeepCounted;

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

/// Passes on labels that name a class. A gather would count a negative one from the end.
pub struct Labels {
    pub classes: usize,
}

impl Kernel for Labels {
    fn run(&self, _: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (labels, classes) = (inputs.get::<i64>(0), self.classes);
        for label in labels {
            ensure!(
                (0..classes as i64).contains(label),
                "label {label} is not one of the {classes} classes, nor the `ignore_index`"
            );
        }
        outputs.take().copy_from_slice(labels);
        Ok(())
    }
}

/// Writes the loss's gradient, and the fraction of the micro-batch's rows that are real.
pub struct Seed {
    pub batch_size: usize,
    /// Whether the gradient is weighted by the real rows too.
    pub is_mean: bool,
}

impl Kernel for Seed {
    fn run(&self, context: &Context, _: Inputs, mut outputs: Outputs) -> Result<()> {
        let weight = context.rows as f32 / self.batch_size as f32;
        outputs.take()[0] = context.loss_scale * if self.is_mean { weight } else { 1.0 };
        outputs.take()[0] = weight;
        Ok(())
    }

    fn varies(&self) -> bool {
        true
    }
}
