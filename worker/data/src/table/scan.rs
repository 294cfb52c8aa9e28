//! One pass over a table's rows, whatever their format, into a spool.

use anyhow::{Result, bail, ensure};

use super::cell::{Cell, FirstFault};
use super::columns::Choice;
use super::feature::Feature;
use super::label::LabelColumns;
use crate::bytes::Spool;
use crate::decimal::Decimal;
use crate::raw::Request;

pub struct Scan<'a> {
    choice: &'a Choice,
    decimal: Option<Decimal>,
    pub features: Vec<Feature>,
    pub labels: LabelColumns,
    /// What [`Feature::take`] gave for each cell.
    pub cells: Spool,
    pub rows: usize,
    /// The first row that lacks some of the features.
    pub short_row: FirstFault,
    row_bytes: Vec<[u8; 4]>,
}

/// Gives every row of a table to [`Scan::row`]. It may be called twice.
pub type Feed<'a> = &'a dyn Fn(&mut Scan) -> Result<()>;

impl<'a> Scan<'a> {
    fn new(
        choice: &'a Choice,
        decimal: Option<Decimal>,
        features: Vec<Feature>,
        labels: LabelColumns,
    ) -> Self {
        Self {
            choice,
            decimal,
            row_bytes: vec![[0; 4]; features.len()],
            features,
            labels,
            cells: Spool::default(),
            rows: 0,
            short_row: FirstFault::default(),
        }
    }

    /// Reads the table once, or twice if a column's first cells were not like the rest.
    pub fn run(
        choice: &'a Choice,
        decimal: Option<Decimal>,
        features: &[Feature],
        request: Request,
        feed: Feed,
    ) -> Result<Self> {
        let pass = |features: Vec<Feature>, labels_are_names| {
            let labels = LabelColumns::new(choice.labels.len(), request, labels_are_names);
            let mut scan = Self::new(choice, decimal, features, labels);
            feed(&mut scan).map(|()| scan)
        };
        let mut scan = pass(features.into(), false)?;
        ensure!(scan.rows > 0, "it has a header and no rows");
        if scan.features.iter().any(Feature::was_misread) || scan.labels.were_misread() {
            let starts = scan.features.iter().zip(features);
            let settled = starts.map(|(read, start)| read.settle(start.clone()));
            let (settled, labels_are_names) = (settled.collect(), scan.labels.are_names());
            drop(scan);
            scan = pass(settled, labels_are_names)?;
        }
        let faults = scan.features.iter().zip(&choice.features);
        let faults =
            faults.filter_map(|(it, &column)| Some((it.numbers.fault.0.as_ref()?, column)));
        if let Some((fault, column)) = faults.min_by_key(|(fault, _)| fault.row) {
            bail!("{}{}", choice.place(fault.row, column), fault.problem);
        }
        Ok(scan)
    }

    /// Takes the row that messages call `row`. `cell` gives the cell of a column.
    #[inline]
    pub fn row<'c>(&mut self, row: usize, cell: impl Fn(usize) -> Cell<'c>) -> Result<()> {
        let features = self.features.iter_mut().zip(&self.choice.features);
        for ((feature, &column), bytes) in features.zip(&mut self.row_bytes) {
            let plain = match cell(column) {
                Cell::Parsed(_, number) => feature.take_plain(number),
                _ => None,
            };
            let value = plain.unwrap_or_else(|| feature.take(row, cell(column), self.decimal));
            *bytes = value.to_le_bytes();
        }
        for (index, &column) in self.choice.labels.iter().enumerate() {
            self.labels.take(row, index, cell(column), self.decimal)?;
        }
        self.rows += 1;
        self.cells.push(self.row_bytes.as_flattened())
    }

    /// An empty scan for a later part of the table, which goes on as this one would.
    pub fn fork(&self) -> Self {
        let features = self.features.iter().map(Feature::fork).collect();
        Self::new(self.choice, self.decimal, features, self.labels.fork())
    }

    /// Whether joining the part that follows gives what reading on would.
    pub fn fits(&self, later: &Self) -> bool {
        let mut features = self.features.iter().zip(&later.features);
        features.all(|(feature, later)| feature.fits(later)) && self.labels.fits(&later.labels)
    }

    /// Adds a part that [fits](Self::fits), and whose rows were counted from after `rows_before`.
    pub fn join(&mut self, later: Self, rows_before: usize) -> Result<()> {
        self.rows += later.rows;
        self.short_row.join(later.short_row, rows_before);
        self.labels.join(later.labels, rows_before)?;
        let features = self.features.iter_mut().zip(later.features);
        let codes = features.map(|(feature, later)| feature.join(later, rows_before));
        let changes = |codes: &[usize]| !codes.iter().copied().eq(0..codes.len());
        let recoded = Vec::from_iter(codes.enumerate().filter(|(_, codes)| changes(codes)));
        let cells = later.cells.finish()?;
        if recoded.is_empty() {
            return self.cells.push(&cells);
        }
        for row in cells.as_chunks().0.chunks(self.features.len()) {
            self.row_bytes.copy_from_slice(row);
            for (index, codes) in &recoded {
                let code = codes[f32::from_le_bytes(row[*index]) as usize];
                self.row_bytes[*index] = (code as f32).to_le_bytes();
            }
            self.cells.push(self.row_bytes.as_flattened())?;
        }
        Ok(())
    }
}
