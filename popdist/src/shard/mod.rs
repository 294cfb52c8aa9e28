//! Which samples each replica or instance takes.
//!
//! Everything here is a pure function of its arguments, so instances agree without talking.

mod evaluation;
mod permutation;
mod training;

pub use evaluation::{DropRemainder, evaluation_shard};
pub use training::{Batching, TrainingOrder};
