//! A table's bytes as text, and that text as rows of cells.
//!
//! The usual CSV crates end a cell at a separator inside ` "a, b"`, because of the space before
//! the quote, and accept a quote that never closes. People's tables have both.

use std::borrow::Cow;
use std::io::{BufRead, BufReader};

use anyhow::{Result, bail, ensure};

use crate::bytes::{Bytes, Spool};

pub const COLUMNS_MAX: usize = 1 << 20;

/// The file in UTF-8, with no byte-order mark.
pub fn to_utf8(file: &Bytes) -> Result<Bytes> {
    if poprun_text::is_utf8(file) {
        let mark = file.strip_prefix("\u{feff}".as_bytes());
        return Ok(file.skip(file.len() - mark.unwrap_or(file).len()));
    }
    let mut spool = Spool::default();
    let mut text = BufReader::with_capacity(1 << 16, poprun_text::reader(file));
    while let piece @ [_, ..] = text.fill_buf()? {
        spool.push(piece)?;
        let length = piece.len();
        text.consume(length);
    }
    spool.finish()
}

pub struct Record<'a> {
    /// The row that a spreadsheet would show it in, from 1.
    pub row: usize,
    /// Without padding or quotes, and without the empty cells at the end.
    pub cells: Vec<Cow<'a, str>>,
}

impl Record<'_> {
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

    fn record(&mut self) -> Result<Record<'a>> {
        self.row += 1;
        let mut cells = Vec::new();
        for column in 1.. {
            ensure!(
                column <= COLUMNS_MAX,
                "row {} has over {COLUMNS_MAX} cells",
                self.row
            );
            // Empty cells take room only once a filled one follows them.
            let cell = self.cell(column)?;
            if !cell.is_empty() {
                cells.resize(column - 1, Cow::Borrowed(""));
                cells.push(cell);
            }
            match self.rest.strip_prefix(self.separator) {
                Some(rest) => self.rest = rest,
                None => break,
            }
        }
        self.rest = self.rest.strip_prefix('\r').unwrap_or(self.rest);
        self.rest = self.rest.strip_prefix('\n').unwrap_or(self.rest);
        Ok(Record {
            row: self.row,
            cells,
        })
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
        while !self.rest.is_empty() {
            match self.record() {
                Ok(record) if record.cells.is_empty() => {}
                Ok(record) => return Some(Ok(record)),
                Err(error) => {
                    self.rest = "";
                    return Some(Err(error));
                }
            }
        }
        None
    }
}

/// Spaces, and the invisible marks that joined or old files carry.
fn is_padding(letter: char) -> bool {
    letter.is_whitespace() || matches!(letter, '\u{feff}' | '\u{200b}' | '\u{1a}')
}
