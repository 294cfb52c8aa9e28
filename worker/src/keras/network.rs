//! The layers of a Sequential or Functional model and their wiring, from the model's JSON.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};
use ndarray::ArrayD;
use serde_json::Value;

use super::layer::{Config, Kind};
use crate::data::{excerpt, listed};

pub struct Network {
    pub layers: Vec<Layer>,
    /// Without it, each layer feeds the next.
    pub wiring: Option<Wiring>,
    /// The name and batch shape of each input; empty if the model was saved before it was built.
    pub inputs: Vec<(String, Vec<Option<usize>>)>,
}

pub struct Layer {
    pub class: String,
    pub name: String,
    pub trainable: bool,
    pub body: Body,
}

pub enum Body {
    /// With its weights, once they are read, in the order of [`Kind::weights`].
    Single(Kind, Vec<ArrayD<f32>>),
    Nested(Network),
}

pub struct Wiring {
    /// For each layer, each time it is called, the tensors that it takes.
    pub calls: Vec<Vec<Vec<Port>>>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

/// One output of one call of a layer.
#[derive(Clone, Copy)]
pub struct Port {
    pub layer: usize,
    pub call: usize,
    pub output: usize,
}

impl Network {
    /// Reads a model's JSON. If any layer is not supported, the error lists all that are not.
    pub fn parse(model: &Value, version: u32) -> Result<Self> {
        let mut parser = Parser {
            version,
            unsupported: BTreeSet::new(),
        };
        let class = model["class_name"].as_str().unwrap_or_default();
        ensure!(
            is_model(class),
            "it is a subclassed model ({}), whose code is not in the file: only Sequential and Functional models are read",
            excerpt(class)
        );
        let network = parser.network(model);
        if !parser.unsupported.is_empty() {
            bail!(
                "it has layers that are not supported: {}",
                listed(&parser.unsupported)
            );
        }
        network
    }
}

fn is_model(class: &str) -> bool {
    matches!(class, "Sequential" | "Functional" | "Model")
}

struct Parser {
    version: u32,
    unsupported: BTreeSet<String>,
}

impl Parser {
    fn network(&mut self, model: &Value) -> Result<Network> {
        let config = &model["config"];
        // Before Keras 2.2.3, the configuration of a Sequential model was its list of layers.
        let entries = config
            .as_array()
            .or(config["layers"].as_array())
            .context("it lists no layers")?;
        let layers: Vec<_> = entries.iter().map(|entry| self.layer(entry)).collect();
        let layers = layers.into_iter().collect::<Result<Vec<_>>>()?;
        if model["class_name"] == "Sequential" {
            let inputs = self.sequential_inputs(model, entries, &layers)?;
            return Ok(Network {
                layers,
                wiring: None,
                inputs,
            });
        }
        let wiring = self.wiring(config, entries, &layers)?;
        let input = |port: &Port| {
            let shape = self.batch_shape(
                &entries[port.layer]["config"],
                &["batch_shape", "batch_input_shape"],
            )?;
            Ok((
                layers[port.layer].name.clone(),
                shape.context("an input has no shape")?,
            ))
        };
        let inputs = wiring.inputs.iter().map(input).collect::<Result<_>>()?;
        Ok(Network {
            layers,
            wiring: Some(wiring),
            inputs,
        })
    }

    fn layer(&mut self, entry: &Value) -> Result<Layer> {
        let class = entry["class_name"]
            .as_str()
            .context("a layer has no class")?;
        let config = Config {
            values: &entry["config"],
            version: self.version,
        };
        let name = entry["name"]
            .as_str()
            .or(config.values["name"].as_str())
            .context("a layer has no name")?;
        let body = if is_model(class) {
            Body::Nested(self.network(entry)?)
        } else {
            let kind = Kind::parse(class, config);
            let kind = kind
                .map_err(|why| format!("{class} ({why})"))
                .and_then(|kind| kind.ok_or(class.into()));
            let placeholder = |problem| {
                self.unsupported.insert(problem);
                Kind::Identity
            };
            Body::Single(kind.unwrap_or_else(placeholder), Vec::new())
        };
        Ok(Layer {
            class: class.into(),
            name: name.into(),
            trainable: config.values["trainable"] != false,
            body,
        })
    }

    fn batch_shape(&self, values: &Value, keys: &[&str]) -> Result<Option<Vec<Option<usize>>>> {
        let config = Config {
            values,
            version: self.version,
        };
        keys.iter()
            .find_map(|key| config.optional(key).transpose())
            .transpose()
    }

    /// The shape is in an input layer, in the first layer, or where the model notes how it was built.
    fn sequential_inputs(
        &self,
        model: &Value,
        entries: &[Value],
        layers: &[Layer],
    ) -> Result<Vec<(String, Vec<Option<usize>>)>> {
        let first = layers.first().context("it has no layers")?;
        let places = [
            &entries[0]["config"],
            &model["config"],
            &model["build_config"],
        ];
        let keys = [
            "batch_shape",
            "batch_input_shape",
            "build_input_shape",
            "input_shape",
        ];
        let shape = places
            .into_iter()
            .find_map(|place| self.batch_shape(place, &keys).transpose());
        Ok(match (shape.transpose()?, &first.body) {
            (Some(shape), Body::Single(Kind::Input, _)) => vec![(first.name.clone(), shape)],
            (Some(shape), _) => vec![(format!("{}_input", first.name), shape)],
            (None, Body::Nested(inner)) => inner.inputs.clone(),
            (None, _) => Vec::new(),
        })
    }

    fn wiring(&self, config: &Value, entries: &[Value], layers: &[Layer]) -> Result<Wiring> {
        let index: HashMap<&str, usize> =
            layers.iter().map(|layer| &*layer.name).zip(0..).collect();
        let ports = |value: &Value| {
            let mut ports = Vec::new();
            collect_ports(value, &index, &mut ports).map(|()| ports)
        };
        let calls = entries.iter().zip(layers).map(|(entry, layer)| {
            let calls = entry["inbound_nodes"].as_array().into_iter().flatten();
            let calls: Result<_> = calls
                .map(|call| ports(call.get("args").unwrap_or(call)))
                .collect();
            calls.with_context(|| {
                format!("cannot follow the inputs of layer {}", excerpt(&layer.name))
            })
        });
        let calls = calls.collect::<Result<_>>()?;
        let mut wiring = Wiring {
            calls,
            inputs: ports(&config["input_layers"])?,
            outputs: ports(&config["output_layers"])?,
        };
        // Keras 3 counts a Functional model's own construction as a call, in this one list only.
        for port in wiring.outputs.iter_mut().filter(|_| self.version >= 3) {
            port.call = port
                .call
                .saturating_sub(usize::from(layers[port.layer].class == "Functional"));
        }
        wiring.count_calls_from_zero();
        Ok(wiring)
    }
}

impl Wiring {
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
            .flatten()
            .chain(&mut self.outputs)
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

/// Finds each `[layer, call, output]` in lists and dictionaries of any depth.
fn collect_ports(
    value: &Value,
    layers: &HashMap<&str, usize>,
    ports: &mut Vec<Port>,
) -> Result<()> {
    let mut collect = |value| collect_ports(value, layers, ports);
    match value {
        Value::Array(items) => match &items[..] {
            [Value::String(name), call, output, ..] => {
                let layer = *layers
                    .get(&**name)
                    .with_context(|| format!("there is no layer {}", excerpt(name)))?;
                let number = |value: &Value| value.as_u64().context("a connection is damaged");
                ports.push(Port {
                    layer,
                    call: number(call)? as usize,
                    output: number(output)? as usize,
                });
                Ok(())
            }
            items => items.iter().try_for_each(collect),
        },
        Value::Object(fields) => match value["class_name"].as_str() {
            Some("__keras_tensor__") => collect(&value["config"]["keras_history"]),
            Some("__tuple__") => collect(value.get("items").unwrap_or(&value["config"]["value"])),
            _ => fields.values().try_for_each(collect),
        },
        _ => bail!("arithmetic with a constant is not supported: use a Rescaling layer"),
    }
}
