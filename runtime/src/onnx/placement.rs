//! What a program can tell a model beyond its ops: its opset, its results, and where things lie.

use super::read::OPSETS;
use super::{Model, Port};
use crate::error::{Result, ensure};
use crate::{Tensor, VariableSettings};

/// The key of the one entry of a file's metadata that is read and written.
pub(super) const ANNOTATION_KEY: &str = "poprun-rs.annotation";

/// These serve the Python package `popart`, and may change in any release.
#[doc(hidden)]
impl Model {
    /// Says which opset the ops that are added belong to.
    pub fn set_opset(&mut self, opset: i64) -> Result<()> {
        ensure!(
            OPSETS.contains(&opset),
            "the opset must be from {} to {}, not {opset}",
            OPSETS.start(),
            OPSETS.end()
        );
        self.opset = opset;
        Ok(())
    }

    /// The same model with these tensors as its results.
    #[must_use]
    pub fn with_outputs(&self, names: &[String]) -> Self {
        Self {
            outputs: names.iter().map(|name| Port::undeclared(name)).collect(),
            ..self.clone()
        }
    }

    /// Says how replicas share a weight. With several groups, its value has a leading axis for them.
    pub fn set_variable_settings(&mut self, name: &str, settings: VariableSettings) {
        self.variable_settings.insert(name.to_owned(), settings);
    }

    /// Places the op that makes `output`, and the unplaced ops after it, on a stage.
    pub fn set_stage(&mut self, output: &str, ipu: usize) {
        self.stages.insert(output.to_owned(), ipu);
    }

    /// The value of a weight or a constant.
    pub fn stored(&self, name: &str) -> Option<&Tensor> {
        let found = self.initializers.iter().find(|own| own.name == name);
        found.map(|own| &*own.value)
    }

    /// A text that a file keeps for the program that wrote it.
    pub fn annotation(&mut self) -> &mut Option<String> {
        &mut self.annotation
    }
}
