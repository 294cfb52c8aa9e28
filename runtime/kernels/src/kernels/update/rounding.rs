//! Moves weights by a step, and rounds them to their variable's type.

use super::Piece;
use crate::cpu::math::{round_half, round_half_stochastic};
use crate::random::Stream;

/// How a new weight is brought to its variable's type.
#[derive(Clone, Copy)]
pub enum Rounding {
    None,
    Nearest,
    Stochastic(Stream),
}

impl Rounding {
    /// Steps against the direction that `piece` holds in place of its gradients.
    #[inline(always)]
    pub(super) fn descend(self, piece: &mut Piece, rate: f32) {
        let elements = piece.weights.iter_mut().zip(&*piece.gradients);
        match self {
            Self::None => {
                for (weight, direction) in elements {
                    *weight -= rate * direction;
                }
            }
            Self::Nearest => {
                for (weight, direction) in elements {
                    *weight = round_half(*weight - rate * direction);
                }
            }
            Self::Stochastic(stream) => {
                for (index, (weight, direction)) in elements.enumerate() {
                    let exact = f64::from(*weight) - f64::from(rate * direction);
                    *weight =
                        round_half_stochastic(exact, stream.bits((piece.start + index) as u32));
                }
            }
        }
    }
}

/// Brings each of `weights` to the nearest `f16` value.
pub fn round_to_half(weights: &mut [f32]) {
    for weight in weights {
        *weight = round_half(*weight);
    }
}
