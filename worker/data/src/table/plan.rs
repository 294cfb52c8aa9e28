//! Where a table's encoding comes from, and so how each of its columns is read.

use anyhow::{Result, bail, ensure};

use super::columns::{Choice, remembered};
use super::feature::{Feature, Kind};
use crate::encoding::Encoding;
use crate::excerpt;
use crate::raw::Request;

#[derive(Clone, Copy)]
pub enum Plan<'a> {
    /// The table is a training split.
    Learn,
    /// The model was trained with this encoding, and goes on with it.
    Reuse(&'a Encoding),
    /// The model has no encoding, so every cell must be a number.
    Unprepared,
}

impl<'a> Plan<'a> {
    pub fn new(choice: &Choice, request: Request<'a>) -> Result<Self> {
        let encoding = remembered(request).and_then(|columns| columns.encoding.as_ref());
        let count = choice.features.len();
        let plan = match encoding {
            Some(encoding) if encoding.treatments.len() == count => Self::Reuse(encoding),
            Some(encoding) => bail!(
                "it has {count} columns besides its labels, and the model was trained with {}",
                encoding.treatments.len()
            ),
            None if request.trains => Self::Learn,
            None => Self::Unprepared,
        };
        let may_standardize = match plan {
            Self::Learn => true,
            Self::Reuse(encoding) => encoding.standardized,
            Self::Unprepared => false,
        };
        ensure!(
            may_standardize || !request.options.standardize,
            "--standardize does not apply: the model was trained without it"
        );
        Ok(plan)
    }

    /// A reader for each feature column.
    pub fn features(self, choice: &Choice, request: Request) -> Result<Vec<Feature>> {
        let count = choice.features.len();
        let mut features = match self {
            Self::Learn => vec![Feature::open(); count],
            Self::Reuse(encoding) => encoding
                .treatments
                .iter()
                .map(Feature::remembered)
                .collect(),
            Self::Unprepared => vec![Feature::unprepared(); count],
        };
        for name in &request.options.categorical {
            let (column, name) = (choice.require(name, "--categorical")?, excerpt(name));
            let Some(index) = choice.features.iter().position(|&it| it == column) else {
                bail!("--categorical names {name:?}, which is not among the model's inputs");
            };
            match self {
                Self::Learn => features[index] = Feature::categorical(),
                _ => ensure!(
                    features[index].kind != Kind::Numbers,
                    "--categorical names {name:?}, and the model takes that column as numbers"
                ),
            }
        }
        Ok(features)
    }
}
