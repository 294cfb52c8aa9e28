//! The loops that do the arithmetic.
//!
//! Every output element has one fixed order of operations. Threads split outputs, never a sum, and
//! vector width only decides how many elements advance together, so all of them give the same bits.

mod arrange;
pub(crate) mod batch_norm;
pub(crate) mod copy;
pub(crate) mod elementwise;
pub(crate) mod gemm;
pub(crate) mod join;
pub(crate) mod reduce;
pub(crate) mod scalar;
