//! What a session is told: how data flows through a run, and how the work is done.

use crate::cpu::isa::Isa;
use crate::error::{Result, ensure};
use crate::graph::{Graph, TensorId};
use crate::optimizer::setters;

/// The most threads or stages that a session starts.
const MAX_THREADS: usize = 4096;
/// The most micro-batches that one replica takes in a run.
const MAX_MICRO_BATCHES: usize = 1 << 24;

/// Something that a run can hand back. A [`TensorId`] converts to the tensor's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Anchor {
    /// A tensor; for a variable, its value before the update.
    Value(TensorId),
    /// A tensor's gradient in one micro-batch of one replica, with the loss scale in it.
    Gradient(TensorId),
    /// A variable after the update.
    Updated(TensorId),
}

impl From<TensorId> for Anchor {
    fn from(tensor: TensorId) -> Self {
        Self::Value(tensor)
    }
}

impl Anchor {
    pub(crate) fn tensor(self) -> TensorId {
        let (Self::Value(tensor) | Self::Gradient(tensor) | Self::Updated(tensor)) = self;
        tensor
    }

    pub(crate) fn describe(self, graph: &Graph) -> Result<String> {
        let name = &graph
            .info(self.tensor())
            .map_err(|error| error.within("anchor"))?
            .name;
        Ok(match self {
            Self::Value(_) => format!("`{name}`"),
            Self::Gradient(_) => format!("the gradient of `{name}`"),
            Self::Updated(_) => format!("the updated `{name}`"),
        })
    }
}

/// Which micro-batches of an anchor are handed back.
///
/// B is the batches per step, A the accumulation factor and L the local replicas. These leading
/// axes are dropped where their length is 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AnchorKind {
    /// Every one: `[B, A, L, …]`.
    #[default]
    All,
    /// Those of the last batch in each `n`: `[B / n, A, L, …]`.
    EveryN(usize),
    /// Each replica's last: `[L, …]`.
    Final,
    /// Each replica's total: `[L, …]`.
    Sum,
}

/// How much one run takes in, and what it hands back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataFlow {
    pub(crate) batches_per_step: usize,
    pub(crate) accumulation: usize,
    pub(crate) anchors: Vec<(Anchor, AnchorKind)>,
}

impl DataFlow {
    /// A run takes `batches_per_step` batches, and in training updates the weights after each.
    pub fn new(batches_per_step: usize) -> Self {
        Self {
            batches_per_step,
            accumulation: 1,
            anchors: Vec::new(),
        }
    }

    setters! {
        /// The micro-batches that each replica takes for one batch. Default 1.
        accumulation: usize;
    }

    /// Hands something back after each run.
    #[must_use]
    pub fn anchor(mut self, anchor: impl Into<Anchor>, kind: AnchorKind) -> Self {
        self.anchors.push((anchor.into(), kind));
        self
    }

    pub(crate) fn check(&self, graph: &Graph, is_training: bool) -> Result<()> {
        let Self {
            batches_per_step: batches,
            accumulation,
            ..
        } = *self;
        ensure!(
            (1..=MAX_MICRO_BATCHES).contains(&batches.saturating_mul(accumulation)),
            "batches per step ({batches}) times accumulation ({accumulation}) must be from 1 to {MAX_MICRO_BATCHES}"
        );
        for (index, &(anchor, kind)) in self.anchors.iter().enumerate() {
            let (name, info) = (anchor.describe(graph)?, graph.info(anchor.tensor())?);
            let is_value = matches!(anchor, Anchor::Value(_));
            ensure!(
                self.anchors[..index]
                    .iter()
                    .all(|earlier| earlier.0 != anchor),
                "{name} is anchored twice"
            );
            ensure!(
                is_value || is_training,
                "only a training session can anchor {name}"
            );
            ensure!(
                !matches!(anchor, Anchor::Updated(_)) || info.is_variable(),
                "cannot anchor {name}: it is not a variable"
            );
            ensure!(
                info.dtype.is_float() || (is_value && kind != AnchorKind::Sum),
                "cannot anchor {name} as {kind:?}: it holds {}; cast it to a float type",
                info.dtype
            );
            if let AnchorKind::EveryN(n) = kind {
                ensure!(
                    n > 0 && batches.is_multiple_of(n),
                    "the anchor of {name}: {n} must divide the {batches} batches per step"
                );
            }
        }
        Ok(())
    }
}

/// How the gradients of a batch's micro-batches and replicas are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GradientReduction {
    /// Their sum.
    #[default]
    Sum,
    /// Their mean, each weighted by its real rows. With a mean loss, that is the gradient of the
    /// mean over the whole batch.
    Mean,
}

/// How a session does its work. Only the seed, the two kinds of rounding and the reduction change
/// results.
#[derive(Clone, Debug, PartialEq)]
pub struct SessionOptions {
    pub(crate) threads: usize,
    pub(crate) isa: Isa,
    pub(crate) seed: u64,
    pub(crate) stochastic_rounding: bool,
    pub(crate) bf16_products: bool,
    pub(crate) reduction: GradientReduction,
    pub(crate) ipus_per_replica: usize,
    pub(crate) split_ratios: Vec<f64>,
    pub(crate) max_stage_bytes: Option<usize>,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            threads: 1,
            isa: Isa::default(),
            seed: 0,
            stochastic_rounding: false,
            bf16_products: false,
            reduction: GradientReduction::default(),
            ipus_per_replica: 1,
            split_ratios: Vec::new(),
            max_stage_bytes: None,
        }
    }
}

impl SessionOptions {
    setters! {
        /// The threads that kernels run on. Stages share them, and get at least one each. Default 1.
        threads: usize;
        /// The kernel set. Default: the fastest that the CPU has.
        isa: Isa;
        /// The seed of dropout and stochastic rounding. Default 0.
        seed: u64;
        /// Whether updates of `f16` variables round up or down at random. Default no.
        stochastic_rounding: bool;
        /// Whether matrix products and convolutions round their operands to bf16, forwards and
        /// backwards. Sums, weights and depthwise convolutions stay in `f32`. Default no.
        bf16_products: bool;
        /// Default [`GradientReduction::Sum`].
        reduction: GradientReduction;
        /// The stages that each replica's graph is split over. Default 1.
        ipus_per_replica: usize;
        /// Each stage's fraction of the memory in an automatic split. Default: the same for each.
        split_ratios: Vec<f64>;
        /// Refuses a split with a larger stage. Default: no limit.
        max_stage_bytes: Option<usize>;
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (name, count) in [
            ("threads", self.threads),
            ("IPUs per replica", self.ipus_per_replica),
        ] {
            ensure!(
                (1..=MAX_THREADS).contains(&count),
                "the {name} must be from 1 to {MAX_THREADS}, not {count}"
            );
        }
        Ok(())
    }
}
