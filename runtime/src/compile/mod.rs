//! Turns a graph into a program: lowering, autodiff, the split into stages, and fusion.

mod autodiff;
pub(crate) mod bf16;
pub(crate) mod fusion;
mod lowering;
mod narrowing;
pub(crate) mod passes;
mod plan;
mod split;

pub(crate) use lowering::{Change, Lowering, Objective, collect_as};
pub use plan::Plan;
