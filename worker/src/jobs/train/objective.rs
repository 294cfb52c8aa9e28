//! What turns a model into something to train: its precision, a loss, and an optimizer.

use anyhow::{Result, ensure};
use ndarray::array;
use poprun_runtime::{
    Accumulator, Adam, AdamMode, Attributes, Builder, DType, Graph, LossScaling, Optimizer,
    Reduction, Sgd, TensorId, UpdateRule, WeightDecayMode,
};

use super::freeze::{Authored, FreezeOptions};
use super::half;
use super::rates::Rates;
use crate::data::arguments::{non_negative_number, positive_number, word};
use crate::data::{IGNORED, Target};
use crate::scoring::{self, Scored};
use poprun_run::recovery::RecoveryOptions;

/// The name under which a checkpoint records the rate.
pub const LEARNING_RATE: &str = "learning rate";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Rule {
    Sgd,
    Adam,
    Adamw,
    Lamb,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Precision {
    F32,
    Bf16,
    F16,
}

#[derive(Clone, Debug, PartialEq, clap::Parser)]
pub struct ObjectiveOptions {
    /// The rule that updates the weights
    #[arg(long, value_enum, default_value = "adam")]
    optimizer: Rule,
    /// The size of an update, or its peak under a schedule [default: 0.001, or less for a pretrained model]
    #[arg(long, value_name = "RATE", value_parser = positive_number)]
    pub learning_rate: Option<f32>,
    /// The share of sgd's velocity that each step keeps
    #[arg(long, default_value = "0", value_parser = non_negative_number)]
    momentum: f32,
    /// An L2 penalty for sgd and adam, decoupled for adamw and lamb [default: 0.01 for adamw, else 0]
    #[arg(long, value_name = "FACTOR", value_parser = non_negative_number)]
    weight_decay: Option<f32>,
    /// Shrink the gradients to at most this global L2 norm
    #[arg(long, value_name = "NORM", value_parser = positive_number)]
    clip_norm: Option<f32>,
    /// The type of the operands of matrix products and convolutions; with f16, of their weights too
    #[arg(long, value_enum, default_value = "f32")]
    precision: Precision,
    /// A fixed scale for the loss [default: a dynamic one for f16, and otherwise none]
    #[arg(long, value_name = "SCALE", value_parser = positive_number)]
    loss_scale: Option<f32>,
    #[command(flatten)]
    pub freeze: FreezeOptions,
}

/// A model with its loss.
#[derive(Debug)]
pub struct Objective {
    /// Its inputs are the model's, and then one for the targets.
    pub graph: Graph,
    pub loss: TensorId,
    pub optimizer: Optimizer,
}

/// How the optimizer treats a model's variables.
#[derive(Clone, Copy, Debug)]
pub struct Treatment<'a> {
    pub authored: &'a Authored,
    pub new_head: &'a [String],
    pub rates: Rates,
}

impl Default for ObjectiveOptions {
    fn default() -> Self {
        clap::Parser::parse_from([""])
    }
}

impl ObjectiveOptions {
    pub fn is_half(&self) -> bool {
        self.precision == Precision::F16
    }

    pub fn is_bf16(&self) -> bool {
        self.precision == Precision::Bf16
    }

    pub fn is_adam(&self) -> bool {
        matches!(self.optimizer, Rule::Adam | Rule::Adamw)
    }

    pub fn validate(&self) -> Result<(), String> {
        if self.momentum > 0.0 && self.optimizer != Rule::Sgd {
            return Err("--momentum applies only to --optimizer sgd".into());
        }
        if self.momentum >= 1.0 {
            return Err("--momentum must be below 1".into());
        }
        Ok(())
    }

    pub fn record(&self, options: RecoveryOptions) -> RecoveryOptions {
        let or_none = |value: Option<f32>| value.map_or("none".into(), |value| value.to_string());
        self.freeze
            .record(options)
            .setting("optimizer", word(&self.optimizer))
            .setting("momentum", self.momentum)
            .setting("precision", word(&self.precision))
            .setting("loss scale", or_none(self.loss_scale))
            .adjustable_setting(LEARNING_RATE, or_none(self.learning_rate))
            .adjustable_setting("weight decay", self.weight_decay())
            .adjustable_setting("clipping norm", or_none(self.clip_norm))
    }

    /// The loss is cross-entropy for classes, tags and flags, and the mean squared error for values. With no
    /// target, which is enough for a plan, it is the mean of the output.
    pub fn objective(
        &self,
        model: &Graph,
        target: Option<Target>,
        treatment: &Treatment,
    ) -> Result<Objective> {
        let model = if self.is_half() {
            half::convert(model)?
        } else {
            model.clone()
        };
        let (output, scored) = (scoring::first_output(&model)?, Scored::new(&model, target)?);
        let Treatment {
            authored,
            new_head,
            rates,
        } = *treatment;
        let mut optimizer = self.optimizer(rates.body);
        for name in new_head.iter().filter(|_| rates.new_head != rates.body) {
            optimizer = optimizer.with_variable(model.tensor(name)?, self.rule(rates.new_head));
        }
        let frozen = self.freeze.frozen(&model, authored)?;
        let mut builder = Builder::from(model);
        let loss = match target {
            Some(target) => add_loss(&mut builder, &scored, target)?,
            None => builder.identity_loss(output, Reduction::Mean)?,
        };
        let optimizer = frozen.into_iter().fold(optimizer, Optimizer::freeze);
        Ok(Objective {
            graph: builder.finish(),
            loss,
            optimizer,
        })
    }

    fn weight_decay(&self) -> f32 {
        self.weight_decay
            .unwrap_or(if self.optimizer == Rule::Adamw {
                0.01
            } else {
                0.0
            })
    }

    /// The equations and constants are PyTorch's, and PopART's for LAMB.
    fn rule(&self, rate: f32) -> UpdateRule {
        let adam = Adam::new(rate)
            .epsilon(1e-8)
            .weight_decay(self.weight_decay());
        let sgd = Sgd::new(rate)
            .momentum(self.momentum)
            .weight_decay(self.weight_decay());
        match self.optimizer {
            Rule::Sgd => sgd.accumulator(Accumulator::Separate).into(),
            Rule::Adam => adam
                .weight_decay_mode(WeightDecayMode::L2Regularization)
                .into(),
            Rule::Adamw => adam.into(),
            Rule::Lamb => adam.epsilon(1e-6).mode(AdamMode::Lamb).into(),
        }
    }

    fn optimizer(&self, rate: f32) -> Optimizer {
        let scaling = match (self.loss_scale, self.precision) {
            (Some(scale), _) => LossScaling::Static(scale),
            (None, Precision::F16) => LossScaling::Dynamic {
                initial: 32768.0,
                growth_interval: 2000,
            },
            (None, Precision::F32 | Precision::Bf16) => LossScaling::Off,
        };
        let optimizer = Optimizer::new(self.rule(rate)).loss_scaling(scaling);
        match self.clip_norm {
            Some(norm) => optimizer.clip_norm(norm),
            None => optimizer,
        }
    }
}

fn add_loss(builder: &mut Builder, scored: &Scored, target: Target) -> Result<TensorId> {
    let (rows, mut x) = (builder.graph().batch_size(), scored.tensor);
    let shape = builder.graph().info(x)?.shape().to_vec();
    let width: usize = shape.iter().skip(1).product();
    ensure!(
        shape.first() == Some(&rows) && target.fits(width),
        "the model gives {shape:?} for {rows} samples, and the labels need {} numbers each",
        target.width()
    );
    if let Some(axis) = scored.class_axis {
        let others = (0..shape.len() as i64).filter(|&other| other != axis as i64);
        let order = Vec::from_iter(others.chain([axis as i64]));
        x = builder.op("Transpose", &[x], Attributes::new().with("perm", order))?;
    }
    if builder.graph().info(x)?.dtype() != DType::F32 {
        x = builder.cast(x, DType::F32)?;
    }
    let label_shape = match target {
        Target::Classes(_) => vec![rows],
        _ => vec![rows, target.labels()],
    };
    if let Target::Values(_) = target {
        let x = reshaped(builder, x, &label_shape)?;
        let values = builder.input("loss:targets", DType::F32, &label_shape)?;
        return Ok(builder.mse_loss(x, values, Reduction::Mean)?);
    }
    let scores = width / target.labels();
    x = reshaped(builder, x, &[&label_shape[..], &[scores]].concat())?;
    if scores == 1 {
        // One logit z for the second class is the pair (0, z), which gives binary cross-entropy.
        let spread = builder.constant("loss:spread", array![[0f32, 1.0]])?;
        x = builder.mul(x, spread)?;
    }
    let labels = builder.input("loss:labels", DType::I64, &label_shape)?;
    let ignoring = Attributes::new().with("ignore_index", IGNORED);
    Ok(builder.op("CrossEntropyLoss", &[x, labels], ignoring)?)
}

fn reshaped(builder: &mut Builder, x: TensorId, shape: &[usize]) -> Result<TensorId> {
    if builder.graph().info(x)?.shape() == shape {
        return Ok(x);
    }
    Ok(builder.reshape(x, &Vec::from_iter(shape.iter().map(|&size| size as i64)))?)
}
