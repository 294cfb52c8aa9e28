//! A cell of a table in any format, and what it means. Text means the same in every format.

use std::borrow::Cow;

use crate::decimal::{Decimal, is_number, truth_value};

/// What R, pandas, databases and spreadsheets write for a missing value.
const GAPS: [&str; 10] = [
    "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N",
];
/// These are gaps among numbers, and names among names.
const PLACEHOLDERS: [&str; 6] = ["None", "?", "-", "–", "—", "."];
/// An `f64` holds every whole number below this.
pub const EXACT_MAX: f64 = (1u64 << 53) as f64;

#[derive(Clone, Copy)]
pub enum Cell<'a> {
    Empty,
    Number(f64),
    Truth(bool),
    /// It has no padding.
    Text(&'a str),
    /// Text, with the number that it has been found to be. That is finite as an `f32` too.
    Parsed(&'a str, f64),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Meaning {
    Gap,
    Placeholder,
    /// It is finite as an `f32` too.
    Number(f64),
    Truth(bool),
    /// A number that is too large, or that has another decimal mark than its table.
    BadNumber,
    Word,
}

impl<'a> Cell<'a> {
    /// The text of a format that has not trimmed it.
    #[inline]
    pub fn padded(text: &'a str) -> Self {
        Self::Text(match text.as_bytes() {
            [b'!'..=b'~', .., b'!'..=b'~'] => text,
            _ => text.trim_matches(is_padding),
        })
    }

    /// With no `decimal`, only numbers as programs write them are read.
    #[inline(always)]
    pub fn meaning(self, decimal: Option<Decimal>) -> Meaning {
        let number = match self {
            Self::Parsed(_, number) => return Meaning::Number(number),
            Self::Empty => return Meaning::Gap,
            Self::Truth(truth) => return Meaning::Truth(truth),
            Self::Number(number) => number,
            Self::Text(text) if !may_be_number(text) => return meaning_of_words(text),
            Self::Text(text) => {
                match decimal.map_or_else(|| text.parse().ok(), |mark| mark.parse(text)) {
                    Some(number) => number,
                    None if is_number(text) => return Meaning::BadNumber,
                    None if text.parse().is_ok_and(f64::is_infinite) => return Meaning::BadNumber,
                    None => return meaning_of_words(text),
                }
            }
        };
        match number {
            _ if (number as f32).is_finite() => Meaning::Number(number),
            _ if number.is_nan() => Meaning::Gap,
            _ => Meaning::BadNumber,
        }
    }

    /// The cell as a CSV file would have it.
    #[inline]
    pub fn text(self) -> Cow<'a, str> {
        match self {
            Self::Empty => "".into(),
            Self::Number(number) if number.is_nan() => "".into(),
            Self::Number(number) => number.to_string().into(),
            Self::Truth(true) => "True".into(),
            Self::Truth(false) => "False".into(),
            Self::Text(text) | Self::Parsed(text, _) => text.into(),
        }
    }

    /// Its name as a category, which is the same however a number or a truth value is spelled.
    #[inline]
    pub fn name(self, meaning: Meaning) -> Cow<'a, str> {
        match meaning {
            Meaning::Gap => "".into(),
            Meaning::Truth(truth) => Cell::Truth(truth).text(),
            Meaning::Number(number) if number.fract() != 0.0 => (number as f32).to_string().into(),
            Meaning::Number(number) if number.abs() < EXACT_MAX => Cell::Number(number).text(),
            _ => self.text(),
        }
    }
}

#[inline]
fn may_be_number(text: &str) -> bool {
    text.starts_with(|first| matches!(first, '0'..='9' | '+' | '-' | '.' | ',' | '\u{2212}'))
}

#[inline]
fn meaning_of_words(text: &str) -> Meaning {
    match truth_value(text) {
        Some(truth) => Meaning::Truth(truth),
        None if text.is_empty() || GAPS.contains(&text) => Meaning::Gap,
        None if PLACEHOLDERS.contains(&text) => Meaning::Placeholder,
        None if ["inf", "infinity"]
            .iter()
            .any(|it| text.eq_ignore_ascii_case(it)) =>
        {
            Meaning::BadNumber
        }
        None => Meaning::Word,
    }
}

/// Spaces, and the invisible marks that joined or old files carry.
pub fn is_padding(letter: char) -> bool {
    letter.is_whitespace() || matches!(letter, '\u{feff}' | '\u{200b}' | '\u{1a}')
}

/// The first cell that is wrong in some way. It is an error only if its column is used that way.
#[derive(Clone, Default)]
pub struct FirstFault(pub Option<Fault>);

#[derive(Clone)]
pub struct Fault {
    pub row: usize,
    /// The words that follow the cell's place in a message.
    pub problem: String,
}

impl FirstFault {
    /// Takes the fault of a later part, whose rows were counted from after `rows_before`.
    pub fn join(&mut self, later: Self, rows_before: usize) {
        if let Some(Fault { row, problem }) = later.0 {
            self.note(rows_before + row, || problem);
        }
    }

    #[cold]
    pub fn note(&mut self, row: usize, problem: impl FnOnce() -> String) {
        self.0.get_or_insert_with(|| Fault {
            row,
            problem: problem(),
        });
    }
}
