//! Finding a table's separator and its header, from its first rows.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::records::{Record, Records};
use crate::decimal::{is_number, truth_value};
use crate::table::columns::COLUMNS_MAX;

/// Where two fit equally well, the later wins: commas also occur inside numbers.
const SEPARATORS: [char; 4] = [',', '|', ';', '\t'];
const SAMPLE_ROWS: usize = 200;
const SAMPLE_CELLS: usize = 1 << 18;

pub struct Layout<'a> {
    /// The column names, or none if the table starts with its data.
    pub header: Option<Vec<String>>,
    pub width: usize,
    pub rows: Records<'a>,
}

impl<'a> Layout<'a> {
    /// `is_known` tells whether a cell is the name of a column that is looked for.
    pub fn find(text: &'a str, is_known: impl Fn(&str) -> bool) -> Result<Self> {
        ensure!(
            memchr::memchr(0, text.as_bytes()).is_none(),
            "it is neither a text table nor in another format that is read"
        );
        let mut rows = declared_separator(text).unwrap_or_else(|| likely_separator(text));
        let sample = sample(&rows);
        if sample.is_empty() {
            rows.next().transpose()?;
            bail!("it has no rows");
        }
        // The right separator finds no rows in a table that is too wide, so a wrong one has won.
        if sample.iter().all(|record| record.cells.len() == 1) {
            let is_too_wide = |record: &Record| {
                record
                    .cell(0)
                    .matches(SEPARATORS)
                    .nth(COLUMNS_MAX - 1)
                    .is_some()
            };
            if let Some(record) = sample.iter().find(|record| is_too_wide(record)) {
                bail!("row {} has over {COLUMNS_MAX} cells", record.row);
            }
        }
        let (start, has_header) = start_of_table(&sample, is_known);
        let first = &sample[start];
        rows.by_ref()
            .take(start + usize::from(has_header))
            .for_each(drop);
        let header = has_header.then(|| first.cells.iter().map(|cell| cell.to_string()).collect());
        // With no header, the last column may be empty in the first rows.
        let widths = sample[start..]
            .iter()
            .map(|it| it.cells.len().min(first.width));
        Ok(Self {
            width: match header {
                Some(_) => first.cells.len(),
                None => widths.max().unwrap_or(1),
            },
            header,
            rows,
        })
    }
}

/// The rows after Excel's `sep=;` line, if the text starts with one.
fn declared_separator(text: &str) -> Option<Records<'_>> {
    let line = text.split(['\r', '\n']).next()?;
    let (key, value) = line.trim_start_matches('"').split_once('=')?;
    let separator = value
        .chars()
        .next()
        .filter(|letter| !letter.is_alphanumeric() && *letter != '"')?;
    // The end of the line is left in, and counts as row 1.
    key.eq_ignore_ascii_case("sep")
        .then(|| Records::new(&text[line.len()..], separator))
}

/// The separator that yields the most numbers, or else the most cells.
fn likely_separator(text: &str) -> Records<'_> {
    let score = |rows: &Records| {
        let sample = sample(rows);
        let numbers: usize = count_numbers(&sample).into_iter().sum();
        let cells: usize = sample.iter().map(|record| record.cells.len()).sum();
        // Means, since a sample of wide rows is shorter. Cutting numbers in two adds no numbers.
        let mean = |total: usize| 1000 * total / sample.len().max(1);
        let splits_every_row = sample
            .iter()
            .rev()
            .take(2)
            .all(|record| record.cells.len() > 1);
        (
            mean(numbers),
            splits_every_row,
            if numbers == 0 { mean(cells) } else { 0 },
        )
    };
    let candidates = SEPARATORS.map(|separator| Records::new(text, separator));
    candidates
        .into_iter()
        .max_by_key(score)
        .expect("there are separators")
}

fn sample<'a>(rows: &Records<'a>) -> Vec<Record<'a>> {
    let mut cells = 0;
    let rows = rows
        .clone()
        .map_while(Result::ok)
        .take(SAMPLE_ROWS)
        .enumerate();
    let within_budget = |(index, record): &(usize, Record)| {
        cells += record.cells.len();
        *index < 8 || cells <= SAMPLE_CELLS
    };
    rows.take_while(within_budget)
        .map(|(_, record)| record)
        .collect()
}

/// How many numbers each row has. `True` is one in a column of such words, and else may be a name.
fn count_numbers(sample: &[Record]) -> Vec<usize> {
    let is_truth = |record: &Record, column: usize| truth_value(record.cell(column)).is_some();
    let count = |record: &Record| {
        let truths = (0..record.cells.len()).filter(|&column| {
            is_truth(record, column) && is_truth(&sample[sample.len() - 1], column)
        });
        truths.count() + record.filled().filter(|cell| is_number(cell)).count()
    };
    sample.iter().map(count).collect()
}

/// The commonest value, and the largest of equally common ones.
fn commonest(values: impl Iterator<Item = usize>) -> Option<usize> {
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts
        .into_iter()
        .max_by_key(|&(_, count)| count)
        .map(|(value, _)| value)
}

/// The table's first row, below any title, and whether that row is a header.
fn start_of_table(sample: &[Record], is_known: impl Fn(&str) -> bool) -> (usize, bool) {
    let numbers = count_numbers(sample);
    let rows = || 0..sample.len();
    let data_widths = rows()
        .filter(|&row| numbers[row] > 0)
        .map(|row| sample[row].cells.len());
    let width = commonest(data_widths).unwrap_or(1);
    let usual_numbers = commonest(numbers.iter().copied().filter(|&count| count > 0)).unwrap_or(0);
    let is_full = |row: usize| sample[row].cells.len() >= width;
    let recurs = |row: usize, column| {
        let mut below = sample[row + 1..].iter();
        below.any(|below| below.cell(column) == sample[row].cell(column))
    };
    // A table of words alone has no header if its first row is like the rest.
    if usual_numbers == 0 && (0..sample[0].width).all(|column| recurs(0, column)) {
        return (0, false);
    }
    // A label such as "y" is told from a column called "y" by its recurring further down.
    let names_a_column = |row: usize| {
        let mut cells = sample[row].cells.iter().enumerate();
        cells.any(|(column, cell)| {
            !is_number(cell) && is_known(cell) && (numbers[row] == 0 || !recurs(row, column))
        })
    };

    let named = rows().filter(|&row| numbers[row] == 0 && names_a_column(row));
    if let Some(row) = named.rev().max_by_key(|&row| sample[row].filled().count()) {
        return (row, true);
    }
    let Some(first) = rows().find(|&row| is_full(row)) else {
        return (0, true);
    };
    let counts_from_zero = width > 2
        && sample[first]
            .filled()
            .zip(0..)
            .all(|(cell, n)| cell == n.to_string());
    if numbers[first] == 0
        || numbers[first] < usual_numbers.div_ceil(2)
        || names_a_column(first)
        || counts_from_zero
    {
        return (first, true);
    }
    // A header that is too short is still one, and a short first row of numbers is still data:
    // each leads to an error later, where skipping it would lose a row without a word.
    match first.checked_sub(1) {
        Some(above) if numbers[above] == 0 && sample[above].filled().count() > 1 => (above, true),
        _ => (rows().find(|&row| numbers[row] > 0).unwrap_or(first), false),
    }
}
