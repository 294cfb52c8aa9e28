//! From a [`Model`] and its inputs' shapes to a [`Graph`].

use super::branches::Branches;
use super::rebatch::Original;
use super::separate::stay_apart;
use super::{MAIN_BRANCH, Model, Op, Port};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::graph::Role;
use crate::tensor::{Words, checked_len};
use crate::{Attributes, Builder, DType, Graph, Tensor, TensorId, VariableSettings};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// The outputs of these ops after the first are by-products, which exporters often name and never
/// read.
const WITH_OPTIONAL_OUTPUTS: [&str; 4] = [
    "BatchNormalization",
    "Dropout",
    "LayerNormalization",
    "MaxPool",
];

/// A tensor may have this many times the elements of the inputs and weights together.
const MOST_GROWTH: usize = 1 << 12;
/// A tensor may always have this many elements, however small the inputs and weights are.
const ALWAYS_ALLOWED: usize = 1 << 22;
/// All constants that ops make may together be this many times as large as the limit for one
/// tensor.
const MOST_LARGE_CONSTANTS: usize = 4;

type AddOp<'a> = &'a mut dyn FnMut(&mut Importer, &Op) -> Result<()>;

impl Model {
    /// The graph for inputs of these shapes, given in order and with their batch axis.
    ///
    /// Weights become variables under their own names, and whatever depends only on constants and
    /// shapes is computed here. A model that was saved with a fixed batch size takes another, if
    /// its samples stay apart. Where its shapes cannot grow with the batch, the graph runs it
    /// several times at its own size, and only its inputs, weights and outputs keep their names.
    pub fn graph(&self, shapes: &[Vec<usize>]) -> Result<Graph> {
        let (declared, model) = (self.declared_shapes(shapes)?, self.simplified());
        let as_declared = model.import(&declared, None)?;
        if declared == shapes {
            return Ok(as_declared.builder.finish());
        }
        let original = Original::new(as_declared, shapes[0][0]);
        let imported = model.import(shapes, Some(&original)).or_else(|error| {
            match stay_apart(original.graph())? {
                true => model.import_repeatedly(shapes, &declared),
                false => Err(error),
            }
        });
        let imported = imported.map_err(|error| original.explain(error))?;
        Ok(imported.builder.finish())
    }

    /// Whether the model's shapes grow to fit inputs of another batch size.
    pub(super) fn rebatches(&self, shapes: &[Vec<usize>]) -> bool {
        let model = self.simplified();
        let as_declared = self
            .declared_shapes(shapes)
            .and_then(|own| model.import(&own, None));
        let wanted = shapes.first().and_then(|shape| shape.first());
        as_declared.is_ok_and(|importer| {
            let original = Original::new(importer, wanted.copied().unwrap_or(1));
            model.import(shapes, Some(&original)).is_ok()
        })
    }

    fn simplified(&self) -> Self {
        let mut model = self.clone();
        model.fuse();
        model.prune();
        model
    }

    /// `shapes`, with the batch size that the model fixes, if it does.
    pub(super) fn declared_shapes(&self, shapes: &[Vec<usize>]) -> Result<Vec<Vec<usize>>> {
        ensure!(
            shapes.len() == self.inputs.len(),
            "the model has {} input(s), not {}",
            self.inputs.len(),
            shapes.len()
        );
        // The batch size that the model fixes, and the one that is wanted.
        let batch = |port: &Port, shape: &[usize]| Some(((*port.shape.first()?)?, *shape.first()?));
        let change = self.inputs.first().and_then(|port| batch(port, &shapes[0]));
        let change = change.filter(|&(fixed, wanted)| fixed > 0 && wanted > 0);
        let declare = |(port, shape): (&Port, &Vec<usize>)| {
            let mut declared = shape.clone();
            if let Some((fixed, _)) = change.filter(|_| batch(port, shape) == change) {
                declared[0] = fixed;
            }
            let mut sizes = port.shape.iter().zip(&declared);
            ensure!(
                port.shape.len() == shape.len()
                    && sizes.all(|(own, given)| own.is_none_or(|own| own == *given)),
                "input `{}` has the shape {}, not {shape:?}",
                port.name,
                port.describe_shape()
            );
            Ok(declared)
        };
        self.inputs.iter().zip(shapes).map(declare).collect()
    }

    /// A graph with a limit that keeps a small file from claiming all memory.
    fn empty_graph(&self, shapes: &[Vec<usize>]) -> Graph {
        let stored = self.initializers.iter().map(|own| own.value.shape());
        let given = stored.chain(shapes.iter().map(Vec::as_slice));
        let elements: usize = given.filter_map(|shape| checked_len(shape).ok()).sum();
        Graph {
            size_limit: Some(elements.saturating_mul(MOST_GROWTH).max(ALWAYS_ALLOWED)),
            ..Graph::default()
        }
    }

    fn import(&self, shapes: &[Vec<usize>], original: Option<&Original>) -> Result<Importer> {
        let mut importer = self.import_sources(shapes)?;
        self.import_ops(&mut importer, &mut |importer, op| {
            let mut inputs = importer.inputs_of(op)?;
            if let Some(original) = original {
                original.adapt(importer, op, &mut inputs)?;
            }
            let outputs = importer.add(op, inputs)?;
            importer.define_outputs(op, &outputs)?;
            original.map_or(Ok(()), |original| original.check(importer, op))
        })?;
        self.mark_outputs(importer)
    }

    /// A graph that has the inputs and the initializers.
    pub(super) fn import_sources(&self, shapes: &[Vec<usize>]) -> Result<Importer> {
        let mut importer = Importer {
            needed: self.needed(),
            builder: Builder::from(self.empty_graph(shapes)),
            ids: HashMap::new(),
            opset: self.opset,
            folded: 0,
        };
        for (port, shape) in self.inputs.iter().zip(shapes) {
            let id = importer.builder.input(&port.name, port.dtype, shape)?;
            importer.define(&port.name, id)?;
        }
        for own in &self.initializers {
            let (name, value) = (&own.name, Arc::clone(&own.value));
            let (dtype, shape) = (own.value.dtype(), own.value.shape());
            if let Some(&settings) = self.variable_settings.get(name) {
                let id =
                    importer
                        .builder
                        .grouped_variable(name, Tensor::clone(&value), settings)?;
                importer.define(name, id)?;
                continue;
            }
            let role = if own.is_weight {
                ensure!(
                    dtype.is_float(),
                    "weight `{name}` holds {dtype}; use a float type, or a constant"
                );
                Role::Variable(value, VariableSettings::default())
            } else {
                Role::Constant(value)
            };
            let id = importer.builder.add_tensor(name, dtype, shape, role)?;
            importer.define(name, id)?;
        }
        Ok(importer)
    }

    /// Hands `add` each op that runs. An `If` becomes the ops of the branch that it takes.
    pub(super) fn import_ops(&self, importer: &mut Importer, add: AddOp) -> Result<()> {
        self.import_branch(MAIN_BRANCH, &mut Branches::of(self), importer, add)
    }

    fn import_branch(
        &self,
        branch: usize,
        branches: &mut Branches,
        importer: &mut Importer,
        add: AddOp,
    ) -> Result<()> {
        for op in branches.take(branch) {
            if let Some(&ipu) = self.stages.get(op.output()) {
                importer.builder.virtual_graph(ipu);
            }
            let within = |error: crate::Error| error.within(op.describe());
            if op.op_type != "If" {
                add(importer, op).map_err(within)?;
                continue;
            }
            let (taken, results) = importer.side_taken(op).map_err(within)?;
            self.import_branch(taken, branches, importer, add)?;
            for (result, output) in results.iter().zip(&op.outputs) {
                let copy = Op::new("Identity", &[result], &[output], Attributes::new());
                add(importer, &copy).map_err(within)?;
            }
        }
        Ok(())
    }

    pub(super) fn mark_outputs(&self, mut importer: Importer) -> Result<Importer> {
        for port in &self.outputs {
            let id = importer.find(&port.name)?;
            importer.builder.output(id)?;
        }
        Ok(importer)
    }
}

impl Port {
    fn describe_shape(&self) -> String {
        let sizes = self.shape.iter().zip(&self.symbols);
        let sizes = sizes.map(|(size, symbol)| match (size, symbol) {
            (Some(size), _) => size.to_string(),
            (None, symbol) => symbol.as_deref().unwrap_or("any").to_owned(),
        });
        format!("[{}]", sizes.collect::<Vec<_>>().join(", "))
    }
}

pub(super) struct Importer {
    pub(super) builder: Builder,
    pub(super) ids: HashMap<String, TensorId>,
    pub(super) opset: i64,
    /// The elements of all constants that ops have made.
    folded: usize,
    /// The names that the model's outputs depend on.
    needed: HashSet<String>,
}

impl Importer {
    pub(super) fn define(&mut self, name: &str, id: TensorId) -> Result<()> {
        let earlier = self.ids.insert(name.to_owned(), id);
        ensure!(earlier.is_none(), "tensor `{name}` is defined twice");
        // A constant that an upgrade added may have taken this name. If so, the constant is
        // renamed.
        if let Some(holder) = self
            .builder
            .graph()
            .tensor(name)
            .ok()
            .filter(|it| *it != id)
        {
            let other = self.builder.fresh_name("constant");
            self.builder.rename(holder, &other)?;
        }
        self.builder.rename(id, name)
    }

    pub(super) fn find(&self, name: &str) -> Result<TensorId> {
        let id = self.ids.get(name).copied();
        id.ok_or_else(|| invalid!("tensor `{name}` is read, but no earlier node makes it"))
    }

    pub(super) fn shape(&self, id: TensorId) -> &[usize] {
        &self.builder.graph().tensors[id.index].shape
    }

    pub(super) fn dtype(&self, id: TensorId) -> DType {
        self.builder.graph().tensors[id.index].dtype
    }

    /// The elements of a constant of integers.
    pub(super) fn ints(&self, id: TensorId) -> Option<Vec<i64>> {
        match self.builder.graph().tensors[id.index].value()?.to_words() {
            Words::Int(values) => Some(values),
            Words::Float(_) => None,
        }
    }

    /// Adds an op without attributes.
    pub(super) fn plain(&mut self, op_type: &str, inputs: &[TensorId]) -> Result<TensorId> {
        self.builder.op(op_type, inputs, Attributes::new())
    }

    pub(super) fn constant(&mut self, value: impl Into<Tensor>) -> Result<TensorId> {
        let name = self.builder.fresh_name("constant");
        self.builder.constant(&name, value)
    }

    pub(super) fn shape_constant(&mut self, shape: &[usize]) -> Result<TensorId> {
        self.constant(ndarray::Array1::from_iter(
            shape.iter().map(|&size| size as i64),
        ))
    }

    /// Constants stay in memory, so those from `first` on join a total that has a limit too.
    fn count_constants(&mut self, first: usize) -> Result<()> {
        let graph = self.builder.graph();
        let constants = graph.tensors[first..]
            .iter()
            .filter_map(|info| info.value());
        self.folded += constants
            .map(|value| value.shape().iter().product::<usize>())
            .sum::<usize>();
        ensure!(
            graph
                .size_limit
                .is_none_or(|limit| self.folded / MOST_LARGE_CONSTANTS <= limit),
            "the constants that the model computes are out of proportion to its inputs and weights"
        );
        Ok(())
    }

    fn side_taken<'a>(&self, choice: &'a Op) -> Result<(usize, &'a [String])> {
        let condition = self.ids.get(choice.input(0)).and_then(|&id| self.ints(id));
        match condition.as_deref() {
            Some(&[condition]) => choice.side(usize::from(condition == 0)),
            _ => Err(unsupported!(
                "its condition must be one value that follows from constants and shapes, not from \
                 the data; export the model with torch.where in its place"
            )),
        }
    }

    pub(super) fn inputs_of(&self, op: &Op) -> Result<Vec<Option<TensorId>>> {
        let find = |name: &String| (!name.is_empty()).then(|| self.find(name)).transpose();
        op.inputs.iter().map(find).collect()
    }

    /// Adds `op` on these inputs, and returns its outputs, which have no names yet.
    pub(super) fn add(&mut self, op: &Op, inputs: Vec<Option<TensorId>>) -> Result<Vec<TensorId>> {
        let mut count = op.outputs.len();
        if WITH_OPTIONAL_OUTPUTS.contains(&op.op_type.as_str()) {
            let last = op
                .outputs
                .iter()
                .rposition(|name| self.needed.contains(name));
            count = last.map_or(1, |last| last + 1);
        }
        let known = self.builder.graph().tensors.len();
        let outputs = self.add_upgraded(op, inputs, count)?;
        self.count_constants(known)?;
        Ok(outputs)
    }

    pub(super) fn define_outputs(&mut self, op: &Op, outputs: &[TensorId]) -> Result<()> {
        let named = op.outputs.iter().zip(outputs);
        named
            .filter(|(name, _)| !name.is_empty())
            .try_for_each(|(name, &id)| self.define(name, id))
    }
}
