//! The options that say how to use a run folder or a model file.

use anyhow::{Result, ensure};

use crate::scoring::Scores;
use poprun_run::folder::{BEST_WEIGHTS, WEIGHTS};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Weights {
    /// Those that the run ended with
    Final,
    /// Those of its best epoch, which `train --keep-best` saves
    Best,
}

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct ModelOptions {
    /// Which weights to take, if --model is a run folder [default: final]
    #[arg(long, value_enum)]
    pub weights: Option<Weights>,
    /// What a classifier's outputs are [default: judged from its last ops and its values]
    #[arg(long, value_enum)]
    pub scores: Option<Scores>,
}

impl ModelOptions {
    pub fn check_built_in(self) -> Result<()> {
        ensure!(
            self.weights.is_none() && self.scores.is_none(),
            "--weights and --scores do not apply to an untrained built-in model: give --model a run folder"
        );
        Ok(())
    }

    /// The file of a run folder that holds the chosen weights.
    pub(super) fn weights_file(self) -> &'static str {
        match self.weights {
            Some(Weights::Best) => BEST_WEIGHTS,
            Some(Weights::Final) | None => WEIGHTS,
        }
    }
}
