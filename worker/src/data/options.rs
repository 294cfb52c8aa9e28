//! The options that choose and prepare data.

use std::path::PathBuf;

use super::preparation::Preparation;
use super::schema::Task;
use super::table::Decimal;

/// The data options that `train`, `evaluate` and `predict` share.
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
    /// The decimal mark of a table [default: judged from its numbers]
    #[arg(long, value_enum)]
    pub(super) decimal: Option<Decimal>,
    #[command(flatten)]
    pub(super) preparation: Preparation,
}

impl DataOptions {
    /// The options of a job that was given only `--data`.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self {
            data: Some(path.into()),
            ..Self::default()
        }
    }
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
