//! What `--model` names when it is a path: a run folder, or an ONNX or Keras file.

mod transfer;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use poprun_runtime::Graph;
use poprun_runtime::onnx::Model;

use crate::data::bytes::Bytes;
use crate::data::formats::extension;
use crate::data::{Channels, DataOptions, DataSet, InputNeed, Needs, Schema, Task};
use crate::run_folder::{self, RunInfo};
use crate::scoring::{self, Column};
use crate::{keras, tensor_file};

/// [`DataOptions::load_test`] or [`DataOptions::load_unlabelled`].
pub(crate) type LoadData = fn(&DataOptions, &Needs) -> Result<DataSet>;

/// A run folder, or an ONNX or Keras file.
pub struct ModelFile {
    pub(crate) model: Model,
    /// Where it is from, for messages.
    origin: String,
    schema: Option<Schema>,
    channels: Option<Channels>,
}

impl ModelFile {
    /// Reads the model at `path`, on this instance alone.
    pub fn open(path: &Path) -> Result<Self> {
        let origin = path.display().to_string();
        ensure!(
            path.exists(),
            "cannot find the model {origin}: give mlp, cnn, a run folder, or an ONNX or Keras file"
        );
        if path.is_dir() {
            let (model, schema) = open_run(path)?;
            return Ok(Self {
                model,
                origin,
                schema: Some(schema),
                channels: None,
            });
        }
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
            schema: None,
            channels: is_keras.then_some(Channels::Last),
        })
    }

    /// What the model asks of its data, as far as its declaration shows.
    pub fn needs(&self) -> Needs {
        let mut needs = Needs::of_inputs(self.input_needs());
        needs.schema = self.schema.clone();
        // Keras models often take raw pixels, and those of other tools seldom do.
        let shapes = self.sample_shapes().filter(|_| self.channels.is_some());
        needs.scales_input = shapes.is_some_and(|shapes| {
            self.graph(1, &shapes)
                .is_ok_and(|graph| scales_input_down(&graph))
        });
        needs
    }

    fn input_needs(&self) -> impl Iterator<Item = InputNeed> {
        self.model
            .inputs()
            .iter()
            .enumerate()
            .map(|(index, port)| InputNeed {
                name: port.name().into(),
                shape: port.shape().iter().skip(1).copied().collect(),
                channels: self.channels.or(self
                    .schema
                    .as_ref()
                    .and_then(|schema| schema.channels(index))),
                integer: !port.dtype().is_float(),
            })
    }

    /// Loads the test split to fit the model, with labels that are checked against its outputs.
    pub fn load_test(&self, options: &DataOptions) -> Result<DataSet> {
        self.load_data(options, DataOptions::load_test)
    }

    pub(crate) fn load_data(&self, options: &DataOptions, load: LoadData) -> Result<DataSet> {
        let mut needs = self.needs();
        let shapes = match self.sample_shapes() {
            Some(shapes) => shapes,
            None => options.load_unlabelled(&needs)?.sample_shapes(),
        };
        let graph = self.graph(1, &shapes)?;
        let output = Column::new(&graph, scoring::first_output(&graph)?)?;
        needs.outputs = Some(output.width());
        // One output that comes out of a sigmoid is the probability of the second of two classes.
        if self.schema.is_none() && output.width() == 1 && scoring::logits(&graph)? != output.tensor
        {
            needs.task = Some(Task::Classification);
        }
        load(options, &needs)
    }

    /// The shape of one sample of each input, if the model or its run folder fixes them.
    pub fn sample_shapes(&self) -> Option<Vec<Vec<usize>>> {
        let declared = self
            .input_needs()
            .map(|need| need.shape.into_iter().collect());
        declared.collect::<Option<_>>().or(self
            .schema
            .as_ref()
            .map(|schema| schema.input_shapes().into()))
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

fn open_run(folder: &Path) -> Result<(Model, Schema)> {
    ensure!(
        !folder.join("saved_model.pb").exists(),
        "{} is a TensorFlow SavedModel, which is not read: save it as .keras or .h5",
        folder.display()
    );
    let info = RunInfo::read(folder)?;
    let weights = folder.join(run_folder::WEIGHTS);
    ensure!(
        weights.exists(),
        "{} is missing: if the run was cut short, finish it with train --resume",
        weights.display()
    );
    let mut model = Model::load(folder.join(run_folder::ONNX))?;
    let set = model.set_weights(&tensor_file::read(&weights)?);
    set.with_context(|| format!("{} does not fit the run's model", weights.display()))?;
    Ok((model, info.data))
}

/// Whether the first thing that the model does to an input is to divide it by 100 or more.
fn scales_input_down(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| {
        let &[Some(input), Some(operand)] = node.inputs() else {
            return false;
        };
        let factor = || graph.info(operand).ok()?.value()?.to_f32().first().copied();
        graph.inputs().any(|info| info.id() == input)
            && match node.op_type() {
                "Mul" => factor().is_some_and(|factor| factor.abs() <= 0.01),
                "Div" => factor().is_some_and(|divisor| divisor.abs() >= 100.0),
                _ => false,
            }
    })
}
