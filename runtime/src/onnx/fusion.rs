//! Finds the GELUs and layer norms that exporters write out for opsets that lack them.
//!
//! As one op each, they pass over memory once and keep less for the backward pass. Only the last op
//! of a pattern is replaced; the others go if nothing else reads them.

use super::{Model, Op};
use crate::{Attribute, Attributes, Tensor};
use ndarray::arr1;
use std::collections::{HashMap, HashSet};
use std::f32::consts::SQRT_2;

impl Model {
    pub(super) fn fuse(&mut self) {
        let constants = self.initializers.iter().filter(|own| !own.is_weight);
        let rows = self
            .initializers
            .iter()
            .filter(|own| own.value.shape().len() == 1);
        let index = Index {
            producers: self.ops.iter().map(|op| (op.output(), op)).collect(),
            constants: constants
                .map(|own| (own.name.as_str(), &*own.value))
                .collect(),
            rows: rows.map(|own| own.name.as_str()).collect(),
        };
        let fused = |op: &Op| {
            let (fused, branch) = (index.gelu(op).or_else(|| index.layer_norm(op))?, op.branch);
            Some(Op { branch, ..fused })
        };
        self.ops = self
            .ops
            .iter()
            .map(|op| fused(op).unwrap_or_else(|| op.clone()))
            .collect();
    }
}

struct Index<'a> {
    producers: HashMap<&'a str, &'a Op>,
    constants: HashMap<&'a str, &'a Tensor>,
    /// The initializers that have exactly one axis.
    rows: HashSet<&'a str>,
}

impl<'a> Index<'a> {
    /// The inputs of the op that makes `name`, if it is such an op.
    fn inputs<const N: usize>(&self, op_type: &str, name: &str) -> Option<[&'a str; N]> {
        let op = self.producers.get(name)?;
        let fits = op.op_type == op_type && op.inputs.len() == N && op.outputs.len() == 1;
        fits.then(|| std::array::from_fn(|index| op.input(index)))
    }

    /// Both orders of the inputs of a sum or product.
    fn operands(&self, op_type: &str, name: &str) -> impl Iterator<Item = [&'a str; 2]> + use<'a> {
        self.inputs(op_type, name)
            .into_iter()
            .flat_map(|[a, b]| [[a, b], [b, a]])
    }

    fn scalar(&self, name: &str) -> Option<f32> {
        let value = self
            .constants
            .get(name)
            .filter(|value| value.shape().is_empty())?;
        value.to_f32().first().copied()
    }

    /// The other input of a sum or product with `value`.
    fn beside(&self, op_type: &str, name: &str, value: f32) -> Option<&'a str> {
        let found = self
            .operands(op_type, name)
            .find(|[it, _]| self.scalar(it) == Some(value));
        found.map(|[_, other]| other)
    }

    /// `0.5 × x × (1 + erf(x / √2))`, with the factors in any order.
    fn gelu(&self, op: &Op) -> Option<Op> {
        let is_gate_of = |x: &str, gate: &str| {
            let [scaled] = self.inputs("Erf", self.beside("Add", gate, 1.0)?)?;
            let [own, divisor] = self.inputs("Div", scaled)?;
            Some(own == x && self.scalar(divisor)? == SQRT_2)
        };
        let x = self
            .operands("Mul", op.output())
            .find_map(|[outer, inner]| {
                let mut orders = self
                    .operands("Mul", inner)
                    .flat_map(|[a, b]| [[outer, a, b], [a, outer, b], [a, b, outer]]);
                orders.find_map(|[half, x, gate]| {
                    (self.scalar(half)? == 0.5 && is_gate_of(x, gate)?).then_some(x)
                })
            })?;
        Some(Op::new("Gelu", &[x], &[op.output()], Attributes::new()))
    }

    /// `(x - mean) / sqrt(mean((x - mean)²) + epsilon) × scale + bias` along the last axis.
    fn layer_norm(&self, op: &Op) -> Option<Op> {
        let is_row = |name: &str| self.rows.contains(name);
        let [scaled, bias] = self
            .operands("Add", op.output())
            .find(|[_, bias]| is_row(bias))?;
        let [standard, scale] = self
            .operands("Mul", scaled)
            .find(|[_, scale]| is_row(scale))?;
        let [centred, deviation] = self.inputs("Div", standard)?;
        let ([x, mean], [raised]) = (
            self.inputs("Sub", centred)?,
            self.inputs("Sqrt", deviation)?,
        );
        let (variance, epsilon) = self
            .operands("Add", raised)
            .find_map(|[a, b]| Some((a, self.scalar(b)?)))?;
        let [base, exponent] = self.inputs("Pow", self.averaged(variance)?)?;
        (self.averaged(mean)? == x && base == centred && self.scalar(exponent)? == 2.0).then(|| {
            let attributes = Attributes::new().with("epsilon", epsilon);
            Op::new(
                "LayerNormalization",
                &[x, scale, bias],
                &[op.output()],
                attributes,
            )
        })
    }

    /// If `name` is a mean along the last axis, the tensor that it is the mean of.
    fn averaged(&self, name: &str) -> Option<&'a str> {
        let op = self
            .producers
            .get(name)
            .filter(|op| op.op_type == "ReduceMean")?;
        let along_last = op.attributes.get("axes") == Some(&Attribute::Ints(vec![-1]))
            || self
                .constants
                .get(op.input(1))
                .is_some_and(|axes| **axes == arr1(&[-1i64]).into());
        (along_last && op.number("keepdims") != Some(0.0)).then(|| op.input(0))
    }
}
