//! The loops that do the arithmetic.
//!
//! Every output element has one fixed order of operations. Threads split outputs, never a sum, and
//! vector width only decides how many elements advance together, so all of them give the same bits.

pub(crate) mod activation;
pub(crate) mod arithmetic;
mod arrange;
pub(crate) mod batch_norm;
pub(crate) mod cast;
pub(crate) mod conv;
pub(crate) mod copy;
pub(crate) mod dropout;
pub(crate) mod elementwise;
pub(crate) mod gather;
pub(crate) mod gemm;
pub(crate) mod join;
pub(crate) mod layer_norm;
pub(crate) mod loss;
pub(crate) mod max_pool;
mod pooled_conv;
pub(crate) mod reduce;
pub(crate) mod roi_align;
pub(crate) mod scalar;
pub(crate) mod scan;
pub(crate) mod softmax;
pub(crate) mod stencil;
pub(crate) mod update;
pub(crate) mod window;
