//! Gives a model that was saved with a fixed batch size another one.
//!
//! The model is imported twice. The first graph says what every shape was; in the second, each
//! tensor must be the same, or have grown with the batch along one axis.

use super::Op;
use super::import::Importer;
use crate::error::{Error, Result, ensure, invalid};
use crate::graph::Role;
use crate::ops::Equation;
use crate::{Graph, TensorId};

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

    pub(super) fn graph(&self) -> &Graph {
        self.importer.builder.graph()
    }

    pub(super) fn explain(&self, error: Error) -> Error {
        if matches!(error, Error::OutOfMemory(_)) {
            return error;
        }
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
        if self.shape(op.output()).is_none() {
            return Err(invalid!(
                "it lies in a branch that the saved batch size does not take"
            ));
        }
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
                let mut shape = self.shape(op.output()).unwrap_or_default().to_vec();
                let axis = self.batch_axis_after(op, &changes[0], &shape)?;
                let rest = self.grown(&shape.split_off(axis))?;
                *target = Some(importer.shape_constant(&[shape, rest].concat())?);
            }
            ("Resize", [Some(x), _, _, Some(sizes)]) if op.attributes.get("axes").is_none() => {
                if let Some(mut values) = importer.ints(*sizes).filter(|it| !it.is_empty()) {
                    ensure!(
                        values[0] == self.saved as i64 || values[0] == self.wanted as i64,
                        "it resizes the batch"
                    );
                    values[0] = importer.shape(*x)[0] as i64;
                    *sizes = importer.constant(ndarray::arr1(&values))?;
                }
            }
            // The first state, which the exporter has repeated for each sample.
            ("GRU" | "LSTM", [_, _, _, _, _, states @ ..]) => {
                let axis = usize::from(!op.is_set("layout"));
                for state in states.iter_mut().take(2).flatten() {
                    let mut shape = importer.shape(*state).to_vec();
                    if shape[axis] == self.saved
                        && (self.saved == 1 || is_uniform_constant(importer, *state))
                    {
                        shape[axis] = self.wanted;
                        let one = first_along(importer, *state, axis)?;
                        let shape = importer.shape_constant(&shape)?;
                        *state = importer.plain("Expand", &[one, shape])?;
                    }
                }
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
                    let row = self.one_row(importer, *part)?;
                    *part = importer.plain("Expand", &[row, shape])?;
                }
            }
            // An exporter also repeats a mask, or the embedding of each token's type, for each
            // sample.
            ("Add" | "And" | "Div" | "Mul" | "Sub" | "Where", operands) => {
                let rank = self.shape(op.output()).map(<[usize]>::len);
                let unchanged = operands
                    .iter_mut()
                    .zip(&changes)
                    .filter(|it| it.1.is_empty());
                for operand in unchanged.flat_map(|it| it.0) {
                    if Some(importer.shape(*operand).len()) == rank {
                        *operand = self.one_row(importer, *operand)?;
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The axis of the result, which was of `shape`, that a reshape or an expansion moves the batch to.
    fn batch_axis_after(&self, op: &Op, changed: &[usize], shape: &[usize]) -> Result<usize> {
        let (&[axis], Some(before)) = (changed, self.shape(op.input(0))) else {
            return Err(mixes_samples());
        };
        if op.op_type == "Expand" {
            // With a saved batch of 1, an expansion along it would look like a larger batch.
            let at = axis + shape.len() - before.len();
            return (shape[at] == before[axis])
                .then_some(at)
                .ok_or_else(mixes_samples);
        }
        let outer: usize = before[..axis].iter().product();
        let fits = |&at: &usize| {
            shape
                .get(at)
                .is_some_and(|size| size.is_multiple_of(self.saved))
                && shape[..at].iter().product::<usize>() == outer
        };
        let mut candidates = [axis].into_iter().chain(0..shape.len());
        candidates.find(fits).ok_or_else(mixes_samples)
    }

    /// The first row of a tensor that holds the same row for each saved sample, or else the tensor.
    fn one_row(&self, importer: &mut Importer, id: TensorId) -> Result<TensorId> {
        let (graph, shape) = (importer.builder.graph(), importer.shape(id));
        if self.saved == 1 || shape.first() != Some(&self.saved) {
            return Ok(id);
        }
        let repeats = match &graph.tensors[id.index].role {
            Role::Constant(value) => {
                let words = value.to_words();
                let mut rows = words
                    .bytes()
                    .chunks((words.bytes().len() / self.saved).max(1));
                rows.next()
                    .is_some_and(|first| rows.all(|row| row == first))
            }
            _ => graph.nodes().iter().any(|node| {
                let source = node
                    .inputs()
                    .first()
                    .copied()
                    .flatten()
                    .map(|id| importer.shape(id));
                let has_one_row = |source: &[usize]| source.len() < shape.len() || source[0] == 1;
                node.op_type() == "Expand"
                    && node.outputs() == [id]
                    && source.is_some_and(has_one_row)
            }),
        };
        if !repeats {
            return Ok(id);
        }
        first_along(importer, id, 0)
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
        if in_proportion && !self.works_along(importer, op, axis, now.len()) {
            Ok(())
        } else {
            Err(mixes_samples())
        }
    }

    /// Whether `op` combines, picks or reorders samples, which the shapes alone do not show. Its
    /// result has `rank` axes, and the batch on `batch`.
    fn works_along(&self, importer: &Importer, op: &Op, batch: usize, rank: usize) -> bool {
        let attribute = |name, default| op.number(name).map_or(default, |value| value as i64);
        let axis = |default| resolve(attribute("axis", default), rank);
        let id = |index| importer.ids.get(op.input(index)).copied();
        let ints = |index| {
            id(index)
                .and_then(|id| importer.ints(id))
                .unwrap_or_default()
        };
        // A gather's indices count the positions of its data, whose rank may be another.
        let data_rank = id(0).map_or(0, |data| importer.shape(data).len());
        let data_batch = self.changed_axes(importer, op.input(0)).first().copied();
        match op.op_type.as_str() {
            "LogSoftmax" | "Softmax" if importer.opset < 13 => axis(1) <= batch,
            "LogSoftmax" | "Softmax" => axis(-1) == batch,
            "LayerNormalization" | "RMSNormalization" => axis(-1) <= batch,
            "Concat" | "Split" => axis(0) == batch,
            "CumSum" => ints(1).iter().any(|&axis| resolve(axis, rank) == batch),
            "Tile" => ints(1).get(batch) != Some(&1),
            "Trilu" => batch + 2 >= rank,
            "Slice" => {
                let axes = ints(3).into_iter().chain(0..);
                axes.zip(ints(4))
                    .any(|(axis, step)| step < 0 && resolve(axis, rank) == batch)
            }
            "Gather" | "GatherElements" => {
                data_batch == Some(resolve(attribute("axis", 0), data_rank))
            }
            "GatherND" => {
                let first = attribute("batch_dims", 0) as usize;
                let depth = id(1).and_then(|indices| importer.shape(indices).last().copied());
                data_batch.is_some_and(|axis| (first..first + depth.unwrap_or(0)).contains(&axis))
            }
            "ScatterElements" => {
                axis(0) == batch || self.changed_axes(importer, op.input(1)) != [batch]
            }
            "ScatterND" => true,
            "Einsum" => self.sums_samples(importer, op, batch),
            "GRU" | "LSTM" => data_batch != Some(usize::from(!op.is_set("layout"))),
            "Attention"
            | "ConvTranspose"
            | "DepthToSpace"
            | "GroupNormalization"
            | "Resize"
            | "RotaryEmbedding"
            | "AveragePool"
            | "BatchNormalization"
            | "Conv"
            | "InstanceNormalization"
            | "MaxPool" => batch != 0,
            _ => false,
        }
    }

    /// Whether an `Einsum` has the batch of an input under another label than its result's `batch`.
    fn sums_samples(&self, importer: &Importer, op: &Op, batch: usize) -> bool {
        let rank = |name: &String| self.shape(name).map_or(0, <[usize]>::len);
        let ranks = Vec::from_iter(op.inputs.iter().map(rank));
        let Ok(equation) = Equation::parse(op.attributes.get("equation"), &ranks) else {
            return true;
        };
        op.inputs
            .iter()
            .zip(&equation.inputs)
            .any(|(name, labels)| {
                let changed = self.changed_axes(importer, name);
                changed
                    .iter()
                    .any(|&axis| labels.get(axis) != equation.output.get(batch))
            })
    }
}

fn is_uniform_constant(importer: &Importer, id: TensorId) -> bool {
    let role = &importer.builder.graph().tensors[id.index].role;
    matches!(role, Role::Constant(value) if super::parameters::is_uniform(value))
}

fn first_along(importer: &mut Importer, id: TensorId, axis: usize) -> Result<TensorId> {
    let mut inputs = vec![id];
    for bound in [0, 1, axis] {
        inputs.push(importer.shape_constant(&[bound])?);
    }
    importer.plain("Slice", &inputs)
}

/// An axis that the builder has accepted; a negative one counts from the end.
fn resolve(axis: i64, rank: usize) -> usize {
    axis.rem_euclid(rank as i64) as usize
}

fn mixes_samples() -> Error {
    invalid!("it would mix the samples")
}
