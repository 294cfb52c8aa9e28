//! CSV and TSV tables. They are parsed once into a spool, so memory does not grow with them.

mod columns;
mod layout;
mod records;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use self::columns::Choice;
use self::layout::Layout;
use self::records::{Record, Records};
use super::array::Array;
use super::bytes::{Bytes, Spool};
use super::excerpt;
use super::number::{ByteOrder, Element};
use super::raw::{RawInput, RawLabels, RawSplit, Request, TextLabels};
use super::schema::Task;
use crate::decimal::Evidence;
use crate::decimal::{self, Decimal};

pub fn read(path: &Path, request: Request) -> Result<RawSplit> {
    Bytes::read_file(path, |file| {
        let text = records::to_utf8(file)?;
        let layout = Layout::find(str::from_utf8(&text)?, columns::is_known(request))?;
        let choice = Choice::new(layout.header, layout.width, request)?;
        let mut table = Table {
            rows: layout.rows,
            choice,
            decimal: Decimal::Point,
        };
        table.decimal = request
            .options
            .decimal
            .map_or_else(|| table.find_decimal(), Ok)?;

        let features = table.numbers(&table.choice.features, Element::F32)?;
        let labels = match (!table.choice.labels.is_empty()).then(|| table.labels(path, request)) {
            Some(labels) if request.labelled => Some(labels?),
            labels => labels.and_then(Result::ok),
        };
        let split = RawSplit::new(
            path.display(),
            vec![RawInput::Array(features, None)],
            labels,
        );
        Ok(RawSplit {
            columns: Some(table.choice.columns()),
            warnings: table.choice.warnings,
            ..split
        })
    })
}

/// What a column has held so far. A `True` among measurements is a mistake, and not a 1.
#[derive(Clone, Default)]
struct Contents {
    truth_words: bool,
    other_numbers: bool,
}

struct Table<'a> {
    rows: Records<'a>,
    choice: Choice,
    decimal: Decimal,
}

impl Table<'_> {
    fn place(&self, record: &Record, column: usize) -> String {
        let name = self
            .choice
            .names
            .get(column)
            .map_or(String::new(), |name| excerpt(name));
        let name = if name.is_empty() {
            name
        } else {
            format!(" ({name})")
        };
        format!("row {}, column {}{name}", record.row, column + 1)
    }

    /// The mark that the first telling number has.
    fn find_decimal(&mut self) -> Result<Decimal> {
        let mut doubt = None;
        for record in self.rows.clone() {
            let record = record?;
            for &column in self.choice.features.iter().chain(&self.choice.labels) {
                let cell = record.cell(column);
                match decimal::evidence(cell) {
                    Evidence::Proves(decimal) => return Ok(decimal),
                    Evidence::Ambiguous if doubt.is_none() => {
                        let place = self.place(&record, column);
                        doubt = Some((
                            cell.contains(','),
                            format!("{place}: {cell} may have a decimal mark or grouped thousands"),
                        ));
                    }
                    _ => {}
                }
            }
        }
        const FIX: &str = "say which mark the table has with --decimal point or --decimal comma";
        match (doubt, self.rows.separator) {
            (Some((true, _)), ';') => return Ok(Decimal::Comma),
            (Some((true, doubt)), _) => bail!("{doubt}; {FIX}"),
            (Some((false, doubt)), ';') => self
                .choice
                .warnings
                .push(format!("{doubt}, and is read as a fraction; {FIX}")),
            _ => {}
        }
        Ok(Decimal::Point)
    }

    fn filled_cell<'r>(&self, record: &'r Record, column: usize) -> Result<&'r str> {
        let cell = record.cell(column);
        ensure!(!cell.is_empty(), "{} is empty", self.place(record, column));
        Ok(cell)
    }

    fn not_a_number(&self, record: &Record, column: usize) -> anyhow::Error {
        let cell = record.cell(column);
        let fix = match decimal::is_number(cell) {
            true => "it is too large, or has another decimal mark than the rows above",
            false if self.choice.labels.contains(&column) => {
                "if it is a class, give --task classification"
            }
            false => "mend it, or leave the column out with --ignore",
        };
        anyhow!(
            "{}: {:?} is not a number; {fix}",
            self.place(record, column),
            excerpt(cell)
        )
    }

    /// A cell under no name means that its row has slipped, or that a separator is not quoted.
    fn check_width(&self, record: &Record) -> Result<()> {
        let mut unnamed = self
            .choice
            .unnamed
            .iter()
            .copied()
            .chain(self.choice.names.len()..record.cells.len());
        match unnamed.find(|&column| !record.cell(column).is_empty()) {
            Some(column) => bail!(
                "{} has a value, but the header has no name for it",
                self.place(record, column)
            ),
            None => Ok(()),
        }
    }

    fn number(&self, record: &Record, column: usize, contents: &mut Contents) -> Result<f64> {
        let cell = self.filled_cell(record, column)?;
        let truth = decimal::truth_value(cell);
        let number = truth.or_else(|| self.decimal.parse(cell));
        let number = number.filter(|&number| (number as f32).is_finite());
        let number = number.ok_or_else(|| self.not_a_number(record, column))?;
        contents.truth_words |= truth.is_some();
        contents.other_numbers |= number != 0.0 && number != 1.0;
        ensure!(
            !(contents.truth_words && contents.other_numbers),
            "{}: with {:?}, the column has both True or False and numbers other than 1 and 0; \
             keep to one kind",
            self.place(record, column),
            excerpt(cell)
        );
        Ok(number)
    }

    fn numbers(&self, columns: &[usize], element: Element) -> Result<Array> {
        let (mut spool, mut count) = (Spool::default(), 0);
        let mut contents = vec![Contents::default(); columns.len()];
        for record in self.rows.clone() {
            let record = record?;
            self.check_width(&record)?;
            for (&column, contents) in columns.iter().zip(&mut contents) {
                let number = self.number(&record, column, contents)?;
                match element {
                    Element::F32 => spool.push(&(number as f32).to_le_bytes())?,
                    _ => spool.push(&number.to_le_bytes())?,
                }
            }
            count += 1;
        }
        ensure!(count > 0, "it has a header and no rows");
        Array::new(
            &spool.finish()?,
            element,
            ByteOrder::Little,
            &[count, columns.len()],
        )
    }

    fn labels(&self, path: &Path, request: Request) -> Result<RawLabels> {
        let column = self.choice.labels[0];
        let origin = format!(
            "column {:?} of {}",
            excerpt(&self.choice.names[column]),
            path.display()
        );
        if self.choice.labels.len() > 1 || !self.labels_are_text(column, request)? {
            return Ok(RawLabels::new(
                origin,
                self.numbers(&self.choice.labels, Element::F64)?,
            ));
        }
        let mut labels = TextLabels::default();
        for record in self.rows.clone() {
            let record = record?;
            labels
                .push(self.filled_cell(&record, column)?)
                .with_context(|| self.place(&record, column))?;
        }
        labels.finish(origin)
    }

    /// A few words among numbers are mistakes, unless something says that they are classes.
    fn labels_are_text(&self, column: usize, request: Request) -> Result<bool> {
        let (mut words, mut rows) = (0, 0);
        for record in self.rows.clone() {
            words += usize::from(self.decimal.parse(record?.cell(column)).is_none());
            rows += 1;
        }
        let Request { options, needs, .. } = request;
        let named = needs
            .schema
            .as_ref()
            .is_some_and(|schema| schema.class_names.is_some());
        Ok(match options.task.or(needs.task) {
            Some(Task::Regression) => false,
            _ if named || options.task.is_some() || !options.classes.is_empty() => words > 0,
            _ => 2 * words >= rows,
        })
    }
}
