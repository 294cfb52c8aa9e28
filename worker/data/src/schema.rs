//! What a model asks of its data, and what a run folder remembers of the data it was trained on.

use serde::{Deserialize, Serialize};

use super::encoding::Encoding;
use super::preparation::{Channels, Preparation};

/// What the targets mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Task {
    /// Each sample belongs to one class.
    Classification,
    /// Each sample has one or more numbers to predict.
    Regression,
    /// Each pixel or token of a sample belongs to one class.
    #[value(alias = "segmentation")]
    Tagging,
    /// Each sample has any number of labels, given as a 0 or a 1 for each.
    MultiLabel,
}

/// What a model asks of its data. The default asks nothing: the model is built to fit the data.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Needs {
    /// The model's inputs, in order.
    pub inputs: Vec<InputNeed>,
    /// The count of classes that the model tells apart, or of values that it predicts.
    pub outputs: Option<usize>,
    /// The task, where the model or its loss settles it.
    pub task: Option<Task>,
    /// The data that the model was trained on.
    #[doc(hidden)]
    pub schema: Option<Schema>,
    #[doc(hidden)]
    pub own_scaling: Option<OwnScaling>,
    #[doc(hidden)]
    pub output: Option<OutputForm>,
}

/// What a model's first output is like, for one sample.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct OutputForm {
    pub shape: Vec<usize>,
    /// The axis that the last layer's features lie along, if the graph shows it.
    pub feature_axis: Option<usize>,
    pub ends_in_sigmoid: bool,
}

/// What a model does to its input before its first layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum OwnScaling {
    /// It scales or centres numbers from 0 to 255.
    TakesBytes,
    /// It subtracts a mean from numbers between 0 and 1.
    Standardises,
}

impl Needs {
    /// The needs of a model that has these inputs, and asks nothing else.
    pub fn of_inputs(inputs: impl IntoIterator<Item = InputNeed>) -> Self {
        Self {
            inputs: inputs.into_iter().collect(),
            ..Self::default()
        }
    }
}

/// One input of a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InputNeed {
    /// The model's name for it.
    pub name: String,
    /// The shape of one sample; `None` is an axis of any length.
    pub shape: Vec<Option<usize>>,
    /// Where it has the channels of an image, if the model says.
    pub channels: Option<Channels>,
    /// Whether it takes whole numbers, such as token ids.
    pub integer: bool,
}

impl InputNeed {
    /// An input that takes floats of a fixed shape.
    pub fn new(name: &str, shape: &[usize]) -> Self {
        Self {
            name: name.into(),
            shape: shape.iter().copied().map(Some).collect(),
            channels: None,
            integer: false,
        }
    }
}

/// The names and preparation of a run's data, kept so that later jobs read new data the same way.
/// It is stored in `run.json`, under that file's version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[doc(hidden)]
pub struct Schema {
    pub(super) task: Option<Task>,
    pub(super) input_shapes: Vec<Vec<usize>>,
    pub(super) input_channels: Vec<Option<Channels>>,
    pub(super) class_names: Option<Vec<String>>,
    pub(super) columns: Option<Columns>,
    pub(super) preparation: Preparation,
}

/// The columns of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Columns {
    pub features: Vec<String>,
    pub labels: Vec<String>,
    /// A run folder of version 1 has none.
    pub encoding: Option<Encoding>,
}

impl Schema {
    #[doc(hidden)]
    pub fn task(&self) -> Option<Task> {
        self.task
    }

    /// The shape of one sample of each input.
    #[doc(hidden)]
    pub fn input_shapes(&self) -> &[Vec<usize>] {
        &self.input_shapes
    }

    #[doc(hidden)]
    pub fn class_names(&self) -> Option<&[String]> {
        self.class_names.as_deref()
    }

    /// Where an input has its channels, if it is an image.
    #[doc(hidden)]
    pub fn channels(&self, input: usize) -> Option<Channels> {
        *self.input_channels.get(input)?
    }
}
