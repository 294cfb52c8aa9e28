//! Reads and writes ONNX models.
//!
//! A [`Model`] may have symbolic sizes. It gives a [`Graph`] once they are chosen.
//!
//! ```
//! use poprun_runtime::{Attributes, DType, ndarray::array, onnx::Model};
//!
//! let mut model = Model::new();
//! model.add_input("x", DType::F32, &[None, Some(2)]);
//! model.add_weight("w", array![[1.0f32], [2.0]]);
//! model.add_node("MatMul", &["x", "w"], &["y"], Attributes::new());
//! model.add_output("y");
//!
//! let graph = Model::from_bytes(&model.to_bytes()?)?.graph(&[vec![32, 2]])?;
//! assert_eq!(graph.info(graph.outputs()[0])?.shape(), [32, 1]);
//! # Ok::<(), poprun_runtime::Error>(())
//! ```

mod attention;
mod branches;
mod expansions;
mod export;
mod external;
mod fusion;
mod head;
mod import;
mod inline;
mod parameters;
mod placement;
mod proto;
mod read;
mod rebatch;
mod repeat;
mod separate;
mod tensors;
mod upgrade;
mod weights;
mod write;

use crate::error::{Error, Result, ensure, invalid};
use crate::{Attribute, Attributes, DType, NamedTensors, Tensor, VariableSettings};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub use parameters::Findings;

#[cfg(doc)]
use crate::Graph;

/// The opset of the models that are made here: the first to have `Gelu`.
const OWN_OPSET: i64 = 20;
/// The file format's version that came with that opset.
const OWN_IR_VERSION: i64 = 9;

/// The runtime's ops that ONNX lacks.
const OWN_LOSSES: [&str; 5] = [
    "CrossEntropyLoss",
    "IdentityLoss",
    "L1Loss",
    "MseLoss",
    "NllLoss",
];

/// The number of the main graph, among the branches.
const MAIN_BRANCH: usize = 0;
/// The attributes of an `If`. In a [`Model`] they hold the numbers of its branches.
const BRANCHES: [&str; 2] = ["then_branch", "else_branch"];

/// An input or output, as the model declares it.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    name: String,
    dtype: DType,
    shape: Vec<Option<usize>>,
    /// The name of each symbolic size, where it has one.
    symbols: Vec<Option<String>>,
    /// Whether the type and the shape are known. An output may leave them out.
    declared: bool,
}

impl Port {
    /// A port whose first axis, if it is symbolic, is the batch.
    fn new(name: &str, dtype: DType, shape: &[Option<usize>]) -> Self {
        let symbol = |axis| (axis == 0 && shape[0].is_none()).then(|| "batch".to_owned());
        Self {
            name: name.to_owned(),
            dtype,
            shape: shape.to_vec(),
            symbols: (0..shape.len()).map(symbol).collect(),
            declared: true,
        }
    }

    fn undeclared(name: &str) -> Self {
        Self {
            declared: false,
            ..Self::new(name, DType::F32, &[])
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements. It is `F32` for an output that declares no type or no shape.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis; `None` is symbolic. It is empty for an output that declares none.
    pub fn shape(&self) -> &[Option<usize>] {
        &self.shape
    }
}

/// A tensor whose value the model holds.
#[derive(Clone, Debug)]
struct Initializer {
    name: String,
    value: Arc<Tensor>,
    /// Whether it becomes a variable, rather than a constant.
    is_weight: bool,
    purpose: Purpose,
}

/// What the model's author means training to do with a stored tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    /// A program added it, or it is a plain constant.
    Unstated,
    /// It holds floats, and comes from a file that does not say.
    Unknown,
    /// A parameter, or a running statistic.
    Learned,
    /// A buffer, or a frozen parameter.
    Fixed,
}

impl Purpose {
    /// What a file says of a weight in its `doc_string`, so that nothing is guessed a second time.
    const MARKS: [(Self, &str); 2] = [
        (Self::Learned, "poprun-rs: learned"),
        (Self::Fixed, "poprun-rs: fixed"),
    ];
}

/// A node, with the meaning that it has in the model's opset. An empty name is a tensor left out.
#[derive(Clone, Debug)]
struct Op {
    op_type: String,
    inputs: Vec<String>,
    outputs: Vec<String>,
    attributes: Attributes,
    /// The branch of an `If` that it is in.
    branch: usize,
}

impl Op {
    fn new(op_type: &str, inputs: &[&str], outputs: &[&str], attributes: Attributes) -> Self {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        Self {
            op_type: op_type.to_owned(),
            inputs: owned(inputs),
            outputs: owned(outputs),
            attributes,
            branch: MAIN_BRANCH,
        }
    }

    fn input(&self, index: usize) -> &str {
        self.inputs.get(index).map_or("", String::as_str)
    }

    fn number(&self, attribute: &str) -> Option<f32> {
        match self.attributes.get(attribute)? {
            Attribute::Float(value) => Some(*value),
            Attribute::Int(value) => Some(*value as f32),
            _ => None,
        }
    }

    /// Whether its inputs after the first are a layer's weight, bias and statistics.
    fn is_layer(&self) -> bool {
        matches!(
            &*self.op_type,
            "BatchNormalization"
                | "Conv"
                | "ConvTranspose"
                | "GRU"
                | "Gemm"
                | "GroupNormalization"
                | "LSTM"
                | "RMSNormalization"
                | "InstanceNormalization"
                | "LayerNormalization"
                | "MatMul"
                | "PRelu"
        )
    }

    /// For an op that the importer writes out. The builder checks the others.
    fn check_attributes(&self, known: &[&str]) -> Result<()> {
        for name in self.attributes.0.keys() {
            ensure!(known.contains(&&**name), "it has no attribute `{name}`");
        }
        Ok(())
    }

    fn is_set(&self, flag: &str) -> bool {
        self.number(flag).is_some_and(|value| value != 0.0)
    }

    fn is_recurrent(&self) -> bool {
        matches!(&*self.op_type, "GRU" | "LSTM")
    }

    /// The first output that is not left out.
    fn output(&self) -> &str {
        let mut names = self.outputs.iter();
        names
            .find(|name| !name.is_empty())
            .map_or("", String::as_str)
    }

    /// For an error message. Nodes need not have names, but their outputs do.
    fn describe(&self) -> String {
        format!("the {} that makes `{}`", self.op_type, self.output())
    }
}

/// An ONNX model. Clones share their weights.
#[derive(Clone, Debug)]
pub struct Model {
    opset: i64,
    ir_version: i64,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    initializers: Vec<Initializer>,
    ops: Vec<Op>,
    variable_settings: HashMap<String, VariableSettings>,
    /// The stage of each op that was placed by hand, by the op's output.
    stages: HashMap<String, usize>,
    annotation: Option<String>,
    /// The exporter's records, which a model from a file keeps until its parameters have been
    /// found.
    provenance: Option<Arc<parameters::Provenance>>,
}

impl Default for Model {
    fn default() -> Self {
        Self {
            opset: OWN_OPSET,
            ir_version: OWN_IR_VERSION,
            inputs: Vec::new(),
            outputs: Vec::new(),
            initializers: Vec::new(),
            ops: Vec::new(),
            variable_settings: HashMap::new(),
            stages: HashMap::new(),
            annotation: None,
            provenance: None,
        }
    }
}

impl Model {
    /// An empty model of opset 20, to assemble. Mistakes show when its graph is built.
    pub fn new() -> Self {
        Self::default()
    }

    /// The tensors that the host supplies.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The results.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// Adds an input. A size of `None` is symbolic.
    pub fn add_input(&mut self, name: &str, dtype: DType, shape: &[Option<usize>]) {
        self.inputs.push(Port::new(name, dtype, shape));
    }

    /// Adds a float tensor that training changes.
    pub fn add_weight(&mut self, name: &str, value: impl Into<Tensor>) {
        self.add_initializer(name, Arc::new(value.into()), true);
    }

    /// Adds a tensor that never changes.
    pub fn add_constant(&mut self, name: &str, value: impl Into<Tensor>) {
        self.add_initializer(name, Arc::new(value.into()), false);
    }

    fn add_initializer(&mut self, name: &str, value: Arc<Tensor>, is_weight: bool) {
        self.initializers.push(Initializer {
            name: name.to_owned(),
            value,
            is_weight,
            purpose: Purpose::Unstated,
        });
    }

    /// Adds an op after those that it reads from. An empty name leaves an optional input out.
    ///
    /// It is written to a file as it is given, so it must be an op of the model's opset. In place
    /// of a `Constant`, use [`add_constant`](Self::add_constant).
    pub fn add_node(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        outputs: &[&str],
        attributes: Attributes,
    ) {
        self.ops.push(Op::new(op_type, inputs, outputs, attributes));
    }

    /// Marks a tensor as a result.
    pub fn add_output(&mut self, name: &str) {
        self.outputs.push(Port::undeclared(name));
    }

    /// Replaces the named weights, as a session hands them back. An error changes nothing.
    pub fn set_weights(&mut self, weights: &NamedTensors) -> Result<()> {
        let mut initializers = self.initializers.clone();
        for (name, value) in weights {
            let found = initializers
                .iter_mut()
                .find(|own| own.is_weight && own.name == *name);
            let own = found.ok_or_else(|| invalid!("the model has no weight `{name}`"))?;
            let (dtype, shape) = (own.value.dtype(), own.value.shape());
            ensure!(
                value.dtype().is_float() && value.shape() == shape,
                "weight `{name}` must be {dtype}{shape:?}, not {}{:?}",
                value.dtype(),
                value.shape()
            );
            own.value = Arc::new(tensors::floats_as(value.to_f32(), dtype));
        }
        self.initializers = initializers;
        Ok(())
    }

    /// The names that the outputs depend on, with their own.
    fn needed(&self) -> HashSet<String> {
        let mut needed: HashSet<_> = self.outputs.iter().map(|port| port.name.clone()).collect();
        for op in self.ops.iter().rev() {
            if op.outputs.iter().any(|output| needed.contains(output)) {
                needed.extend(op.inputs.iter().filter(|name| !name.is_empty()).cloned());
            }
        }
        needed
    }

    /// Drops the ops and initializers that no output depends on.
    fn prune(&mut self) {
        let needed = self.needed();
        self.ops
            .retain(|op| op.outputs.iter().any(|output| needed.contains(output)));
        self.initializers.retain(|own| needed.contains(&own.name));
    }

    /// Adds an op, and returns the name of its output, which is like `stem`.
    fn append(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        stem: &str,
        attributes: Attributes,
    ) -> String {
        let output = self.fresh_name(stem);
        self.add_node(op_type, inputs, &[&output], attributes);
        output
    }

    /// Adds a constant, and returns its name, which is like `stem`.
    fn append_constant(&mut self, stem: &str, value: Tensor) -> String {
        let name = self.fresh_name(stem);
        self.add_constant(&name, value);
        name
    }

    /// `stem`, or a name like it if that is taken.
    fn fresh_name(&self, stem: &str) -> String {
        name_like(stem, |name| {
            self.inputs.iter().any(|port| port.name == *name)
                || self.initializers.iter().any(|own| own.name == *name)
                || self.ops.iter().any(|op| op.outputs.contains(name))
        })
    }
}

/// An empty buffer that can take `len` bytes of a file.
fn room_for(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let reserved = bytes.try_reserve_exact(len);
    reserved.map_err(|_| Error::OutOfMemory(format!("cannot allocate {len} bytes to read it")))?;
    Ok(bytes)
}

/// The first of `stem`, `stem_2`, `stem_3` and so on that is not taken.
fn name_like(stem: &str, is_taken: impl Fn(&String) -> bool) -> String {
    let numbered = (2..).map(|number| format!("{stem}_{number}"));
    std::iter::once(stem.to_owned())
        .chain(numbered)
        .find(|name| !is_taken(name))
        .expect("names never run out")
}

#[cfg(test)]
mod tests {
    /// The page's table chooses the ONNX node tests that run, so an op left out would go untested.
    #[test]
    fn the_manual_lists_every_op_of_onnx() {
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/models.md");
        let page = std::fs::read_to_string(page).unwrap();
        let is_listed = |name: &&str| page.contains(&format!(" `{name}` "));
        let own: Vec<_> = crate::ops::names()
            .filter(|name| !is_listed(name))
            .collect();
        assert_eq!(own, super::OWN_LOSSES);
    }
}
