//! The loop of stochastic gradient descent.

use super::{Course, Piece, flushed};

#[derive(Clone, Copy)]
pub struct SgdEquations {
    pub weight_decay: f32,
    pub momentum: f32,
    pub dampening: f32,
    pub nesterov: bool,
    /// Whether the velocity takes in its momentum and weight decay right after an update.
    pub is_combined: bool,
}

impl SgdEquations {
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
        let prepared = self.is_combined && update > 1;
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
        if self.is_combined {
            let decay = (1.0 - self.dampening) * self.weight_decay;
            for (velocity, weight) in piece.state[0].iter_mut().zip(&*piece.weights) {
                *velocity = flushed(self.momentum * *velocity + decay * weight);
            }
        }
    }
}
