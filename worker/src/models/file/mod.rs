//! What `--model` names when it is a path: a run folder, or an ONNX or Keras file.

mod input_scale;
mod options;
mod run_info;
mod transfer;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use poprun_runtime::Graph;
use poprun_runtime::onnx::Model;

pub(crate) use self::options::ModelOptions;
use self::options::Weights;
pub(crate) use self::run_info::RunInfo;
use super::keras;
use crate::data::bytes::Bytes;
use crate::data::listing::extension;
use crate::data::{Channels, DataOptions, DataSet, InputNeed, Needs, Schema, Task, listed_up_to};
use crate::scoring::{self, Column, Ending, Scores};
use poprun_run::files::tensors;
use poprun_run::folder as run_folder;
use poprun_run::folder::Info;

/// [`DataOptions::load_test`] or [`DataOptions::load_unlabelled`].
pub(crate) type LoadData = fn(&DataOptions, &Needs) -> Result<DataSet>;

/// The size that stands for an open axis where the model is only looked at.
const ANY_SIZE: usize = 224;

/// A run folder, or an ONNX or Keras file.
#[derive(Clone)]
pub struct ModelFile {
    pub(crate) model: Model,
    /// Where it is from, for messages.
    pub(crate) origin: String,
    path: PathBuf,
    options: ModelOptions,
    /// What the run folder says, if it is one.
    run: Option<RunInfo>,
    channels: Option<Channels>,
}

impl fmt::Debug for ModelFile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("ModelFile").field(&self.origin).finish()
    }
}

impl ModelFile {
    /// Reads the model at `path`, on this instance alone.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, ModelOptions::default())
    }

    pub(crate) fn open_with(path: &Path, options: ModelOptions) -> Result<Self> {
        let origin = path.display().to_string();
        ensure!(
            path.exists(),
            "cannot find the model {origin}: give mlp, cnn, a run folder, or an ONNX or Keras file"
        );
        if path.is_dir() {
            let (model, run) = open_run(path, options)?;
            return Ok(Self {
                model,
                origin,
                path: path.into(),
                options,
                run: Some(run),
                channels: None,
            });
        }
        ensure!(
            options.weights.is_none(),
            "--weights chooses among the weights of a run folder, and {origin} is a file"
        );
        let is_keras = Bytes::read_file(path, |file| match &*extension(path) {
            "pt" | "pth" | "ckpt" | "pkl" => {
                bail!("PyTorch's own files are not read: export it with torch.onnx.export")
            }
            "safetensors" => bail!(
                "it holds weights and no graph: give the run folder, or an ONNX or Keras file"
            ),
            other => Ok(keras::has_signature(file) || ["h5", "hdf5", "keras"].contains(&other)),
        })?;
        let model = if is_keras {
            keras::read(path)?
        } else {
            Model::load(path)?
        };
        Ok(Self {
            model,
            origin,
            path: path.into(),
            options,
            run: None,
            channels: is_keras.then_some(Channels::Last),
        })
    }

    /// What the model asks of its data, as far as its declaration shows.
    pub fn needs(&self) -> Needs {
        let mut needs = Needs::of_inputs(self.input_needs());
        needs.schema = self.schema().cloned();
        // A run's model has learnt to take its data as the run prepared it.
        if self.run.is_none() && needs.inputs.iter().any(|need| !need.integer) {
            let sizes = |need: &InputNeed| {
                need.shape
                    .iter()
                    .map(|size| size.unwrap_or(ANY_SIZE))
                    .collect()
            };
            let graph = self.smallest_graph(&Vec::from_iter(needs.inputs.iter().map(sizes)));
            needs.own_scaling = graph.ok().as_ref().and_then(input_scale::own_scaling);
        }
        needs
    }

    fn schema(&self) -> Option<&Schema> {
        self.run.as_ref().map(|run| &run.data)
    }

    /// What a checkpoint knows the model by. Checkpoints store it, so the recipe must never change.
    pub(crate) fn identity(&self) -> Result<String> {
        let checksum = |file: &Path| Bytes::read_file(file, |bytes| Ok(crc32fast::hash(bytes)));
        let file = match (&self.run, self.options.weights) {
            (None, _) => self.path.clone(),
            (Some(_), Some(Weights::Best)) => self.path.join(run_folder::BEST_WEIGHTS),
            (Some(_), _) => self.path.join(run_folder::ONNX),
        };
        Ok(format!("a file with the CRC-32 {:08x}", checksum(&file)?))
    }

    /// What `--scores` says the outputs are, now or when the run was trained.
    pub(crate) fn scores(&self) -> Option<Scores> {
        self.options
            .scores
            .or(self.run.as_ref().and_then(|run| run.scores))
    }

    /// Refuses a `--scores` that would have no effect, for the given reason.
    pub(crate) fn check_scores_unused(&self, reason: &str) -> Result<()> {
        ensure!(
            self.options.scores.is_none(),
            "--scores does not apply: {reason}"
        );
        Ok(())
    }

    /// A warning if the tool that made the model may have numbered the data's classes otherwise.
    pub(crate) fn numbering_warning(&self, data: &DataSet) -> Option<String> {
        let names = data
            .classes_in_text_order()
            .filter(|_| self.run.is_none())?;
        Some(format!(
            "the classes' names are numbers, and they are matched to the model's outputs in \
             numeric order. Keras and torchvision sort them as text: for a model that they trained, \
             give --classes {}",
            listed_up_to(100, names).replace(", ", ",")
        ))
    }

    fn input_needs(&self) -> impl Iterator<Item = InputNeed> {
        self.model.inputs().iter().enumerate().map(|(index, port)| {
            let mut need = InputNeed::new(port.name(), &[]);
            need.shape = port.shape().iter().skip(1).copied().collect();
            let stored = self.schema().and_then(|schema| schema.channels(index));
            need.channels = self.channels.or(stored);
            need.integer = !port.dtype().is_float();
            need
        })
    }

    /// Loads the test split to fit the model, with labels that are checked against its outputs.
    pub fn load_test(&self, options: &DataOptions) -> Result<DataSet> {
        self.load_data(options, DataOptions::load_test)
    }

    pub(crate) fn load_data(&self, options: &DataOptions, load: LoadData) -> Result<DataSet> {
        let mut needs = self.needs();
        let graph = self.graph_for(options, &needs)?;
        needs.output = Some(scoring::output_form(&graph)?);
        let output = Column::new(&graph, scoring::first_output(&graph)?)?;
        needs.outputs = Some(output.width());
        // One output that comes out of a sigmoid is the probability of the second of two classes.
        let is_probability = output.width() == 1 && scoring::logits(&graph)?.1 != Ending::Plain;
        if self.run.is_none() && (is_probability || self.options.scores.is_some()) {
            needs.task = Some(Task::Classification);
        }
        let mut data = load(options, &needs)?;
        data.warn(self.numbering_warning(&data));
        Ok(data)
    }

    /// [`Self::needs`], with the output that labels are to be matched to. A model or data that
    /// cannot be used has none, and is refused with more to say when it is loaded.
    pub(crate) fn needs_with_output(&self, options: &DataOptions) -> Needs {
        let mut needs = self.needs();
        let graph = self.graph_for(options, &needs);
        needs.output = graph.and_then(|graph| scoring::output_form(&graph)).ok();
        needs
    }

    /// The smallest graph, with the data's sizes where the model leaves them open.
    fn graph_for(&self, options: &DataOptions, needs: &Needs) -> Result<Graph> {
        self.smallest_graph(&match self.declared_shapes() {
            Some(shapes) => shapes,
            None => options.load_unlabelled(needs)?.sample_shapes(),
        })
    }

    /// The graph at the batch size that the model fixes, or else for one sample.
    fn smallest_graph(&self, sample_shapes: &[Vec<usize>]) -> Result<Graph> {
        let fixed = self
            .model
            .inputs()
            .first()
            .and_then(|port| *port.shape().first()?);
        self.graph(fixed.unwrap_or(1).max(1), sample_shapes)
    }

    /// The shape of one sample of each input, if the model or its run folder fixes them.
    pub fn sample_shapes(&self) -> Option<Vec<Vec<usize>>> {
        self.declared_shapes()
            .or(self.schema().map(|schema| schema.input_shapes().into()))
    }

    fn declared_shapes(&self) -> Option<Vec<Vec<usize>>> {
        let shapes = self
            .input_needs()
            .map(|need| need.shape.into_iter().collect());
        shapes.collect()
    }

    /// The graph for batches of samples that have these shapes.
    pub fn graph(&self, batch_size: usize, sample_shapes: &[Vec<usize>]) -> Result<Graph> {
        let shapes: Vec<_> = sample_shapes
            .iter()
            .map(|shape| [&[batch_size], &shape[..]].concat())
            .collect();
        self.model
            .graph(&shapes)
            .with_context(|| format!("cannot use the model {}", self.origin))
    }
}

fn open_run(folder: &Path, options: ModelOptions) -> Result<(Model, RunInfo)> {
    ensure!(
        !folder.join("saved_model.pb").exists(),
        "{} is a TensorFlow SavedModel, which is not read: save it as .keras or .h5",
        folder.display()
    );
    let info = RunInfo::read(folder)?;
    let (graph, weights) = (
        folder.join(run_folder::ONNX),
        folder.join(options.weights_file()),
    );
    if let Some(missing) = [&weights, &graph].into_iter().find(|file| !file.exists()) {
        let cause = match options.weights {
            Some(Weights::Best) if !weights.exists() => "only train --keep-best saves it",
            _ => "if the run was cut short, finish it with train --resume",
        };
        bail!("{} is missing: {cause}", missing.display());
    }
    let mut model = Model::load(graph)?;
    let set = model.set_weights(&tensors::read(&weights)?);
    set.with_context(|| format!("{} does not fit the run's model", weights.display()))?;
    Ok((model, info))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_final_softmax_of_a_keras_model_is_seen() {
        let path = "tests/keras/fixtures/classifier_input_3.keras";
        let file = ModelFile::open(path.as_ref()).unwrap();
        let graph = file.graph(1, &file.sample_shapes().unwrap()).unwrap();
        let (logits, _) = scoring::logits(&graph).unwrap();
        assert_eq!(graph.info(logits).unwrap().name(), "dense/Gemm");
    }
}
