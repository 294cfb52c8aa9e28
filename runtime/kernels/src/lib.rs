//! The middle layer of `poprun-runtime`: programs, and the kernels that they are made of.
//!
//! It has no stable API; use `poprun-runtime`. It is a crate of its own because it needs full
//! optimisation, and the code above it, which only prepares programs, compiles faster without.
//!
//! A generic function is compiled in the crate that calls it. So a loop over numbers must be
//! reached from above through a function that is not generic.

pub mod kernels;
pub mod program;
pub mod random;
pub mod tensor;

use poprun_cpu::{self as cpu, error};
