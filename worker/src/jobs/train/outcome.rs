//! The end of a run: its result, and the files that hold its model.

use std::path::Path;

use anyhow::Result;
use poprun_runtime::NamedTensors;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::model::Model;
use super::trainer::{Totals, Trainer};
use crate::scoring::metrics::Metrics;
use poprun_run::console::Console;
use poprun_run::files::tensors::{self, Metadata};
use poprun_run::folder::metrics::Start;
use poprun_run::folder::{self as run_folder, ONNX, RESULT, WEIGHTS};
use poprun_run::recovery::Folder;

#[derive(Serialize)]
pub struct Outcome {
    steps: u64,
    /// The mean training loss of the last epoch.
    loss: Option<f64>,
    accuracy: Option<f64>,
    test_loss: Option<f64>,
    samples_per_second: f64,
    weights_sha256: String,
    skipped_steps: u64,
    restarts: u64,
    resumed_from_step: u64,
    instances: usize,
    isa: String,
    transport: String,
    #[serde(skip)]
    metrics: Option<Metrics>,
}

/// The contents of `result.json`.
#[derive(Serialize)]
struct Saved<'a> {
    #[serde(flatten)]
    outcome: &'a Outcome,
    confusion_matrix: Option<&'a Vec<Vec<u64>>>,
}

impl Outcome {
    pub fn new(
        trainer: &Trainer,
        totals: Totals,
        weights: &NamedTensors,
        start: Start,
        resumed_from_step: u64,
    ) -> Result<Self> {
        let mut hash = Sha256::new();
        tensors::write(&mut hash, weights, &Metadata::new())?;
        Ok(Self {
            steps: trainer.session.steps(),
            loss: trainer.history.epoch_loss(),
            accuracy: totals.metrics.as_ref().and_then(|metrics| metrics.accuracy),
            test_loss: totals.metrics.as_ref().map(|metrics| metrics.loss),
            samples_per_second: totals.samples_per_second(),
            weights_sha256: format!("{:x}", hash.finalize()),
            skipped_steps: trainer.session.skipped_steps(),
            restarts: start.restarts,
            resumed_from_step,
            instances: start.instances,
            isa: trainer.instance.isa.to_string(),
            transport: trainer.instance.communicator.transport_name().into(),
            metrics: totals.metrics,
        })
    }

    pub fn publish(&self, folder: &Folder, model: &Model, weights: &NamedTensors) -> Result<()> {
        folder.publish_bytes(ONNX, &model.to_onnx(weights)?)?;
        run_folder::publish_weights(folder, WEIGHTS, weights)?;
        let classes = self
            .metrics
            .as_ref()
            .and_then(|metrics| metrics.classes.as_ref());
        let saved = Saved {
            outcome: self,
            confusion_matrix: classes.and_then(|classes| classes.confusion_matrix.as_ref()),
        };
        folder.publish_bytes(
            RESULT,
            format!("{}\n", serde_json::to_string(&saved)?).as_bytes(),
        )?;
        Ok(())
    }

    pub fn print(&self, console: Console, folder: Option<&Path>) {
        let Self {
            steps,
            skipped_steps,
            samples_per_second,
            weights_sha256,
            ..
        } = self;
        if skipped_steps * 2 > *steps {
            console.warn(format_args!("{skipped_steps} of {steps} steps overflowed and changed nothing: lower --loss-scale, or use --precision f32"));
        }
        console.say(format_args!(
            "trained {steps} steps at {samples_per_second:.0} samples/s"
        ));
        if let Some(metrics) = &self.metrics {
            console.say(format_args!("test {}", metrics.summary()));
        }
        console.say(format_args!("weights_sha256 {weights_sha256}"));
        if let Some(folder) = folder {
            console.say(format_args!("saved in {}", folder.display()));
        }
        console.json(self);
    }
}
