//! CSV and TSV, as people and spreadsheets save them.

mod layout;
mod records;

use std::path::Path;

use anyhow::{Result, bail};

use self::layout::Layout;
use self::records::{Record, Records};
use super::Table;
use super::cell::Cell;
use super::columns::{self, Choice};
use super::feature::Kind;
use super::scan::Scan;
use crate::bytes::Bytes;
use crate::decimal::{self, Decimal, Evidence};
use crate::raw::{RawSplit, Request};

pub fn read(path: &Path, request: Request) -> Result<RawSplit> {
    Bytes::read_file(path, |file| {
        let text = file.to_utf8()?;
        let layout = Layout::find(str::from_utf8(&text)?, columns::is_known(request))?;
        let choice = Choice::new(layout.header, layout.width, request)?;
        let mut table = Table::new(path.display(), choice, request)?;
        let decimal = match request.options.decimal {
            Some(decimal) => decimal,
            None => find_decimal(layout.rows.clone(), &mut table)?,
        };
        table.read(Some(decimal), &|scan| {
            feed(layout.rows.clone(), &table.choice, scan)
        })
    })
}

fn feed(mut rows: Records, choice: &Choice, scan: &mut Scan) -> Result<()> {
    let mut record = Record::default();
    let needed = choice.features.iter().max().map_or(0, |last| last + 1);
    while rows.read(&mut record)? {
        check_width(&record, choice)?;
        if record.width < needed && scan.warnings.is_empty() {
            scan.warnings.push(format!(
                "row {} ends after {} of {} cells; what a short row lacks is read as gaps",
                record.row,
                record.width,
                choice.names.len()
            ));
        }
        scan.row(record.row, |column| Cell::Text(record.cell(column)))?;
    }
    Ok(())
}

/// A cell under no name means that its row has slipped, or that a separator is not quoted.
fn check_width(record: &Record, choice: &Choice) -> Result<()> {
    let beyond = choice.names.len()..record.cells.len();
    let mut unnamed = choice.unnamed.iter().copied().chain(beyond);
    match unnamed.find(|&column| !record.cell(column).is_empty()) {
        Some(column) => bail!(
            "{} has a value, but the header has no name for it",
            choice.place(record.row, column)
        ),
        None => Ok(()),
    }
}

/// The mark that the first telling number has.
fn find_decimal(mut rows: Records, table: &mut Table) -> Result<Decimal> {
    if !rows.may_have_decimal_marks() {
        return Ok(Decimal::Point);
    }
    let choice = &mut table.choice;
    let features = choice.features.iter().zip(&table.features);
    let numbers =
        features.filter_map(|(column, it)| (it.kind != Kind::Categories).then_some(column));
    let columns = Vec::from_iter(numbers.chain(&choice.labels).copied());
    let (mut record, mut doubt) = (Record::default(), None);
    while rows.read(&mut record)? {
        for &column in &columns {
            let cell = record.cell(column);
            match decimal::evidence(cell) {
                Evidence::Proves(decimal) => return Ok(decimal),
                Evidence::Ambiguous if doubt.is_none() => {
                    let place = choice.place(record.row, column);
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
    match (doubt, rows.separator) {
        (Some((true, _)), ';') => return Ok(Decimal::Comma),
        (Some((true, doubt)), _) => bail!("{doubt}; {FIX}"),
        (Some((false, doubt)), ';') => choice
            .warnings
            .push(format!("{doubt}, and is read as a fraction; {FIX}")),
        _ => {}
    }
    Ok(Decimal::Point)
}
