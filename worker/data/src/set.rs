//! A split of a data set, fitted to a model.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use super::augment::{Augment, Augmentation, Draw};
use super::encoding::Scale;
use super::holdout::Selection;
pub use super::input::Input;
use super::labels::{Labels, Target};
use super::number::Sample;
use super::preparation::Preparation;
use super::schema::{Columns, InputNeed, Needs, Schema, Task};

/// Samples that can be copied out in any order. It is never empty.
#[derive(Clone)]
pub struct DataSet {
    pub(super) origin: String,
    pub(super) inputs: Vec<Input>,
    pub(super) task: Option<Task>,
    pub(super) labels: Option<Labels>,
    pub(super) columns: Option<Columns>,
    pub(super) class_names: Option<Vec<String>>,
    pub(super) preparation: Preparation,
    pub(super) selection: Selection,
    /// Whether a sample's labels have several axes, as a mask or an image has.
    pub(super) has_label_maps: bool,
    pub(super) augmentation: Option<Augmentation>,
    pub(super) threads: usize,
    pub(super) notes: Vec<String>,
    pub(super) warnings: Vec<String>,
}

impl fmt::Debug for DataSet {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("DataSet").field(&self.describe()).finish()
    }
}

#[expect(clippy::len_without_is_empty, reason = "a data set is never empty")]
impl DataSet {
    /// The count of samples.
    pub fn len(&self) -> usize {
        self.selection.len()
    }

    /// The inputs, in the model's order.
    #[doc(hidden)]
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The shape of one sample of each input, in the model's order.
    pub fn sample_shapes(&self) -> Vec<Vec<usize>> {
        self.inputs
            .iter()
            .map(|input| input.shape.clone())
            .collect()
    }

    /// What there is to predict, if the data has labels.
    pub fn target(&self) -> Option<Target> {
        self.labels.as_ref().map(|labels| labels.target)
    }

    /// Whether the labels could give a class for each pixel or token of a sample.
    #[doc(hidden)]
    pub fn may_have_several_classes(&self) -> bool {
        self.labels
            .as_ref()
            .is_some_and(Labels::may_be_several_classes)
    }

    /// The classes as other tools number them, if their names are numbers and that differs.
    #[doc(hidden)]
    pub fn classes_in_text_order(&self) -> Option<&[String]> {
        self.labels.as_ref()?.text_order.as_deref()
    }

    #[doc(hidden)]
    pub fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        self.warnings.extend(warnings);
    }

    /// The task, where the labels or the model show it.
    #[doc(hidden)]
    pub fn task(&self) -> Option<Task> {
        self.task
    }

    /// The needs that a model has once it is trained on this data, given those it had `before`.
    pub fn needs(&self, before: &Needs) -> Needs {
        let need = |(index, input): (usize, &Input)| InputNeed {
            name: input.name.clone(),
            shape: input.shape.iter().copied().map(Some).collect(),
            channels: input.channels,
            integer: before.inputs.get(index).is_some_and(|need| need.integer),
        };
        let inputs = self.inputs.iter().enumerate().map(need).collect();
        Needs {
            inputs,
            schema: Some(self.schema()),
            ..before.clone()
        }
    }

    /// The names of the classes, where the data or the model gives them.
    pub fn class_names(&self) -> Option<&[String]> {
        self.class_names.as_deref()
    }

    /// What had to be assumed in reading the data. A job shows these to its user.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// What was done to a table's columns, in a line for each thing.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// A sample's row in its file or files, from 0.
    pub fn row(&self, index: usize) -> usize {
        self.selection.row(index)
    }

    /// A sample's path within the data folder, if each sample is a file.
    pub fn file(&self, index: usize) -> Option<&Path> {
        self.inputs[0].supply.file(self.row(index))
    }

    /// Copies one input of the chosen samples to the start of `out`, and zeroes the rest.
    /// Only `f32` gets the scale, mean and std; other types get the numbers as they are stored.
    /// Panics if `out` is too short, or if there is no such input or sample.
    pub fn copy_inputs<T: Sample>(
        &self,
        input: usize,
        rows: impl IntoIterator<Item = usize>,
        out: &mut [T],
    ) -> Result<()> {
        let rows = (rows.into_iter()).map(|index| (self.row(index), Draw::default()));
        self.inputs[input].copy_rows(rows, self.threads, out)
    }

    /// [`Self::copy_inputs`], with the augmentation that the samples get in this epoch.
    #[doc(hidden)]
    pub fn copy_training_inputs<T: Sample>(
        &self,
        input: usize,
        epoch: u64,
        rows: impl Iterator<Item = usize>,
        out: &mut [T],
    ) -> Result<()> {
        let draw = |row| self.augmentation.map(|it| it.draw(epoch, row));
        let rows = rows.map(|index| self.row(index));
        let rows = rows.map(|row| (row, draw(row).unwrap_or_default()));
        self.inputs[input].copy_rows(rows, self.threads, out)
    }

    /// Whether an input's training samples take far longer than a copy.
    #[doc(hidden)]
    pub fn is_slow(&self, input: usize) -> bool {
        let input = &self.inputs[input];
        input.supply.is_slow() || (self.augmentation.is_some() && input.is_image())
    }

    /// Makes [`Self::copy_training_inputs`] change the images at random.
    #[doc(hidden)]
    pub fn augment(&mut self, changes: &[Augment], seed: u64) -> Result<()> {
        ensure!(
            self.inputs.iter().any(Input::is_image),
            "--augment is for images, and the samples of {} are not",
            self.origin
        );
        ensure!(
            !self.has_label_maps,
            "--augment would move the pixels and not their labels. For that, train with \
             popdist.torch.Job (docs/job.md)"
        );
        let (flips, crops) = (
            changes.contains(&Augment::Flip),
            changes.contains(&Augment::Crop),
        );
        self.augmentation = Some(Augmentation { flips, crops, seed });
        Ok(())
    }

    /// Copies the chosen samples' class indices or values to the start of `out`, and zeroes the
    /// rest. Only `f32` values are standardized; other types get them as they are stored.
    /// Panics if the data has no labels or no such sample, or if `out` is too short.
    pub fn copy_targets<T: Sample>(
        &self,
        rows: impl IntoIterator<Item = usize>,
        mut out: &mut [T],
    ) {
        let labels = self.labels.as_ref().expect("the data has labels");
        for index in rows {
            let (sample, rest) = out.split_at_mut(labels.width());
            labels.copy_row(self.selection.row(index), sample);
            let values = T::as_f32(sample).unwrap_or_default();
            for (value, scale) in values.iter_mut().zip(self.target_scales()) {
                *value = scale.standardize(*value);
            }
            out = rest;
        }
        out.fill(T::default());
    }

    /// A model's outputs for whole samples, in the labels' units if those were standardized.
    pub fn in_label_units<'a>(&self, outputs: &'a [f32]) -> Cow<'a, [f32]> {
        match self.target_scales() {
            [] => outputs.into(),
            scales => (outputs.iter().zip(scales.iter().cycle()))
                .map(|(&output, scale)| scale.restore(output))
                .collect(),
        }
    }

    fn target_scales(&self) -> &[Scale] {
        let encoding = self.columns.as_ref().and_then(|it| it.encoding.as_ref());
        encoding.map_or(&[], |encoding| &encoding.target_scales)
    }

    /// What a run folder should remember of this data.
    #[doc(hidden)]
    pub fn schema(&self) -> Schema {
        Schema {
            task: self.task,
            input_shapes: self.sample_shapes(),
            input_channels: self.inputs.iter().map(|input| input.channels).collect(),
            class_names: self.class_names().map(Vec::from),
            columns: self.columns.clone(),
            preparation: self.preparation.clone(),
        }
    }

    /// A short text that changes with the samples and their preparation, but not with their path.
    /// Checkpoints store it, so the recipe must never change.
    pub fn fingerprint(&self) -> String {
        let Preparation {
            resize,
            crop,
            scale,
            mean,
            std,
            ..
        } = &self.preparation;
        let sizes = [resize, crop].map(|size| size.map(String::from));
        let scaling = [scale.as_slice(), mean, std]
            .map(|numbers| Vec::from_iter(numbers.iter().map(|number| number.to_bits())));
        let inputs = Vec::from_iter(
            self.inputs
                .iter()
                .map(|input| (&input.shape, input.supply.checksum())),
        );
        let labels = self
            .labels
            .as_ref()
            .map(|labels| (labels.target.width(), labels.checksum()));
        let recipe = (self.len(), self.row(0), sizes, scaling, inputs, labels);
        let hash = Sha256::digest(serde_json::to_vec(&recipe).expect("it is plain data"));
        hash[..12]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }

    /// One line on what the data is.
    pub fn describe(&self) -> String {
        let shapes = self
            .inputs
            .iter()
            .map(|input| super::shape_text(&input.shape));
        let target = self.target().map_or("no labels".into(), Target::describe);
        let shapes = shapes.collect::<Vec<_>>().join(" and ");
        format!(
            "{}: {} samples of {shapes}, {target}",
            self.origin,
            self.len()
        )
    }
}
