//! The lowest layer of `poprun-runtime`: instruction sets, threads, maths and matrix products.
//!
//! It has no stable API; use `poprun-runtime`. It is a crate of its own because the matrix
//! products are slow to compile, and an edit of an op or another kernel need not wait for them.

pub mod depthwise;
pub mod error;
pub mod finish;
pub mod gemm;
pub mod isa;
pub mod math;
pub mod threads;
mod vector;
pub mod walk;
pub mod winograd;
