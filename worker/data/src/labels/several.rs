//! Labels that come several to a sample: a class for each pixel or token, or a 0 or 1 for each output.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::{IGNORED, Known, Labels, Tags, Target, hot_index, is_whole};
use crate::array::Array;
use crate::raw::{CLASSES_MAX, RawLabels};
use crate::schema::{OutputForm, Task};
use crate::shape_text;

/// What masks of bytes mark ignored pixels with. It is a class if a model has that many.
const IGNORED_BYTE: i64 = 255;

pub(super) fn is_ignored(label: i64, tags: Tags) -> bool {
    label == IGNORED || (label == IGNORED_BYTE && tags.classes() as i64 <= label)
}

fn long_axes(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size > 1).collect()
}

impl OutputForm {
    /// How it scores labels of `shape`, if it has one axis more than they have.
    fn tags_for(&self, shape: &[usize]) -> Option<Tags> {
        let positions = shape.iter().product();
        let along = |axis: usize| {
            let others = long_axes(&[&self.shape[..axis], &self.shape[axis + 1..]].concat());
            // A table has an image's labels in one row.
            let is_flat = shape.len() == 1 && others.iter().product::<usize>() == positions;
            (is_flat || others == long_axes(shape)).then_some(Tags {
                positions,
                scores: self.shape[axis],
                axis,
                is_mask: others.len() > 1,
            })
        };
        // Tokens usually come before their classes, and pixels after theirs.
        let last = self.shape.len().checked_sub(1)?;
        let usual = if last == 1 { [last, 0] } else { [0, last] };
        self.feature_axis.into_iter().chain(usual).find_map(along)
    }
}

impl RawLabels {
    /// The labels as classes of pixels or tokens, if that is what they and the model show.
    pub(super) fn tags(&self, known: Known) -> Result<Option<Labels>> {
        let (shape, is_stated) = (self.array.shape(), known.task == Some(Task::Tagging));
        let may_be = self.names.is_none()
            && self.array.width() > 1
            && matches!(
                known.task,
                None | Some(Task::Classification | Task::Tagging)
            );
        let tags = known
            .output
            .filter(|_| may_be)
            .and_then(|output| output.tags_for(&shape));
        let Some(tags) = tags else {
            ensure!(
                !is_stated,
                "a class for each pixel or token needs a model file whose output has the labels' \
                 axes and one for the classes. A sample's labels have shape {}{}",
                shape_text(&shape),
                known.output.map_or(String::new(), |output| format!(
                    ", and its output {}",
                    shape_text(&output.shape)
                ))
            );
            return Ok(None);
        };
        let Some(first_rows) = first_row_of_each_number(&self.array) else {
            ensure!(
                !is_stated,
                "the class of a pixel or token must be a whole number"
            );
            return Ok(None);
        };
        let classes = tags.classes();
        let is_class = |label: &i64| (0..classes as i64).contains(label);
        let stray = first_rows
            .iter()
            .find(|(label, _)| !is_class(label) && !is_ignored(**label, tags));
        // With one score for each label, they may just as well be quantities or flags.
        let ignores_some = !first_rows.keys().all(is_class);
        if tags.scores == 1 && !is_stated && (stray.is_some() || !(tags.is_mask || ignores_some)) {
            return Ok(None);
        }
        if let Some((label, row)) = stray {
            bail!(
                "label {label} of sample {row} is out of range: the model gives each pixel or token \
                 one of the classes 0 to {}, and -100 or 255 marks one to ignore. For quantities, \
                 give --task regression",
                classes - 1
            );
        }
        ensure!(
            is_stated || !ignores_some || !first_rows.keys().eq(&[0, IGNORED_BYTE]),
            "they are all 0 or 255, and 255 marks a pixel to ignore: save the masks with 0 and 1. \
             For quantities, give --task regression"
        );
        ensure!(
            first_rows.keys().any(is_class),
            "every pixel or token is marked to be ignored"
        );
        check_names(known, classes)?;
        Ok(Some(self.labels(Target::Tags(tags), known.class_names)))
    }

    /// Whether the rows hold 0s and 1s, and are not one-hot rows of which a few are damaged.
    pub(super) fn look_like_flags(&self, known: Known) -> bool {
        let (array, rows) = (&self.array, self.array.rows());
        if array.width() == 1 || first_other_than_flags(array).is_some() {
            return false;
        }
        let others = (0..rows)
            .filter(|&row| hot_index(array, row).is_none())
            .count();
        let is_expected = known.output.is_some_and(|output| output.ends_in_sigmoid);
        2 * others >= rows || (others > 1 && 50 * others > rows) || (others > 0 && is_expected)
    }

    pub(super) fn flags(&self, known: Known) -> Result<Labels> {
        ensure!(
            self.names.is_none(),
            "--task multi-label needs a 0 or a 1 for each label, not names"
        );
        if let Some((row, value)) = first_other_than_flags(&self.array) {
            bail!("sample {row} has the label {value}, and each of several labels must be 0 or 1");
        }
        let width = self.array.width();
        let wanted = known.width.unwrap_or(width);
        ensure!(
            width == wanted,
            "each sample has {width} labels, and the model predicts {wanted}"
        );
        check_names(known, width)?;
        Ok(Labels {
            array: self.in_order_of_output(known)?,
            ..self.labels(Target::Flags(width), known.class_names)
        })
    }

    /// Labels that have a number for each of the model's outputs, with their axes in its order.
    pub(super) fn in_order_of_output(&self, known: Known) -> Result<Array> {
        let shape = self.array.shape();
        let (own, wanted) = (
            long_axes(&shape),
            long_axes(known.output.map_or(&[], |it| &it.shape)),
        );
        let is_comparable = own.len() > 1
            && wanted.len() > 1
            && wanted.iter().product::<usize>() == self.array.width();
        if !is_comparable || own == wanted {
            return Ok(self.array.clone());
        }
        let fits = |order: &[usize; 3]| {
            own.len() == 3 && shape.len() == 3 && order.map(|axis| shape[axis]) == wanted[..]
        };
        match [[2, 0, 1], [1, 2, 0]].into_iter().find(fits) {
            Some(order) => Ok(self.array.permuted(order)),
            None => bail!(
                "they have shape {}, and the model's output has {}: transpose them to match, or \
                 flatten them if they are in its order",
                shape_text(&own),
                shape_text(&wanted)
            ),
        }
    }
}

fn check_names(known: Known, count: usize) -> Result<()> {
    let names = known.class_names.map_or(count, <[_]>::len);
    ensure!(
        names == count,
        "--classes has {names} names, and there are {count} classes"
    );
    Ok(())
}

/// It is `None` unless all are whole, and few enough to be classes.
fn first_row_of_each_number(array: &Array) -> Option<BTreeMap<i64, usize>> {
    let (mut first_rows, mut values) = (BTreeMap::new(), vec![0.0; array.width()]);
    for row in 0..array.rows() {
        array.copy_row(row, &mut values);
        for run in values.chunk_by(|a, b| a == b) {
            if !is_whole(run[0]) || first_rows.len() > CLASSES_MAX {
                return None;
            }
            first_rows.entry(run[0] as i64).or_insert(row);
        }
    }
    Some(first_rows)
}

fn first_other_than_flags(array: &Array) -> Option<(usize, f64)> {
    let mut values = vec![0.0; array.width()];
    (0..array.rows()).find_map(|row| {
        array.copy_row(row, &mut values);
        let other = values.iter().find(|&&value| value != 0.0 && value != 1.0);
        Some((row, *other?))
    })
}
