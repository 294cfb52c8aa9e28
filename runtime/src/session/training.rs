//! The session that updates its weights.

use super::Session;
use super::engine::Engine;
use super::overlap::Overlap;
use super::update::{Updater, rule_of};
use crate::compile::{Change, Objective};
use crate::error::{Result, ensure};
use crate::graph::{Graph, TensorId};
use crate::link::Link;
use crate::optimizer::{Optimizer, UpdateRule};
use crate::options::{DataFlow, SessionOptions};

/// The mode of a [`TrainingSession`].
pub struct Training {
    pub(super) updater: Updater,
    overlap: Option<Overlap>,
    loss: f32,
}

/// A session that minimises a loss.
pub type TrainingSession = Session<Training>;

impl TrainingSession {
    /// Prepares `graph` and its backward pass. Every instance that `link` reaches must do the same.
    ///
    /// A variable that the loss does not depend on is left as it is.
    pub fn new(
        graph: &Graph,
        loss: TensorId,
        optimizer: impl Into<Optimizer>,
        flow: DataFlow,
        options: SessionOptions,
        link: impl Link + 'static,
    ) -> Result<Self> {
        let optimizer = optimizer.into();
        let objective = Objective {
            loss,
            optimizer: &optimizer,
            reduction: options.reduction,
        };
        let engine = Engine::new(graph, flow, options, Some(objective), Box::new(link))?;
        let updater = Updater::new(optimizer, &engine.variables, engine.peers.total);
        let overlap = engine
            .has_waves
            .then(|| Overlap::new(&engine))
            .transpose()?;
        Ok(Self {
            engine,
            mode: Training {
                updater,
                overlap,
                loss: 0.0,
            },
        })
    }

    /// Takes every batch of the inputs, and updates the weights after each, with all instances.
    ///
    /// After an error, the weights are those of the last batch that [`steps`](Self::steps) counts,
    /// unless the session [`is_half_updated`](Self::is_half_updated).
    pub fn run(&mut self) -> Result<()> {
        let (
            engine,
            Training {
                updater,
                overlap,
                loss,
            },
        ) = (&mut self.engine, &mut self.mode);
        engine.begin_run()?;
        for index in 0..engine.flow.batches_per_step {
            let (computation, mut batch) = engine.begin_batch(index, updater.loss_scale);
            *loss = match overlap {
                Some(overlap) => overlap.run(&computation, updater, &mut batch)?,
                None => {
                    computation.run(batch.memory, None)?;
                    updater.update(&mut batch, None)?
                }
            };
            engine.hand_back_updated(index)?;
            engine.step += 1;
        }
        Ok(())
    }

    /// Whether the link failed after an update had begun, so that only some weights have moved.
    ///
    /// [`run`](Self::run), [`weights`](Self::weights) and [`state`](Self::state) then return
    /// [`Error::HalfUpdated`](crate::Error::HalfUpdated), until
    /// [`load_state`](Self::load_state) succeeds.
    pub fn is_half_updated(&self) -> bool {
        self.engine.is_half_updated
    }

    /// The last batch's loss: the mean over all replicas and micro-batches, weighted by their rows.
    /// Every instance gets the same bits.
    pub fn loss(&self) -> f32 {
        self.mode.loss
    }

    /// The batches taken so far.
    pub fn steps(&self) -> u64 {
        self.engine.step
    }

    /// How many of them changed nothing, because a scaled gradient overflowed.
    pub fn skipped_steps(&self) -> u64 {
        self.engine.step - self.mode.updater.updates
    }

    /// The loss scale of the next batch.
    pub fn loss_scale(&self) -> f32 {
        self.mode.updater.loss_scale
    }

    /// Sets the learning rate of the batches that follow. A variable with a rate of its own keeps
    /// its proportion to the optimizer's.
    pub fn set_learning_rate(&mut self, rate: f32) -> Result<()> {
        ensure!(
            rate >= 0.0 && rate.is_finite(),
            "the learning rate must be zero or more, not {rate}"
        );
        self.mode.updater.learning_rate = rate;
        Ok(())
    }

    /// Replaces the optimizer's settings and keeps its state. Each variable must keep its kind of
    /// state, and none may be frozen or thawed.
    pub fn update_optimizer(&mut self, optimizer: impl Into<Optimizer>) -> Result<()> {
        let (optimizer, updater) = (optimizer.into(), &mut self.mode.updater);
        optimizer.check(&self.engine.graph)?;
        for variable in &self.engine.variables.list {
            let [old, new] = [&updater.optimizer, &optimizer]
                .map(|it| it.rule_for(variable.id).map(UpdateRule::state_names));
            ensure!(
                old == new,
                "the new optimizer keeps other state for `{}`; prepare a new session",
                variable.name
            );
        }
        for variable in self
            .engine
            .variables
            .list
            .iter_mut()
            .filter(|variable| rule_of(variable).is_some())
        {
            variable.change = optimizer.rule_for(variable.id).map(Change::Trained);
        }
        if optimizer.loss_scaling != updater.optimizer.loss_scaling {
            updater.loss_scale = optimizer.loss_scaling.initial();
        }
        updater.learning_rate = optimizer.learning_rate();
        updater.optimizer = optimizer;
        Ok(())
    }
}
