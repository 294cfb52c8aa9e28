//! The files of a run folder.

mod events;
pub mod metrics;
pub mod tensorboard;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use poprun_runtime::NamedTensors;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::metrics::Author;
use crate::files::tensors::{self, Metadata};
use crate::recovery::Folder;

pub const WEIGHTS: &str = "model.safetensors";
pub const BEST_WEIGHTS: &str = "best.safetensors";
pub const ONNX: &str = "model.onnx";
pub const INFO: &str = "run.json";
pub const RESULT: &str = "result.json";
pub const REPORT: &str = "report.html";

/// It covers every file of the folder but the checkpoints, which carry their own.
const FORMAT_VERSION: u32 = 2;

/// The keys of `run.json` that a program writes or reads. The file adds the folder's version.
pub trait Info: Sized {
    /// Whether it can be read from a script's folder, whose model only that script knows.
    const FITS_SCRIPTS: bool = false;

    fn publish(&self, folder: &Folder) -> Result<()>
    where
        Self: Serialize,
    {
        let versioned = Versioned {
            format_version: FORMAT_VERSION,
            info: self,
        };
        let text = serde_json::to_string_pretty(&versioned)? + "\n";
        folder.publish_bytes(INFO, text.as_bytes()).map(drop)
    }

    fn read(folder: &Path) -> Result<Self>
    where
        Self: DeserializeOwned,
    {
        let path = folder.join(INFO);
        let text = std::fs::read(&path).with_context(|| {
            format!(
                "{} is not a run folder: cannot read its {INFO}",
                folder.display()
            )
        })?;
        let damaged = || format!("{} is damaged", path.display());
        let Versioned {
            format_version,
            info: Authored { author },
        } = serde_json::from_slice(&text).with_context(damaged)?;
        ensure!(
            format_version <= FORMAT_VERSION,
            "{} has format version {format_version}, and this release reads up to {FORMAT_VERSION}: upgrade poprun-rs",
            path.display()
        );
        ensure!(
            Self::FITS_SCRIPTS || author == Author::Train,
            "{} is the run of a PyTorch script, and has weights but no model: load its {WEIGHTS} with load_state_dict, and export that model to ONNX",
            folder.display()
        );
        serde_json::from_slice(&text).with_context(damaged)
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format_version: u32,
    #[serde(flatten)]
    info: T,
}

#[derive(Deserialize)]
struct Authored {
    #[serde(default)]
    author: Author,
}

pub fn publish_weights(folder: &Folder, name: &str, weights: &NamedTensors) -> Result<()> {
    folder
        .publish(name, |file| tensors::write(file, weights, &Metadata::new()))
        .map(drop)
}
