//! The jobs that only run a model forwards, and the loading that they share.

pub mod evaluate;
pub mod predict;
mod progress;
mod writer;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use poprun_runtime::Graph;

use crate::data::arguments::positive_count;
use crate::data::{DataOptions, DataSet, Needs};
use crate::jobs::instance::Instance;
use crate::jobs::options::OutputOptions;
use crate::models::BuiltIn;
use crate::models::{LoadData, ModelFile, ModelOptions};
use crate::scoring::{Classifier, Scores};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Precision {
    F32,
    Bf16,
}

#[derive(Clone, Debug, clap::Args)]
pub struct CommonOptions {
    /// A run folder, an ONNX file, a Keras file (.h5 or .keras), or mlp or cnn untrained
    #[arg(long)]
    model: PathBuf,
    #[command(flatten)]
    using: ModelOptions,
    #[command(flatten)]
    data: DataOptions,
    /// Samples that each replica takes at a time
    #[arg(long, default_value_t = 32, value_parser = positive_count)]
    batch_size: usize,
    /// The type of the operands of matrix products and convolutions
    #[arg(long, value_enum, default_value = "f32")]
    precision: Precision,
    #[command(flatten)]
    pub format: OutputOptions,
}

/// A model, and data that fits it.
struct Loaded {
    graph: Graph,
    data: DataSet,
    scores: Option<Scores>,
}

impl Loaded {
    /// The model as a classifier.
    fn classifier(&self, instance: &Instance) -> Result<Classifier> {
        Classifier::new(
            &self.graph,
            &self.data,
            self.scores,
            instance.unsplit_options(),
        )
    }
}

impl CommonOptions {
    fn is_bf16(&self) -> bool {
        self.precision == Precision::Bf16
    }

    fn load(&self, instance: &Instance, load_data: LoadData) -> Result<Loaded> {
        let replicas = instance.communicator.topology().num_total_replicas();
        // Results do not depend on the batch size, so a batch that the data cannot fill is cut.
        let batch_size = |data: &DataSet| self.batch_size.min(data.len().div_ceil(replicas));
        let options = &self.data.clone().threads(instance.threads);
        let (graph, data, scores) = match BuiltIn::named(&self.model) {
            Some(model) => {
                self.using.check_built_in()?;
                let name = model.name();
                let train = options.load_splits(&Needs::default())?.train;
                let outputs = train.target().context("the data has no labels")?.width();
                let mut needs = train.needs(&Needs::default());
                needs.outputs = Some(outputs);
                let data = load_data(options, &needs)?;
                instance.console.warn(format_args!(
                    "{name} is untrained: for a trained model, give --model its run folder"
                ));
                (
                    model.graph(batch_size(&data), &data.sample_shapes()[0], outputs, 0)?,
                    data,
                    None,
                )
            }
            None => {
                let file =
                    ModelFile::open_everywhere(&self.model, self.using, &instance.communicator)?;
                let data = file.load_data(options, load_data)?;
                (
                    file.graph(batch_size(&data), &data.sample_shapes())?,
                    data,
                    file.scores(),
                )
            }
        };
        instance.console.note(data.describe());
        for note in data.notes() {
            instance.console.note(format_args!("  {note}"));
        }
        data.warnings()
            .iter()
            .for_each(|warning| instance.console.warn(warning));
        check_same_data(&data, instance)?;
        Ok(Loaded {
            graph,
            data,
            scores,
        })
    }

    /// Refuses `--scores` in a job that takes the model's outputs as they are.
    fn check_scores_unused(&self) -> Result<()> {
        ensure!(
            self.using.scores.is_none(),
            "--scores does not apply: the outputs are used as they are, and not as the scores of classes"
        );
        Ok(())
    }
}

/// Each host reads its own copy of the data, and shards of different copies would add up to nonsense.
fn check_same_data(data: &DataSet, instance: &Instance) -> Result<()> {
    let topology = instance.communicator.topology();
    let several_hosts = topology.num_local_instances() < topology.num_instances();
    let fingerprint = several_hosts.then(|| data.fingerprint());
    let all = instance
        .communicator
        .all_gather_values(&(data.len(), fingerprint))?;
    if let Some(other) = all.iter().position(|theirs| *theirs != all[0]) {
        bail!("instance {other} reads other data than instance 0: give every host the same files");
    }
    Ok(())
}
