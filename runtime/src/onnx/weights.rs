//! Tells a file's weights from the constants of its architecture. Both are initializers there.

use super::{Initializer, Model, Op};
use crate::Tensor;
use std::collections::{HashMap, HashSet};

impl Model {
    /// PyTorch stores equal weights once, and names the others through `Identity`. They are
    /// separate weights all the same, such as a new layer's zero bias and zero running mean.
    pub(super) fn untie_copies(&mut self) {
        let originals = self.initializers.iter().filter(|own| own.is_weight);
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
        let products = self.ops.iter().filter(|op| op.op_type == "MatMul");
        let products: HashSet<_> = products.map(Op::output).collect();
        let (mut of_layers, mut settings) = (HashSet::new(), HashSet::new());
        for op in &self.ops {
            let names = op.inputs.iter().map(String::as_str);
            match &op.op_type[..] {
                "BatchNormalization"
                | "Conv"
                | "Gemm"
                | "InstanceNormalization"
                | "LayerNormalization"
                | "MatMul"
                | "PRelu" => of_layers.extend(names),
                "Add" if names.clone().any(|name| products.contains(name)) => {
                    of_layers.extend(names);
                }
                "Clip" | "Dropout" | "Pad" | "Pow" | "RoiAlign" => settings.extend(names.skip(1)),
                "Range" => settings.extend(names),
                _ => {}
            }
        }
        for own in &mut self.initializers {
            let (name, shape) = (own.name.as_str(), own.value.shape());
            let is_single = shape.iter().product::<usize>() <= 1;
            own.is_weight = own.is_weight
                && !settings.contains(name)
                && (!is_single || (!shape.is_empty() && of_layers.contains(name)))
                && !is_mask(&own.value);
        }
    }
}

/// Whether it holds the infinite, or nearly infinite, values that hide positions from attention.
fn is_mask(value: &Tensor) -> bool {
    match value {
        Tensor::F32(array) => array.iter().any(|&element| element <= -1e30),
        Tensor::F16(array) => array.iter().any(|&element| element <= half::f16::MIN),
        _ => false,
    }
}
