//! A run keeps the rules that it started under, so that it resumes with the same variables and rates.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use clap::ValueEnum;

use crate::data::arguments::word;

const VERSION_NOTE: &str = "rules";
const BATCH_NORM_NOTE: &str = "batch_norm";

/// The statistics that batch norm uses in training.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum BatchNorm {
    /// Those of each batch, which its running statistics follow
    Train,
    /// The running ones, which stay as they are
    Frozen,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// Whether they are those of a checkpoint that names none. Every weight of a file is then
    /// trained as it is stored, at the usual rate, and no output is taken for a probability.
    pub are_first: bool,
    /// `None` until the model is seen.
    pub batch_norm: Option<BatchNorm>,
}

impl Rules {
    pub const FIRST: Self = Self {
        are_first: true,
        batch_norm: None,
    };

    pub fn from_notes(notes: &BTreeMap<String, String>) -> Result<Self> {
        let batch_norm = notes
            .get(BATCH_NORM_NOTE)
            .and_then(|word| BatchNorm::from_str(word, false).ok());
        match notes.get(VERSION_NOTE).map(String::as_str) {
            None => Ok(Self::FIRST),
            Some("2") => Ok(Self {
                are_first: false,
                batch_norm,
            }),
            Some(other) => {
                bail!("the run follows version {other} of train's rules: upgrade poprun-rs")
            }
        }
    }

    pub fn to_notes(self) -> impl Iterator<Item = (String, String)> {
        let notes = [
            (VERSION_NOTE, Some("2".into())),
            (BATCH_NORM_NOTE, self.batch_norm.as_ref().map(word)),
        ];
        let notes = notes.into_iter().filter(move |_| !self.are_first);
        notes.filter_map(|(name, value)| Some((name.into(), value?)))
    }
}
