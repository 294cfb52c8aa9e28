//! An ONNX model that Python assembles or loads.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use poprun_runtime::{Attribute, Attributes, CommGroup, NamedTensors, VariableSettings, onnx};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::arrays::{Array, Description, exported, type_name, type_named};
use super::exception;

#[pyclass(module = "popdist._core")]
pub struct Model(pub(super) onnx::Model);

#[derive(FromPyObject)]
enum Value {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Tensor(Array),
}

/// An input's name, type and sizes. An open size is `None`.
type Input = (String, &'static str, Vec<Option<usize>>);

pub(super) fn named_tensors(arrays: BTreeMap<String, Array>) -> PyResult<NamedTensors> {
    arrays
        .into_iter()
        .map(|(name, array)| Ok((name, array.to_tensor()?)))
        .collect()
}

#[pymethods]
impl Model {
    #[new]
    fn new() -> Self {
        Self(onnx::Model::new())
    }

    #[staticmethod]
    fn from_bytes(bytes: &[u8]) -> PyResult<Self> {
        onnx::Model::from_bytes(bytes).map(Self).map_err(exception)
    }

    #[staticmethod]
    fn load(path: PathBuf) -> PyResult<Self> {
        onnx::Model::load(path).map(Self).map_err(exception)
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.0.to_bytes().map_err(exception)?))
    }

    /// Writes the model with these weights, whole or not at all.
    fn save(&self, path: PathBuf, weights: BTreeMap<String, Array>) -> PyResult<()> {
        let mut model = self.0.clone();
        model
            .set_weights(&named_tensors(weights)?)
            .map_err(exception)?;
        let bytes = model.to_bytes().map_err(exception)?;
        poprun_run::files::whole::write(&path, |file| file.write_all(&bytes))
            .map_err(|error| exception(format!("cannot write {}: {error}", path.display())))
    }

    fn with_outputs(&self, names: Vec<String>) -> Self {
        Self(self.0.with_outputs(&names))
    }

    fn set_opset(&mut self, opset: i64) -> PyResult<()> {
        self.0.set_opset(opset).map_err(exception)
    }

    #[getter]
    fn annotation(&mut self) -> Option<String> {
        self.0.annotation().clone()
    }

    #[setter]
    fn set_annotation(&mut self, text: Option<String>) {
        *self.0.annotation() = text;
    }

    fn add_input(&mut self, name: &str, dtype: &str, shape: Vec<Option<usize>>) -> PyResult<()> {
        self.0.add_input(name, type_named(dtype)?, &shape);
        Ok(())
    }

    fn add_constant(&mut self, name: &str, value: Array) -> PyResult<()> {
        self.0.add_constant(name, value.to_tensor()?);
        Ok(())
    }

    /// It stays a weight when the model is read again, whatever its shape and use.
    fn add_weight(&mut self, name: &str, value: Array) -> PyResult<()> {
        self.0.add_weight(name, value.to_tensor()?);
        self.0.unfreeze(name).map_err(exception)
    }

    fn add_node(
        &mut self,
        op_type: &str,
        inputs: Vec<String>,
        outputs: Vec<String>,
        given: BTreeMap<String, Value>,
    ) -> PyResult<()> {
        let mut attributes = Attributes::new();
        for (name, value) in given {
            let value = match value {
                Value::Int(value) => Attribute::Int(value),
                Value::Float(value) => Attribute::Float(value),
                Value::Text(text) => Attribute::Text(text),
                Value::Ints(values) => Attribute::Ints(values),
                Value::Tensor(array) => Attribute::Tensor(array.to_tensor()?),
            };
            attributes = attributes.with(&name, value);
        }
        let [inputs, outputs] =
            [&inputs, &outputs].map(|names| Vec::from_iter(names.iter().map(String::as_str)));
        self.0.add_node(op_type, &inputs, &outputs, attributes);
        Ok(())
    }

    fn set_group(&mut self, name: &str, kind: &str, size: usize, replicas: usize) -> PyResult<()> {
        let group = match kind {
            "Consecutive" => CommGroup::Consecutive(size),
            "Orthogonal" => CommGroup::Orthogonal(size),
            "Ungrouped" => CommGroup::Ungrouped,
            _ => CommGroup::All,
        };
        let settings = VariableSettings::new(group, replicas);
        let settings =
            settings.map_err(|error| exception(format!("variable `{name}`: {error}")))?;
        self.0.set_variable_settings(name, settings);
        Ok(())
    }

    fn set_stage(&mut self, output: &str, ipu: usize) {
        self.0.set_stage(output, ipu);
    }

    #[getter]
    fn inputs(&self) -> Vec<Input> {
        let input = |port: &onnx::Port| {
            (
                port.name().into(),
                type_name(port.dtype()),
                port.shape().into(),
            )
        };
        self.0.inputs().iter().map(input).collect()
    }

    #[getter]
    fn weight_names(&self) -> Vec<String> {
        self.0.weight_names().map(String::from).collect()
    }

    #[getter]
    fn fixed(&self) -> Vec<String> {
        self.0.fixed().map(String::from).collect()
    }

    /// Returns the names that are assumed to be weights, constants and ties.
    fn find_parameters(&mut self) -> [Vec<String>; 3] {
        let findings = self.0.find_parameters();
        [
            findings.assumed_weights,
            findings.assumed_constants,
            findings.assumed_ties,
        ]
    }

    /// The type and shape of a tensor, for inputs of these shapes.
    fn describe(&self, name: String, shapes: Vec<Vec<usize>>) -> PyResult<Description> {
        let graph = self
            .0
            .with_outputs(&[name])
            .graph(&shapes)
            .map_err(exception)?;
        let info = graph.info(graph.outputs()[0]).map_err(exception)?;
        Ok((type_name(info.dtype()), info.shape().into()))
    }

    /// The value that the model stores for a weight.
    fn weight<'py>(
        &self,
        py: Python<'py>,
        name: &str,
    ) -> PyResult<(Description, Bound<'py, PyBytes>)> {
        let value = self.0.stored(name);
        Ok(exported(
            py,
            value.ok_or_else(|| exception(format!("the model does not store `{name}`")))?,
        ))
    }
}
