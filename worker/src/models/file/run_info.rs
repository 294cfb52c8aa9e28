//! What a run folder remembers so that later jobs can use its weights.

use poprun_run::folder::Info;
use serde::{Deserialize, Serialize};

use crate::data::Schema;
use crate::scoring::Scores;

/// The keys of `run.json`, beside its version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RunInfo {
    /// `mlp`, `cnn`, or `model.onnx` for a model that came from a file.
    pub model: String,
    pub data: Schema,
    /// What `--scores` said the model's outputs are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scores: Option<Scores>,
}

impl RunInfo {
    pub fn new(model: &str, data: Schema, scores: Option<Scores>) -> Self {
        Self {
            model: model.into(),
            data,
            scores,
        }
    }
}

impl Info for RunInfo {}
