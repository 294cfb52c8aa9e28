//! A table's text as rows of cells.
//!
//! The usual CSV crates end a cell at a separator inside ` "a, b"`, because of the space before
//! the quote, and accept a quote that never closes. People's tables have both.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};

use crate::table::cell::is_padding;
use crate::table::columns::COLUMNS_MAX;

#[derive(Default)]
pub struct Record<'a> {
    /// The row that a spreadsheet would show it in, from 1.
    pub row: usize,
    /// Without padding or quotes, and without the empty cells at the end.
    pub cells: Vec<Cow<'a, str>>,
    /// The count of cells, empty ones included.
    pub width: usize,
}

impl Record<'_> {
    #[inline]
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", |cell| cell)
    }

    pub fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells
            .iter()
            .map(|cell| &**cell)
            .filter(|cell| !cell.is_empty())
    }
}

/// The rows that are not blank.
#[derive(Clone)]
pub struct Records<'a> {
    rest: &'a str,
    pub separator: char,
    row: usize,
}

impl<'a> Records<'a> {
    pub fn new(text: &'a str, separator: char) -> Self {
        Self {
            rest: text,
            separator,
            row: 0,
        }
    }

    /// The text that is still to be read.
    pub fn rest(&self) -> &'a str {
        self.rest
    }

    /// The number of the last row that was read.
    pub fn row(&self) -> usize {
        self.row
    }

    /// Goes on to where `left` bytes are left, and takes `row` rows to lie before that.
    pub fn jump(&mut self, left: usize, row: usize) {
        (self.rest, self.row) = (&self.rest[self.rest.len() - left..], row);
    }

    /// Passes a row of this many bytes, and gives its number.
    #[inline]
    pub fn skip_row(&mut self, length: usize) -> usize {
        self.rest = &self.rest[length..];
        self.row += 1;
        self.row
    }

    /// Whether any cell could hold a point or a comma.
    pub fn may_have_decimal_marks(&self) -> bool {
        let comma = if self.separator == ',' { b'"' } else { b',' };
        memchr::memchr2(b'.', comma, self.rest.as_bytes()).is_some()
    }

    /// Reads the next row into `record`, unless the text has ended.
    pub fn read(&mut self, record: &mut Record<'a>) -> Result<bool> {
        while !self.rest.is_empty() {
            self.read_row(record).inspect_err(|_| self.rest = "")?;
            if !record.cells.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Reads one row, which may be blank.
    pub fn read_row(&mut self, Record { row, cells, width }: &mut Record<'a>) -> Result<()> {
        self.row += 1;
        *row = self.row;
        cells.clear();
        for column in 1.. {
            ensure!(
                column <= COLUMNS_MAX,
                "row {row} has over {COLUMNS_MAX} cells"
            );
            let cell = self.cell(column)?;
            // Empty cells take room only once a filled one follows them.
            if !cell.is_empty() {
                cells.resize(column - 1, Cow::Borrowed(""));
                cells.push(cell);
            }
            *width = column;
            match self.rest.strip_prefix(self.separator) {
                Some(rest) => self.rest = rest,
                None => break,
            }
        }
        self.rest = self.rest.strip_prefix('\r').unwrap_or(self.rest);
        self.rest = self.rest.strip_prefix('\n').unwrap_or(self.rest);
        Ok(())
    }

    fn cell(&mut self, column: usize) -> Result<Cow<'a, str>> {
        let separator = self.separator;
        let ends_cell = |letter: char| letter == separator || letter == '\n' || letter == '\r';
        self.rest = self
            .rest
            .trim_start_matches(|letter| is_padding(letter) && !ends_cell(letter));
        let whole = self.rest;
        let quoted = self.quoted(column)?;
        let (tail, rest) = self
            .rest
            .split_at(self.rest.find(ends_cell).unwrap_or(self.rest.len()));
        self.rest = rest;
        Ok(match quoted.map(|text| text.trim_matches(is_padding)) {
            Some(text) if tail.chars().all(is_padding) && text.contains('"') => {
                text.replace("\"\"", "\"").into()
            }
            Some(text) if tail.chars().all(is_padding) => text.into(),
            _ => whole[..whole.len() - rest.len()]
                .trim_matches(is_padding)
                .into(),
        })
    }

    /// Takes the quoted text that starts here, if any does.
    fn quoted(&mut self, column: usize) -> Result<Option<&'a str>> {
        let Some(inside) = self.rest.strip_prefix('"') else {
            return Ok(None);
        };
        let mut end = 0;
        loop {
            let Some(quote) = inside[end..].find('"') else {
                bail!(
                    "row {}, column {column}: a quote opens and never closes",
                    self.row
                );
            };
            end += quote;
            if !inside[end + 1..].starts_with('"') {
                self.rest = &inside[end + 1..];
                return Ok(Some(&inside[..end]));
            }
            end += 2;
        }
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut record = Record::default();
        let is_read = self.read(&mut record);
        is_read.map(|it| it.then_some(record)).transpose()
    }
}
