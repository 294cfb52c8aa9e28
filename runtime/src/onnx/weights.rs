//! Tells a file's weights from the constants of its architecture. Both are initializers there.

use super::{Initializer, Model, Op, Purpose};
use crate::Tensor;
use std::collections::{HashMap, HashSet};

impl Model {
    /// PyTorch stores equal weights once, and names the others through `Identity`. They are
    /// separate weights all the same, such as a new layer's zero bias and zero running mean.
    pub(super) fn untie_copies(&mut self) {
        let originals = self
            .initializers
            .iter()
            .filter(|own| own.purpose == Purpose::Unknown);
        let originals: HashMap<_, _> = originals.map(|own| (&own.name, own)).collect();
        let mut copies = Vec::new();
        self.ops.retain(|op| {
            let original = match (&op.op_type[..], &op.inputs[..], &op.outputs[..]) {
                ("Identity", [input], [_]) => originals.get(input),
                _ => None,
            };
            copies.extend(original.map(|&original| Initializer {
                name: op.output().to_owned(),
                ..original.clone()
            }));
            original.is_none()
        });
        self.initializers.extend(copies);
    }

    /// Takes the single numbers that no layer owns, masks and settings off the weights.
    pub(super) fn keep_architecture_constant(&mut self) {
        let (of_layers, settings) = (self.of_layers(), self.settings());
        let is_constant = |own: &Initializer| {
            let (name, shape) = (own.name.as_str(), own.value.shape());
            let is_single = shape.iter().product::<usize>() <= 1;
            own.purpose == Purpose::Unknown
                && (settings.contains(name)
                    || (is_single && (shape.is_empty() || !of_layers.contains(name)))
                    || is_mask(&own.value))
        };
        let constants: Vec<bool> = self.initializers.iter().map(is_constant).collect();
        for (own, is_constant) in self.initializers.iter_mut().zip(constants) {
            own.is_weight &= !is_constant;
        }
    }

    /// The tensors that layers read: their data, weights and biases.
    pub(super) fn of_layers(&self) -> HashSet<&str> {
        let products = self.ops.iter().filter(|op| op.op_type == "MatMul");
        let products: HashSet<_> = products.map(Op::output).collect();
        let layers = self.ops.iter().filter(|op| match &op.op_type[..] {
            "Add" => op.inputs.iter().any(|name| products.contains(&**name)),
            _ => op.is_layer(),
        });
        layers
            .flat_map(|op| &op.inputs)
            .map(String::as_str)
            .collect()
    }

    /// The tensors that set an op's bounds, ratios and the like.
    pub(super) fn settings(&self) -> HashSet<&str> {
        let settings = self.ops.iter().flat_map(|op| {
            let first = match &op.op_type[..] {
                "Clip" | "Dropout" | "Pad" | "Pow" | "Resize" | "RoiAlign" => 1,
                "Range" => 0,
                _ => op.inputs.len(),
            };
            op.inputs.iter().skip(first)
        });
        let tables = self.ops.iter().filter(|op| op.op_type == "RotaryEmbedding");
        let tables = tables.flat_map(|op| [op.input(1), op.input(2)]);
        let settings = settings.map(String::as_str).chain(tables);
        settings.chain(self.empty_states()).collect()
    }

    /// The zeros that recurrent layers start from. An exporter stores them as it does weights.
    fn empty_states(&self) -> impl Iterator<Item = &str> {
        let layers = self.ops.iter().filter(|op| op.is_recurrent());
        let states = layers.flat_map(|op| [op.input(5), op.input(6)]);
        states.filter(|name| {
            self.stored(name)
                .is_some_and(|value| value.to_f32().iter().all(|&it| it == 0.0))
        })
    }
}

/// Whether it holds the infinite, or nearly infinite, values that hide positions from attention.
pub(super) fn is_mask(value: &Tensor) -> bool {
    match value {
        Tensor::F32(array) => array.iter().any(|&element| element <= -1e30),
        Tensor::F16(array) => array.iter().any(|&element| element <= half::f16::MIN),
        _ => false,
    }
}
