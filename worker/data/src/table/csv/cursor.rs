//! Giving a table's rows to a scan, from one place in the text to another.

use anyhow::{Result, bail};

use super::plain::PlainRows;
use super::records::{Record, Records};
use crate::decimal::Decimal;
use crate::table::cell::Cell;
use crate::table::columns::Choice;
use crate::table::scan::Scan;

#[derive(Clone)]
pub struct Cursor<'a> {
    pub rows: Records<'a>,
    plain: Option<PlainRows>,
    choice: &'a Choice,
}

impl<'a> Cursor<'a> {
    pub fn new(rows: Records<'a>, decimal: Decimal, choice: &'a Choice) -> Self {
        Self {
            plain: PlainRows::new(rows.separator, decimal),
            rows,
            choice,
        }
    }

    /// Reads whole rows until at most `left` bytes of the text are left.
    pub fn feed(&mut self, scan: &mut Scan, left: usize) -> Result<()> {
        let mut cells = vec![Cell::Empty; self.choice.names.len()];
        let mut record = Record::default();
        while self.rows.rest().len() > left {
            if let Some(length) = self.plain_row(&mut cells) {
                scan.row(self.rows.skip_row(length), |column| cells[column])?;
                continue;
            }
            self.rows.read_row(&mut record)?;
            if !record.cells.is_empty() {
                self.check_width(&record, scan)?;
                scan.row(record.row, |column| Cell::Text(record.cell(column)))?;
            }
        }
        Ok(())
    }

    #[inline]
    fn plain_row(&self, cells: &mut [Cell<'a>]) -> Option<usize> {
        let length = self.plain?.read(self.rows.rest(), cells)?;
        let is_empty = |cell: &Cell| matches!(cell, Cell::Text(""));
        let mut unnamed = self.choice.unnamed.iter();
        (!cells.iter().all(is_empty) && unnamed.all(|&it| is_empty(&cells[it]))).then_some(length)
    }

    fn check_width(&self, record: &Record, scan: &mut Scan) -> Result<()> {
        let (choice, width) = (self.choice, self.choice.names.len());
        // A cell under no name means that its row has slipped, or that a separator is not quoted.
        let mut unnamed = (choice.unnamed.iter().copied()).chain(width..record.cells.len());
        if let Some(column) = unnamed.find(|&column| !record.cell(column).is_empty()) {
            let place = choice.place(record.row, column);
            bail!("{place} has a value, but the header has no name for it");
        }
        if record.width < width && choice.features.iter().any(|&it| it >= record.width) {
            scan.short_row.note(record.row, || {
                let cells = record.width;
                format!("ends after {cells} of {width} cells; what a row lacks is read as gaps")
            });
        }
        Ok(())
    }
}
