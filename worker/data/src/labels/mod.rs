//! Turning a file's labels into class indices or regression targets, and checking their range.

mod several;
mod target;

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, anyhow, bail, ensure};
use unicode_normalization::UnicodeNormalization;

use super::array::Array;
use super::listed;
use super::number::Sample;
use super::raw::{CLASSES_MAX, RawLabels};
use super::schema::{OutputForm, Task};
pub use target::{IGNORED, Tags, Target};

/// What is settled before the labels are read: by an option, the model or the training split.
#[derive(Clone, Copy, Default)]
pub struct Known<'a> {
    pub task: Option<Task>,
    pub width: Option<usize>,
    pub class_names: Option<&'a [String]>,
    /// Whether any whole numbers are classes, however far apart.
    pub any_number_is_a_class: bool,
    pub output: Option<&'a OutputForm>,
}

impl Known<'_> {
    /// Whether the model's output has an axis for this many classes, beside others.
    pub fn has_axis_of(self, classes: usize) -> bool {
        let shape = self.output.map_or(&[][..], |output| &output.shape);
        shape.len() > 1 && shape.iter().any(|&size| size.max(2) == classes)
    }
}

#[derive(Clone)]
pub struct Labels {
    array: Array,
    pub target: Target,
    pub class_names: Option<Vec<String>>,
    /// The class of each number in `array`, where they differ.
    renumbering: Option<HashMap<i64, usize>>,
    /// Why the labels might not be the quantities that they were taken for.
    pub assumption: Option<&'static str>,
    /// The names in the order of their text, if they are numbers and that is not their order here.
    pub text_order: Option<Vec<String>>,
    /// The output that they were matched to.
    output: Option<OutputForm>,
}

const WHOLE_NUMBERS: &str = "each sample has several whole numbers as labels. They are taken for \
    quantities, with the squared error as the loss, and not for the classes of pixels or tokens. If \
    that is right, give --task regression";
const ZEROS_AND_ONES: &str = "the labels are all 0 or 1. They are taken for quantities, with the \
    squared error as the loss. If that is right, give --task regression; if the model gives one \
    logit, give --task classification";
const SHARES: &str = "each sample's labels sum to 1. They are taken for quantities, with the squared \
    error as the loss, and not for the probabilities of classes. If that is right, give --task \
    regression";

impl RawLabels {
    pub fn resolve(&self, known: Known) -> Result<Labels> {
        let labels = self
            .read(known)
            .with_context(|| format!("bad labels in {}", self.origin))?;
        let output = known.output.cloned();
        Ok(Labels { output, ..labels })
    }

    fn read(&self, known: Known) -> Result<Labels> {
        if let Some(tags) = self.tags(known)? {
            return Ok(tags);
        }
        match known.task.unwrap_or_else(|| self.likely_task(known)) {
            Task::Regression => self.values(known),
            Task::MultiLabel => self.flags(known),
            Task::Classification if known.width == Some(1) => Err(anyhow!(
                "they are classes, and the model has one output: if that is a logit, give --task \
                 classification"
            )),
            Task::Classification if self.array.width() > 1 => self.one_hot(known),
            Task::Classification | Task::Tagging => match &self.names {
                Some(names) => self.named(names, known).map(|labels| Labels {
                    text_order: self
                        .text_order(names)
                        .filter(|_| known.class_names.is_none()),
                    ..labels
                }),
                None => self.numbered(known),
            },
        }
    }

    fn labels(&self, target: Target, class_names: Option<&[String]>) -> Labels {
        let (array, class_names) = (self.array.clone(), class_names.map(Vec::from));
        Labels {
            array,
            target,
            class_names,
            renumbering: None,
            assumption: None,
            text_order: None,
            output: None,
        }
    }

    fn likely_task(&self, known: Known) -> Task {
        if self.look_like_flags(known) {
            return Task::MultiLabel;
        }
        let rows = self.array.rows();
        let count = |fits: &dyn Fn(usize) -> bool| (0..rows).filter(|&row| fits(row)).count();
        // The majority of rows decides, so a damaged label is an error and not a change of task.
        let classes = match (self.array.width(), known.width) {
            _ if self.names.is_some() => true,
            (1, Some(width)) => width > 1,
            (1, None) => 20 * count(&|row| !is_whole(self.array.get(row, 0))) < rows,
            _ => 2 * count(&|row| hot_index(&self.array, row).is_some()) > rows,
        };
        if classes {
            Task::Classification
        } else {
            Task::Regression
        }
    }

    fn values(&self, known: Known) -> Result<Labels> {
        if let Some(names) = &self.names {
            bail!(
                "regression needs numbers, and these are class names: {}",
                listed(names)
            );
        }
        let width = self.array.width();
        let wanted = known.width.unwrap_or(width);
        ensure!(
            width == wanted,
            "each sample has {width} values, and the model predicts {wanted}{}",
            if width > 1 && wanted.is_multiple_of(width) {
                ". A class for each pixel or token needs whole numbers, on the output's other axes"
            } else {
                ""
            }
        );
        for row in 0..self.array.rows() {
            let mut values = (0..width).map(|index| self.array.get(row, index));
            if let Some(value) = values.find(|&value| !(value as f32).is_finite()) {
                bail!("the target of sample {row} is {value}, not a finite 32-bit number");
            }
        }
        Ok(Labels {
            array: self.in_order_of_output(known)?,
            assumption: known
                .task
                .is_none()
                .then(|| self.doubt_as_values())
                .flatten(),
            ..self.labels(Target::Values(width), None)
        })
    }

    fn doubt_as_values(&self) -> Option<&'static str> {
        let (array, width) = (&self.array, self.array.width());
        let row = |row| (0..width).map(move |index| array.get(row, index));
        let all = |fits: fn(f64) -> bool| (0..array.rows()).flat_map(row).all(fits);
        if all(|value| value == 0.0 || value == 1.0) {
            return Some(ZEROS_AND_ONES);
        }
        let sums_to_one = |at| (row(at).sum::<f64>() - 1.0).abs() < 1e-3;
        match width {
            1 => None,
            _ if all(is_whole) => Some(WHOLE_NUMBERS),
            _ => {
                (all(|value| value >= 0.0) && (0..array.rows()).all(sums_to_one)).then_some(SHARES)
            }
        }
    }

    /// Keras and torchvision sort numbered folders as text, with 10 before 2.
    fn text_order(&self, names: &[String]) -> Option<Vec<String>> {
        let mut sorted = names.to_vec();
        sorted.sort();
        let differs =
            are_numbers(names) && !sorted.is_sorted_by_key(|name| name.parse::<i64>().ok());
        (differs && !self.names_in_class_order).then_some(sorted)
    }

    fn one_hot(&self, known: Known) -> Result<Labels> {
        let width = self.array.width();
        let wanted = known.width.unwrap_or(width);
        ensure!(
            width == wanted,
            "they are one-hot over {width} classes, and the model has {wanted}"
        );
        if let Some(row) = (0..self.array.rows()).find(|&row| hot_index(&self.array, row).is_none())
        {
            bail!(
                "the label of sample {row} is not one-hot. If a sample may have several labels or none, give --task multi-label; for quantities, give --task regression"
            );
        }
        Ok(self.labels(Target::Classes(width), known.class_names))
    }

    fn named(&self, names: &[String], known: Known) -> Result<Labels> {
        let numbers: Option<Vec<i64>> = names.iter().map(|name| name.parse().ok()).collect();
        let as_indices = numbers
            .as_ref()
            .and_then(|numbers| index_count(numbers, known));
        if let (Some(numbers), Some(count)) = (&numbers, as_indices) {
            let renumbering = Some(
                (0..)
                    .zip(numbers.iter().map(|&class| class as usize))
                    .collect(),
            );
            return Ok(Labels {
                renumbering,
                ..self.labels(Target::Classes(count), known.class_names)
            });
        }
        let mut own = names.to_vec();
        if !self.names_in_class_order {
            // Text sorts as Python sorts it, which is how Keras and torchvision number classes.
            own.sort_by_key(|name| (numbers.as_ref().and(name.parse::<i64>().ok()), name.clone()));
        }
        let classes = known.class_names.unwrap_or(&own);
        let count = known.width.unwrap_or(classes.len());
        ensure!(
            classes.len() == count,
            "there are {} classes ({}), and the model has {count}. If some are only absent, name \
             them all, in order, with --classes",
            classes.len(),
            listed(classes)
        );
        self.renumbered((0..).zip(names.iter().cloned()), classes)
    }

    /// Labels whose numbers stand for names, each of which must be one of `classes`.
    fn renumbered(
        &self,
        names: impl Iterator<Item = (i64, String)>,
        classes: &[String],
    ) -> Result<Labels> {
        let mut index: HashMap<_, _> = classes
            .iter()
            .map(|name| name.to_lowercase())
            .zip(0..)
            .collect();
        index.extend(classes.iter().cloned().zip(0..));
        let class_of = |name: String| match index.get(&name).or(index.get(&name.to_lowercase())) {
            Some(&class) => Ok(class),
            None => bail!(
                "label {name:?} is out of range: the classes are {}",
                listed(classes)
            ),
        };
        let pairs = names.map(|(number, name)| Ok((number, class_of(name)?)));
        let renumbering = Some(pairs.collect::<Result<_>>()?);
        Ok(Labels {
            renumbering,
            ..self.labels(Target::Classes(classes.len()), Some(classes))
        })
    }

    fn numbered(&self, known: Known) -> Result<Labels> {
        let first_rows = self.first_row_of_each_label()?;
        let numbers: Vec<i64> = first_rows.keys().copied().collect();
        if let Some(count) = index_count(&numbers, known) {
            return Ok(self.labels(Target::Classes(count), known.class_names));
        }
        let names: Vec<String> = numbers.iter().map(i64::to_string).collect();
        let own_classes = (known.any_number_is_a_class || numbers == [-1, 1])
            && known.class_names.is_none()
            && known.width.is_none_or(|width| width == names.len());
        if own_classes || known.class_names.is_some_and(are_numbers) {
            let classes = known.class_names.unwrap_or(&names);
            return self.renumbered(numbers.into_iter().zip(names.clone()), classes);
        }
        let label = if numbers[0] < 0 {
            numbers[0]
        } else {
            numbers[numbers.len() - 1]
        };
        let problem = format!(
            "label {label} of sample {} is out of range",
            first_rows[&label]
        );
        match known.width {
            Some(count) => bail!("{problem}: the classes are numbered 0 to {}", count - 1),
            None => bail!(
                "{problem}: classes are numbered from 0, and {} different labels occur. Mend it, or \
                 say what the labels are with --task classification or --task regression",
                numbers.len()
            ),
        }
    }

    fn first_row_of_each_label(&self) -> Result<BTreeMap<i64, usize>> {
        let mut first_rows = BTreeMap::new();
        for row in 0..self.array.rows() {
            let label = self.array.get(row, 0);
            ensure!(
                is_whole(label),
                "label {label} of sample {row} is out of range: a class is a whole number. For \
                 quantities, give --task regression"
            );
            first_rows.entry(label as i64).or_insert(row);
            ensure!(
                first_rows.len() <= CLASSES_MAX,
                "there are over {CLASSES_MAX} classes; for quantities, give --task regression"
            );
        }
        Ok(first_rows)
    }
}

/// The count of classes, if these distinct labels can be taken as class indices.
fn index_count(labels: &[i64], known: Known) -> Option<usize> {
    let (&smallest, &largest) = (labels.iter().min()?, labels.iter().max()?);
    // Without a bound, one stray label would add hundreds of empty classes and no error.
    let limit = known.width.unwrap_or(2 * labels.len() + 16);
    let fits =
        smallest >= 0 && (largest as usize) < limit && !known.class_names.is_some_and(are_numbers);
    fits.then(|| known.width.unwrap_or(largest as usize + 1))
}

fn are_numbers(names: &[String]) -> bool {
    names.iter().all(|name| name.parse::<i64>().is_ok())
}

impl Labels {
    /// What another split's labels must agree with.
    pub fn known(&self) -> Known<'_> {
        let (task, width) = (Some(self.target.task()), Some(self.target.width()));
        Known {
            task,
            width,
            class_names: self.class_names.as_deref(),
            output: self.output.as_ref(),
            ..Known::default()
        }
    }

    /// Whether a sample's numbers could each be a class, though they are not read so.
    pub fn may_be_several_classes(&self) -> bool {
        self.array.width() > 1
            && (!matches!(self.target, Target::Values(_)) || self.assumption == Some(WHOLE_NUMBERS))
    }

    /// The count of numbers that [`Self::copy_row`] writes.
    pub fn width(&self) -> usize {
        self.target.labels()
    }

    pub fn copy_row<T: Sample>(&self, row: usize, out: &mut [T]) {
        match self.target {
            Target::Classes(_) => out[0] = T::from_integer(self.class(row) as i64),
            Target::Values(_) | Target::Flags(_) => self.array.copy_row(row, out),
            Target::Tags(tags) => {
                for (index, out) in out.iter_mut().enumerate() {
                    let label = self.array.get(row, index) as i64;
                    *out = T::from_integer(if several::is_ignored(label, tags) {
                        IGNORED
                    } else {
                        label
                    });
                }
            }
        }
    }

    /// One of a sample's [`Target::Values`].
    #[inline]
    pub(crate) fn value(&self, row: usize, index: usize) -> f32 {
        self.array.get(row, index) as f32
    }

    fn class(&self, row: usize) -> usize {
        match &self.renumbering {
            Some(classes) => classes[&(self.array.get(row, 0) as i64)],
            None if self.array.width() == 1 => self.array.get(row, 0) as usize,
            None => hot_index(&self.array, row).expect("checked when the labels were read"),
        }
    }

    pub fn checksum(&self) -> u32 {
        match self.target {
            Target::Values(_) => return self.array.checksum(),
            // So that a run that took the same numbers for quantities cannot go on with another loss.
            Target::Flags(_) | Target::Tags(_) => return !self.array.checksum(),
            Target::Classes(_) => {}
        }
        let mut sum = crc32fast::Hasher::new();
        (0..self.array.rows()).for_each(|row| sum.update(&(self.class(row) as u32).to_le_bytes()));
        sum.finalize()
    }
}

/// A warning, if two class names differ only as typing slips make them differ.
pub fn names_alike(names: &[String]) -> Option<String> {
    let mut seen = HashMap::new();
    names.iter().find_map(|name| {
        let letters = name
            .trim_end_matches('.')
            .nfkc()
            .filter(|letter| !letter.is_whitespace());
        let other = seen.insert(String::from_iter(letters).to_lowercase(), name)?;
        Some(format!("{other:?} and {name:?} are taken as two classes"))
    })
}

pub fn is_whole(value: f64) -> bool {
    value.fract() == 0.0
}

/// The place of the only 1 in a row of zeros.
fn hot_index(array: &Array, row: usize) -> Option<usize> {
    let mut set = (0..array.width()).filter(|&index| array.get(row, index) != 0.0);
    set.next()
        .filter(|&index| array.get(row, index) == 1.0 && set.next().is_none())
}
