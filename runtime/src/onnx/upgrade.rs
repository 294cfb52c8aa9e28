//! Brings the ops of older opsets to the newest meaning, which is the one that the builder knows.

use super::import::Importer;
use super::{Model, Op};
use crate::error::{Result, ensure, invalid};
use crate::{Attribute, Attributes, Tensor, TensorId};
use ndarray::{arr0, arr1};
use std::collections::HashSet;

/// Ops whose attributes became their inputs from the second on, and the opset in which they did.
const MOVED_TO_INPUTS: [(&str, i64, &[&str]); 5] = [
    ("Clip", 11, &["min", "max"]),
    ("Dropout", 12, &["ratio"]),
    ("Pad", 11, &["pads", "value"]),
    ("Slice", 10, &["starts", "ends", "axes"]),
    ("Split", 13, &["split"]),
];

impl Model {
    /// Takes the training form off the batch norms and dropouts of a model that was exported in
    /// training, so that the session decides. One whose by-products are read stays as it is.
    pub(super) fn follow_the_session(&mut self) {
        let needed = self.needed();
        let switched_on = self
            .initializers
            .iter()
            .filter(|own| *own.value == arr0(true).into());
        let switched_on: HashSet<_> = switched_on.map(|own| own.name.as_str()).collect();
        for op in &mut self.ops {
            if op.outputs.iter().skip(1).any(|name| needed.contains(name)) {
                continue;
            }
            if op.op_type == "BatchNormalization" {
                op.attributes.0.remove("training_mode");
                op.outputs.truncate(1);
            } else if op.op_type == "Dropout" && switched_on.contains(op.input(2)) {
                op.inputs.truncate(2);
            }
        }
    }
}

impl Importer {
    pub(super) fn add_upgraded(
        &mut self,
        op: &Op,
        mut inputs: Vec<Option<TensorId>>,
        output_count: usize,
    ) -> Result<Vec<TensorId>> {
        let (op_type, mut attributes) = (op.op_type.as_str(), op.attributes.clone());
        let moved = MOVED_TO_INPUTS
            .iter()
            .find(|&&(name, since, _)| name == op_type && self.opset < since);
        if let (Some((_, _, names)), &[Some(x)]) = (moved, &inputs[..]) {
            for name in *names {
                let value = attributes.0.remove(*name);
                inputs.push(
                    value
                        .map(|value| self.as_input(name, value, x))
                        .transpose()?,
                );
            }
        }
        match (op_type, &inputs[..]) {
            ("Softmax" | "LogSoftmax", &[Some(x)]) if self.opset < 13 => {
                return Ok(vec![self.flattened_softmax(op_type, x, attributes)?]);
            }
            ("Attention", _) => return self.attention(op, &inputs),
            ("GroupNormalization", _) => return Ok(vec![self.group_norm(op, &inputs)?]),
            ("RMSNormalization", _) => return Ok(vec![self.rms_norm(op, &inputs)?]),
            ("RotaryEmbedding", _) => return Ok(vec![self.rotary_embedding(op, &inputs)?]),
            ("Resize", &[x, scales]) if self.opset < 11 => {
                inputs = vec![x, None, scales];
                attributes = attributes
                    .with("coordinate_transformation_mode", "asymmetric")
                    .with("nearest_mode", self.old_rounding(scales)?);
            }
            ("Gemm", &[Some(a), ..]) if self.shape(a).len() != 2 && self.opset >= 29 => {
                return Ok(vec![self.gemm_of_any_rank(op, a, inputs)?]);
            }
            // The attribute `spatial` can be dropped. With it off, the op either means the same or
            // has weights of a shape that is refused later.
            ("BatchNormalization", _) if self.opset < 9 => {
                attributes.0.remove("spatial");
            }
            ("RoiAlign", _) if self.opset < 16 => {
                attributes = attributes.with("coordinate_transformation_mode", "output_half_pixel");
            }
            _ => {}
        }
        self.builder
            .node(op_type, &inputs, attributes, output_count)
    }

    /// Opset 10's `Resize` rounds down where it enlarges, and up where it shrinks.
    fn old_rounding(&self, scales: Option<TensorId>) -> Result<&'static str> {
        let scales = scales.and_then(|id| self.builder.graph().tensors[id.index].value());
        let scales = scales.map(Tensor::to_f32).unwrap_or_default();
        let shrinks = scales.iter().any(|&scale| scale < 1.0);
        ensure!(
            !shrinks || scales.iter().all(|&scale| scale <= 1.0),
            "it both shrinks and enlarges; export it with opset 11 or later"
        );
        Ok(if shrinks { "ceil" } else { "floor" })
    }

    /// An attribute as a constant. A float takes the type of `like`.
    fn as_input(&mut self, name: &str, value: Attribute, like: TensorId) -> Result<TensorId> {
        match value {
            Attribute::Ints(values) => self.constant(arr1(&values)),
            Attribute::Float(value) => {
                let value = self.constant(arr0(value))?;
                self.builder.cast(value, self.dtype(like))
            }
            _ => Err(invalid!("attribute `{name}` is of the wrong kind")),
        }
    }

    /// Opset 29's `Gemm` as an older one, which is what graphs are exported with.
    fn gemm_of_any_rank(
        &mut self,
        op: &Op,
        mut a: TensorId,
        mut inputs: Vec<Option<TensorId>>,
    ) -> Result<TensorId> {
        let rank = self.shape(a).len() as i64;
        if op.is_set("transA") && rank > 2 {
            let order: Vec<i64> = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
            a = self
                .builder
                .op("Transpose", &[a], Attributes::new().with("perm", order))?;
        }
        let mut shape = self.shape(a).to_vec();
        inputs[0] = Some(
            self.builder
                .op("Flatten", &[a], Attributes::new().with("axis", -1))?,
        );
        let bias = inputs.get_mut(2).and_then(Option::take);
        let attributes = op.attributes.clone().with("transA", false);
        let rows = self.builder.node("Gemm", &inputs, attributes, 1)?[0];
        shape[rank as usize - 1] = self.shape(rows)[1];
        let target = self.shape_constant(&shape)?;
        let product = self.builder.op(
            "Reshape",
            &[rows, target],
            Attributes::new().with("allowzero", shape.contains(&0)),
        )?;
        let beta = op.number("beta").unwrap_or(1.0);
        let Some(bias) = bias.filter(|_| beta != 0.0) else {
            return Ok(product);
        };
        let beta = self.as_input("beta", beta.into(), bias)?;
        let bias = self.builder.mul(bias, beta)?;
        let sum = self.builder.add(product, bias)?;
        ensure!(
            self.shape(sum) == shape,
            "the bias does not fit the product {shape:?}"
        );
        Ok(sum)
    }

    /// Before opset 13, a softmax ran over its axis and all later ones together.
    fn flattened_softmax(
        &mut self,
        op_type: &str,
        x: TensorId,
        mut attributes: Attributes,
    ) -> Result<TensorId> {
        let shape = self.shape(x).to_vec();
        let axis = attributes.0.entry("axis".into()).or_insert(1.into());
        if [-1, shape.len() as i64 - 1]
            .map(Attribute::Int)
            .contains(axis)
        {
            return self.builder.op(op_type, &[x], attributes);
        }
        let rows = self.builder.op("Flatten", &[x], attributes)?;
        let result = self.builder.op(op_type, &[rows], Attributes::new())?;
        let shape = self.shape_constant(&shape)?;
        self.builder
            .op("Reshape", &[result, shape], Attributes::new())
    }
}
