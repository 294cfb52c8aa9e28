//! A data set's splits, each with the function that reads it.

use anyhow::Result;

use super::raw::{RawSplit, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Split {
    Train,
    /// The name does not say which split it belongs to.
    Whole,
    Validation,
    Test,
}

impl Split {
    pub fn named(word: &str) -> Option<Self> {
        match word.to_lowercase().as_str() {
            "train" | "training" => Some(Self::Train),
            "val" | "valid" | "validation" => Some(Self::Validation),
            "test" | "testing" | "t10k" => Some(Self::Test),
            _ => None,
        }
    }

    /// The split that a name shows, and the rest of the name: `X_test` gives the test split and `x`.
    pub fn take_from(name: &str) -> (Self, String) {
        let words = name.split(|letter: char| !letter.is_alphanumeric());
        let (splits, rest): (Vec<_>, Vec<_>) = words.partition(|word| Self::named(word).is_some());
        let split = splits.first().and_then(|word| Self::named(word));
        (split.unwrap_or(Self::Whole), rest.join("_").to_lowercase())
    }
}

impl std::fmt::Display for Split {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Train => "training",
            Self::Whole => "only",
            Self::Validation => "validation",
            Self::Test => "test",
        })
    }
}

pub type SplitReader = Box<dyn Fn(Request) -> Result<RawSplit>>;

/// The splits of a data set, in the order of [`Split`]. There is at least one.
pub struct Source(Vec<(Split, SplitReader)>);

impl Source {
    pub fn new(mut splits: Vec<(Split, SplitReader)>) -> Option<Self> {
        splits.sort_by_key(|(split, _)| *split);
        (!splits.is_empty()).then_some(Self(splits))
    }

    pub fn whole(read: impl Fn(Request) -> Result<RawSplit> + 'static) -> Self {
        Self(vec![(Split::Whole, Box::new(read))])
    }

    /// The training split, or the only one.
    pub fn train(&self) -> &SplitReader {
        &self.0[0].1
    }

    /// The test split, or the only one.
    pub fn test(&self) -> &SplitReader {
        self.separate_test().unwrap_or(self.train())
    }

    pub fn separate_test(&self) -> Option<&SplitReader> {
        let last = self.0[1..]
            .last()
            .filter(|(split, _)| *split >= Split::Validation);
        last.map(|(_, read)| read)
    }
}
