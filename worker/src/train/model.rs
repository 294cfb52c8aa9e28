//! The model that `--model` names, fitted to the data.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use poprun_runtime::Graph;

use crate::data::{DataSet, Needs};
use crate::models::BuiltIn;
use crate::run_folder::RunInfo;

pub enum Source {
    BuiltIn(BuiltIn),
}

pub struct Model {
    pub inference: Graph,
    /// The same variables, with dropout and batch statistics at work.
    pub training: Graph,
    /// What a checkpoint knows the model by.
    pub identity: String,
    pub description: String,
    pub info: RunInfo,
}

impl Source {
    pub fn open(model: &Path) -> Result<Self> {
        let built_in = model.to_str().and_then(BuiltIn::named);
        built_in.map(Self::BuiltIn).with_context(|| {
            format!(
                "there is no model {}: give mlp, cnn, a run folder or a model file",
                model.display()
            )
        })
    }

    pub fn needs(&self) -> Needs {
        Needs::default()
    }

    pub fn fit(
        &self,
        data: &DataSet,
        batch_size: usize,
        seed: u64,
        new_head: bool,
    ) -> Result<Model> {
        let Self::BuiltIn(model) = self;
        ensure!(
            !new_head,
            "--new-head applies only to a run folder or a model file"
        );
        let (name, outputs) = (
            model.name(),
            data.target().context("the data has no labels")?.width(),
        );
        ensure!(
            data.inputs().len() == 1,
            "{name} takes one input, and the data has {}",
            data.inputs().len()
        );
        let shape = data.inputs()[0].shape();
        let graph = model.graph(batch_size, shape, outputs, seed)?;
        let weights: usize = graph
            .variables()
            .map(|variable| variable.shape().iter().product::<usize>())
            .sum();
        Ok(Model {
            inference: graph.clone(),
            training: graph,
            identity: name.into(),
            description: format!("{name}: {weights} weights"),
            info: RunInfo::new(name, shape, outputs, data.schema()),
        })
    }
}
