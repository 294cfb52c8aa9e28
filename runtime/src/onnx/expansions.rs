//! Ops that are newer than the opset that is exported, written out in older ones.

use super::Op;
use super::import::Importer;
use crate::error::{Result, ensure, invalid};
use crate::{Attributes, DType, TensorId};
use ndarray::{Array1, arr0, arr1};

impl Importer {
    /// The first `N` inputs in f32, which these ops compute in, whatever their `stash_type` says.
    fn floats<const N: usize>(&mut self, inputs: &[Option<TensorId>]) -> Result<[TensorId; N]> {
        let widen = |&id: &TensorId| match self.dtype(id) {
            DType::F32 => Ok(id),
            DType::F16 => self.builder.cast(id, DType::F32),
            other => Err(invalid!("it takes floats, not {other}")),
        };
        let floats = inputs.iter().take(N).flatten().map(widen);
        let floats = floats.collect::<Result<Vec<_>>>()?;
        floats
            .try_into()
            .map_err(|_| invalid!("it needs {N} inputs"))
    }

    /// `result` in the type of the input `like`.
    fn typed_like(&mut self, result: TensorId, like: Option<TensorId>) -> Result<TensorId> {
        match like.map(|like| self.dtype(like)) {
            Some(DType::F16) => self.builder.cast(result, DType::F16),
            _ => Ok(result),
        }
    }

    fn reshaped(&mut self, x: TensorId, shape: &[usize]) -> Result<TensorId> {
        let shape = self.shape_constant(shape)?;
        self.plain("Reshape", &[x, shape])
    }

    /// Before opset 21 the scale and the bias are for each group, and since then for each channel.
    pub(super) fn group_norm(&mut self, op: &Op, inputs: &[Option<TensorId>]) -> Result<TensorId> {
        op.check_attributes(&["epsilon", "num_groups", "stash_type"])?;
        let [x, scale, bias] = self.floats(inputs)?;
        let (shape, groups) = (
            self.shape(x).to_vec(),
            op.number("num_groups").unwrap_or(0.0) as usize,
        );
        ensure!(
            shape.len() >= 2 && (1..=shape[1]).contains(&groups) && shape[1].is_multiple_of(groups),
            "it needs [batch, channels, …], with channels that fill `num_groups` groups"
        );
        let count = if self.opset < 21 { groups } else { shape[1] };
        ensure!(
            [scale, bias].iter().all(|&id| self.shape(id) == [count]),
            "its scale and its bias must have the shape [{count}]"
        );
        let grouped = self.builder.reshape(x, &[0, groups as i64, -1])?;
        let one = self.constant(arr1(&[1f32]))?;
        let epsilon = Attributes::new().with("epsilon", op.number("epsilon").unwrap_or(1e-5));
        let standard = self
            .builder
            .op("LayerNormalization", &[grouped, one], epsilon)?;
        let mut result = self.builder.reshape(standard, &[0, count as i64, -1])?;
        for (op_type, operand) in [("Mul", scale), ("Add", bias)] {
            let column = self.reshaped(operand, &[count, 1])?;
            result = self.plain(op_type, &[result, column])?;
        }
        let result = self.reshaped(result, &shape)?;
        self.typed_like(result, inputs[0])
    }

    pub(super) fn rms_norm(&mut self, op: &Op, inputs: &[Option<TensorId>]) -> Result<TensorId> {
        op.check_attributes(&["axis", "epsilon", "stash_type"])?;
        let [x, scale] = self.floats(inputs)?;
        let (rank, axis) = (
            self.shape(x).len() as i64,
            op.number("axis").unwrap_or(-1.0) as i64,
        );
        ensure!(
            (-rank..rank).contains(&axis),
            "there is no axis {axis} among {rank}"
        );
        let axes = self.constant(Array1::from_iter(axis.rem_euclid(rank)..rank))?;
        let epsilon = self.constant(arr0(op.number("epsilon").unwrap_or(1e-5)))?;
        let squares = self.builder.mul(x, x)?;
        let mean = self.plain("ReduceMean", &[squares, axes])?;
        let raised = self.builder.add(mean, epsilon)?;
        let root = self.plain("Sqrt", &[raised])?;
        let standard = self.plain("Div", &[x, root])?;
        let result = self.builder.mul(standard, scale)?;
        ensure!(
            self.shape(result) == self.shape(x),
            "the scale must broadcast to the input"
        );
        self.typed_like(result, inputs[1])
    }

    pub(super) fn rotary_embedding(
        &mut self,
        op: &Op,
        inputs: &[Option<TensorId>],
    ) -> Result<TensorId> {
        op.check_attributes(&["interleaved", "num_heads", "rotary_embedding_dim"])?;
        let [mut x, cosines, sines] = self.floats(inputs)?;
        let shape = self.shape(x).to_vec();
        let head_axis = match (shape.len(), op.number("num_heads")) {
            (4, _) => 1,
            (3, Some(heads @ 1.0..)) => {
                x = self.builder.reshape(x, &[0, 0, heads as i64, -1])?;
                2
            }
            _ => {
                return Err(invalid!(
                    "its input needs four axes, or three and `num_heads`"
                ));
            }
        };
        let width = self.shape(x)[3] as i64;
        let turned = op.number("rotary_embedding_dim").filter(|&it| it != 0.0);
        let turned = turned.map_or(width, |it| it as i64);
        ensure!(
            (2..=width).contains(&turned) && turned % 2 == 0,
            "it cannot rotate {turned} of the {width} features of a head in pairs"
        );
        let positions = inputs.get(3).copied().flatten();
        let cosines = self.angles(cosines, positions, head_axis, turned / 2)?;
        let sines = self.angles(sines, positions, head_axis, turned / 2)?;

        let is_interleaved = op.is_set("interleaved");
        let [first, second] = match is_interleaved {
            true => [[0, turned, 2], [1, turned, 2]],
            false => [[0, turned / 2, 1], [turned / 2, turned, 1]],
        };
        let (a, b) = (self.features(x, first)?, self.features(x, second)?);
        let mut halves = Vec::new();
        for (op_type, of_a, of_b) in [("Sub", cosines, sines), ("Add", sines, cosines)] {
            let products = [self.builder.mul(a, of_a)?, self.builder.mul(b, of_b)?];
            halves.push(self.plain(op_type, &products)?);
        }
        let along_features = || Attributes::new().with("axis", 3);
        let mut result = self.builder.op("Concat", &halves, along_features())?;
        if is_interleaved {
            let sources = (0..turned).map(|at| at / 2 + at % 2 * turned / 2);
            let sources = self.constant(Array1::from_iter(sources))?;
            result = self
                .builder
                .op("Gather", &[result, sources], along_features())?;
        }
        if turned < width {
            let rest = self.features(x, [turned, width, 1])?;
            result = self
                .builder
                .op("Concat", &[result, rest], along_features())?;
        }
        let result = self.reshaped(result, &shape)?;
        self.typed_like(result, inputs[0])
    }

    /// The cosines or sines of each token's `pairs`, with an axis of 1 for the heads.
    fn angles(
        &mut self,
        mut table: TensorId,
        positions: Option<TensorId>,
        head_axis: i64,
        pairs: i64,
    ) -> Result<TensorId> {
        if let Some(positions) = positions {
            table = self.plain("Gather", &[table, positions])?;
        }
        ensure!(
            matches!(self.shape(table), &[_, _, width] if width as i64 == pairs),
            "it needs {pairs} cosines and sines for each token"
        );
        let axes = self.constant(arr1(&[head_axis]))?;
        self.plain("Unsqueeze", &[table, axes])
    }

    /// A slice of the last axis.
    fn features(&mut self, x: TensorId, [start, end, step]: [i64; 3]) -> Result<TensorId> {
        let mut inputs = vec![x];
        for bound in [start, end, -1, step] {
            inputs.push(self.constant(arr1(&[bound]))?);
        }
        self.plain("Slice", &inputs)
    }
}
