//! An optimizer from the plain records that the Python package makes of its own.

use poprun_runtime::{
    Accumulator, Adam, AdamMode, Graph, LossScaling, Optimizer, Result, Sgd, UpdateRule,
    WeightDecayMode,
};
use pyo3::FromPyObject;

/// The settings for one variable, or for all the others. The keys are PopART's.
#[derive(FromPyObject)]
enum Rule {
    #[pyo3(from_item_all, rename_all = "camelCase")]
    Sgd {
        learning_rate: f32,
        weight_decay: f32,
        momentum: f32,
        dampening: f32,
        nesterov: f32,
        is_combined: bool,
    },
    #[pyo3(from_item_all, rename_all = "camelCase")]
    Adam {
        learning_rate: f32,
        weight_decay: f32,
        beta1: f32,
        beta2: f32,
        eps: f32,
        max_weight_norm: f32,
        mode: String,
        is_decoupled: bool,
    },
}

#[derive(FromPyObject)]
pub struct Settings {
    default: Rule,
    specific: Vec<(String, Rule)>,
    frozen: Vec<String>,
    loss_scaling: f32,
    clip_norm: Option<f32>,
}

impl Rule {
    fn resolve(&self) -> UpdateRule {
        match *self {
            Self::Sgd {
                learning_rate,
                weight_decay,
                momentum,
                dampening,
                nesterov,
                is_combined,
            } => Sgd::new(learning_rate)
                .weight_decay(weight_decay)
                .momentum(momentum)
                .dampening(dampening)
                .nesterov(nesterov != 0.0)
                .accumulator(if is_combined {
                    Accumulator::Combined
                } else {
                    Accumulator::Separate
                })
                .into(),
            Self::Adam {
                learning_rate,
                weight_decay,
                beta1,
                beta2,
                eps,
                max_weight_norm,
                ref mode,
                is_decoupled,
            } => Adam::new(learning_rate)
                .weight_decay(weight_decay)
                .beta1(beta1)
                .beta2(beta2)
                .epsilon(eps)
                .max_weight_norm(max_weight_norm)
                .mode(match mode.as_str() {
                    "AdamNoBias" => AdamMode::AdamNoBias,
                    "AdaMax" => AdamMode::AdaMax,
                    "Lamb" => AdamMode::Lamb,
                    "LambNoBias" => AdamMode::LambNoBias,
                    _ => AdamMode::Adam,
                })
                .weight_decay_mode(if is_decoupled {
                    WeightDecayMode::Decay
                } else {
                    WeightDecayMode::L2Regularization
                })
                .into(),
        }
    }
}

impl Settings {
    pub fn optimizer(&self, graph: &Graph) -> Result<Optimizer> {
        let mut optimizer = Optimizer::new(self.default.resolve());
        for name in &self.frozen {
            optimizer = optimizer.freeze(graph.tensor(name)?);
        }
        for (name, rule) in &self.specific {
            optimizer = optimizer.with_variable(graph.tensor(name)?, rule.resolve());
        }
        if self.loss_scaling != 1.0 {
            optimizer = optimizer.loss_scaling(LossScaling::Static(self.loss_scaling));
        }
        Ok(self
            .clip_norm
            .into_iter()
            .fold(optimizer, Optimizer::clip_norm))
    }
}
