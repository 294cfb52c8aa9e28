//! The ONNX nodes of the layers that normalise.

use anyhow::{Result, ensure};

use super::emit::Call;
use super::layer::Norm;
use super::nodes::{Flow, Id};

impl Call<'_> {
    /// The scale and shift of a normalisation, which are constants where the layer has none.
    fn affine(&mut self, length: usize) -> Result<[Id; 2]> {
        let mut part = |name, fill| {
            anyhow::Ok(
                self.vector(name)?
                    .unwrap_or_else(|| self.nodes.constant(&[length], vec![fill; length])),
            )
        };
        Ok([part("gamma", 1.0)?, part("beta", 0.0)?])
    }

    pub fn batch_norm(&mut self, x: Flow, norm: &Norm, momentum: f32) -> Result<Flow> {
        let x = self.nodes.arrange(x, x.axis(norm.axis)? == x.rank - 1);
        ensure!(
            x.stored_axis(norm.axis)? == 1,
            "it normalises a middle axis"
        );
        let mut inputs = self.affine(self.weight("moving_mean", 1)?.len())?.to_vec();
        inputs.extend(
            self.vector("moving_mean")?
                .into_iter()
                .chain(self.vector("moving_variance")?),
        );
        if self.is_inference {
            inputs[2..].iter().for_each(|&id| self.nodes.freeze(id));
        }
        let attributes = vec![
            ("epsilon", norm.epsilon.into()),
            ("momentum", momentum.into()),
        ];
        Ok(self.nodes.map("BatchNormalization", x, &inputs, attributes))
    }

    pub fn layer_norm(&mut self, x: Flow, norm: &Norm) -> Result<Flow> {
        ensure!(
            x.axis(norm.axis)? == x.rank - 1,
            "it normalises an axis that is not the last"
        );
        let length = self
            .weights
            .values()
            .next()
            .map_or(1, |weight| weight.len());
        let (x, affine) = (self.nodes.arrange(x, false), self.affine(length)?);
        Ok(self.nodes.map(
            "LayerNormalization",
            x,
            &affine,
            vec![("epsilon", norm.epsilon.into())],
        ))
    }

    /// `groups` of -1 gives each channel a group of its own.
    pub fn group_norm(&mut self, x: Flow, norm: &Norm, groups: i64) -> Result<Flow> {
        ensure!(
            x.axis(norm.axis)? == x.rank - 1,
            "it groups an axis that is not the last"
        );
        let x = self.nodes.arrange(x, true);
        // To ONNX, 0 keeps an axis as it is.
        let (target, one) = (
            self.nodes.integers(vec![0, groups.max(0), -1]),
            self.nodes.constant(&[1], vec![1.0]),
        );
        let grouped = self.nodes.map("Reshape", x, &[target], vec![]);
        let standard = self.nodes.map(
            "LayerNormalization",
            grouped,
            &[one],
            vec![("epsilon", norm.epsilon.into())],
        );
        let shape = self.nodes.map("Shape", x, &[], vec![]);
        let standard = self.nodes.map("Reshape", standard, &[shape.id], vec![]);
        let mut result = self.nodes.arrange(standard, false);
        for (op, name) in [("Mul", "gamma"), ("Add", "beta")] {
            if let Some(operand) = self.vector(name)? {
                result = self.nodes.map(op, result, &[operand], vec![]);
            }
        }
        Ok(result)
    }

    pub fn rms_norm(&mut self, x: Flow, norm: &Norm) -> Result<Flow> {
        ensure!(
            x.axis(norm.axis)? == x.rank - 1,
            "it normalises an axis that is not the last"
        );
        let x = self.nodes.arrange(x, false);
        let (last, epsilon) = (
            self.nodes.integers(vec![-1]),
            self.nodes.scalar(norm.epsilon),
        );
        let mut root = self.nodes.map("Mul", x, &[x.id], vec![]);
        for (op, operands) in [
            ("ReduceMean", &[last][..]),
            ("Add", &[epsilon]),
            ("Sqrt", &[]),
        ] {
            root = self.nodes.map(op, root, operands, vec![]);
        }
        let (standard, scale) = (
            self.nodes.map("Div", x, &[root.id], vec![]),
            self.vector("scale")?,
        );
        Ok(self.nodes.map("Mul", standard, scale.as_slice(), vec![]))
    }

    pub fn normalize(&mut self, x: Flow, axis: i64, given: Option<[Vec<f32>; 2]>) -> Result<Flow> {
        let stored = |name| {
            self.weights
                .get(name)
                .into_iter()
                .copied()
                .flatten()
                .copied()
                .collect()
        };
        let [mean, variance] = given.unwrap_or_else(|| ["mean", "variance"].map(stored));
        let deviation: Vec<f32> = variance
            .iter()
            .map(|variance| variance.sqrt().max(1e-7))
            .collect();
        let centred = self.with_constant("Sub", x, &mean, axis)?;
        self.with_constant("Div", centred, &deviation, axis)
    }
}
