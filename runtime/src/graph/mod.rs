//! Graphs: tensors of fixed shapes, and ONNX-style ops between them.

mod attributes;

pub use attributes::{Attribute, Attributes};

use crate::error::{Result, invalid};
use crate::groups::VariableSettings;
use crate::tensor::{DType, Tensor};
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

/// Names a tensor of one graph.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TensorId {
    /// Tells a tensor of another graph from one of ours.
    pub(crate) origin: u32,
    pub(crate) index: usize,
}

impl fmt::Debug for TensorId {
    // Without the origin, so that equal graphs in different processes print alike.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "#{}", self.index)
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Role {
    Input,
    Variable(Arc<Tensor>, VariableSettings),
    Constant(Arc<Tensor>),
    Computed,
}

/// What a graph knows about a tensor.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub(crate) id: TensorId,
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) role: Role,
}

impl TensorInfo {
    /// The tensor's id.
    pub fn id(&self) -> TensorId {
        self.id
    }

    /// Its name, which no other tensor of the graph has.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its shape, for one micro-batch on one replica.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The value of a constant, or the initial value of a variable.
    pub fn value(&self) -> Option<&Tensor> {
        match &self.role {
            Role::Variable(value, _) | Role::Constant(value) => Some(value),
            Role::Input | Role::Computed => None,
        }
    }

    /// Whether it is a variable.
    pub fn is_variable(&self) -> bool {
        matches!(self.role, Role::Variable(..))
    }
}

/// One op of a graph.
#[derive(Clone)]
pub struct Node {
    pub(crate) op_type: &'static str,
    pub(crate) inputs: Vec<Option<TensorId>>,
    pub(crate) outputs: Vec<TensorId>,
    pub(crate) attributes: Attributes,
    /// The stage that it was placed on by hand.
    pub(crate) ipu: Option<usize>,
}

impl Node {
    /// The op's name, such as `MatMul`.
    pub fn op_type(&self) -> &str {
        self.op_type
    }

    /// Its inputs; `None` is an optional one that was left out.
    pub fn inputs(&self) -> &[Option<TensorId>] {
        &self.inputs
    }

    /// Its outputs.
    pub fn outputs(&self) -> &[TensorId] {
        &self.outputs
    }

    /// Its attributes.
    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            outputs,
            inputs,
            attributes,
            ..
        } = self;
        write!(
            formatter,
            "{outputs:?} = {}{inputs:?} {attributes:?}",
            self.op_type()
        )
    }
}

/// A finished graph, from which any number of sessions can be made. Clones share their weights.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(crate) tensors: Vec<TensorInfo>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<TensorId>,
    pub(crate) by_name: HashMap<String, TensorId>,
    /// The most elements that an op may make, in a graph that comes from a file.
    pub(crate) size_limit: Option<usize>,
}

impl Graph {
    /// The name, type and shape of a tensor.
    pub fn info(&self, id: TensorId) -> Result<&TensorInfo> {
        let own = self.tensors.get(id.index).filter(|info| info.id == id);
        own.ok_or_else(|| invalid!("tensor {id:?} is unknown: it belongs to another graph"))
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<TensorId> {
        self.by_name
            .get(name)
            .copied()
            .ok_or_else(|| invalid!("the graph has no tensor `{name}`"))
    }

    /// The inputs, in the order that they were added.
    pub fn inputs(&self) -> impl Iterator<Item = &TensorInfo> {
        self.tensors
            .iter()
            .filter(|info| matches!(info.role, Role::Input))
    }

    /// The variables, in the order that they were added.
    pub fn variables(&self) -> impl Iterator<Item = &TensorInfo> {
        self.tensors.iter().filter(|info| info.is_variable())
    }

    /// The tensors marked with [`Builder::output`](crate::Builder::output).
    pub fn outputs(&self) -> &[TensorId] {
        &self.outputs
    }

    /// The ops, in the order that they were added and run.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The rows of a micro-batch: the first axis of the first input that has one, or else 1.
    pub fn batch_size(&self) -> usize {
        self.inputs()
            .find_map(|input| input.shape.first().copied())
            .unwrap_or(1)
            .max(1)
    }

    /// The element count of `shape`, if this graph may hold such a tensor.
    pub(crate) fn checked_len(&self, shape: &[usize]) -> Result<usize> {
        let len = crate::tensor::checked_len(shape)?;
        let bound: usize = shape.iter().map(|&size| size.max(1)).product();
        match self.size_limit {
            Some(limit) if bound > limit => Err(invalid!(
                "shape {shape:?} is out of proportion to the model's inputs and weights, \
                 which allow {limit} elements"
            )),
            _ => Ok(len),
        }
    }

    /// An op and its inputs, for an error message.
    pub(crate) fn describe(&self, op_type: &str, inputs: &[Option<TensorId>]) -> String {
        let described = inputs.iter().flatten().map(|id| {
            let TensorInfo {
                name, dtype, shape, ..
            } = &self.tensors[id.index];
            format!("`{name}` {dtype}{shape:?}")
        });
        format!("{op_type}({})", described.collect::<Vec<_>>().join(", "))
    }

    /// Blames the node at `index` for an error.
    pub(crate) fn blame(&self, (index, error): (usize, crate::Error)) -> crate::Error {
        match self.nodes.get(index) {
            Some(node) => error.within(self.describe(node.op_type(), &node.inputs)),
            None => error,
        }
    }
}
