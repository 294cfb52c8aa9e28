//! The optimizers' loops over weights, gradients and optimizer state.

mod adam;
mod rounding;
mod sgd;

pub use adam::AdamEquations;
pub use rounding::{Rounding, round_to_half};
pub use sgd::SgdEquations;

use crate::cpu::isa::{Isa, vectorized};
use crate::cpu::math::round_half;
use crate::cpu::threads::Pool;

/// Elements that go through all passes of an update together, within the L2 cache.
const BLOCK: usize = 8192;
/// Elements that a thread takes at a time.
const TASK: usize = 4 * BLOCK;

/// Matching stretches of a variable, its gradient and its optimizer state.
pub struct Piece<'a> {
    /// Where it starts in the variable.
    pub start: usize,
    pub weights: &'a mut [f32],
    pub gradients: &'a mut [f32],
    /// State that the rule does not have is empty.
    pub state: [&'a mut [f32]; 2],
}

impl<'a> Piece<'a> {
    /// Cuts it into pieces of up to `len`.
    #[inline(always)]
    fn chunks(mut self, len: usize) -> impl ExactSizeIterator<Item = Piece<'a>> {
        (0..self.weights.len().div_ceil(len)).map(move |index| {
            let front = |rest: &mut &'a mut [f32]| {
                rest.split_off_mut(..len.min(rest.len()))
                    .unwrap_or_default()
            };
            Piece {
                start: self.start + index * len,
                weights: front(&mut self.weights),
                gradients: front(&mut self.gradients),
                state: self.state.each_mut().map(front),
            }
        })
    }
}

/// What is done with the direction that an optimizer finds for a weight: it is kept, or followed at
/// once.
trait Course: Copy {
    fn take(self, direction: f32, weight: &mut f32, gradient: &mut f32);
}

/// Leaves the direction in place of the gradient, for a later pass.
#[derive(Clone, Copy)]
struct Keep;

impl Course for Keep {
    #[inline(always)]
    fn take(self, direction: f32, _: &mut f32, gradient: &mut f32) {
        *gradient = direction;
    }
}

/// Steps against the direction at once, at this rate.
#[derive(Clone, Copy)]
struct Descend(f32);

impl Course for Descend {
    #[inline(always)]
    fn take(self, direction: f32, weight: &mut f32, _: &mut f32) {
        *weight -= self.0 * direction;
    }
}

/// Replaces a denormal with zero. Denormals are slow on some CPUs, and the moments of units that
/// get no gradient decay into them.
#[inline(always)]
fn flushed(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE {
        0.0
    } else {
        value
    }
}

/// An optimizer's settings, in the form that its loop reads.
#[derive(Clone, Copy)]
pub enum Equations {
    Sgd(SgdEquations),
    Adam(AdamEquations),
}

/// One update of one slice of a variable.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    pub isa: Isa,
    pub pool: &'a Pool,
    pub equations: Equations,
    /// What the gradients are multiplied by.
    pub scale: f32,
    /// Which update this is, counted from 1.
    pub number: u64,
}

impl Update<'_> {
    /// Advances the optimizer's state, and moves the weights at `rate`.
    pub fn apply(self, piece: Piece, rate: f32, rounding: Rounding) {
        in_blocks(self.pool, piece, &|block| match rounding {
            Rounding::None => vectorized!(self.isa, {
                self.direct(block, Descend(rate));
                self.conclude(block);
            }),
            _ => {
                self.direct_block(block);
                self.descend_block(block, rate, rounding);
            }
        });
    }

    /// The first half of [`apply`](Self::apply): leaves the direction in place of the gradients.
    pub fn find_direction(self, piece: Piece) {
        in_blocks(self.pool, piece, &|block| self.direct_block(block));
    }

    /// The second half: moves the weights against that direction.
    pub fn descend(self, piece: Piece, rate: f32, rounding: Rounding) {
        in_blocks(self.pool, piece, &|block| {
            self.descend_block(block, rate, rounding)
        });
    }

    fn direct_block(self, block: &mut Piece) {
        vectorized!(self.isa, self.direct(block, Keep));
    }

    fn descend_block(self, block: &mut Piece, rate: f32, rounding: Rounding) {
        vectorized!(self.isa, {
            rounding.descend(block, rate);
            self.conclude(block);
        });
    }

    /// Turns the gradients into the direction of the update.
    #[inline(always)]
    fn direct(self, block: &mut Piece, course: impl Course) {
        match self.equations {
            Equations::Sgd(sgd) => sgd.direct(block, self.scale, self.number, course),
            Equations::Adam(adam) => adam.direct(block, self.scale, self.number, course),
        }
    }

    /// Does what the optimizer leaves until the weights have moved.
    #[inline(always)]
    fn conclude(self, block: &mut Piece) {
        if let Equations::Sgd(sgd) = self.equations {
            sgd.conclude(block);
        }
    }
}

fn in_blocks(pool: &Pool, piece: Piece, work: &(dyn Fn(&mut Piece) + Sync)) {
    pool.for_each(piece.chunks(TASK), |task, _| {
        task.chunks(BLOCK).for_each(|mut block| work(&mut block))
    });
}

/// Moves a running average towards a batch's mean. The piece's gradients hold the sum of the
/// batch's samples, and `weight` is what that sum is divided by.
pub fn move_average(piece: Piece, momentum: f32, weight: f32, is_half: bool) {
    for (average, sum) in piece.weights.iter_mut().zip(piece.gradients) {
        let moved = momentum * *average + (1.0 - momentum) * (*sum / weight);
        *average = if is_half { round_half(moved) } else { moved };
    }
}
