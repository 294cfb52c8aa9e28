//! Gives a model that was saved with a fixed batch size another one.
//!
//! The model is imported twice. The first graph says what every shape was; in the second, each
//! tensor must be the same, or have grown with the batch along one axis.

use super::Op;
use super::import::Importer;
use crate::error::{Error, Result, ensure, invalid};
use crate::{Attribute, Attributes, TensorId};

/// The model at the batch size that it was saved with.
pub(super) struct Original {
    importer: Importer,
    saved: usize,
    wanted: usize,
}

impl Original {
    pub(super) fn new(importer: Importer, wanted: usize) -> Self {
        Self {
            saved: importer.builder.graph().batch_size(),
            importer,
            wanted,
        }
    }

    pub(super) fn explain(&self, error: Error) -> Error {
        let Self { saved, wanted, .. } = self;
        invalid!(
            "the model was saved for batches of {saved} and cannot take {wanted}; use that batch \
             size, or export it with a symbolic one ({error})"
        )
    }

    fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(self.importer.shape(*self.importer.ids.get(name)?))
    }

    /// The axes of a tensor whose sizes have changed.
    fn changed_axes(&self, importer: &Importer, name: &str) -> Vec<usize> {
        let (Some(before), Some(&id)) = (self.shape(name), importer.ids.get(name)) else {
            return Vec::new();
        };
        let now = importer.shape(id);
        (0..now.len())
            .filter(|&axis| before.get(axis) != Some(&now[axis]))
            .collect()
    }

    /// `shape` with its first axis grown with the batch.
    fn grown(&self, shape: &[usize]) -> Result<Vec<usize>> {
        match shape {
            [first, rest @ ..] if first.is_multiple_of(self.saved) => {
                Ok([&[(first / self.saved).saturating_mul(self.wanted)], rest].concat())
            }
            _ => Err(mixes_samples()),
        }
    }

    /// Mends the inputs of `op` that have the saved batch size written into them.
    pub(super) fn adapt(
        &self,
        importer: &mut Importer,
        op: &Op,
        inputs: &mut [Option<TensorId>],
    ) -> Result<()> {
        let changes = op
            .inputs
            .iter()
            .map(|name| self.changed_axes(importer, name));
        let changes: Vec<_> = changes.collect();
        if changes.iter().all(Vec::is_empty) {
            return Ok(());
        }
        match (op.op_type.as_str(), inputs) {
            ("Reshape" | "Expand", [_, target]) => {
                ensure!(changes[0] == [0], "the batch is not on its first axis");
                let shape = self.grown(self.shape(op.output()).unwrap_or_default())?;
                *target = Some(importer.shape_constant(&shape)?);
            }
            // A class token, which the exporter has repeated for each sample.
            ("Concat", parts)
                if changes
                    .iter()
                    .all(|axes| axes.iter().all(|&axis| axis == 0)) =>
            {
                let unchanged = parts.iter_mut().zip(&changes).filter(|it| it.1.is_empty());
                for part in unchanged.flat_map(|it| it.0) {
                    let shape = importer.shape_constant(&self.grown(importer.shape(*part))?)?;
                    *part = importer
                        .builder
                        .op("Expand", &[*part, shape], Attributes::new())?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Checks that `op`, which has just been added, keeps the samples apart.
    pub(super) fn check(&self, importer: &Importer, op: &Op) -> Result<()> {
        let changed = |name: &String| !self.changed_axes(importer, name).is_empty();
        if op.op_type == "Shape" || !op.inputs.iter().any(changed) {
            return Ok(());
        }
        let (&[axis], Some(before)) = (
            &self.changed_axes(importer, op.output())[..],
            self.shape(op.output()),
        ) else {
            return Err(mixes_samples());
        };
        let now = importer.shape(importer.ids[op.output()]);
        let in_proportion =
            now.len() == before.len() && now[axis..] == self.grown(&before[axis..])?;
        let named = match op.attributes.get("axis") {
            Some(&Attribute::Int(named)) => named.rem_euclid(now.len() as i64) as usize,
            _ => now.len() - 1,
        };
        let along_batch = match op.op_type.as_str() {
            "Concat" | "CumSum" | "LogSoftmax" | "Softmax" => named == axis,
            "LayerNormalization" => named <= axis,
            "BatchNormalization" | "Conv" => axis != 0,
            _ => false,
        };
        if in_proportion && !along_batch {
            Ok(())
        } else {
            Err(mixes_samples())
        }
    }
}

fn mixes_samples() -> Error {
    invalid!("it would mix the samples")
}
