//! Points single inputs of ops at other tensors than the initializers that they read, without
//! changing any result.

use crate::onnx::{Initializer, Model, Op, Purpose, name_like, tensors};
use crate::{Attributes, Tensor};
use ndarray::{Array1, ArrayD, Axis, Slice};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// One input of one op, which reads an initializer. The fields are indices.
#[derive(Clone, Copy)]
pub(super) struct Read {
    pub(super) op: usize,
    pub(super) slot: usize,
    pub(super) initializer: usize,
}

/// The tensor that a read is to use. Bindings with one name and equal values share a tensor.
pub(super) struct Binding {
    pub(super) read: Read,
    pub(super) tensor: Initializer,
    /// The op that turns the new tensor back into the value that was read before, if the two
    /// differ.
    adapter: Option<&'static str>,
}

impl Binding {
    pub(super) fn new(read: Read, tensor: Initializer) -> Self {
        Self {
            read,
            tensor,
            adapter: None,
        }
    }

    /// Stores a matrix the other way round, as the linear layer that it came from does.
    pub(super) fn transposed(self) -> Self {
        let values = self.tensor.value.to_f32();
        match values.ndim() {
            2 => self.adapted("Transpose", values.reversed_axes()),
            _ => self,
        }
    }

    /// Stores a vector without the axes of length 1 that an exporter gave it.
    pub(super) fn flattened(self) -> Self {
        let values = self.tensor.value.to_f32();
        match values.ndim() {
            0 | 1 => self,
            _ => self.adapted("Reshape", Array1::from_iter(values).into_dyn()),
        }
    }

    /// Stores one entry of each of the first `axes` axes along which the values only repeat.
    pub(super) fn without_repeats(self, axes: usize) -> Self {
        let mut values = self.tensor.value.to_f32();
        for axis in (0..axes.min(values.ndim())).map(Axis) {
            let mut entries = values.axis_iter(axis);
            if entries
                .next()
                .is_some_and(|first| entries.all(|entry| entry == first))
            {
                values.slice_axis_inplace(axis, Slice::from(..1));
            }
        }
        if values.shape() == self.tensor.value.shape() {
            return self;
        }
        self.adapted("Expand", values)
    }

    fn adapted(mut self, op_type: &'static str, values: ArrayD<f32>) -> Self {
        let values = values.as_standard_layout().into_owned();
        self.tensor.value = Arc::new(tensors::floats_as(values, self.tensor.value.dtype()));
        self.adapter = Some(op_type);
        self
    }
}

/// The names that a model's tensors have.
struct Names(HashSet<String>);

impl Names {
    /// Takes `stem`, or a name like it.
    fn take(&mut self, stem: &str) -> String {
        let name = name_like(stem, |name| self.0.contains(name));
        self.0.insert(name.clone());
        name
    }
}

impl Model {
    /// Every read of the chosen initializers, in the order of the ops.
    pub(super) fn reads(&self, is_chosen: impl Fn(&Initializer) -> bool) -> Vec<Read> {
        let chosen = self.initializers.iter().zip(0..);
        let chosen = chosen.filter(|(own, _)| is_chosen(own));
        let chosen: HashMap<_, _> = chosen.map(|(own, index)| (&own.name, index)).collect();
        let mut reads = Vec::new();
        for (op, Op { inputs, .. }) in self.ops.iter().enumerate() {
            for (slot, name) in inputs.iter().enumerate() {
                let read = |&initializer| Read {
                    op,
                    slot,
                    initializer,
                };
                reads.extend(chosen.get(name).map(read));
            }
        }
        reads
    }

    /// Whether it is a batch norm's read of its running mean or variance.
    pub(super) fn is_statistic(&self, read: Read) -> bool {
        self.ops[read.op].op_type == "BatchNormalization" && read.slot >= 3
    }

    /// Applies the bindings, and drops the initializers that nothing reads any more. Returns the
    /// name that each binding's tensor got, which differs from its own if that was taken.
    pub(super) fn bind(&mut self, bindings: Vec<Binding>) -> Vec<String> {
        let shape = |binding: &Binding| self.initializers[binding.read.initializer].value.shape();
        let shapes: Vec<Vec<usize>> = bindings.iter().map(|it| shape(it).into()).collect();
        for Binding { read, .. } in &bindings {
            self.ops[read.op].inputs[read.slot].clear();
        }
        let mut names = self.drop_unread_initializers();
        let stored = self.store(&bindings, &mut names);

        let mut adapters: Vec<Vec<Op>> = vec![Vec::new(); self.ops.len()];
        for ((binding, name), shape) in bindings.iter().zip(&stored).zip(shapes) {
            let mut input = name.clone();
            if let Some(op_type) = binding.adapter {
                input = names.take(&format!("{name}:{op_type}"));
                let mut adapter = Op::new(op_type, &[name], &[&input], Attributes::new());
                if op_type != "Transpose" {
                    let sizes = Array1::from_iter(shape.iter().map(|&size| size as i64));
                    adapter.inputs.push(names.take(&format!("{name}:shape")));
                    self.add_constant(adapter.input(1), Tensor::from(sizes));
                }
                adapters[binding.read.op].push(adapter);
            }
            self.ops[binding.read.op].inputs[binding.read.slot] = input;
        }
        // Each goes right before its reader, so that a split into stages keeps them together.
        let ops = std::mem::take(&mut self.ops).into_iter().zip(adapters);
        self.ops = ops
            .flat_map(|(op, before)| before.into_iter().chain([op]))
            .collect();
        stored
    }

    /// Returns the names that are still in use.
    fn drop_unread_initializers(&mut self) -> Names {
        let ports = self
            .inputs
            .iter()
            .chain(&self.outputs)
            .map(|port| &port.name);
        let of_ops = self
            .ops
            .iter()
            .flat_map(|op| op.inputs.iter().chain(&op.outputs));
        let names: HashSet<String> = ports.chain(of_ops).cloned().collect();
        self.initializers.retain(|own| names.contains(&own.name));
        Names(names)
    }

    /// Adds each distinct tensor once, and returns its name for each binding.
    fn store(&mut self, bindings: &[Binding], names: &mut Names) -> Vec<String> {
        let mut stored = vec![String::new(); bindings.len()];
        let mut by_name: HashMap<&str, Vec<usize>> = HashMap::new();
        // Weights choose their names before constants do.
        let mut order = Vec::from_iter(0..bindings.len());
        order.sort_by_key(|&index| bindings[index].tensor.purpose == Purpose::Unstated);
        for index in order {
            let tensor = &bindings[index].tensor;
            let namesakes = by_name.entry(&tensor.name).or_default();
            let is_same = |own: &&Initializer| {
                (own.purpose, own.is_weight) == (tensor.purpose, tensor.is_weight)
                    && (Arc::ptr_eq(&own.value, &tensor.value) || own.value == tensor.value)
            };
            let mut earlier = namesakes.iter().map(|&at| &self.initializers[at]);
            stored[index] = match earlier.find(is_same) {
                Some(own) => own.name.clone(),
                None => {
                    let name = names.take(&tensor.name);
                    namesakes.push(self.initializers.len());
                    self.initializers.push(tensor.clone().named(&name));
                    name
                }
            };
        }
        stored
    }
}
