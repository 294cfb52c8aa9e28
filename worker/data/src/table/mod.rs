//! Tables in CSV, JSON Lines or Parquet. They are parsed into a spool, so memory does not grow
//! with them.
//!
//! A format only yields names and cells. What those mean is decided here, alike for all.

mod cell;
mod columns;
pub mod csv;
mod feature;
pub mod json_lines;
mod label;
mod learn;
mod names;
mod notes;
mod numbers;
pub mod parquet;
mod plan;
mod scan;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail};

use self::columns::Choice;
use self::feature::Feature;
use self::label::LabelColumns;
use self::plan::Plan;
use self::scan::{Feed, Scan};
use super::array::Array;
use super::bytes::Bytes;
use super::decimal::Decimal;
use super::encoding::{EncodedRows, Encoding, Treatment};
use super::excerpt;
use super::holdout::{Holdout, Selection};
use super::number::{ByteOrder, Element};
use super::raw::{RawInput, RawLabels, RawSplit, Request};

/// A table whose columns are chosen, and whose rows are still to be read.
struct Table<'a> {
    origin: String,
    choice: Choice,
    request: Request<'a>,
    plan: Plan<'a>,
    features: Vec<Feature>,
}

impl<'a> Table<'a> {
    fn new(origin: impl ToString, choice: Choice, request: Request<'a>) -> Result<Self> {
        let plan = Plan::new(&choice, request)?;
        Ok(Self {
            origin: origin.to_string(),
            features: plan.features(&choice, request)?,
            choice,
            request,
            plan,
        })
    }

    fn read(&self, decimal: Option<Decimal>, feed: Feed) -> Result<RawSplit> {
        let scan = Scan::run(&self.choice, decimal, &self.features, self.request, feed)?;
        let labels = match (!self.choice.labels.is_empty()).then(|| self.labels(scan.labels)) {
            Some(labels) if self.request.labelled => Some(labels?),
            labels => labels.and_then(Result::ok),
        };
        let (mut columns, cells) = (self.choice.columns(), scan.cells.finish()?);
        let mut split = RawSplit::new(&self.origin, Vec::new(), labels);
        split.warnings.clone_from(&self.choice.warnings);
        let short_row = scan
            .short_row
            .0
            .map(|it| format!("row {} {}", it.row, it.problem));
        split.warnings.extend(short_row);
        let (names, features) = (&columns.features, &scan.features);
        columns.encoding = match self.plan {
            Plan::Learn => Some(self.learn(&cells, names, features, &mut split)?),
            Plan::Reuse(encoding) => Some(encoding.clone()),
            Plan::Unprepared => None,
        };
        let has_gaps = features.iter().any(|feature| feature.gaps > 0);
        let input = match &columns.encoding {
            Some(encoding) if has_gaps || !encoding.is_plain() => {
                encode(cells, names, features, encoding, &mut split)
            }
            _ => {
                let shape = [scan.rows, features.len()];
                let array = Array::new(&cells, Element::F32, ByteOrder::Little, &shape)?;
                RawInput::Array(array, None)
            }
        };
        split.inputs.push(input);
        split.columns = Some(columns);
        Ok(split)
    }

    fn labels(&self, labels: LabelColumns) -> Result<RawLabels> {
        let Choice { names, .. } = &self.choice;
        if let Some((index, fault)) = labels.fault() {
            let place = self.choice.place(fault.row, self.choice.labels[index]);
            bail!("{place}{}", fault.problem);
        }
        let name = excerpt(&names[self.choice.labels[0]]);
        labels.finish(format!("column {name:?} of {}", self.origin))
    }

    fn learn(
        &self,
        cells: &[u8],
        names: &[String],
        features: &[Feature],
        split: &mut RawSplit,
    ) -> Result<Encoding> {
        learn::refuse_free_text(names, features)?;
        let (options, rows) = (self.request.options, cells.len() / (4 * features.len()));
        let training = match options.holdout {
            Some(fraction) => Selection::Kept(Holdout::new(rows, fraction)?),
            None => Selection::All(rows),
        };
        let encoding = learn::learn(cells, features, training, options.standardize)?;
        let doubts = names.iter().zip(&encoding.treatments);
        let doubts = doubts.filter_map(|(name, treatment)| notes::doubt(name, treatment));
        split.warnings.extend(doubts);
        if !options.standardize && !options.preparation.scales() {
            split.notes.extend(notes::large_numbers(names, &encoding));
        }
        Ok(encoding)
    }
}

/// The rows under an encoding. `split` gets the notes and warnings that go with that.
fn encode(
    cells: Bytes,
    names: &[String],
    features: &[Feature],
    encoding: &Encoding,
    split: &mut RawSplit,
) -> RawInput {
    let mut categories = vec![Vec::new(); features.len()];
    for (index, treatment) in encoding.treatments.iter().enumerate() {
        if let Treatment::Categories(known) = treatment {
            let known: HashMap<_, _> = known.iter().zip(0..).collect();
            let found = features[index].names.counted.iter();
            categories[index] = found.map(|(name, _)| known.get(name).copied()).collect();
            let warning = notes::unknown_names(&names[index], &features[index], &categories[index]);
            split.warnings.extend(warning);
        }
    }
    let notes = notes::treatments(names, features, encoding);
    split.notes.splice(..0, notes);
    RawInput::Table(Arc::new(EncodedRows {
        cells,
        encoding: encoding.clone(),
        categories,
    }))
}
