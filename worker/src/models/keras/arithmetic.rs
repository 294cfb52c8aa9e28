//! Arithmetic on Keras tensors, such as `2 * x - y`. Keras saves each operation as a layer.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::activation::Activation;
use super::config::{Config, plain};
use super::layer::Kind;
use super::nodes::{Flow, Nodes};
use crate::data::excerpt;

/// The class that Keras 2 wraps every TensorFlow function in.
pub const WRAPPER: &str = "TFOpLambda";

/// The operation of this class in Keras 3, or the one that Keras 2's wrapper holds.
pub fn operation(class: &str, config: &Config) -> Result<Option<Kind>> {
    let function: String = if class == WRAPPER {
        config.get("function")?
    } else {
        class.into()
    };
    let binary = |op| Kind::Merge { op, average: false };
    let unary = |op| Kind::Activation(Activation::Op(op, None));
    Ok(Some(match &*function {
        "__operators__.add" | "math.add" => binary("Add"),
        "math.subtract" => binary("Sub"),
        "math.multiply" => binary("Mul"),
        "math.maximum" => binary("Max"),
        "math.minimum" => binary("Min"),
        "Divide" | "TrueDivide" | "math.divide" | "math.truediv" => binary("Div"),
        "Power" | "math.pow" => binary("Pow"),
        "Abs" | "Absolute" | "math.abs" => unary("Abs"),
        "Cos" | "math.cos" => unary("Cos"),
        "Exp" | "math.exp" => unary("Exp"),
        "Log" | "math.log" => unary("Log"),
        "Negative" | "math.negative" => unary("Neg"),
        "Sin" | "math.sin" => unary("Sin"),
        "Sqrt" | "math.sqrt" => unary("Sqrt"),
        "Tanh" | "math.tanh" => unary("Tanh"),
        "Square" | "math.square" => Kind::Activation(Activation::Square),
        _ if class == WRAPPER => bail!("its function is {}", excerpt(&function)),
        _ => return Ok(None),
    }))
}

/// An operand that is a number or an array.
pub struct Constant {
    /// Its place among the operands.
    place: usize,
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl Constant {
    /// It is `None` if `operand` is anything else, such as a tensor.
    pub fn read(operand: &Value, place: usize) -> Option<Self> {
        let (mut level, mut shape) = (vec![plain(operand)], Vec::new());
        while let Some(len) = level.first()?.as_array().map(Vec::len) {
            let rows = level
                .iter()
                .map(|row| row.as_array().filter(|row| row.len() == len));
            level = rows
                .collect::<Option<Vec<_>>>()?
                .into_iter()
                .flatten()
                .cloned()
                .collect();
            shape.push(len);
        }
        let values = level.iter().map(|value| Some(value.as_f64()? as f32));
        Some(Self {
            place,
            shape,
            values: values.collect::<Option<_>>()?,
        })
    }

    /// Puts it among the tensors, with their rank.
    pub fn join(&self, nodes: &mut Nodes, operands: &mut Vec<Flow>) -> Result<()> {
        let rank = operands.first().context("no operand is a tensor")?.rank;
        let shape = [
            &vec![1; rank.saturating_sub(self.shape.len())][..],
            &self.shape,
        ]
        .concat();
        ensure!(
            shape.len() == rank && shape[0] == 1,
            "a constant of shape {:?} reaches the batch axis",
            self.shape
        );
        let id = nodes.constant(&shape, self.values.clone());
        operands.insert(self.place.min(operands.len()), Flow::plain(id, rank));
        Ok(())
    }
}
