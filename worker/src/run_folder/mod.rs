//! The files of a run folder.

pub mod metrics;
pub mod tensorboard;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use poprun_runtime::NamedTensors;
use serde::{Deserialize, Serialize};

use crate::data::Schema;
use crate::recovery::Folder;
use crate::scoring::Scores;
use crate::tensor_file::{self, Metadata};

pub const WEIGHTS: &str = "model.safetensors";
pub const BEST_WEIGHTS: &str = "best.safetensors";
pub const ONNX: &str = "model.onnx";
pub const INFO: &str = "run.json";
pub const RESULT: &str = "result.json";
pub const REPORT: &str = "report.html";

/// It covers every file of the folder but the checkpoints, which carry their own.
const FORMAT_VERSION: u32 = 1;

/// `run.json`: what it takes to use the run's weights.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RunInfo {
    format_version: u32,
    /// `mlp`, `cnn`, or [`ONNX`] for a model that came from a file.
    pub model: String,
    pub data: Schema,
    /// What `--scores` said the model's outputs are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scores: Option<Scores>,
}

impl RunInfo {
    pub fn new(model: &str, data: Schema, scores: Option<Scores>) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            model: model.into(),
            data,
            scores,
        }
    }

    pub fn publish(&self, folder: &Folder) -> Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        folder.publish_bytes(INFO, text.as_bytes()).map(drop)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u32,
        }
        let path = folder.join(INFO);
        let text = std::fs::read(&path).with_context(|| {
            format!(
                "{} is not a run folder: cannot read its {INFO}",
                folder.display()
            )
        })?;
        let damaged = || format!("{} is damaged", path.display());
        let Versioned { format_version } = serde_json::from_slice(&text).with_context(damaged)?;
        ensure!(
            format_version <= FORMAT_VERSION,
            "{} has format version {format_version}, and this release reads up to {FORMAT_VERSION}: upgrade poprun-rs",
            path.display()
        );
        serde_json::from_slice(&text).with_context(damaged)
    }
}

pub fn publish_weights(folder: &Folder, name: &str, weights: &NamedTensors) -> Result<()> {
    folder
        .publish(name, |file| {
            tensor_file::write(file, weights, &Metadata::new())
        })
        .map(drop)
}
