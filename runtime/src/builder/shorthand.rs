//! Typed calls for the ops that most graphs need. [`Builder::op`] reaches all the others.

use super::Builder;
use crate::error::Result;
use crate::graph::{Attributes, TensorId};
use crate::tensor::DType;

/// How a loss combines its elements. Padding rows and ignored labels count for nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Each on its own.
    None,
}

impl Reduction {
    fn attributes(self) -> Attributes {
        let name = match self {
            Self::Mean => "mean",
            Self::Sum => "sum",
            Self::None => "none",
        };
        Attributes::new().with("reduction", name)
    }
}

macro_rules! plain_ops {
    ($($(#[$doc:meta])* $method:ident($($input:ident),+) => $op_type:literal;)+) => {$(
        $(#[$doc])*
        pub fn $method(&mut self, $($input: TensorId),+) -> Result<TensorId> {
            self.op($op_type, &[$($input),+], Attributes::new())
        }
    )+};
}

impl Builder {
    plain_ops! {
        /// `a + b`, broadcast.
        add(a, b) => "Add";
        /// `a - b`, broadcast.
        sub(a, b) => "Sub";
        /// `a * b` element by element, broadcast.
        mul(a, b) => "Mul";
        /// The matrix product, by NumPy's rules.
        matmul(a, b) => "MatMul";
        /// `max(x, 0)`.
        relu(x) => "Relu";
        /// Merges every axis but the first.
        flatten(x) => "Flatten";
        /// Probabilities along the last axis.
        softmax(x) => "Softmax";
        /// Log-probabilities along the last axis.
        log_softmax(x) => "LogSoftmax";
        /// The sum of the squares of all elements; every axis stays, with length 1.
        reduce_sum_square(x) => "ReduceSumSquare";
    }

    /// `x × weightᵀ + bias`, for a `weight` of `[outputs, inputs]` as PyTorch keeps it.
    pub fn linear(&mut self, x: TensorId, weight: TensorId, bias: TensorId) -> Result<TensorId> {
        self.op(
            "Gemm",
            &[x, weight, bias],
            Attributes::new().with("transB", true),
        )
    }

    /// A convolution of `[batch, channels, …]` by `[outputs, channels, …]`, with the same stride
    /// and padding on every side.
    pub fn conv(
        &mut self,
        x: TensorId,
        weight: TensorId,
        bias: Option<TensorId>,
        stride: usize,
        padding: usize,
    ) -> Result<TensorId> {
        let axes = self.spatial_axes(x)?;
        let attributes = Attributes::new()
            .with("strides", vec![stride as i64; axes])
            .with("pads", vec![padding as i64; 2 * axes]);
        let inputs: Vec<_> = [x, weight].into_iter().chain(bias).collect();
        self.op("Conv", &inputs, attributes)
    }

    /// The largest element of each window of `size` along every spatial axis, without overlap.
    pub fn max_pool(&mut self, x: TensorId, size: usize) -> Result<TensorId> {
        let sizes = vec![size as i64; self.spatial_axes(x)?];
        self.op(
            "MaxPool",
            &[x],
            Attributes::new()
                .with("kernel_shape", sizes.clone())
                .with("strides", sizes),
        )
    }

    fn spatial_axes(&self, x: TensorId) -> Result<usize> {
        Ok(self.graph().info(x)?.shape.len().saturating_sub(2))
    }

    /// `x` under another shape; one length may be -1, and 0 keeps a length.
    pub fn reshape(&mut self, x: TensorId, shape: &[i64]) -> Result<TensorId> {
        let shape = self.constant(&self.fresh_name("shape"), ndarray::arr1(shape))?;
        self.op("Reshape", &[x, shape], Attributes::new())
    }

    /// `x` converted to another type.
    pub fn cast(&mut self, x: TensorId, to: DType) -> Result<TensorId> {
        self.op("Cast", &[x], Attributes::new().with("to", to.onnx_code()))
    }

    /// `lambda * |x|`.
    pub fn l1_loss(&mut self, x: TensorId, lambda: f32, reduction: Reduction) -> Result<TensorId> {
        self.op(
            "L1Loss",
            &[x],
            reduction.attributes().with("lambda", lambda),
        )
    }

    /// `x` itself.
    pub fn identity_loss(&mut self, x: TensorId, reduction: Reduction) -> Result<TensorId> {
        self.op("IdentityLoss", &[x], reduction.attributes())
    }

    /// `(x - target)²`.
    pub fn mse_loss(
        &mut self,
        x: TensorId,
        target: TensorId,
        reduction: Reduction,
    ) -> Result<TensorId> {
        self.op("MseLoss", &[x, target], reduction.attributes())
    }

    /// `-ln(probabilities[label])`, with the classes on the last axis.
    pub fn nll_loss(
        &mut self,
        probabilities: TensorId,
        labels: TensorId,
        reduction: Reduction,
    ) -> Result<TensorId> {
        self.op("NllLoss", &[probabilities, labels], reduction.attributes())
    }

    /// `-ln(softmax(logits)[label])`, with the classes on the last axis.
    pub fn cross_entropy(
        &mut self,
        logits: TensorId,
        labels: TensorId,
        reduction: Reduction,
    ) -> Result<TensorId> {
        self.op(
            "CrossEntropyLoss",
            &[logits, labels],
            reduction.attributes(),
        )
    }
}
