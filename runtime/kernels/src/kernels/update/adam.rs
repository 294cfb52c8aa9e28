//! The loop of Adam and its kin.

use super::{Course, Piece, flushed};
use crate::cpu::math;

#[derive(Clone, Copy)]
pub struct AdamEquations {
    pub beta1: f32,
    pub beta2: f32,
    pub epsilon: f32,
    /// The weight decay that joins the gradient, before the moments see it.
    pub early_decay: f32,
    /// The weight decay that joins the step.
    pub late_decay: f32,
    pub corrects_bias: bool,
    /// Whether the second moment is a decaying maximum, as in AdaMax.
    pub by_maximum: bool,
}

impl AdamEquations {
    #[inline(always)]
    pub(super) fn direct(self, piece: &mut Piece, scale: f32, update: u64, course: impl Course) {
        // The usual case gets a shorter loop of its own.
        if self.early_decay == 0.0 && self.late_decay == 0.0 && !self.by_maximum {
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
            early_decay,
            late_decay,
            ..
        } = self;
        let [first_gain, second_gain] = [beta1, beta2].map(|beta| {
            if self.corrects_bias {
                correction(beta, update)
            } else {
                1.0
            }
        });
        let by_maximum = !IS_PLAIN && self.by_maximum;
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
