//! What runs on the processor and knows no graph: instruction sets, threads and matrix products.

pub(crate) mod gemm;
pub(crate) mod isa;
pub(crate) mod math;
pub(crate) mod threads;
mod vector;
pub(crate) mod walk;
