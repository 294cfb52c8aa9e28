//! The `Attention` op of opset 23 and later, written out in older ops.

use super::Op;
use super::import::Importer;
use crate::error::{Result, ensure, invalid};
use crate::{Attributes, DType, TensorId};
use ndarray::arr0;

const ATTRIBUTES: [&str; 9] = [
    "is_causal",
    "kv_num_heads",
    "left_window_size",
    "q_num_heads",
    "qk_matmul_output_mode",
    "right_window_size",
    "scale",
    "softcap",
    // The softmax is always computed in f32.
    "softmax_precision",
];

/// The optional inputs that hide keys from queries.
struct Masks {
    given: Option<TensorId>,
    /// How many keys each sample has, the rest being padding.
    lengths: Option<TensorId>,
    /// How many keys come from the cache.
    cached: usize,
}

impl Importer {
    /// The result, the keys and values with their cache, and the scores at the stage asked for.
    pub(super) fn attention(
        &mut self,
        op: &Op,
        inputs: &[Option<TensorId>],
    ) -> Result<Vec<TensorId>> {
        op.check_attributes(&ATTRIBUTES)?;
        let [
            Some(queries),
            Some(keys),
            Some(values),
            given,
            past_keys,
            past_values,
            lengths,
        ] = std::array::from_fn(|index| inputs.get(index).copied().flatten())
        else {
            return Err(invalid!("it needs queries, keys and values"));
        };
        let (dtype, merges_heads) = (self.dtype(queries), self.shape(queries).len() == 3);
        let queries = self.heads(queries, op.number("q_num_heads"), None)?;
        let keys = self.heads(keys, op.number("kv_num_heads"), past_keys)?;
        let values = self.heads(values, op.number("kv_num_heads"), past_values)?;
        let cached = past_keys.map_or(0, |past| self.shape(past)[2]);

        let stages = self.scores(
            op,
            queries,
            keys,
            &Masks {
                given,
                lengths,
                cached,
            },
        )?;
        let shared = self.share_heads(values, self.shape(queries)[1])?;
        let mut result = self.builder.matmul(stages[3], shared)?;
        if merges_heads {
            let by_token = self.transposed(result, [0, 2, 1, 3])?;
            result = self.builder.reshape(by_token, &[0, 0, -1])?;
        }
        let stage = stages.get(op.number("qk_matmul_output_mode").unwrap_or(0.0) as usize);
        let stage =
            stage.ok_or_else(|| invalid!("attribute `qk_matmul_output_mode` must be 0 to 3"))?;
        [result, keys, values, *stage]
            .into_iter()
            .map(|output| self.builder.cast(output, dtype))
            .collect()
    }

    /// `x` as `[batch, heads, tokens, features]`, after the tokens of `past`.
    fn heads(
        &mut self,
        mut x: TensorId,
        count: Option<f32>,
        past: Option<TensorId>,
    ) -> Result<TensorId> {
        if let ([_, _, _], Some(count @ 1.0..)) = (self.shape(x), count) {
            let split = self.builder.reshape(x, &[0, 0, count as i64, -1])?;
            x = self.transposed(split, [0, 2, 1, 3])?;
        }
        ensure!(
            self.shape(x).len() == 4,
            "its inputs need four axes, or three and the head counts"
        );
        match past {
            Some(past) => self
                .builder
                .op("Concat", &[past, x], Attributes::new().with("axis", 2)),
            None => Ok(x),
        }
    }

    /// `x` in f32, with each head repeated until there are `count`.
    fn share_heads(&mut self, x: TensorId, count: usize) -> Result<TensorId> {
        let (own, x) = (self.shape(x)[1], self.builder.cast(x, DType::F32)?);
        if own == count {
            return Ok(x);
        }
        ensure!(
            count > 0 && count.is_multiple_of(own),
            "{count} heads cannot share {own}"
        );
        let sources = (0..count).map(|head| (head / (count / own)) as i64);
        let sources = self.constant(ndarray::Array1::from_iter(sources))?;
        self.builder
            .op("Gather", &[x, sources], Attributes::new().with("axis", 1))
    }

    /// The scores when they are scaled, capped, masked, and turned into probabilities.
    fn scores(
        &mut self,
        op: &Op,
        queries: TensorId,
        keys: TensorId,
        masks: &Masks,
    ) -> Result<[TensorId; 4]> {
        let [_, heads, _, features] = self.shape(queries)[..] else {
            unreachable!("`heads` gives four axes")
        };
        let scale = self.constant(arr0(
            op.number("scale").unwrap_or(1.0 / (features as f32).sqrt()),
        ))?;
        let (queries, keys) = (
            self.builder.cast(queries, DType::F32)?,
            self.share_heads(keys, heads)?,
        );
        let keys = self.transposed(keys, [0, 1, 3, 2])?;
        let products = self.builder.matmul(queries, keys)?;
        let scaled = self.builder.mul(products, scale)?;
        let mut capped = scaled;
        if let Some(cap) = op.number("softcap").filter(|&cap| cap > 0.0) {
            let cap = self.constant(arr0(cap))?;
            let shrunk = self.plain("Div", &[scaled, cap])?;
            let bounded = self.plain("Tanh", &[shrunk])?;
            capped = self.builder.mul(bounded, cap)?;
        }
        let Some(bias) = self.bias(op, capped, masks)? else {
            return Ok([scaled, capped, capped, self.builder.softmax(capped)?]);
        };
        // A query that sees no key gives zeros. It goes through the softmax unmasked, to stay finite.
        let (hidden, zero) = (
            self.constant(arr0(f32::NEG_INFINITY))?,
            self.constant(arr0(0f32))?,
        );
        let highest =
            self.builder
                .op("ReduceMax", &[bias], Attributes::new().with("axes", [-1]))?;
        let sees = self.plain("Greater", &[highest, hidden])?;
        let finite_bias = self.plain("Where", &[sees, bias, zero])?;
        let (masked, finite) = (
            self.builder.add(capped, bias)?,
            self.builder.add(capped, finite_bias)?,
        );
        let (probabilities, sees) = (
            self.builder.softmax(finite)?,
            self.builder.cast(sees, DType::F32)?,
        );
        Ok([
            scaled,
            capped,
            masked,
            self.builder.mul(probabilities, sees)?,
        ])
    }

    /// What is added to the scores: minus infinity where a key is hidden.
    fn bias(&mut self, op: &Op, scores: TensorId, masks: &Masks) -> Result<Option<TensorId>> {
        let (hidden, zero) = (
            self.constant(arr0(f32::NEG_INFINITY))?,
            self.constant(arr0(0f32))?,
        );
        let mut bias = None;
        if let Some(mask) = masks.given {
            let mut given = match self.dtype(mask) {
                DType::Bool => self.plain("Where", &[mask, zero, hidden])?,
                _ => self.builder.cast(mask, DType::F32)?,
            };
            let covered = self.shape(given).last().copied().unwrap_or(0);
            if let missing @ 1.. = self.shape(scores)[3].saturating_sub(covered) {
                let (pads, last) = (
                    self.shape_constant(&[0, missing])?,
                    self.constant(ndarray::arr1(&[-1i64]))?,
                );
                given = self.plain("Pad", &[given, pads, hidden, last])?;
            }
            bias = Some(given);
        }
        for visible in self.conditions(op, scores, masks)? {
            bias = Some(self.plain("Where", &[visible, bias.unwrap_or(zero), hidden])?);
        }
        Ok(bias)
    }

    /// The masks that follow from the positions of a query and a key.
    fn conditions(&mut self, op: &Op, scores: TensorId, masks: &Masks) -> Result<Vec<TensorId>> {
        let (query_count, key_count) = (self.shape(scores)[2], self.shape(scores)[3]);
        let (queries, keys) = (self.positions(query_count)?, self.positions(key_count)?);
        let (mut conditions, mut first) = (Vec::new(), self.shape_constant(&[masks.cached])?);
        if let Some(lengths) = masks.lengths {
            let (lengths, count) = (
                self.builder.reshape(lengths, &[-1, 1, 1, 1])?,
                self.shape_constant(&[query_count])?,
            );
            conditions.push(self.plain("Less", &[keys, lengths])?);
            first = self.builder.sub(lengths, count)?;
        }
        let window = |name| op.number(name).filter(|&size| size >= 0.0);
        let ahead = if op.is_set("is_causal") {
            Some(0.0)
        } else {
            window("right_window_size")
        };
        let behind = window("left_window_size").map(|size| -size);
        for (comparison, reach) in [("LessOrEqual", ahead), ("GreaterOrEqual", behind)] {
            if let Some(reach) = reach {
                let (column, reach) = (
                    self.builder.reshape(queries, &[-1, 1])?,
                    self.constant(arr0(reach as i64))?,
                );
                let shift = self.builder.add(first, reach)?;
                let edge = self.builder.add(column, shift)?;
                conditions.push(self.plain(comparison, &[keys, edge])?);
            }
        }
        Ok(conditions)
    }

    fn positions(&mut self, count: usize) -> Result<TensorId> {
        self.constant(ndarray::Array1::from_iter(0..count as i64))
    }

    fn transposed(&mut self, x: TensorId, order: [i64; 4]) -> Result<TensorId> {
        self.builder
            .op("Transpose", &[x], Attributes::new().with("perm", order))
    }
}
