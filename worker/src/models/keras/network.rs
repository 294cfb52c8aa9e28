//! The layers and inputs of a Sequential or Functional model, from the model's JSON.

use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ndarray::ArrayD;
use serde_json::Value;

use super::config::{Config, Writer, is_custom};
use super::layer::Kind;
use super::wiring::{Port, Wiring};
use crate::data::{excerpt, listed};

pub struct Network {
    pub layers: Vec<Layer>,
    /// Without it, each layer feeds the next.
    pub wiring: Option<Wiring>,
    /// The name and batch shape of each input; empty if the model was saved before it was built.
    pub inputs: Vec<(String, Vec<Option<usize>>)>,
    /// Whether it adds or drops a last axis of 1 to give a tensor the rank of its input.
    pub fits_ranks: bool,
}

pub struct Layer {
    pub class: String,
    pub name: String,
    pub trainable: bool,
    pub body: Body,
}

pub enum Body {
    /// One layer. Its weights are filled in once they have been read.
    Single(Kind, Weights),
    Nested(Network),
}

#[derive(Clone, Default)]
pub struct Weights {
    /// The path that names them: of a shared layer's paths, the first.
    pub owner: String,
    /// In the order of [`Kind::weights`].
    pub values: Rc<[ArrayD<f32>]>,
}

impl Network {
    /// Reads a model's JSON. If any layer is not supported, the error lists all that are not.
    pub fn parse(model: &Value, writer: Writer) -> Result<Self> {
        let mut parser = Parser {
            writer,
            unsupported: BTreeSet::new(),
        };
        ensure!(
            is_model(model),
            "it is a subclassed model ({}), whose code is not in the file: only Sequential and Functional models are read",
            excerpt(model["class_name"].as_str().unwrap_or_default())
        );
        let network = parser.network(model);
        if !parser.unsupported.is_empty() {
            bail!(
                "it has layers that are not supported: {}. Replace them, or export the model to ONNX",
                listed(&parser.unsupported)
            );
        }
        network
    }
}

fn is_model(entry: &Value) -> bool {
    let class = entry["class_name"].as_str();
    matches!(class, Some("Sequential" | "Functional" | "Model")) && !is_custom(entry)
}

struct Parser {
    writer: Writer,
    unsupported: BTreeSet<String>,
}

impl Parser {
    fn network(&mut self, model: &Value) -> Result<Network> {
        let config = Config::new(&model["config"], self.writer);
        // Before Keras 2.2.3, the configuration of a Sequential model was its list of layers.
        let entries = model["config"]
            .as_array()
            .or(config.value("layers").as_array())
            .context("it lists no layers")?;
        let ends = ["input_layers", "output_layers"].map(|key| config.value(key));
        config.ignore(&["build_input_shape"]);
        if let Err(why) = config.finish() {
            let class = model["class_name"].as_str().unwrap_or_default();
            self.unsupported.insert(format!("{class} ({why})"));
        }
        let layers: Vec<_> = entries.iter().map(|entry| self.layer(entry)).collect();
        let layers = layers.into_iter().collect::<Result<Vec<_>>>()?;
        if model["class_name"] == "Sequential" {
            let inputs = self.sequential_inputs(model, entries, &layers)?;
            return Ok(Network {
                layers,
                wiring: None,
                inputs,
                // Keras 2 builds it again for a tensor of another shape.
                fits_ranks: self.writer.major >= 3,
            });
        }
        let wiring = Wiring::parse(ends, entries, &layers, self.writer)?;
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
        let inputs = wiring
            .inputs
            .items
            .iter()
            .map(input)
            .collect::<Result<_>>()?;
        Ok(Network {
            layers,
            wiring: Some(wiring),
            inputs,
            fits_ranks: true,
        })
    }

    fn layer(&mut self, entry: &Value) -> Result<Layer> {
        let class = entry["class_name"]
            .as_str()
            .context("a layer has no class")?;
        let name = entry["name"]
            .as_str()
            .or(entry["config"]["name"].as_str())
            .context("a layer has no name")?;
        let body = if is_model(entry) {
            Body::Nested(self.network(entry)?)
        } else {
            let kind = match is_custom(entry) {
                true => Err(anyhow!("a custom class")),
                false => Kind::parse(class, Config::new(&entry["config"], self.writer)),
            };
            let kind = kind
                .map_err(|why| format!("{class} ({why})"))
                .and_then(|kind| kind.ok_or(class.into()));
            let placeholder = |problem| {
                self.unsupported.insert(problem);
                Kind::Identity
            };
            Body::Single(kind.unwrap_or_else(placeholder), Weights::default())
        };
        Ok(Layer {
            class: class.into(),
            name: name.into(),
            trainable: entry["config"]["trainable"] != false,
            body,
        })
    }

    fn batch_shape(
        &self,
        values: &Value,
        keys: &[&'static str],
    ) -> Result<Option<Vec<Option<usize>>>> {
        let config = Config::new(values, self.writer);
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
}
