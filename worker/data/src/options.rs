//! The options that choose and prepare data.

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::{Result, anyhow};

use super::decimal::Decimal;
use super::preparation::{Channels, Preparation};
use super::schema::Task;
use crate::arguments::{finite_number, positive_number};

/// The data options that `train`, `evaluate` and `predict` share.
///
/// Each option has a field or a method of its name. So where a message advises `--task` or
/// `--resize`, a program sets [`task`](Self::task) or calls [`resize`](Self::resize).
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
pub struct DataOptions {
    /// A data file or folder [default: the embedded digits]
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// The column or array that holds the labels [default: label, target, class or y]
    #[arg(long, value_name = "NAME")]
    pub label: Option<String>,
    /// What the labels mean [default: judged from the model and the labels]
    #[arg(long, value_enum)]
    pub task: Option<Task>,
    /// The names of the classes, in the order of the model's outputs
    #[arg(
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        allow_hyphen_values = true,
        value_parser = class_name
    )]
    pub classes: Vec<String>,
    /// Use this fraction of the training data as the test split
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    pub holdout: Option<f64>,
    /// Columns of a table to leave out
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    pub(super) ignore: Vec<String>,
    /// Columns of a table to read as categories, whatever they hold [default: those with text]
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    pub(super) categorical: Vec<String>,
    /// Give a table's numbers and regression targets a mean of 0 and a standard deviation of 1
    #[arg(long, alias = "standardise")]
    pub(super) standardize: bool,
    /// The decimal mark of a table [default: judged from its numbers]
    #[arg(long, value_enum)]
    pub(super) decimal: Option<Decimal>,
    #[command(flatten)]
    pub(super) preparation: Preparation,
    #[arg(skip)]
    pub(super) threads: usize,
}

impl DataOptions {
    /// The options of a job that was given only `--data`.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self {
            data: Some(path.into()),
            ..Self::default()
        }
    }

    /// Scales images. `224` sets the shorter side and keeps the middle square, and `"200x300"`
    /// stretches to that height and width.
    pub fn resize(mut self, size: impl Display) -> Result<Self> {
        self.preparation.resize = Some(parsed("resize", size, str::parse)?);
        Ok(self)
    }

    /// Keeps the middle of each image, after any resizing. `size` is as for [`resize`](Self::resize).
    pub fn crop(mut self, size: impl Display) -> Result<Self> {
        self.preparation.crop = Some(parsed("crop", size, str::parse)?);
        Ok(self)
    }

    /// Multiplies the inputs by `factor`. The default is 1/255 for bytes and image files, else 1.
    pub fn scale(mut self, factor: f32) -> Result<Self> {
        self.preparation.scale = Some(parsed("scale", factor, positive_number)?);
        Ok(self)
    }

    /// Subtracts this after scaling: one number, or one for each channel or column.
    pub fn mean(mut self, mean: &[f32]) -> Result<Self> {
        let numbers = mean.iter().map(|it| parsed("mean", it, finite_number));
        self.preparation.mean = numbers.collect::<Result<_>>()?;
        Ok(self)
    }

    /// Then divides by this: one number, or one for each channel or column.
    pub fn std(mut self, std: &[f32]) -> Result<Self> {
        let numbers = std.iter().map(|it| parsed("std", it, positive_number));
        self.preparation.std = numbers.collect::<Result<_>>()?;
        Ok(self)
    }

    /// Says where the data's arrays have their channels.
    #[must_use]
    pub fn channels(mut self, channels: Channels) -> Self {
        self.preparation.channels = Some(channels);
        self
    }

    /// Leaves these columns of a table out.
    #[must_use]
    pub fn ignore(mut self, columns: &[&str]) -> Self {
        self.ignore = columns.iter().map(|&column| column.into()).collect();
        self
    }

    /// Reads these columns of a table as categories, whatever they hold.
    #[must_use]
    pub fn categorical(mut self, columns: &[&str]) -> Self {
        self.categorical = columns.iter().map(|&column| column.into()).collect();
        self
    }

    /// Gives a table's numbers and regression targets a mean of 0 and a standard deviation of 1.
    #[must_use]
    pub fn standardize(mut self) -> Self {
        self.standardize = true;
        self
    }

    /// Reads CSV files and decodes images on this many threads. The default is the caller's alone.
    #[must_use]
    pub fn threads(mut self, count: usize) -> Self {
        self.threads = count;
        self
    }

    /// Says which decimal mark a table has.
    #[must_use]
    pub fn decimal(mut self, mark: Decimal) -> Self {
        self.decimal = Some(mark);
        self
    }
}

/// Checks a program's value as the command line's is checked.
fn parsed<T>(option: &str, value: impl Display, parse: fn(&str) -> Result<T, String>) -> Result<T> {
    parse(&value.to_string()).map_err(|why| anyhow!("{option} cannot be {value}: {why}"))
}

/// The readers trim labels, so a name with spaces round it would match none.
fn class_name(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("expected names with one comma between each two"),
        name => Ok(name.into()),
    }
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|&number| 0.0 < number && number < 1.0);
    number.ok_or("expected a fraction between 0 and 1, such as 0.2")
}
