//! The options that change samples on their way to the model. A run folder remembers them.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::arguments::{finite_number, positive_number};

/// The longest side that an image may be resized or cropped to.
const SIDE_MAX: usize = 8192;

/// Where an image has its channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Channels {
    /// Channels, height, width
    First,
    /// Height, width, channels
    Last,
}

impl Channels {
    /// The order that a shape shows, if just one end of it is short enough to be channels.
    pub(super) fn guess<T: Copy + Into<Option<usize>>>(shape: &[T]) -> Option<Self> {
        let &[first, _, last] = shape else {
            return None;
        };
        let short = |axis: T| axis.into().is_some_and(|length| length <= 4);
        match (short(first), short(last)) {
            (true, false) => Some(Self::First),
            (false, true) => Some(Self::Last),
            _ => None,
        }
    }

    pub(super) fn arrange<T>(self, [height, width, channels]: [T; 3]) -> [T; 3] {
        match self {
            Self::First => [channels, height, width],
            Self::Last => [height, width, channels],
        }
    }

    /// Height, width and channels, out of three axes in this order.
    pub(super) fn pick<T: Copy>(self, axes: &[T]) -> [T; 3] {
        match self {
            Self::First => [axes[1], axes[2], axes[0]],
            Self::Last => [axes[0], axes[1], axes[2]],
        }
    }
}

/// `224`, or `200x300` for height and width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Size {
    Side(usize),
    Exact([usize; 2]),
}

impl Size {
    fn sides(self) -> [usize; 2] {
        match self {
            Self::Side(side) => [side; 2],
            Self::Exact(sides) => sides,
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let side = |text: &str| match text.trim().parse() {
            Ok(side @ 1..=SIDE_MAX) => Ok(side),
            _ => Err(format!(
                "expected a size such as 224 or 200x300, from 1 to {SIDE_MAX}"
            )),
        };
        match text.split_once(['x', 'X', '×', ',']) {
            Some((height, width)) => Ok(Self::Exact([side(height)?, side(width)?])),
            None => side(text).map(Self::Side),
        }
    }
}

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Size> for String {
    fn from(size: Size) -> Self {
        match size {
            Size::Side(side) => side.to_string(),
            Size::Exact([height, width]) => format!("{height}x{width}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct Preparation {
    /// Scale images: N sets the shorter side and keeps the middle square, HxW stretches
    #[arg(long, value_name = "N|HxW")]
    pub resize: Option<Size>,
    /// Keep the middle of each image, after any resizing
    #[arg(long, value_name = "N|HxW")]
    pub crop: Option<Size>,
    /// Multiply the inputs by this [default: 1/255 for uint8 and image files, else 1]
    #[arg(long, value_name = "FACTOR", value_parser = positive_number)]
    pub scale: Option<f32>,
    /// Subtract this after scaling: one number, or one for each channel or column
    #[arg(long, value_delimiter = ',', allow_hyphen_values = true, value_parser = finite_number)]
    pub mean: Vec<f32>,
    /// Then divide by this: one number, or one for each channel or column
    #[arg(long, value_delimiter = ',', value_parser = positive_number)]
    pub std: Vec<f32>,
    /// Where the data's arrays have their channels [default: judged from their shape]
    #[arg(long, value_enum)]
    pub channels: Option<Channels>,
}

impl Preparation {
    /// The height and width that images end with, if an option sets them.
    pub fn size(&self) -> Option<[usize; 2]> {
        self.crop.or(self.resize).map(Size::sides)
    }

    /// Whether an option sets the scale of the numbers.
    pub fn scales(&self) -> bool {
        self.scale.is_some() || !self.mean.is_empty() || !self.std.is_empty()
    }

    /// These options, with the gaps filled from those that a model was trained with.
    pub fn or(&self, remembered: &Self) -> Self {
        let either = |own: &[f32], other: &[f32]| if own.is_empty() { other } else { own }.to_vec();
        Self {
            resize: self.resize.or(remembered.resize),
            crop: self.crop.or(remembered.crop),
            scale: self.scale.or(remembered.scale),
            mean: either(&self.mean, &remembered.mean),
            std: either(&self.std, &remembered.std),
            channels: self.channels,
        }
    }
}
