//! What `--model` names: a built-in model, a run folder, or an ONNX or Keras file.

mod built_in;
mod file;
mod keras;

pub use built_in::BuiltIn;
pub use file::ModelFile;
pub(crate) use file::{LoadData, ModelOptions, RunInfo};
