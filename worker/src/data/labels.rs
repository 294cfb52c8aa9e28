//! Turning a file's labels into class indices or regression targets, and checking their range.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::array::{Array, Sample};
use super::schema::Task;

/// The most classes that a data set may have.
pub const CLASSES_MAX: usize = 1 << 17;

/// What a model must predict for each sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// One of this many classes.
    Classes(usize),
    /// This many numbers.
    Values(usize),
}

impl Target {
    /// The width of a model's output for this target.
    pub fn width(self) -> usize {
        match self {
            Self::Classes(width) | Self::Values(width) => width,
        }
    }

    /// The task that has this target.
    pub fn task(self) -> Task {
        match self {
            Self::Classes(_) => Task::Classification,
            Self::Values(_) => Task::Regression,
        }
    }
}

/// Labels as a file holds them.
#[derive(Clone)]
pub struct RawLabels {
    /// Where they are, for messages.
    pub origin: String,
    pub array: Array,
    /// Where labels are text, the names that `array` indexes, in class order.
    pub names: Option<Vec<String>>,
}

/// What is settled before the labels are read, by the model or by the training split.
#[derive(Clone, Copy, Default)]
pub struct Known<'a> {
    pub task: Option<Task>,
    pub width: Option<usize>,
    pub class_names: Option<&'a [String]>,
}

#[derive(Clone)]
pub struct Labels {
    array: Array,
    pub target: Target,
    pub class_names: Option<Vec<String>>,
    /// The class of each number in `array`, where they differ.
    renumbering: Option<HashMap<i64, usize>>,
}

impl RawLabels {
    pub fn new(origin: impl ToString, array: Array) -> Self {
        Self {
            origin: origin.to_string(),
            array,
            names: None,
        }
    }

    pub fn resolve(&self, known: Known) -> Result<Labels> {
        let labels = match known.task.unwrap_or_else(|| self.likely_task()) {
            Task::Regression => self.values(known),
            Task::Classification if self.array.width() > 1 => self.one_hot(known),
            Task::Classification => match &self.names {
                Some(names) => self.named(names, known),
                None => self.indices(known),
            },
        };
        labels.with_context(|| format!("bad labels in {}", self.origin))
    }

    fn labels(&self, target: Target, class_names: Option<&[String]>) -> Labels {
        let (array, class_names) = (self.array.clone(), class_names.map(Vec::from));
        Labels {
            array,
            target,
            class_names,
            renumbering: None,
        }
    }

    fn likely_task(&self) -> Task {
        let mut rows = 0..self.array.rows();
        let classes = match self.array.width() {
            1 => {
                !self.array.element().is_float() || rows.all(|row| is_whole(self.array.get(row, 0)))
            }
            _ => rows.all(|row| hot_index(&self.array, row).is_some()),
        };
        if classes {
            Task::Classification
        } else {
            Task::Regression
        }
    }

    fn values(&self, known: Known) -> Result<Labels> {
        if let Some(names) = &self.names {
            let text = names.iter().find(|name| name.parse::<f64>().is_err());
            bail!(
                "regression needs numbers, and {:?} is a class name",
                text.unwrap_or(&names[0])
            );
        }
        let width = self.array.width();
        let wanted = known.width.unwrap_or(width);
        ensure!(
            width == wanted,
            "each sample has {width} values, and the model predicts {wanted}"
        );
        for row in 0..self.array.rows() {
            let mut values = (0..width).map(|index| self.array.get(row, index));
            if let Some(value) = values.find(|&value| !(value as f32).is_finite()) {
                bail!("the target of sample {row} is {value}, not a finite 32-bit number");
            }
        }
        Ok(self.labels(Target::Values(width), None))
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
                "the label of sample {row} is not one-hot; for other targets give --task regression"
            );
        }
        Ok(self.labels(Target::Classes(width), known.class_names))
    }

    fn named(&self, names: &[String], known: Known) -> Result<Labels> {
        let classes = known.class_names.unwrap_or(names);
        let count = known.width.unwrap_or(classes.len());
        ensure!(
            classes.len() <= count,
            "there are {} classes ({}), and the model has {count}",
            classes.len(),
            super::listed(classes)
        );
        let index: HashMap<_, _> = classes.iter().zip(0..).collect();
        let class_of = |name| match index.get(name) {
            Some(&class) => Ok(class),
            None => bail!(
                "{name:?} is not a class of the model: {}",
                super::listed(classes)
            ),
        };
        let pairs = (0..)
            .zip(names)
            .map(|(number, name)| Ok((number, class_of(name)?)));
        let renumbering = Some(pairs.collect::<Result<_>>()?);
        Ok(Labels {
            renumbering,
            ..self.labels(Target::Classes(count), Some(classes))
        })
    }

    fn indices(&self, known: Known) -> Result<Labels> {
        let limit = known.width.unwrap_or(CLASSES_MAX);
        let (mut seen, mut largest) = (HashSet::new(), (0, 0));
        for row in 0..self.array.rows() {
            let label = self.array.get(row, 0);
            ensure!(
                is_whole(label) && (0.0..limit as f64).contains(&label),
                "label {label} of sample {row} is out of range: classes are numbered from 0{}",
                match known.width {
                    Some(count) => format!(" to {}", count - 1),
                    None => "; if these are quantities, give --task regression".into(),
                }
            );
            if seen.insert(label as usize) && label as usize > largest.0 {
                largest = (label as usize, row);
            }
        }
        // One stray label would otherwise add hundreds of empty classes without a word.
        let (label, row) = largest;
        ensure!(
            known.width.is_some() || known.task.is_some() || label < 2 * seen.len() + 16,
            "label {label} of sample {row} is out of range: only {} different labels occur. Mend \
             it, or say what the labels are with --task classification or --task regression",
            seen.len()
        );
        Ok(self.labels(
            Target::Classes(known.width.unwrap_or(label + 1)),
            known.class_names,
        ))
    }
}

impl Labels {
    /// What these labels settle for another split.
    pub fn known(&self) -> Known<'_> {
        let (task, width) = (Some(self.target.task()), Some(self.target.width()));
        Known {
            task,
            width,
            class_names: self.class_names.as_deref(),
        }
    }

    /// The count of numbers that [`Self::copy_row`] writes.
    pub fn width(&self) -> usize {
        match self.target {
            Target::Classes(_) => 1,
            Target::Values(width) => width,
        }
    }

    pub fn copy_row<T: Sample>(&self, row: usize, out: &mut [T]) {
        match self.target {
            Target::Classes(_) => out[0] = T::from_integer(self.class(row) as i64),
            Target::Values(_) => self.array.copy_row(row, out),
        }
    }

    fn class(&self, row: usize) -> usize {
        match &self.renumbering {
            Some(classes) => classes[&(self.array.get(row, 0) as i64)],
            None if self.array.width() == 1 => self.array.get(row, 0) as usize,
            None => hot_index(&self.array, row).expect("checked when the labels were read"),
        }
    }

    pub fn checksum(&self) -> u32 {
        self.array.checksum()
    }
}

fn is_whole(value: f64) -> bool {
    value.fract() == 0.0
}

/// The place of the only 1 in a row of zeros.
fn hot_index(array: &Array, row: usize) -> Option<usize> {
    let mut set = (0..array.width()).filter(|&index| array.get(row, index) != 0.0);
    set.next()
        .filter(|&index| array.get(row, index) == 1.0 && set.next().is_none())
}
