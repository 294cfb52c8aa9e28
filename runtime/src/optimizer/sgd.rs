//! Stochastic gradient descent, by PopART's equations.

use super::{Course, Piece, check_not_negative, flushed, setters};
use crate::error::{Result, ensure};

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
        /// The share of the weights that is added to their gradient. Default 0.
        weight_decay: f32;
        /// The share of the velocity that each step keeps. Default 0.
        momentum: f32;
        /// The share of the gradient that the velocity leaves out. Default 0.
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

    #[inline(always)]
    pub(super) fn direct(self, piece: &mut Piece, scale: f32, update: u64, course: impl Course) {
        let Self {
            weight_decay,
            momentum,
            ..
        } = self;
        let kept = 1.0 - self.dampening;
        let elements = piece.gradients.iter_mut().zip(&mut *piece.weights);
        if momentum == 0.0 {
            for (gradient, weight) in elements {
                let direction = kept * (*gradient * scale + weight_decay * *weight);
                course.take(direction, weight, gradient);
            }
            return;
        }
        // After the first update, `conclude` has put the momentum and the decay in already.
        let prepared = self.accumulator == Accumulator::Combined && update > 1;
        for ((gradient, weight), velocity) in elements.zip(&mut *piece.state[0]) {
            let scaled = *gradient * scale;
            let decayed = scaled + weight_decay * *weight;
            *velocity = flushed(if prepared {
                *velocity + kept * scaled
            } else {
                momentum * *velocity + kept * decayed
            });
            let direction = if self.nesterov {
                decayed + momentum * *velocity
            } else {
                *velocity
            };
            course.take(direction, weight, gradient);
        }
    }

    #[inline(always)]
    pub(super) fn conclude(self, piece: &mut Piece) {
        if self.accumulator == Accumulator::Combined {
            let decay = (1.0 - self.dampening) * self.weight_decay;
            for (velocity, weight) in piece.state[0].iter_mut().zip(&*piece.weights) {
                *velocity = flushed(self.momentum * *velocity + decay * weight);
            }
        }
    }
}
