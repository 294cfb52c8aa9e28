//! How a Functional model calls its layers: on which tensors, and with which arguments.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::arithmetic::{self, Constant};
use super::config::{Writer, plain};
use super::layer::Kind;
use super::network::{Body, Layer};
use crate::data::excerpt;

pub struct Wiring {
    /// For each layer, each time that it is called.
    pub calls: Vec<Vec<Invocation>>,
    pub inputs: Bundle<Port>,
    pub outputs: Bundle<Port>,
}

pub struct Invocation {
    pub inputs: Bundle<Port>,
    /// Whether its inputs are separate arguments, as those of `a + b` are, and not one list.
    pub has_operands: bool,
    /// The operand that is no tensor, if there is one.
    pub constant: Option<Constant>,
    pub mode: Option<Mode>,
}

/// The form that a call's `training` argument holds a layer to, in training and scoring alike.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Inference,
    Training,
}

/// Tensors in the order that Keras flattens them to, with their keys if they are a dictionary.
#[derive(Clone)]
pub struct Bundle<T> {
    pub items: Vec<T>,
    pub keys: Option<Vec<String>>,
}

impl<T> From<Vec<T>> for Bundle<T> {
    fn from(items: Vec<T>) -> Self {
        Self { items, keys: None }
    }
}

/// One output of one call of a layer.
#[derive(Clone, Copy)]
pub struct Port {
    pub layer: usize,
    pub call: usize,
    pub output: usize,
}

impl Wiring {
    /// `entries` is the JSON of `layers`, and `ends` that of the model's inputs and outputs.
    pub fn parse(
        ends: [&Value; 2],
        entries: &[Value],
        layers: &[Layer],
        writer: Writer,
    ) -> Result<Self> {
        let reader = Reader {
            index: layers.iter().map(|layer| &*layer.name).zip(0..).collect(),
            writer,
        };
        let calls = entries.iter().zip(layers).map(|(entry, layer)| {
            let calls = entry["inbound_nodes"].as_array().into_iter().flatten();
            let calls: Result<_> = calls.map(|call| reader.invocation(call, layer)).collect();
            calls.with_context(|| format!("in layer {}", excerpt(&layer.name)))
        });
        let mut wiring = Self {
            calls: calls.collect::<Result<_>>()?,
            inputs: reader.bundle(ends[0], &mut Vec::new())?,
            outputs: reader.bundle(ends[1], &mut Vec::new())?,
        };
        // Keras 3 counts a Functional model's own construction as a call, in this one list only.
        for port in wiring
            .outputs
            .items
            .iter_mut()
            .filter(|_| writer.major >= 3)
        {
            port.call = port
                .call
                .saturating_sub(usize::from(layers[port.layer].class == "Functional"));
        }
        wiring.count_calls_from_zero();
        Ok(wiring)
    }

    /// Keras 2 counts the calls of a nested model from 1. Every saved call is used, so the lowest
    /// number that occurs is the first call.
    fn count_calls_from_zero(&mut self) {
        let mut first = vec![usize::MAX; self.calls.len()];
        let last: Vec<usize> = self
            .calls
            .iter()
            .map(|calls| calls.len().saturating_sub(1))
            .collect();
        let mut ports: Vec<_> = self
            .calls
            .iter_mut()
            .flatten()
            .flat_map(|call| &mut call.inputs.items)
            .chain(&mut self.outputs.items)
            .collect();
        for port in &ports {
            first[port.layer] = first[port.layer].min(port.call);
        }
        for port in &mut ports {
            port.call = if last[port.layer] == 0 {
                0
            } else {
                port.call - first[port.layer]
            };
        }
    }
}

/// The keyword arguments of a call.
type Keywords<'a> = Vec<(&'a String, &'a Value)>;

struct Reader<'a> {
    /// Each layer's place, by its name.
    index: HashMap<&'a str, usize>,
    writer: Writer,
}

impl Reader<'_> {
    fn invocation(&self, call: &Value, layer: &Layer) -> Result<Invocation> {
        let (mut keywords, mut operands) = (Keywords::new(), Vec::new());
        let mut inputs = Bundle::from(Vec::new());
        if self.writer.major >= 3 && call.get("args").is_some() {
            keywords.extend(call["kwargs"].as_object().into_iter().flatten());
            keywords.retain(|(key, _)| !["inputs", "sequences"].contains(&key.as_str()));
            let by_name = call["kwargs"]
                .get("sequences")
                .unwrap_or(&call["kwargs"]["inputs"]);
            match plain(&call["args"])
                .as_array()
                .map_or(&[][..], Vec::as_slice)
            {
                [] => inputs = self.bundle(by_name, &mut Vec::new())?,
                [first] => inputs = self.bundle(first, &mut Vec::new())?,
                several => operands = several.to_vec(),
            }
            ensure!(
                operands.is_empty() || matches!(layer.body, Body::Single(Kind::Merge { .. }, _)),
                "a second argument, such as a mask, is not supported"
            );
        } else if layer.class == arithmetic::WRAPPER {
            operands = wrapped_operands(call, &mut keywords)?;
        } else {
            inputs = self.bundle(call, &mut keywords)?;
        }
        let mut constant = None;
        for (place, operand) in operands.iter().enumerate() {
            match Constant::read(operand, place).filter(|_| constant.is_none()) {
                Some(found) => constant = Some(found),
                None => self.collect_ports(operand, &mut inputs.items, &mut Vec::new())?,
            }
        }
        let mut mode = None;
        for (key, value) in keywords {
            match (&**key, value) {
                _ if is_nothing(value) => {}
                ("training", &Value::Bool(training)) if self.is_default(training, layer) => {}
                ("training", Value::Bool(true)) => mode = Some(Mode::Training),
                ("training", Value::Bool(false)) => mode = Some(Mode::Inference),
                _ => bail!(
                    "the call's argument {} is not supported: call the layer without it",
                    excerpt(key)
                ),
            }
        }
        Ok(Invocation {
            inputs,
            has_operands: !operands.is_empty(),
            constant,
            mode,
        })
    }

    /// Keras 3.0 to 3.15 save the default of `training` as if the caller had given it.
    fn is_default(&self, training: bool, layer: &Layer) -> bool {
        let default = match layer.body {
            Body::Single(Kind::Dropout { .. } | Kind::Recurrent(_), _) => Some(false),
            Body::Single(Kind::Random, _) => Some(layer.class.starts_with("Random")),
            _ => None,
        };
        self.writer.major == 3 && self.writer.minor < 16 && default == Some(training)
    }

    fn bundle<'v>(&self, value: &'v Value, keywords: &mut Keywords<'v>) -> Result<Bundle<Port>> {
        let mut items = Vec::new();
        self.collect_ports(value, &mut items, keywords)?;
        let is_tensor = |value: &Value| value[0].is_string() || value["class_name"] == TENSOR;
        let dictionary = value
            .as_object()
            .filter(|fields| fields.values().all(is_tensor));
        Ok(Bundle {
            items,
            keys: dictionary.map(|fields| fields.keys().cloned().collect()),
        })
    }

    /// Finds each `[layer, call, output]` in lists and dictionaries of any depth. Keras 2 adds the
    /// call's keyword arguments to each. Like Keras, `serde_json` orders a dictionary by its keys.
    fn collect_ports<'v>(
        &self,
        value: &'v Value,
        ports: &mut Vec<Port>,
        keywords: &mut Keywords<'v>,
    ) -> Result<()> {
        let mut collect = |value| self.collect_ports(value, ports, keywords);
        match value {
            Value::Array(items) => match &items[..] {
                [Value::String(name), call, output, rest @ ..] => {
                    let layer = *self
                        .index
                        .get(&**name)
                        .with_context(|| format!("it takes the output of {}, which its model lacks. If two models share it, save them as .keras", excerpt(name)))?;
                    let number = |value: &Value| value.as_u64().context("a connection is damaged");
                    ports.push(Port {
                        layer,
                        call: number(call)? as usize,
                        output: number(output)? as usize,
                    });
                    keywords.extend(rest.iter().filter_map(Value::as_object).flatten());
                    Ok(())
                }
                items => items.iter().try_for_each(collect),
            },
            Value::Object(fields) => match value["class_name"].as_str() {
                Some(TENSOR) => collect(&value["config"]["keras_history"]),
                Some("__tuple__") => {
                    collect(value.get("items").unwrap_or(&value["config"]["value"]))
                }
                _ => fields.values().try_for_each(collect),
            },
            _ => bail!("it is called on a constant, which only an operator such as + or * takes"),
        }
    }
}

/// Keras 2 saves a function's first operand in place of a connection, and its second as a keyword.
fn wrapped_operands<'v>(call: &'v Value, keywords: &mut Keywords<'v>) -> Result<Vec<Value>> {
    let call = if call[0].is_array() { &call[0] } else { call };
    let Some([name, number, last, Value::Object(others)]) = call.as_array().map(Vec::as_slice)
    else {
        bail!("a connection is damaged");
    };
    keywords.extend(
        others
            .iter()
            .filter(|(key, _)| !["name", "y"].contains(&key.as_str())),
    );
    let first = match name == "_CONSTANT_VALUE" {
        true => last.clone(),
        false => serde_json::json!([name, number, last]),
    };
    Ok([first]
        .into_iter()
        .chain(others.get("y").cloned())
        .collect())
}

const TENSOR: &str = "__keras_tensor__";

/// `None`, or a `None` for each input, which is how Keras 3 saves that there is no mask.
fn is_nothing(value: &Value) -> bool {
    match &plain(value) {
        Value::Array(items) => items.iter().all(is_nothing),
        Value::Object(fields) => fields.values().all(is_nothing),
        value => value.is_null(),
    }
}
