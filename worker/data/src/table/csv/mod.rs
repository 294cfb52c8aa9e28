//! CSV and TSV, as people and spreadsheets save them.

mod cursor;
mod layout;
mod parts;
mod plain;
mod records;

use std::path::Path;

use anyhow::{Result, bail};

use self::cursor::Cursor;
use self::layout::Layout;
use self::records::{Record, Records};
use super::Table;
use super::columns::{self, Choice};
use super::feature::Kind;
use crate::bytes::Bytes;
use crate::decimal::{self, Decimal, Evidence};
use crate::raw::{RawSplit, Request};

pub fn read(path: &Path, request: Request) -> Result<RawSplit> {
    Bytes::read_text(path, |text| {
        let layout = Layout::find(text, columns::is_known(request))?;
        let choice = Choice::new(layout.header, layout.width, request)?;
        let mut table = Table::new(path.display(), choice, request)?;
        let decimal = match request.options.decimal {
            Some(decimal) => decimal,
            None => find_decimal(layout.rows.clone(), &mut table)?,
        };
        table.read(Some(decimal), &|scan| {
            let cursor = Cursor::new(layout.rows.clone(), decimal, &table.choice);
            parts::feed(cursor, request.options.threads, scan)
        })
    })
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
