//! What there is to predict.

use crate::schema::Task;

/// The class that a pixel or a token is given if it is not to be scored.
pub const IGNORED: i64 = -100;

/// What a model must predict for each sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// One of this many classes.
    Classes(usize),
    /// This many numbers.
    Values(usize),
    /// A 0 or a 1 for each of this many labels.
    Flags(usize),
    /// A class for each pixel or token, or -100 for one that is ignored.
    Tags(Tags),
}

/// How a model scores the classes of a sample's pixels or tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tags {
    /// How many pixels or tokens a sample has.
    pub positions: usize,
    /// How many scores each of them gets. A single score is that of the second of two classes.
    pub scores: usize,
    /// The axis of a sample's output that those scores lie along.
    pub axis: usize,
    /// Whether the positions form an image.
    pub is_mask: bool,
}

impl Tags {
    /// How many classes there are.
    pub fn classes(self) -> usize {
        self.scores.max(2)
    }
}

impl Target {
    /// The width of a model's output for this target.
    pub fn width(self) -> usize {
        match self {
            Self::Classes(width) | Self::Values(width) | Self::Flags(width) => width,
            Self::Tags(tags) => tags.positions * tags.scores,
        }
    }

    /// How many numbers a sample's labels come to.
    #[doc(hidden)]
    pub fn labels(self) -> usize {
        match self {
            Self::Classes(_) => 1,
            Self::Values(width) | Self::Flags(width) => width,
            Self::Tags(tags) => tags.positions,
        }
    }

    /// Whether a model with this many outputs can predict it. One logit is enough for two classes.
    #[doc(hidden)]
    pub fn fits(self, outputs: usize) -> bool {
        outputs == self.width() || (outputs, self) == (1, Self::Classes(2))
    }

    /// The task that has this target.
    #[doc(hidden)]
    pub fn task(self) -> Task {
        match self {
            Self::Classes(_) => Task::Classification,
            Self::Values(_) => Task::Regression,
            Self::Flags(_) => Task::MultiLabel,
            Self::Tags(_) => Task::Tagging,
        }
    }

    pub(crate) fn describe(self) -> String {
        match self {
            Self::Classes(count) => format!("{count} classes"),
            Self::Values(1) => "one value to predict".into(),
            Self::Values(count) => format!("{count} values to predict"),
            Self::Flags(count) => format!("{count} labels that are each 0 or 1"),
            Self::Tags(tags) => {
                let places = if tags.is_mask { "pixels" } else { "tokens" };
                format!(
                    "{} classes for each of {} {places}",
                    tags.classes(),
                    tags.positions
                )
            }
        }
    }
}
