//! The loops that do the arithmetic.
//!
//! Every output element has one fixed order of operations. Threads split outputs, never a sum, and
//! vector width only decides how many elements advance together, so all of them give the same bits.

pub mod activation;
pub mod arithmetic;
mod arrange;
pub mod attention;
pub mod batch_norm;
pub mod bytes;
pub mod cast;
pub mod conv;
pub mod copy;
pub mod depthwise;
pub mod dropout;
pub mod elementwise;
pub mod gather;
pub mod gemm;
pub mod join;
pub mod layer_norm;
pub mod loss;
pub mod max_pool;
mod pooled_conv;
pub mod reduce;
pub mod resample;
pub mod roi_align;
pub mod scalar;
pub mod scan;
pub mod scatter;
pub mod softmax;
pub mod stencil;
pub mod update;
pub mod window;
mod winograd;
