//! Keras's activations, named or as layers, and the ONNX nodes that compute them.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::config::{Config, Writer, is_custom, package};
use super::nodes::{Flow, Nodes};
use crate::data::excerpt;

#[derive(Clone, Copy)]
pub enum Activation {
    Linear,
    /// One ONNX operator, with its `alpha` if that is not the default.
    Op(&'static str, Option<f32>),
    CappedRelu(f32),
    Swish,
    Mish,
    Square,
    AlongAxis(&'static str, i64),
}

impl Activation {
    /// The `activation` setting of a layer: a name, a function or another layer.
    pub fn of_setting(setting: &Value, writer: Writer) -> Result<Self> {
        if setting.is_null() {
            return Ok(Self::Linear);
        }
        if let Some(name) = setting.as_str().or(setting["config"].as_str()) {
            ensure!(
                !is_namesake(name, setting, writer),
                "its activation is a custom {}",
                excerpt(name)
            );
            // Unlike the activation, this one defaults to the approximation by tanh.
            let module = setting["module"].as_str().unwrap_or_default();
            ensure!(
                name != "gelu" || !module.starts_with("keras.ops"),
                "its activation is keras.ops.gelu"
            );
            return Self::named(name, writer.major);
        }
        let class = setting["class_name"].as_str().unwrap_or_default();
        ensure!(
            !is_custom(setting),
            "its activation is a custom {}",
            excerpt(class)
        );
        let config = Config::new(&setting["config"], writer);
        let layer = Self::of_layer(class, &config)?;
        let layer = layer.with_context(|| format!("its activation is {}", excerpt(class)))?;
        config.finish()?;
        Ok(layer)
    }

    fn named(name: &str, version: u32) -> Result<Self> {
        let op = |op| Self::Op(op, None);
        Ok(match name {
            "linear" => Self::Linear,
            "relu" => op("Relu"),
            "relu6" => Self::CappedRelu(6.0),
            "leaky_relu" => Self::Op("LeakyRelu", Some(0.2)),
            "elu" => op("Elu"),
            "selu" => op("Selu"),
            "gelu" => op("Gelu"),
            "sigmoid" => op("Sigmoid"),
            // Keras 3 changed the slope.
            "hard_sigmoid" => Self::Op(
                "HardSigmoid",
                Some(if version >= 3 { 1.0 / 6.0 } else { 0.2 }),
            ),
            "hard_silu" | "hard_swish" => op("HardSwish"),
            "tanh" => op("Tanh"),
            "softplus" => op("Softplus"),
            "softsign" => op("Softsign"),
            "exponential" => op("Exp"),
            "silu" | "swish" => Self::Swish,
            "mish" => Self::Mish,
            "softmax" | "softmax_v2" => Self::AlongAxis("Softmax", -1),
            "log_softmax" | "log_softmax_v2" => Self::AlongAxis("LogSoftmax", -1),
            _ => bail!("its activation is {}", excerpt(name)),
        })
    }

    pub fn of_layer(class: &str, config: &Config) -> Result<Option<Self>> {
        Ok(Some(match class {
            "Activation" => Self::of_setting(config.value("activation"), config.writer)?,
            "Softmax" => {
                config.ignore(&["robust_masking"]);
                Self::AlongAxis("Softmax", config.get("axis")?)
            }
            "ELU" => Self::Op("Elu", config.optional("alpha")?),
            "LeakyReLU" => Self::Op(
                "LeakyRelu",
                Some(config.or("negative_slope", config.or("alpha", 0.3)?)?),
            ),
            "ReLU" => {
                config.only("threshold", 0.0)?;
                let slope = Some(config.or("negative_slope", 0.0)?).filter(|&slope| slope != 0.0);
                match (config.optional("max_value")?, slope) {
                    (None, None) => Self::Op("Relu", None),
                    (None, slope) => Self::Op("LeakyRelu", slope),
                    (Some(cap), None) => Self::CappedRelu(cap),
                    (Some(_), Some(_)) => bail!("it has both a slope and a cap"),
                }
            }
            _ => return Ok(None),
        }))
    }

    pub fn apply(self, nodes: &mut Nodes, x: Flow) -> Result<Flow> {
        let gated = |nodes: &mut Nodes, gate: Flow| nodes.map("Mul", x, &[gate.id], vec![]);
        Ok(match self {
            Self::Linear => x,
            Self::Op(op, alpha) => nodes.map(
                op,
                x,
                &[],
                Vec::from_iter(alpha.map(|alpha| ("alpha", alpha.into()))),
            ),
            Self::CappedRelu(cap) => {
                let bounds = [0.0, cap].map(|bound| nodes.scalar(bound));
                nodes.map("Clip", x, &bounds, vec![])
            }
            Self::Square => gated(nodes, x),
            Self::Swish => {
                let gate = nodes.map("Sigmoid", x, &[], vec![]);
                gated(nodes, gate)
            }
            Self::Mish => {
                let soft = nodes.map("Softplus", x, &[], vec![]);
                let gate = nodes.map("Tanh", soft, &[], vec![]);
                gated(nodes, gate)
            }
            Self::AlongAxis(op, axis) => {
                nodes.map(op, x, &[], vec![("axis", x.stored_axis(axis)?.into())])
            }
        })
    }
}

/// Whether a function may compute something else than Keras's activation of the same name.
fn is_namesake(name: &str, function: &Value, writer: Writer) -> bool {
    match name {
        // Keras 2 saves only the name, and has no such function itself.
        "hard_silu" | "hard_swish" if writer.major < 3 => true,
        "elu" | "mish" | "relu" | "relu6" | "selu" | "sigmoid" | "silu" | "tanh"
            if package(function) == Some("torch") =>
        {
            false
        }
        _ => is_custom(function),
    }
}
