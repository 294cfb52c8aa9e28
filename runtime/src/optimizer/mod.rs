//! How gradients change the variables.

mod adam;
mod sgd;

pub use adam::{Adam, AdamMode, WeightDecayMode};
pub use sgd::{Accumulator, Sgd};

use crate::error::{Result, ensure};
use crate::graph::{Graph, TensorId};
use crate::kernels::update::Equations;

/// Defines a builder method for each setting.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty;)+) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(self, $name: $type) -> Self {
            Self { $name, ..self }
        }
    )+};
}
pub(crate) use setters;

/// The equations for one variable.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum UpdateRule {
    /// Stochastic gradient descent.
    Sgd(Sgd),
    /// Adam or one of its kin.
    Adam(Adam),
}

impl From<Sgd> for UpdateRule {
    fn from(sgd: Sgd) -> Self {
        Self::Sgd(sgd)
    }
}

impl From<Adam> for UpdateRule {
    fn from(adam: Adam) -> Self {
        Self::Adam(adam)
    }
}

fn check_not_negative(name: &str, value: f32) -> Result<()> {
    ensure!(
        value >= 0.0 && value.is_finite(),
        "the {name} must be zero or more, not {value}"
    );
    Ok(())
}

impl UpdateRule {
    pub(crate) fn learning_rate(self) -> f32 {
        match self {
            Self::Sgd(sgd) => sgd.learning_rate,
            Self::Adam(adam) => adam.learning_rate,
        }
    }

    /// The arrays of state that it keeps for a variable, as checkpoints name them.
    pub(crate) fn state_names(self) -> &'static [&'static str] {
        match self {
            Self::Sgd(sgd) => sgd.state_names(),
            Self::Adam(_) => &["first_moment", "second_moment"],
        }
    }

    /// LAMB's cap on the weights' norm, for a rule that scales its step by a ratio of norms.
    pub(crate) fn norm_cap(self) -> Option<f32> {
        if let Self::Adam(adam) = self {
            adam.norm_cap()
        } else {
            None
        }
    }

    pub(crate) fn equations(self) -> Equations {
        match self {
            Self::Sgd(sgd) => Equations::Sgd(sgd.equations()),
            Self::Adam(adam) => Equations::Adam(adam.equations()),
        }
    }

    fn check(self) -> Result<()> {
        check_not_negative("learning rate", self.learning_rate())?;
        match self {
            Self::Sgd(sgd) => sgd.check(),
            Self::Adam(adam) => adam.check(),
        }
    }
}

/// Multiplies the loss's gradient so that small `f16` gradients survive, and divides it out again.
///
/// With scaling on, a gradient that is not finite on any replica skips the step on all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum LossScaling {
    /// No scaling.
    #[default]
    Off,
    /// A fixed scale.
    Static(f32),
    /// A scale that halves at each overflow.
    Dynamic {
        /// The first scale.
        initial: f32,
        /// It doubles after this many steps in a row without one.
        growth_interval: u64,
    },
}

impl LossScaling {
    pub(crate) fn initial(self) -> f32 {
        match self {
            Self::Off => 1.0,
            Self::Static(initial) | Self::Dynamic { initial, .. } => initial,
        }
    }
}

/// An update rule, with exceptions for single variables and what applies to all of them together.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    default: UpdateRule,
    /// `None` freezes a variable. The last entry for a variable holds.
    exceptions: Vec<(TensorId, Option<UpdateRule>)>,
    pub(crate) clip_norm: Option<f32>,
    pub(crate) loss_scaling: LossScaling,
}

impl<R: Into<UpdateRule>> From<R> for Optimizer {
    fn from(rule: R) -> Self {
        Self::new(rule)
    }
}

impl Optimizer {
    /// `rule` for every variable.
    pub fn new(rule: impl Into<UpdateRule>) -> Self {
        Self {
            default: rule.into(),
            exceptions: Vec::new(),
            clip_norm: None,
            loss_scaling: LossScaling::Off,
        }
    }

    /// Gives one variable a rule of its own.
    #[must_use]
    pub fn with_variable(mut self, variable: TensorId, rule: impl Into<UpdateRule>) -> Self {
        self.exceptions.push((variable, Some(rule.into())));
        self
    }

    /// Leaves one variable as it is, and spares the work of its gradient.
    #[must_use]
    pub fn freeze(mut self, variable: TensorId) -> Self {
        self.exceptions.push((variable, None));
        self
    }

    /// Shrinks the gradients so that their joint L2 norm is at most `max_norm`. Each group's copy
    /// of a grouped variable counts once.
    #[must_use]
    pub fn clip_norm(self, max_norm: f32) -> Self {
        Self {
            clip_norm: Some(max_norm),
            ..self
        }
    }

    setters! {
        /// Scales the loss.
        loss_scaling: LossScaling;
    }

    pub(crate) fn learning_rate(&self) -> f32 {
        self.default.learning_rate()
    }

    pub(crate) fn rule_for(&self, variable: TensorId) -> Option<UpdateRule> {
        self.exceptions
            .iter()
            .rfind(|(id, _)| *id == variable)
            .map_or(Some(self.default), |(_, rule)| *rule)
    }

    pub(crate) fn check(&self, graph: &Graph) -> Result<()> {
        self.default.check()?;
        for &(id, rule) in &self.exceptions {
            let info = graph.info(id).map_err(|error| error.within("optimizer"))?;
            ensure!(
                info.is_variable(),
                "the optimizer names `{}`, which is not a variable",
                info.name
            );
            let checked = rule.map_or(Ok(()), UpdateRule::check);
            checked.map_err(|error| error.within(format_args!("variable `{}`", info.name)))?;
        }
        let (norm, scale) = (self.clip_norm.unwrap_or(1.0), self.loss_scaling.initial());
        ensure!(
            norm > 0.0,
            "the clipping norm must be above zero, not {norm}"
        );
        ensure!(
            scale > 0.0 && scale.is_finite(),
            "the loss scale must be above zero, not {scale}"
        );
        let never_waits = matches!(
            self.loss_scaling,
            LossScaling::Dynamic {
                growth_interval: 0,
                ..
            }
        );
        ensure!(
            !never_waits,
            "the loss scale's growth interval must be at least 1"
        );
        Ok(())
    }
}
