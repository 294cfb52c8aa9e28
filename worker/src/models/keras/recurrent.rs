//! `LSTM`, `GRU`, and `Bidirectional` around either.

use anyhow::{Result, bail, ensure};
use ndarray::{ArrayD, ArrayViewD, Axis};

use super::activation::Activation;
use super::config::{Config, is_custom};
use super::emit::Call;
use super::nodes::{Attributes, Flow, Id};
use crate::data::excerpt;

/// The names of the weights of a layer's first direction and of its second, as Keras orders them.
const WEIGHTS: [[&str; 3]; 2] = [
    ["kernel", "recurrent_kernel", "bias"],
    [
        "backward_kernel",
        "backward_recurrent_kernel",
        "backward_bias",
    ],
];

pub struct Recurrent {
    directions: Vec<Direction>,
    /// How `Bidirectional` joins its two results.
    merge_mode: String,
}

#[derive(Clone)]
struct Direction {
    op: &'static str,
    /// ONNX's names and slopes of the functions for the gates and for the candidate.
    activations: [(&'static str, Option<f32>); 2],
    bias: bool,
    resets_after: bool,
    goes_backwards: bool,
    returns_sequences: bool,
    dropout: f32,
}

impl Direction {
    fn read(class: &str, config: &Config) -> Result<Self> {
        for setting in ["return_state", "stateful", "time_major"] {
            config.only(setting, false)?;
        }
        config.ignore(&[
            "implementation",
            "recurrent_dropout",
            "seed",
            "unit_forget_bias",
            "units",
            "unroll",
            "zero_output_for_mask",
        ]);
        let activation = |key| match Activation::of_setting(config.value(key), config.writer)? {
            Activation::Op(
                op @ ("HardSigmoid" | "Relu" | "Sigmoid" | "Softsign" | "Tanh"),
                slope,
            ) => Ok((op, slope)),
            _ => bail!("{key} is {}", excerpt(&config.value(key).to_string())),
        };
        Ok(Self {
            op: match class {
                "GRU" => "GRU",
                "LSTM" => "LSTM",
                _ => bail!("it wraps {}", excerpt(class)),
            },
            activations: [
                activation("recurrent_activation")?,
                activation("activation")?,
            ],
            bias: config.or("use_bias", true)?,
            resets_after: config.or("reset_after", false)?,
            goes_backwards: config.or("go_backwards", false)?,
            returns_sequences: config.or("return_sequences", false)?,
            dropout: config.or("dropout", 0.0)?,
        })
    }

    fn attributes(&self, hidden: usize) -> Attributes {
        let [gates, candidate] = self.activations;
        let all = [gates, candidate, candidate];
        let used = &all[..if self.op == "GRU" { 2 } else { 3 }];
        let names = Vec::from_iter(used.iter().map(|(name, _)| name.to_string()));
        let mut attributes = vec![
            ("activations", names.into()),
            ("hidden_size", (hidden as i64).into()),
        ];
        let slopes = Vec::from_iter(used.iter().filter_map(|&(_, slope)| slope));
        if !slopes.is_empty() {
            attributes.push(("activation_beta", vec![0.5f32; slopes.len()].into()));
            attributes.push(("activation_alpha", slopes.into()));
        }
        attributes.extend(
            self.resets_after
                .then(|| ("linear_before_reset", true.into())),
        );
        attributes
    }

    /// A weight with the gates of its last axis in ONNX's order.
    fn reordered(&self, weight: ArrayViewD<f32>) -> Result<ArrayD<f32>> {
        let gates: &[usize] = if self.op == "GRU" {
            &[0, 1, 2]
        } else {
            &[0, 3, 1, 2]
        };
        let last = Axis(weight.ndim() - 1);
        let hidden = weight.len_of(last) / gates.len();
        ensure!(
            hidden * gates.len() == weight.len_of(last),
            "a weight has shape {:?}",
            weight.shape()
        );
        let columns = gates
            .iter()
            .flat_map(|gate| gate * hidden..(gate + 1) * hidden);
        Ok(weight.select(last, &Vec::from_iter(columns)))
    }
}

impl Recurrent {
    pub fn read(class: &str, config: &Config) -> Result<Self> {
        if class != "Bidirectional" {
            return Ok(Self {
                directions: vec![Direction::read(class, config)?],
                merge_mode: String::new(),
            });
        }
        let inner = |key| {
            let entry = config.value(key);
            ensure!(!is_custom(entry), "it wraps a custom class");
            let settings = Config::new(&entry["config"], config.writer);
            let direction =
                Direction::read(entry["class_name"].as_str().unwrap_or_default(), &settings)?;
            settings.finish().map(|()| direction)
        };
        let forward = inner("layer")?;
        let backward = match config.value("backward_layer").is_null() {
            true => Direction {
                goes_backwards: !forward.goes_backwards,
                ..forward.clone()
            },
            false => inner("backward_layer")?,
        };
        let merge_mode: String = config.get("merge_mode")?;
        ensure!(
            ["ave", "concat", "mul", "sum"].contains(&&*merge_mode),
            "merge_mode is {}",
            excerpt(&merge_mode)
        );
        Ok(Self {
            directions: vec![forward, backward],
            merge_mode,
        })
    }

    pub fn has_dropout(&self) -> bool {
        self.directions
            .iter()
            .any(|direction| direction.dropout > 0.0)
    }

    /// Each weight's name, and its place below the layer's in a `.keras` file.
    pub fn weights(&self) -> Vec<(&'static str, String)> {
        let folders = match self.directions.len() {
            1 => ["cell", ""],
            _ => ["forward_layer/cell", "backward_layer/cell"],
        };
        let each = self.directions.iter().zip(WEIGHTS).zip(folders);
        let each = each.flat_map(|((direction, names), folder)| {
            (0..2 + usize::from(direction.bias))
                .map(move |at| (names[at], format!("{folder}/vars/{at}")))
        });
        each.collect()
    }
}

impl Call<'_> {
    pub fn recurrent(&mut self, x: Flow, layer: &Recurrent) -> Result<Flow> {
        ensure!(x.rank == 3, "its input has {} axes instead of 3", x.rank);
        let x = self.nodes.arrange(x, false);
        let by_step = self.swap_steps_and_batch(x);
        let results = layer.directions.iter().enumerate();
        let results = results.map(|(way, direction)| self.direction(by_step, direction, way));
        let results = results.collect::<Result<Vec<_>>>()?;
        match &*layer.merge_mode {
            "" => Ok(results[0]),
            "concat" => Ok(self.nodes.map(
                "Concat",
                results[0],
                &[results[1].id],
                vec![("axis", (-1).into())],
            )),
            "mul" => self.merge("Mul", false, &results),
            mode => self.merge("Add", mode == "ave", &results),
        }
    }

    fn direction(&mut self, mut x: Flow, direction: &Direction, way: usize) -> Result<Flow> {
        let [kernel, recurrent, bias] = WEIGHTS[way];
        let hidden = self.weight(recurrent, 2)?.shape()[0];
        let mut inputs = Vec::new();
        for name in [kernel, recurrent] {
            let matrix = direction.reordered(self.weight(name, 2)?)?;
            inputs.push(self.nodes.variable(name, matrix.t().insert_axis(Axis(0))));
        }
        if direction.bias {
            inputs.push(self.biases(bias, direction)?);
        }
        if direction.dropout > 0.0 && !self.is_inference {
            let rate = self.nodes.scalar(direction.dropout);
            x = self.nodes.map("Dropout", x, &[rate], vec![]);
        }
        if direction.goes_backwards {
            x = self.reverse_steps(x);
        }
        let states = self
            .nodes
            .map(direction.op, x, &inputs, direction.attributes(hidden));
        let of_directions = self.nodes.integers(vec![1]);
        let mut states = self.nodes.map("Squeeze", states, &[of_directions], vec![]);
        if !direction.returns_sequences {
            let last = self.nodes.index(-1);
            return Ok(Flow {
                rank: 2,
                ..self.nodes.map("Gather", states, &[last], vec![])
            });
        }
        if way == 1 {
            states = self.reverse_steps(states);
        }
        Ok(self.swap_steps_and_batch(states))
    }

    /// ONNX has a bias for the input and one for the state. Keras may have only the first.
    fn biases(&mut self, name: &str, direction: &Direction) -> Result<Id> {
        let bias =
            direction.reordered(self.weight(name, 1 + usize::from(direction.resets_after))?)?;
        let row = bias.to_shape(vec![1, bias.len()])?;
        let id = self.nodes.variable(name, row.view());
        if direction.resets_after {
            return Ok(id);
        }
        let zeros = self.nodes.constant(row.shape(), vec![0.0; row.len()]);
        Ok(self
            .nodes
            .map(
                "Concat",
                Flow::plain(id, 2),
                &[zeros],
                vec![("axis", 1.into())],
            )
            .id)
    }

    fn swap_steps_and_batch(&mut self, x: Flow) -> Flow {
        self.nodes
            .map("Transpose", x, &[], vec![("perm", [1, 0, 2].into())])
    }

    fn reverse_steps(&mut self, x: Flow) -> Flow {
        let bounds = [-1, i64::MIN, 0, -1].map(|bound| self.nodes.integers(vec![bound]));
        self.nodes.map("Slice", x, &bounds, vec![])
    }
}
