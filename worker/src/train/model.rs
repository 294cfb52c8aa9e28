//! The model that `--model` names, fitted to the data.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use poprun_runtime::{Graph, NamedTensors, onnx};

use crate::data::bytes::Bytes;
use crate::data::{DataSet, Needs};
use crate::model_file::ModelFile;
use crate::models::BuiltIn;
use crate::run_folder::{self, RunInfo};
use crate::scoring;

pub enum Source {
    BuiltIn(BuiltIn),
    File {
        file: Box<ModelFile>,
        name: String,
        identity: String,
    },
}

pub struct Model {
    pub graph: Graph,
    /// What the graph was made from, unless it is built in.
    imported: Option<onnx::Model>,
    /// What a checkpoint knows the model by.
    pub identity: String,
    pub description: String,
    pub info: RunInfo,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        if let Some(model) = BuiltIn::named(path) {
            return Ok(Self::BuiltIn(model));
        }
        let file = Box::new(ModelFile::open(path)?);
        let contents = if path.is_dir() {
            path.join(run_folder::ONNX)
        } else {
            path.into()
        };
        let checksum = Bytes::read_file(&contents, |bytes| Ok(crc32fast::hash(bytes)))?;
        Ok(Self::File {
            file,
            name: path.display().to_string(),
            identity: format!("a file with the CRC-32 {checksum:08x}"),
        })
    }

    pub fn needs(&self) -> Needs {
        match self {
            Self::BuiltIn(_) => Needs::default(),
            Self::File { file, .. } => file.needs(),
        }
    }

    /// Gives the model the data's shapes, and a last layer that fits its targets.
    pub fn fit(
        self,
        data: &DataSet,
        batch_size: usize,
        seed: u64,
        new_head: bool,
    ) -> Result<Model> {
        let target = data.target().context("the data has no labels")?;
        let shapes = data.sample_shapes();
        let info = |model| RunInfo::new(model, data.schema());
        match self {
            Self::BuiltIn(model) => {
                let name = model.name();
                ensure!(
                    !new_head,
                    "--new-head applies only to a run folder or a model file"
                );
                ensure!(
                    shapes.len() == 1,
                    "{name} takes one input, and the data has {}",
                    shapes.len()
                );
                let graph = model.graph(batch_size, &shapes[0], target.width(), seed)?;
                Ok(Model {
                    description: describe(name, &graph),
                    graph,
                    imported: None,
                    identity: name.into(),
                    info: info(name),
                })
            }
            Self::File {
                mut file,
                mut name,
                identity,
            } => {
                let mut graph = file.graph(batch_size, &shapes)?;
                if new_head || !target.fits(output_width(&graph)?) {
                    let batches: Vec<Vec<usize>> =
                        graph.inputs().map(|input| input.shape().into()).collect();
                    let head = file.model.replace_head(&batches, target.width(), seed)?;
                    graph = file.graph(batch_size, &shapes)?;
                    name = format!("{name}, with a new head ({})", head.join(", "));
                }
                Ok(Model {
                    description: describe(&name, &graph),
                    graph,
                    imported: Some(file.model),
                    identity,
                    info: info(run_folder::ONNX),
                })
            }
        }
    }
}

impl Model {
    /// The contents of `model.onnx`. It has the model's own types, whatever the run's precision.
    pub fn to_onnx(&self, weights: &NamedTensors) -> Result<Vec<u8>> {
        let mut model = self
            .imported
            .clone()
            .map_or_else(|| onnx::Model::from_graph(&self.graph), Ok)?;
        model.set_weights(weights)?;
        Ok(model.to_bytes()?)
    }
}

/// The count of numbers that the model gives for each sample.
fn output_width(graph: &Graph) -> Result<usize> {
    Ok(graph
        .info(scoring::first_output(graph)?)?
        .shape()
        .iter()
        .skip(1)
        .product())
}

fn describe(name: &str, graph: &Graph) -> String {
    let weights: usize = graph
        .variables()
        .map(|variable| variable.shape().iter().product::<usize>())
        .sum();
    format!("{name}: {weights} weights")
}
