//! The ONNX nodes for one call of one layer.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use ndarray::{ArrayD, ArrayViewD};
use poprun_runtime::DType;

use super::convolution::window_attributes;
use super::layer::Kind;
use super::nodes::{Flow, Id, Nodes};

pub struct Call<'a> {
    pub nodes: &'a mut Nodes,
    pub weights: HashMap<&'static str, &'a ArrayD<f32>>,
    /// Whether the layer is called with `training=False`.
    pub is_inference: bool,
}

impl<'a> Call<'a> {
    pub fn emit(&mut self, kind: &Kind, inputs: &[Flow]) -> Result<Flow> {
        match (kind, inputs) {
            (&Kind::Merge { op, average }, [_, _, ..]) => self.merge(op, average, inputs),
            (&Kind::Concatenate { axis }, [_, ..]) => {
                let inputs = self.alike(inputs)?;
                let others: Vec<Id> = inputs[1..].iter().map(|flow| flow.id).collect();
                Ok(self.nodes.map(
                    "Concat",
                    inputs[0],
                    &others,
                    vec![("axis", inputs[0].stored_axis(axis)?.into())],
                ))
            }
            (_, &[x]) => self.emit_unary(kind, x),
            _ => bail!("it has {} inputs", inputs.len()),
        }
    }

    fn emit_unary(&mut self, kind: &Kind, x: Flow) -> Result<Flow> {
        match kind {
            Kind::Input | Kind::Identity | Kind::Random => Ok(x),
            Kind::Dropout { .. } if self.is_inference => Ok(x),
            Kind::Activation(activation) => activation.apply(self.nodes, x),
            &Kind::Dropout { rate } => {
                let rate = self.nodes.scalar(rate);
                Ok(self.nodes.map("Dropout", x, &[rate], vec![]))
            }
            Kind::Dense { activation, .. } => {
                self.dense(x).and_then(|y| activation.apply(self.nodes, y))
            }
            Kind::Convolution {
                kernels,
                window,
                activation,
                ..
            } => self
                .convolution(x, *kernels, window)
                .and_then(|y| activation.apply(self.nodes, y)),
            Kind::Pool { op, window } => {
                let x = self.image(x, window.size.len())?;
                Ok(self.nodes.map(op, x, &[], window_attributes(window)))
            }
            &Kind::GlobalPool { op, keep_axes } => {
                ensure!(x.rank > 2, "its input has no spatial axis");
                let x = self.nodes.arrange(x, true);
                let pooled = self.nodes.map(op, x, &[], vec![]);
                Ok(if keep_axes {
                    pooled
                } else {
                    self.flatten(pooled)
                })
            }
            Kind::BatchNorm { norm, momentum } => self.batch_norm(x, norm, *momentum),
            Kind::LayerNorm(norm) => self.layer_norm(x, norm),
            Kind::GroupNorm { norm, groups } => self.group_norm(x, norm, *groups),
            Kind::RmsNorm(norm) => self.rms_norm(x, norm),
            Kind::Recurrent(layer) => self.recurrent(x, layer),
            Kind::Resize(resize) => self.resize(x, resize),
            Kind::Embedding => self.embedding(x),
            Kind::EinsumDense {
                equation,
                activation,
                ..
            } => self
                .einsum_dense(x, equation)
                .and_then(|y| activation.apply(self.nodes, y)),
            Kind::Rescale { scale, offset } => {
                let scaled = self.with_constant("Mul", x, scale, -1)?;
                if offset.iter().all(|&offset| offset == 0.0) {
                    Ok(scaled)
                } else {
                    self.with_constant("Add", scaled, offset, -1)
                }
            }
            Kind::Normalize { axis, given } => self.normalize(x, *axis, given.clone()),
            Kind::Flatten => {
                let x = self.nodes.arrange(x, false);
                Ok(self.flatten(x))
            }
            Kind::Reshape(shape) => {
                // To ONNX, 0 keeps the batch axis as it is.
                let (x, target) = (
                    self.nodes.arrange(x, false),
                    self.nodes.integers([&[0], &shape[..]].concat()),
                );
                Ok(Flow {
                    rank: 1 + shape.len(),
                    ..self.nodes.map("Reshape", x, &[target], vec![])
                })
            }
            Kind::Permute(axes) => {
                let x = self.nodes.arrange(x, false);
                let order: Vec<i64> = [0].iter().chain(axes).map(|&axis| axis as i64).collect();
                Ok(self
                    .nodes
                    .map("Transpose", x, &[], vec![("perm", order.into())]))
            }
            Kind::Pad(margins) => self.pad(x, margins),
            Kind::Crop(margins) => self.crop(x, margins),
            Kind::Merge { .. } | Kind::Concatenate { .. } => bail!("it has one input"),
        }
    }

    pub fn weight(&self, name: &str, rank: usize) -> Result<ArrayViewD<'a, f32>> {
        let weight = self
            .weights
            .get(name)
            .with_context(|| format!("it has no {name}"))?;
        ensure!(
            weight.ndim() == rank && !weight.is_empty(),
            "its {name} has shape {:?}",
            weight.shape()
        );
        Ok(weight.view())
    }

    /// A vector among the weights as a variable, if the layer has it.
    pub fn vector(&mut self, name: &str) -> Result<Option<Id>> {
        let vector = self
            .weights
            .contains_key(name)
            .then(|| self.weight(name, 1))
            .transpose()?;
        Ok(vector.map(|vector| self.nodes.variable(name, vector)))
    }

    /// An input with this many spatial axes, in ONNX's order.
    pub fn image(&mut self, x: Flow, axes: usize) -> Result<Flow> {
        ensure!(
            x.rank == axes + 2,
            "its input has {} axes instead of {}",
            x.rank,
            axes + 2
        );
        Ok(self.nodes.arrange(x, true))
    }

    fn flatten(&mut self, x: Flow) -> Flow {
        Flow {
            rank: 2,
            channels_first: false,
            ..self.nodes.map("Flatten", x, &[], vec![])
        }
    }

    fn dense(&mut self, x: Flow) -> Result<Flow> {
        let x = self.nodes.arrange(x, false);
        let kernel = self.weight("kernel", 2)?;
        let kernel = self.nodes.variable("kernel", kernel);
        Ok(match self.vector("bias")? {
            Some(bias) if x.rank == 2 => self.nodes.map("Gemm", x, &[kernel, bias], vec![]),
            bias => {
                let product = self.nodes.map("MatMul", x, &[kernel], vec![]);
                bias.map_or(product, |bias| {
                    self.nodes.map("Add", product, &[bias], vec![])
                })
            }
        })
    }

    fn embedding(&mut self, x: Flow) -> Result<Flow> {
        let (x, table) = (self.nodes.arrange(x, false), self.weight("embeddings", 2)?);
        let table = Flow::plain(self.nodes.variable("embeddings", table), x.rank + 1);
        let tokens = self
            .nodes
            .map("Cast", x, &[], vec![("to", DType::I64.onnx_code().into())]);
        Ok(self.nodes.map("Gather", table, &[tokens.id], vec![]))
    }

    fn einsum_dense(&mut self, x: Flow, equation: &str) -> Result<Flow> {
        let terms = equation.split([',', '>']);
        let ranks = Vec::from_iter(terms.map(|term| term.matches(char::is_alphabetic).count()));
        let (&[input, kernel, output], x) = (&ranks[..], self.nodes.arrange(x, false)) else {
            bail!("its equation is {}", crate::data::excerpt(equation));
        };
        let rank = (x.rank + output).saturating_sub(input);
        ensure!(rank > 0, "its input has too few axes for its equation");
        let kernel = self.weight("kernel", kernel)?;
        let kernel = self.nodes.variable("kernel", kernel);
        let product = self
            .nodes
            .map("Einsum", x, &[kernel], vec![("equation", equation.into())]);
        let mut result = Flow::plain(product.id, rank);
        if let Some(bias) = self.weights.get("bias") {
            let bias = self.nodes.variable("bias", bias.view());
            result = self.nodes.map("Add", result, &[bias], vec![]);
        }
        Ok(result)
    }

    /// Arithmetic with one number, or with one for each place along `axis`.
    pub fn with_constant(
        &mut self,
        op: &'static str,
        x: Flow,
        values: &[f32],
        axis: i64,
    ) -> Result<Flow> {
        ensure!(!values.is_empty(), "a setting has no numbers");
        let mut shape = vec![1; x.rank - x.stored_axis(axis)? as usize];
        shape[0] = values.len();
        let constant = self.nodes.constant(&shape, values.into());
        Ok(self.nodes.map(op, x, &[constant], vec![]))
    }

    fn pad(&mut self, x: Flow, margins: &[[u16; 2]]) -> Result<Flow> {
        let x = self.image(x, margins.len())?;
        let side = |side: usize| {
            [0, 0]
                .into_iter()
                .chain(margins.iter().map(move |margin| margin[side].into()))
        };
        let pads = self.nodes.integers(side(0).chain(side(1)).collect());
        Ok(self.nodes.map("Pad", x, &[pads], vec![]))
    }

    fn crop(&mut self, x: Flow, margins: &[[u16; 2]]) -> Result<Flow> {
        let x = self.image(x, margins.len())?;
        let starts = margins.iter().map(|&[before, _]| before.into()).collect();
        let ends = margins
            .iter()
            .map(|&[_, after]| {
                if after == 0 {
                    i64::MAX
                } else {
                    -i64::from(after)
                }
            })
            .collect();
        let bounds =
            [starts, ends, (2..x.rank as i64).collect()].map(|values| self.nodes.integers(values));
        Ok(self.nodes.map("Slice", x, &bounds, vec![]))
    }

    /// The inputs with one rank and one order. As in Keras, new axes go after the batch axis.
    fn alike(&mut self, inputs: &[Flow]) -> Result<Vec<Flow>> {
        let rank = inputs
            .iter()
            .map(|flow| flow.rank)
            .max()
            .context("it has no inputs")?;
        let channels_first = inputs.iter().any(|flow| flow.channels_first);
        let mut align = |mut x: Flow| {
            if x.rank < rank {
                let axes = self.nodes.integers((1..=(rank - x.rank) as i64).collect());
                x = self.nodes.arrange(x, false);
                x = Flow {
                    rank,
                    ..self.nodes.map("Unsqueeze", x, &[axes], vec![])
                };
            }
            self.nodes.arrange(x, channels_first)
        };
        Ok(inputs.iter().map(|&x| align(x)).collect())
    }

    pub fn merge(&mut self, op: &'static str, average: bool, inputs: &[Flow]) -> Result<Flow> {
        let inputs = self.alike(inputs)?;
        let merged = inputs[1..].iter().fold(inputs[0], |total, x| {
            self.nodes.map(op, total, &[x.id], vec![])
        });
        if average {
            self.with_constant("Div", merged, &[inputs.len() as f32], -1)
        } else {
            Ok(merged)
        }
    }
}
