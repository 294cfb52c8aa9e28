//! Adam and its kin, by PopART's equations.

use super::{check_not_negative, setters};
use crate::error::{Result, ensure};
use crate::kernels::update::AdamEquations;

/// The members of the [`Adam`] family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AdamMode {
    /// Adam with bias correction.
    #[default]
    Adam,
    /// Adam without it.
    AdamNoBias,
    /// The second moment is a decaying maximum of `|g|`.
    AdaMax,
    /// Adam's step, scaled for each variable by the ratio of its norm to the step's.
    Lamb,
    /// LAMB without bias correction.
    LambNoBias,
}

/// Where [`Adam`] applies weight decay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightDecayMode {
    /// To the step: AdamW.
    #[default]
    Decay,
    /// To the gradient, before the moments see it.
    L2Regularization,
}

/// Adam, AdamW, AdaMax and LAMB. The moments are `f32`, whatever the variable's type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adam {
    pub(super) learning_rate: f32,
    weight_decay: f32,
    beta1: f32,
    beta2: f32,
    epsilon: f32,
    max_weight_norm: f32,
    mode: AdamMode,
    weight_decay_mode: WeightDecayMode,
}

impl Adam {
    /// Adam with PopART's defaults.
    pub fn new(learning_rate: f32) -> Self {
        Self {
            learning_rate,
            weight_decay: 0.0,
            beta1: 0.9,
            beta2: 0.999,
            epsilon: 1e-6,
            max_weight_norm: 10.0,
            mode: AdamMode::default(),
            weight_decay_mode: WeightDecayMode::default(),
        }
    }

    setters! {
        /// Default 0.
        weight_decay: f32;
        /// The first moment's decay. Default 0.9.
        beta1: f32;
        /// The second moment's decay. Default 0.999.
        beta2: f32;
        /// Added to the denominator. Default 1e-6, where PyTorch has 1e-8.
        epsilon: f32;
        /// LAMB's cap on a variable's norm; 0 turns the ratio off. Default 10.
        max_weight_norm: f32;
        /// Default [`AdamMode::Adam`].
        mode: AdamMode;
        /// Default [`WeightDecayMode::Decay`].
        weight_decay_mode: WeightDecayMode;
    }

    pub(super) fn check(self) -> Result<()> {
        let Self {
            beta1,
            beta2,
            epsilon,
            max_weight_norm,
            ..
        } = self;
        check_not_negative("weight decay", self.weight_decay)?;
        ensure!(
            max_weight_norm >= 0.0,
            "the largest weight norm must be zero or more, not {max_weight_norm}"
        );
        ensure!(
            (0.0..1.0).contains(&beta1),
            "beta1 must be from 0 to below 1, not {beta1}"
        );
        ensure!(
            (0.0..1.0).contains(&beta2),
            "beta2 must be from 0 to below 1, not {beta2}"
        );
        ensure!(epsilon > 0.0, "epsilon must be above zero, not {epsilon}");
        Ok(())
    }

    pub(super) fn norm_cap(self) -> Option<f32> {
        matches!(self.mode, AdamMode::Lamb | AdamMode::LambNoBias).then_some(self.max_weight_norm)
    }

    pub(super) fn equations(self) -> AdamEquations {
        let (early_decay, late_decay) = match self.weight_decay_mode {
            WeightDecayMode::Decay => (0.0, self.weight_decay),
            WeightDecayMode::L2Regularization => (self.weight_decay, 0.0),
        };
        AdamEquations {
            beta1: self.beta1,
            beta2: self.beta2,
            epsilon: self.epsilon,
            early_decay,
            late_decay,
            corrects_bias: !matches!(self.mode, AdamMode::AdamNoBias | AdamMode::LambNoBias),
            by_maximum: self.mode == AdamMode::AdaMax,
        }
    }
}
