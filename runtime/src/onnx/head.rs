//! A new last layer, for fine-tuning on other classes.

use super::{Model, Port, tensors};
use crate::error::{Result, ensure, invalid};
use crate::random::{Stream, digest_bytes};
use crate::tensor::checked_len;
use crate::{Attributes, Graph, TensorInfo};
use ndarray::{ArrayD, arr0};

/// What may lie between a classifier's last layer and its output, and goes with that layer.
const AFTER_THE_HEAD: [&str; 10] = [
    "Cast",
    "Flatten",
    "GlobalAveragePool",
    "Identity",
    "LogSoftmax",
    "Relu",
    "Reshape",
    "Sigmoid",
    "Softmax",
    "Squeeze",
];

impl Model {
    /// Makes the only output the `[batch, outputs]` logits of a new linear layer, and returns the
    /// names of its weights. `shapes` are as for [`graph`](Self::graph).
    ///
    /// The layer replaces the last one before the first output, along with a final softmax. If
    /// there is none, it is appended: to the first token of a sequence, or to the mean of an image.
    /// Its weights are drawn from `seed` as PyTorch would: uniform within ±1/√inputs.
    pub fn replace_head(
        &mut self,
        shapes: &[Vec<usize>],
        outputs: usize,
        seed: u64,
    ) -> Result<Vec<String>> {
        let graph = self.graph(&self.declared_shapes(shapes)?)?;
        let first = self.outputs.first();
        let first = first
            .ok_or_else(|| invalid!("the model has no output"))?
            .name
            .clone();
        let features = self.input_of_head(&graph, &first).unwrap_or(&first);
        let features = graph.info(graph.tensor(features)?)?;
        let dtype = features.dtype;
        ensure!(
            dtype.is_float() && features.shape.len() >= 2 && outputs > 0,
            "a head of {outputs} outputs cannot follow `{}`, which is {dtype}{:?}",
            features.name,
            features.shape
        );

        let mut model = self.clone();
        model.outputs = vec![Port::undeclared(&features.name)];
        model.prune();
        let (rows, inputs) = model.pool(features);
        let mut names = Vec::new();
        for (stem, shape) in [
            ("head.weight", &[outputs, inputs][..]),
            ("head.bias", &[outputs]),
        ] {
            let (name, stream) = (
                model.fresh_name(stem),
                Stream::new(&[seed, digest_bytes(stem.as_bytes())]),
            );
            let values = (0..checked_len(shape)? as u32).map(|index| {
                (stream.bits(index) as i32 as f32) / 2f32.powi(31) / (inputs as f32).sqrt()
            });
            let values = ArrayD::from_shape_vec(shape, values.collect()).expect("counted above");
            model.add_weight(&name, tensors::floats_as(values, dtype));
            names.push(name);
        }
        let transposed = Attributes::new().with("transB", true);
        let logits = model.append("Gemm", &[&rows, &names[0], &names[1]], "logits", transposed);
        let batch = self.inputs.first().and_then(|port| *port.shape.first()?);
        let mut port = Port::new(&logits, dtype, &[batch, Some(outputs)]);
        port.symbols[0] = self
            .inputs
            .first()
            .and_then(|port| port.symbols.first()?.clone());
        model.outputs = vec![port];
        *self = model;
        Ok(names)
    }

    /// What the last linear layer before `output` reads, if `output` is that layer's result.
    fn input_of_head(&self, graph: &Graph, output: &str) -> Option<&str> {
        let info = |name: &str| graph.info(graph.tensor(name).ok()?).ok();
        let is_weight = |name: &str| info(name).is_some_and(TensorInfo::is_variable);
        if info(output)?.shape.iter().skip(2).any(|&size| size != 1) {
            return None;
        }
        let mut name = output;
        for op in self.ops.iter().rev() {
            if op.output() != name {
                continue;
            }
            name = match op.op_type.as_str() {
                "Gemm" if !op.is_set("transA") => return Some(op.input(0)),
                "MatMul" if info(op.input(0))?.shape.len() == 2 => return Some(op.input(0)),
                "Conv" if info(op.input(1))?.shape[2..].iter().all(|&size| size == 1) => {
                    return Some(op.input(0));
                }
                "Add" if is_weight(op.input(0)) => op.input(1),
                "Add" if is_weight(op.input(1)) => op.input(0),
                other if AFTER_THE_HEAD.contains(&other) => op.input(0),
                _ => return None,
            };
        }
        None
    }

    /// One row of features for each sample, and their count.
    fn pool(&mut self, features: &TensorInfo) -> (String, usize) {
        let name = features.name.as_str();
        match features.shape[1..] {
            [width] => (name.to_owned(), width),
            [_, width] => {
                let first = self.append_constant("head.token", arr0(0i64).into());
                let along_tokens = Attributes::new().with("axis", 1);
                (
                    self.append("Gather", &[name, &first], "head.features", along_tokens),
                    width,
                )
            }
            _ => {
                let mean =
                    self.append("GlobalAveragePool", &[name], "head.mean", Attributes::new());
                let rows = self.append("Flatten", &[&mean], "head.features", Attributes::new());
                (rows, features.shape[1])
            }
        }
    }
}
