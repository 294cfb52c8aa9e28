//! A graph engine for data-parallel training and inference on the CPU, in the mould of PopART.
//!
//! Its results depend on the graph, the seed and the replica count alone: never on threads,
//! pipeline stages, vector width, or how the replicas are laid over processes.
//!
//! ```
//! use ndarray::array;
//! use poprun_runtime::*;
//!
//! let mut builder = Builder::new();
//! let x = builder.input("x", DType::F32, &[1, 2])?;
//! let w = builder.variable("w", array![[1.0f32], [1.0]])?;
//! let y = builder.matmul(x, w)?;
//! let loss = builder.l1_loss(y, 1.0, Reduction::Sum)?;
//!
//! let mut session = TrainingSession::new(
//!     &builder.finish(),
//!     loss,
//!     Sgd::new(0.125),
//!     DataFlow::new(1).anchor(y, AnchorKind::All),
//!     SessionOptions::default(),
//!     Local::new(2),
//! )?;
//! // One micro-batch for each of the two replicas.
//! session.set_input(x, array![[[1.0f32, 2.0]], [[3.0, 4.0]]])?;
//! session.run()?;
//!
//! assert_eq!(session.anchor(y)?, array![[[3.0f32]], [[7.0]]].into());
//! assert_eq!(session.weights()?["w"], array![[0.5f32], [0.25]].into());
//! # Ok::<(), Error>(())
//! ```

#![warn(missing_docs)]

mod builder;
mod compile;
mod graph;
mod groups;
mod link;
pub mod onnx;
mod ops;
mod optimizer;
mod options;
mod session;
mod trace;

use poprun_cpu::{self as cpu, error};
use poprun_kernels::{kernels, program, random, tensor};

pub use builder::{Builder, Reduction};
pub use compile::Plan;
pub use cpu::isa::Isa;
pub use error::{Error, LinkError, Result};
pub use graph::{Attribute, Attributes, Graph, Node, TensorId, TensorInfo};
pub use groups::{CommGroup, Retrieval, VariableSettings};
pub use link::{Link, Local, ReplicaSet};
pub use optimizer::{
    Accumulator, Adam, AdamMode, LossScaling, Optimizer, Sgd, UpdateRule, WeightDecayMode,
};
pub use options::{Anchor, AnchorKind, DataFlow, GradientReduction, SessionOptions};
pub use session::{Inference, InferenceSession, NamedTensors, Session, Training, TrainingSession};
pub use tensor::{DType, Element, Stored, Tensor};
pub use trace::{Phase, Span};
pub use {half, ndarray};
