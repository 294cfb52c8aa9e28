//! Runs a model at the batch size that it was saved with, several times within one graph.
//!
//! The batch is divided into parts of that size, and each op that depends on the samples is added
//! once for each part. The last part is filled up with the first sample, whose results are dropped.

use super::import::Importer;
use super::{Model, Op};
use crate::error::{Result, ensure};
use crate::{Attributes, TensorId};
use ndarray::Array1;
use std::collections::HashMap;

/// A graph of more ops would take minutes to plan.
const MOST_OPS: usize = 1 << 17;

struct Parts {
    saved: usize,
    wanted: usize,
    /// The tensors that differ from part to part.
    tensors: HashMap<String, Vec<TensorId>>,
}

impl Model {
    /// `declared` are `shapes` with the batch size that the model was saved with.
    pub(super) fn import_repeatedly(
        &self,
        shapes: &[Vec<usize>],
        declared: &[Vec<usize>],
    ) -> Result<Importer> {
        let mut parts = Parts {
            saved: declared[0][0],
            wanted: shapes[0][0],
            tensors: HashMap::new(),
        };
        let most = (MOST_OPS / self.ops.len().max(1)).max(1) * parts.saved;
        ensure!(
            parts.wanted <= most,
            "by running several times, it takes at most {most}"
        );
        let mut importer = self.import_sources(shapes)?;
        for (port, shapes) in self.inputs.iter().zip(shapes.iter().zip(declared)) {
            if shapes.0 != shapes.1 {
                parts.divide(&mut importer, &port.name)?;
            }
        }
        self.import_ops(&mut importer, &mut |importer, op| {
            let is_output = self.outputs.iter().any(|port| port.name == op.output());
            match parts.takes_whole_batch(importer, op, is_output) {
                true => parts.add_once(importer, op),
                false => parts.add_for_each(importer, op),
            }
        })?;
        for port in &self.outputs {
            if !importer.ids.contains_key(&port.name) {
                let whole = parts.join(&mut importer, &port.name)?;
                importer.define(&port.name, whole)?;
            }
        }
        self.mark_outputs(importer)
    }
}

impl Parts {
    fn count(&self) -> usize {
        self.wanted.div_ceil(self.saved)
    }

    /// Divides a tensor that has the same number of rows for each sample.
    fn divide(&mut self, importer: &mut Importer, name: &str) -> Result<()> {
        let mut whole = importer.find(name)?;
        let rows = importer.shape(whole)[0];
        let each = rows / self.wanted;
        let filled = self.count() * self.saved * each;
        if filled > rows {
            let sources = (0..filled).map(|row| if row < rows { row } else { row % each } as i64);
            let sources = importer.constant(Array1::from_iter(sources))?;
            whole = importer.plain("Gather", &[whole, sources])?;
        }
        let parts =
            importer
                .builder
                .node("Split", &[Some(whole)], Attributes::new(), self.count())?;
        self.tensors.insert(name.to_owned(), parts);
        Ok(())
    }

    /// The rows of the real samples, from all parts.
    fn join(&self, importer: &mut Importer, name: &str) -> Result<TensorId> {
        let parts = &self.tensors[name];
        let rows = importer.shape(parts[0])[0] / self.saved * self.wanted;
        let all = importer
            .builder
            .op("Concat", parts, Attributes::new().with("axis", 0))?;
        let bounds = [
            importer.shape_constant(&[0])?,
            importer.shape_constant(&[rows])?,
        ];
        importer.plain("Slice", &[all, bounds[0], bounds[1]])
    }

    /// In training, a batch norm needs the whole batch. And whoever takes the logits from before a
    /// final softmax or sigmoid needs them in one tensor.
    fn takes_whole_batch(&self, importer: &Importer, op: &Op, is_output: bool) -> bool {
        let Some(parts) = self.tensors.get(op.input(0)) else {
            return false;
        };
        let shape = importer.shape(parts[0]);
        let is_along_rows = op
            .number("axis")
            .is_some_and(|axis| axis == 0.0 || axis == -(shape.len() as f32));
        let wants_it = match &*op.op_type {
            "BatchNormalization" => op.outputs.len() == 1,
            "LogSoftmax" | "Softmax" => is_output && shape.len() > 1 && !is_along_rows,
            "Sigmoid" => is_output,
            _ => false,
        };
        wants_it
            && shape
                .first()
                .is_some_and(|rows| rows.is_multiple_of(self.saved))
            && op.inputs[1..]
                .iter()
                .all(|name| !self.tensors.contains_key(name))
    }

    fn add_once(&mut self, importer: &mut Importer, op: &Op) -> Result<()> {
        let mut inputs = self.inputs(importer, op, 0)?;
        inputs[0] = Some(self.join(importer, op.input(0))?);
        let outputs = importer.add(op, inputs)?;
        importer.define_outputs(op, &outputs)?;
        self.divide(importer, op.output())
    }

    fn add_for_each(&mut self, importer: &mut Importer, op: &Op) -> Result<()> {
        let varies = op.inputs.iter().any(|name| self.tensors.contains_key(name));
        for part in 0..self.count() {
            let inputs = self.inputs(importer, op, part)?;
            let outputs = importer.add(op, inputs)?;
            let is_constant =
                |id: &TensorId| importer.builder.graph().tensors[id.index].value().is_some();
            if !varies || outputs.iter().all(is_constant) {
                return importer.define_outputs(op, &outputs);
            }
            for (name, id) in op.outputs.iter().zip(outputs).filter(|it| !it.0.is_empty()) {
                self.tensors.entry(name.clone()).or_default().push(id);
            }
        }
        Ok(())
    }

    fn inputs(&self, importer: &Importer, op: &Op, part: usize) -> Result<Vec<Option<TensorId>>> {
        let find = |name: &String| match self.tensors.get(name) {
            Some(parts) => Ok(Some(parts[part])),
            None => (!name.is_empty()).then(|| importer.find(name)).transpose(),
        };
        op.inputs.iter().map(find).collect()
    }
}
