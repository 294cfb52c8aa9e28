//! Brings the ops of older opsets to the newest meaning, which is the one that the builder knows.

use super::Op;
use super::import::Importer;
use crate::error::{Result, invalid};
use crate::{Attribute, Attributes, TensorId};
use ndarray::{arr0, arr1};

/// Ops whose attributes became their inputs from the second on, and the opset in which they did.
const MOVED_TO_INPUTS: [(&str, i64, &[&str]); 5] = [
    ("Clip", 11, &["min", "max"]),
    ("Dropout", 12, &["ratio"]),
    ("Pad", 11, &["pads", "value"]),
    ("Slice", 10, &["starts", "ends", "axes"]),
    ("Split", 13, &["split"]),
];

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
            ("RoiAlign", _) => {
                let default = if self.opset < 16 {
                    "output_half_pixel"
                } else {
                    "half_pixel"
                };
                let mode = attributes.0.entry("coordinate_transformation_mode".into());
                mode.or_insert(default.into());
            }
            _ => {}
        }
        self.builder
            .node(op_type, &inputs, attributes, output_count)
    }

    /// An attribute as a constant. A float takes the type of `like`.
    fn as_input(&mut self, name: &str, value: Attribute, like: TensorId) -> Result<TensorId> {
        match value {
            Attribute::Ints(values) => self.constant(arr1(&values)),
            Attribute::Float(value) => {
                let (value, dtype) = (
                    self.constant(arr0(value))?,
                    self.builder.graph().info(like)?.dtype,
                );
                self.builder.cast(value, dtype)
            }
            _ => Err(invalid!("attribute `{name}` is of the wrong kind")),
        }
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
