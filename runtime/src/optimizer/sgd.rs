//! Stochastic gradient descent, by PopART's equations.

use super::{check_not_negative, setters};
use crate::error::{Result, ensure};
use crate::kernels::update::SgdEquations;

/// When the velocity of [`Sgd`] takes in its momentum and weight decay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accumulator {
    /// Right after the last update, so a change of settings takes full effect one step late.
    #[default]
    Combined,
    /// Together with the gradient.
    Separate,
}

/// With `d = g + weight_decay·w`: `v = momentum·v + (1 - dampening)·d`, then `w -= rate·v`.
///
/// Nesterov's form steps by `d + momentum·v` instead. Dampening applies from the first step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sgd {
    pub(super) learning_rate: f32,
    weight_decay: f32,
    momentum: f32,
    dampening: f32,
    nesterov: bool,
    accumulator: Accumulator,
}

impl Sgd {
    /// Plain gradient descent.
    pub fn new(learning_rate: f32) -> Self {
        let accumulator = Accumulator::default();
        Self {
            learning_rate,
            weight_decay: 0.0,
            momentum: 0.0,
            dampening: 0.0,
            nesterov: false,
            accumulator,
        }
    }

    setters! {
        /// The fraction of the weights that is added to their gradient. Default 0.
        weight_decay: f32;
        /// The fraction of the velocity that each step keeps. Default 0.
        momentum: f32;
        /// The fraction of the gradient that the velocity leaves out. Default 0.
        dampening: f32;
        /// Whether to look one step ahead. Default no.
        nesterov: bool;
        /// Default [`Accumulator::Combined`].
        accumulator: Accumulator;
    }

    pub(super) fn check(self) -> Result<()> {
        check_not_negative("weight decay", self.weight_decay)?;
        check_not_negative("momentum", self.momentum)?;
        check_not_negative("dampening", self.dampening)?;
        ensure!(
            !self.nesterov || self.dampening == 0.0,
            "Nesterov momentum takes no dampening"
        );
        Ok(())
    }

    pub(super) fn state_names(self) -> &'static [&'static str] {
        match self.accumulator {
            _ if self.momentum == 0.0 => &[],
            Accumulator::Combined => &["accumulator"],
            Accumulator::Separate => &["velocity"],
        }
    }

    pub(super) fn equations(self) -> SgdEquations {
        SgdEquations {
            weight_decay: self.weight_decay,
            momentum: self.momentum,
            dampening: self.dampening,
            nesterov: self.nesterov,
            is_combined: self.accumulator == Accumulator::Combined,
        }
    }
}
