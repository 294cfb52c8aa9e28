//! The options of `train`.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::path::PathBuf;

use super::objective::ObjectiveOptions;
use super::rules::BatchNorm;
use super::schedule::Decay;
use crate::data::arguments::{positive_count, word};
use crate::data::{Augment, DataOptions, Needs, Splits};
use crate::jobs::options::{OutputOptions, SplitOptions};
use crate::models::BuiltIn;
use crate::models::ModelOptions;
use poprun_run::folder::{self as run_folder, metrics, tensorboard};
use poprun_run::recovery::{Existing, RecoveryOptions, Wording};

/// The name under which a checkpoint records the schedule.
pub const SCHEDULE: &str = "schedule";
/// A step of more samples than this is a mistake, and is refused before its memory is asked for.
const STEP_SAMPLES_MAX: usize = 1 << 20;

#[derive(Clone, Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Options {
    /// mlp, cnn, or a run folder or model file to fine-tune; --task decides between cross-entropy and MSE
    #[arg(long, default_value = "mlp")]
    pub model: PathBuf,
    #[command(flatten)]
    pub using: ModelOptions,
    /// Passes over the training split
    #[arg(long, value_name = "N", default_value = "10", value_parser = positive_count)]
    pub epochs: usize,
    /// Stop after this many steps, if the epochs have not ended by then
    #[arg(long, value_name = "STEPS")]
    pub max_steps: Option<u64>,
    /// Samples that each replica takes at a time
    #[arg(long, value_name = "N", default_value = "32", value_parser = positive_count)]
    pub batch_size: usize,
    /// Batches that each replica takes for one update
    #[arg(long, value_name = "N", default_value = "1", value_parser = positive_count)]
    pub gradient_accumulation: usize,
    /// Leave out each epoch's short last batch
    #[arg(long)]
    pub drop_remainder: bool,
    /// Decides the initial weights, the order of the samples, dropout and rounding
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Give the model a fresh last layer, even if its own has the right size
    #[arg(long)]
    pub new_head: bool,
    /// The statistics that batch norm uses [default: frozen for a pretrained model at its default rate]
    #[arg(long, value_enum)]
    pub batch_norm: Option<BatchNorm>,
    /// Write a Chrome trace of five steps of every instance, for Perfetto
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    #[command(flatten)]
    pub format: OutputOptions,
    #[command(flatten)]
    pub split: SplitOptions,

    #[command(flatten, next_help_heading = "Optimizer")]
    pub objective: ObjectiveOptions,
    /// Raise the learning rate in a line over the first steps
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    pub warmup_steps: u64,
    /// What the learning rate does after the warm-up [default: constant, or cosine for a pretrained model at its default rate]
    #[arg(long, value_enum)]
    pub schedule: Option<Decay>,
    /// Round f16 weights up or down at random, so that small updates count
    #[arg(long)]
    pub stochastic_rounding: bool,

    #[command(flatten, next_help_heading = "Data")]
    pub data: DataOptions,
    /// Change each training image at random, anew in each epoch
    #[arg(long, value_name = "CHANGES", value_enum, value_delimiter = ',')]
    augment: Vec<Augment>,

    #[command(flatten, next_help_heading = "Run folder")]
    pub saving: SavingOptions,
}

#[derive(Clone, Debug, clap::Args)]
pub struct SavingOptions {
    /// The folder for the weights, metrics and checkpoints
    #[arg(long, value_name = "RUN_DIR")]
    pub output: Option<PathBuf>,
    /// Steps between checkpoints [default: as few as cost 1% of the time]
    #[arg(long, value_name = "STEPS")]
    checkpoint_every: Option<NonZeroU64>,
    /// Carry on from the folder's newest checkpoint, or start if it has none
    #[arg(long, requires = "output")]
    pub resume: bool,
    /// Replace the run that the folder holds
    #[arg(long, requires = "output", conflicts_with = "resume")]
    overwrite: bool,
    /// Also keep the weights of the best-scoring epoch, as best.safetensors
    #[arg(long, requires = "output")]
    pub keep_best: bool,
}

impl Options {
    pub fn validate(&self) -> Result<(), String> {
        if self.stochastic_rounding && !self.objective.is_half() {
            return Err("--stochastic-rounding needs --precision f16".into());
        }
        if self.batch_size.saturating_mul(self.gradient_accumulation) > STEP_SAMPLES_MAX {
            return Err(format!(
                "--batch-size times --gradient-accumulation must be at most {STEP_SAMPLES_MAX}"
            ));
        }
        self.objective.validate()
    }

    /// The splits, which are read on this many threads.
    pub fn load_data(&self, needs: &Needs, threads: usize) -> anyhow::Result<Splits> {
        let mut data = self.data.clone().threads(threads).load_splits(needs)?;
        if !self.augment.is_empty() {
            data.train.augment(&self.augment, self.seed)?;
        }
        Ok(data)
    }

    /// A restart reads the model again, so the run must not write over it.
    pub fn check_output_spares_model(&self) -> anyhow::Result<()> {
        let output = self
            .saving
            .output
            .as_ref()
            .and_then(|path| path.canonicalize().ok());
        let is_built_in = BuiltIn::named(&self.model).is_some();
        if let (Some(output), Ok(model), false) = (output, self.model.canonicalize(), is_built_in) {
            anyhow::ensure!(
                model != output && model != output.join(run_folder::ONNX),
                "the run would replace the model {}: choose another --output, or extend a run by repeating its command with --resume",
                self.model.display()
            );
        }
        Ok(())
    }

    /// Checkpoints store these names and values, so neither may change in a later release.
    pub fn recovery(&self, model: &str, data: &Splits) -> RecoveryOptions {
        use run_folder::{BEST_WEIGHTS, INFO, ONNX, REPORT, RESULT, WEIGHTS};
        let mut options = RecoveryOptions::default()
            .wording(Wording {
                resume: "--resume",
                overwrite: "--overwrite",
                folder: "an --output folder",
            })
            .every(self.saving.checkpoint_every)
            .files(
                &[metrics::FILE, BEST_WEIGHTS],
                &[WEIGHTS, ONNX, RESULT],
                &[INFO, REPORT, tensorboard::FILE],
            )
            .setting("model", model)
            .setting("new head", self.new_head)
            .setting("data", data.train.fingerprint())
            .setting("batch size", self.batch_size)
            .setting("gradient accumulation", self.gradient_accumulation)
            .setting("drop remainder", self.drop_remainder)
            .setting("seed", self.seed)
            .setting("stochastic rounding", self.stochastic_rounding)
            .adjustable_setting("epoch count", self.epochs)
            .adjustable_setting("warm-up", self.warmup_steps)
            .adjustable_setting(
                SCHEDULE,
                self.schedule.as_ref().map(word).unwrap_or_default(),
            );
        if let Some(batch_norm) = &self.batch_norm {
            options = options.setting("batch norm", word(batch_norm));
        }
        if !self.augment.is_empty() {
            let changes = BTreeSet::from_iter(self.augment.iter().map(word));
            options = options.setting("augmentation", Vec::from_iter(changes).join(","));
        }
        if let Some(scores) = &self.using.scores {
            options = options.setting("kind of scores", word(scores));
        }
        if let Some(test) = &data.test {
            options = options.adjustable_setting("test data", test.fingerprint());
        }
        if let Some(steps) = self.max_steps {
            options = options.adjustable_setting("step limit", steps);
        }
        if let Some(folder) = &self.saving.output {
            let existing = match (self.saving.resume, self.saving.overwrite) {
                (true, _) => Existing::Resume,
                (_, true) => Existing::Overwrite,
                _ => Existing::Refuse,
            };
            options = options.folder(folder, existing);
        }
        self.objective.record(options)
    }
}
