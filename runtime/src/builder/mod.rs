//! Builds a graph op by op, checking shapes and types as it goes.

mod folding;
mod shorthand;

pub use shorthand::Reduction;

use crate::error::{Result, ensure};
use crate::graph::{Attributes, Graph, Node, Role, TensorId, TensorInfo};
use crate::groups::VariableSettings;
use crate::tensor::{DType, Tensor, checked_len};
use folding::{Outcome, infer};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

/// Builds a [`Graph`]. Each call checks its op at once, and adds no op if it fails.
///
/// An op whose inputs are all constants is computed here, and its result is a constant. Losses,
/// dropout and batch norm are not, since they depend on the session.
#[derive(Debug)]
pub struct Builder {
    graph: Graph,
    origin: u32,
    ipu: Option<usize>,
}

impl Default for Builder {
    fn default() -> Self {
        Self::from(Graph::default())
    }
}

/// Goes on building a graph. Its ids stay valid.
impl From<Graph> for Builder {
    fn from(graph: Graph) -> Self {
        static BUILDERS: AtomicU32 = AtomicU32::new(0);
        let ipu = graph.nodes.last().and_then(|node| node.ipu);
        Self {
            graph,
            origin: BUILDERS.fetch_add(1, Ordering::Relaxed),
            ipu,
        }
    }
}

impl Builder {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// The graph so far, to look up names and shapes.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The finished graph.
    pub fn finish(self) -> Graph {
        self.graph
    }

    /// Adds a tensor that the host supplies. `shape` is that of one micro-batch on one replica.
    pub fn input(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Result<TensorId> {
        self.add_tensor(name, dtype, shape, Role::Input)
    }

    /// Adds a tensor that never changes.
    pub fn constant(&mut self, name: &str, value: impl Into<Tensor>) -> Result<TensorId> {
        let value = Arc::new(value.into());
        self.add_tensor(
            name,
            value.dtype(),
            value.shape(),
            Role::Constant(Arc::clone(&value)),
        )
    }

    /// Adds a weight that every replica shares.
    pub fn variable(&mut self, name: &str, value: impl Into<Tensor>) -> Result<TensorId> {
        self.grouped_variable(name, value, VariableSettings::default())
    }

    /// Adds a weight that each group of replicas has a copy of.
    ///
    /// With several groups, `value` has a leading axis with one entry for each. Ops see one entry.
    pub fn grouped_variable(
        &mut self,
        name: &str,
        value: impl Into<Tensor>,
        settings: VariableSettings,
    ) -> Result<TensorId> {
        let (value, copies) = (Arc::new(value.into()), settings.copies());
        let (dtype, whole) = (value.dtype(), value.shape());
        ensure!(
            dtype.is_float(),
            "variable `{name}` holds {dtype}; use a float type, or a constant"
        );
        ensure!(
            copies == 1 || whole.first() == Some(&copies),
            "variable `{name}` has {copies} groups, so its shape {whole:?} must start with {copies}"
        );
        let shape = &whole[usize::from(copies > 1)..];
        self.add_tensor(
            name,
            dtype,
            shape,
            Role::Variable(Arc::clone(&value), settings),
        )
    }

    /// Marks a result of the model. A session hands back what its data flow anchors.
    pub fn output(&mut self, id: TensorId) -> Result<()> {
        self.graph.info(id)?;
        self.graph.outputs.push(id);
        Ok(())
    }

    /// Gives a tensor another name.
    pub fn rename(&mut self, id: TensorId, name: &str) -> Result<()> {
        let old = self.graph.info(id)?.name.clone();
        if old != name {
            self.claim_name(name, id)?;
            self.graph.by_name.remove(&old);
            name.clone_into(&mut self.graph.tensors[id.index].name);
        }
        Ok(())
    }

    /// Places the ops that follow on stage `ipu`, in place of the automatic split.
    pub fn virtual_graph(&mut self, ipu: usize) {
        self.ipu = Some(ipu);
    }

    /// Adds an op by its ONNX name, and returns its output.
    pub fn op(
        &mut self,
        op_type: &str,
        inputs: &[TensorId],
        attributes: Attributes,
    ) -> Result<TensorId> {
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        Ok(self.node(op_type, &inputs, attributes, 1)?[0])
    }

    /// Adds an op that leaves optional inputs out, or has several outputs.
    pub fn node(
        &mut self,
        op_type: &str,
        inputs: &[Option<TensorId>],
        attributes: Attributes,
        output_count: usize,
    ) -> Result<Vec<TensorId>> {
        for &input in inputs.iter().flatten() {
            self.graph
                .info(input)
                .map_err(|error| error.within(op_type))?;
        }

        let mut node = Node {
            op_type: crate::ops::find(op_type)?.name,
            inputs: inputs.to_vec(),
            outputs: Vec::new(),
            attributes,
            ipu: self.ipu,
        };
        let outcome = infer(&self.graph, &node, output_count)
            .map_err(|error| error.within(self.graph.describe(op_type, inputs)))?;
        match outcome {
            Outcome::Constants(values) => values
                .into_iter()
                .map(|value| self.constant(&self.fresh_name(op_type), value))
                .collect(),
            Outcome::Computed(types) => {
                for (dtype, shape) in types {
                    node.outputs.push(self.add_tensor(
                        &self.fresh_name(op_type),
                        dtype,
                        &shape,
                        Role::Computed,
                    )?);
                }
                let outputs = node.outputs.clone();
                self.graph.nodes.push(node);
                Ok(outputs)
            }
        }
    }

    /// A name that starts with `stem` and is not taken.
    pub(crate) fn fresh_name(&self, stem: &str) -> String {
        let mut names = (self.graph.tensors.len()..).map(|number| format!("{stem}:{number}"));
        names
            .find(|name| !self.graph.by_name.contains_key(name))
            .expect("names never run out")
    }

    fn claim_name(&mut self, name: &str, id: TensorId) -> Result<()> {
        ensure!(
            !self.graph.by_name.contains_key(name),
            "the graph has a tensor `{name}` already"
        );
        self.graph.by_name.insert(name.to_owned(), id);
        Ok(())
    }

    pub(crate) fn add_tensor(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        role: Role,
    ) -> Result<TensorId> {
        checked_len(shape).map_err(|error| error.within(format_args!("tensor `{name}`")))?;
        let id = TensorId {
            origin: self.origin,
            index: self.graph.tensors.len(),
        };
        self.claim_name(name, id)?;
        self.graph.tensors.push(TensorInfo {
            id,
            name: name.to_owned(),
            dtype,
            shape: shape.to_vec(),
            role,
        });
        Ok(id)
    }
}
