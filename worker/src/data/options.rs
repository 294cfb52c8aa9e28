//! The options that choose and prepare data, and the loading that they drive.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::holdout::{Holdout, Selection};
use super::labels::{Known, Labels};
use super::schema::{Needs, Task};
use super::set::DataSet;
use super::source::{self, Split};

/// The data options that `train`, `evaluate` and `predict` share.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct DataOptions {
    /// A data file or folder [default: the embedded digits]
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// What the labels mean [default: judged from the model and the labels]
    #[arg(long, value_enum)]
    pub task: Option<Task>,
    /// Use this fraction of the training data as the test split
    #[arg(long, value_name = "FRACTION")]
    pub holdout: Option<f64>,
}

/// The data of a training job.
pub struct Splits {
    /// It always has targets.
    pub train: DataSet,
    /// It has the shapes and targets of `train`.
    pub test: Option<DataSet>,
}

impl DataOptions {
    /// Loads the training split, and the test split if there is one.
    pub fn load_splits(&self, needs: &Needs) -> Result<Splits> {
        let task = self.task.or(needs.task);
        let mut train = self.load(
            Split::Train,
            Known {
                task,
                ..Known::default()
            },
        )?;
        let test = if let Some(fraction) = self.holdout {
            let holdout = Holdout::new(train.len(), fraction)?;
            train.selection = Selection::Kept(holdout);
            DataSet {
                selection: Selection::Held(holdout),
                ..train.clone()
            }
        } else {
            self.load(
                Split::Test,
                train.labels.as_ref().map(Labels::known).unwrap_or_default(),
            )?
        };
        Ok(Splits {
            train,
            test: Some(test),
        })
    }

    /// Loads the test split, or the only one.
    pub fn load_test(&self, needs: &Needs) -> Result<DataSet> {
        let task = self.task.or(needs.task);
        self.load(
            Split::Test,
            Known {
                task,
                width: needs.outputs,
                class_names: None,
            },
        )
    }

    fn load(&self, split: Split, known: Known) -> Result<DataSet> {
        let raw = match &self.data {
            Some(folder) => source::folder(folder, split)?,
            None => source::digits(split)?,
        };
        let rows = raw.inputs[0].1.rows();
        if let Some(count) = raw.labels.as_ref().map(|labels| labels.array.rows()) {
            ensure!(
                count == rows,
                "{} has {rows} samples and {count} labels",
                raw.origin
            );
        }
        Ok(DataSet {
            inputs: raw
                .inputs
                .iter()
                .map(|(name, array)| super::fit::input(name, array))
                .collect(),
            labels: raw.labels.map(|labels| labels.resolve(known)).transpose()?,
            origin: raw.origin,
            columns: None,
            selection: Selection::All(rows),
        })
    }
}
