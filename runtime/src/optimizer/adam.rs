//! Adam and its kin, by PopART's equations.

use super::{Course, Piece, check_not_negative, flushed, setters};
use crate::cpu::math;
use crate::error::{Result, ensure};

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

    #[inline(always)]
    pub(super) fn direct(self, piece: &mut Piece, scale: f32, update: u64, course: impl Course) {
        // The usual case gets a shorter loop of its own.
        if self.weight_decay == 0.0 && self.mode != AdamMode::AdaMax {
            self.direct_as::<true>(piece, scale, update, course);
        } else {
            self.direct_as::<false>(piece, scale, update, course);
        }
    }

    #[inline(always)]
    fn direct_as<const IS_PLAIN: bool>(
        self,
        piece: &mut Piece,
        scale: f32,
        update: u64,
        course: impl Course,
    ) {
        let Self {
            beta1,
            beta2,
            epsilon,
            ..
        } = self;
        let corrected = !matches!(self.mode, AdamMode::AdamNoBias | AdamMode::LambNoBias);
        let [first_gain, second_gain] = [beta1, beta2].map(|beta| {
            if corrected {
                correction(beta, update)
            } else {
                1.0
            }
        });
        let (early_decay, late_decay) = match self.weight_decay_mode {
            WeightDecayMode::Decay => (0.0, self.weight_decay),
            WeightDecayMode::L2Regularization => (self.weight_decay, 0.0),
        };
        let by_maximum = !IS_PLAIN && self.mode == AdamMode::AdaMax;
        let with_decay = |value: f32, decay: f32, weight: f32| match IS_PLAIN {
            true => value,
            false => value + decay * weight,
        };
        let [firsts, seconds] = &mut piece.state;
        let moments = firsts.iter_mut().zip(seconds.iter_mut());
        for ((gradient, weight), (first, second)) in piece
            .gradients
            .iter_mut()
            .zip(&mut *piece.weights)
            .zip(moments)
        {
            let decayed = with_decay(*gradient * scale, early_decay, *weight);
            *first = flushed(beta1 * *first + (1.0 - beta1) * decayed);
            let spread = if by_maximum {
                *second = flushed(math::max(beta2 * *second, decayed.abs()));
                *second
            } else {
                *second = flushed(beta2 * *second + (1.0 - beta2) * decayed * decayed);
                (*second * second_gain).sqrt()
            };
            let direction = *first * first_gain / (spread + epsilon);
            course.take(with_decay(direction, late_decay, *weight), weight, gradient);
        }
    }
}

/// `1 / (1 - beta^update)`. The power is by squaring, since `powi` may differ between machines.
fn correction(beta: f32, update: u64) -> f32 {
    let bits = (0..u64::BITS - update.leading_zeros()).rev();
    let power = bits.fold(1.0, |power: f64, bit| {
        power
            * power
            * if update >> bit & 1 == 1 {
                f64::from(beta)
            } else {
                1.0
            }
    });
    (1.0 / (1.0 - power)) as f32
}
