//! The model that `--model` names, fitted to the data.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use poprun_runtime::{Graph, NamedTensors, SessionOptions, onnx};

use super::Options;
use super::census::len_of;
use super::freeze::{Authored, FreezeOptions};
use super::rules::Rules;
use crate::data::{DataSet, Needs, Target, Task, shape_text};
use crate::models::BuiltIn;
use crate::models::RunInfo;
use crate::models::{ModelFile, ModelOptions};
use crate::scoring::{self, Classifier};
use poprun_run::folder::{self as run_folder, Info};

pub enum Source {
    BuiltIn(BuiltIn),
    File(Box<ModelFile>),
}

/// How a model is fitted to the data.
#[derive(Clone)]
pub struct Fitting<'a> {
    pub batch_size: usize,
    pub seed: u64,
    pub new_head: bool,
    pub freeze: &'a FreezeOptions,
    pub rules: Rules,
    /// The options with which the model is tried on a few samples.
    pub session: SessionOptions,
}

pub struct Model {
    pub graph: Graph,
    /// What the graph was made from, unless it is built in.
    imported: Option<onnx::Model>,
    pub authored: Authored,
    /// The variables of a last layer that the file did not have.
    pub new_head: Vec<String>,
    pub description: String,
    pub warnings: Vec<String>,
    pub(crate) info: RunInfo,
}

impl Source {
    pub fn open(path: &Path, options: ModelOptions) -> Result<Self> {
        Ok(match BuiltIn::named(path) {
            Some(model) => options.check_built_in().map(|()| Self::BuiltIn(model))?,
            None => Self::File(Box::new(ModelFile::open_with(path, options)?)),
        })
    }

    /// The text that a checkpoint stores, to tell this model from another.
    pub fn identity(&self) -> Result<String> {
        match self {
            Self::BuiltIn(model) => Ok(model.name().into()),
            Self::File(file) => file.identity(),
        }
    }

    pub fn needs(&self) -> Needs {
        match self {
            Self::BuiltIn(_) => Needs::default(),
            Self::File(file) => file.needs(),
        }
    }

    /// What the data must be for this run, with its labels matched to the output that stays.
    pub fn needs_for(&self, options: &Options) -> Needs {
        let mut needs = match self {
            Self::File(file) if !options.new_head => file.needs_with_output(&options.data),
            _ => self.needs(),
        };
        // Earlier releases took more kinds of labels for quantities, and a run keeps its loss.
        let resumed = options
            .saving
            .output
            .as_deref()
            .filter(|_| options.saving.resume);
        let task = resumed.and_then(|folder| RunInfo::read(folder).ok()?.data.task());
        needs.task = task.filter(|&task| task == Task::Regression);
        needs
    }

    /// Gives the model the data's shapes, and a last layer that fits its targets.
    pub fn fit(&self, data: &DataSet, fitting: &Fitting) -> Result<Model> {
        let target = data.target().context("the data has no labels")?;
        match self {
            Self::BuiltIn(model) => fit_built_in(*model, data, target, fitting),
            Self::File(file) => fit_file(ModelFile::clone(file), data, target, fitting),
        }
    }
}

fn fit_built_in(
    model: BuiltIn,
    data: &DataSet,
    target: Target,
    fitting: &Fitting,
) -> Result<Model> {
    let (name, shapes) = (model.name(), data.sample_shapes());
    fitting.freeze.check_built_in()?;
    ensure!(
        !fitting.new_head,
        "--new-head applies only to a run folder or a model file"
    );
    ensure!(
        shapes.len() == 1,
        "{name} takes one input, and the data has {}",
        shapes.len()
    );
    let graph = model.graph(fitting.batch_size, &shapes[0], target.width(), fitting.seed)?;
    Ok(Model {
        description: describe(name, &graph),
        graph,
        imported: None,
        authored: Authored::default(),
        new_head: Vec::new(),
        warnings: Vec::new(),
        info: RunInfo::new(name, data.schema(), None),
    })
}

fn fit_file(
    mut file: ModelFile,
    data: &DataSet,
    target: Target,
    fitting: &Fitting,
) -> Result<Model> {
    let (shapes, is_current) = (data.sample_shapes(), !fitting.rules.are_first);
    let authored = match is_current {
        false => Authored::default(),
        true => fitting.freeze.find_parameters(&mut file.model)?,
    };
    let mut graph = file.graph(fitting.batch_size, &shapes)?;
    let output = graph.info(scoring::first_output(&graph)?)?.shape();
    let sample_shape = output.get(1..).unwrap_or_default().to_vec();
    let (mut name, mut new_head, mut warnings) = (file.origin.clone(), Vec::new(), Vec::new());
    if fitting.new_head || !target.fits(sample_shape.iter().product()) {
        if !fitting.new_head && is_current {
            warnings.extend(check_misfit(&sample_shape, data, target)?);
        }
        file.check_scores_unused("the model gets a new head")?;
        let batches: Vec<Vec<usize>> = graph.inputs().map(|input| input.shape().into()).collect();
        new_head = file
            .model
            .replace_head(&batches, target.width(), fitting.seed)?;
        graph = file.graph(fitting.batch_size, &shapes)?;
        name = format!("{name}, with a new head ({})", new_head.join(", "));
    } else if is_current && !matches!(target, Target::Values(_)) {
        let classifier = Classifier::new(&graph, data, file.scores(), fitting.session.clone())?;
        Classifier { graph, warnings } = classifier.matched_to(target)?;
        warnings.extend(file.numbering_warning(data));
    } else {
        file.check_scores_unused("the labels are not classes")?;
    }
    let scores = file.scores().filter(|_| new_head.is_empty());
    Ok(Model {
        description: describe(&name, &graph),
        graph,
        imported: Some(file.model),
        authored,
        new_head,
        warnings,
        info: RunInfo::new(run_folder::ONNX, data.schema(), scores),
    })
}

/// An output that does not fit the labels gets a new head, unless the labels were misread.
fn check_misfit(output: &[usize], data: &DataSet, target: Target) -> Result<Option<String>> {
    let (width, labels) = (output.iter().product::<usize>(), target.width());
    let has_class_axis = output
        .iter()
        .any(|&classes| 1 < classes && classes < width && classes * labels == width);
    if has_class_axis && data.may_have_several_classes() {
        bail!(
            "the model gives {} numbers for each sample, and each sample has {labels} whole labels: \
             that looks like a class for each pixel or token, but the labels do not have the output's \
             other axes. Reshape them, or give --new-head to replace the model's last layer and \
             predict them as they are. For a loss of your own, use popdist.torch.Job",
            shape_text(output)
        );
    }
    Ok((width == 1 && matches!(target, Target::Classes(_))).then(|| {
        format!(
            "the model has one output, and the labels are taken for {labels} classes; if they are \
             quantities, give --task regression"
        )
    }))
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

    pub fn is_built_in(&self) -> bool {
        self.imported.is_none()
    }
}

fn describe(name: &str, graph: &Graph) -> String {
    let weights: usize = graph.variables().map(len_of).sum();
    format!("{name}: {weights} weights")
}
