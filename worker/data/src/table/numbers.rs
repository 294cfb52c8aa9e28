//! Reading a column's cells as numbers.

use super::cell::{Cell, FirstFault, Meaning};
use crate::excerpt;

const BAD_NUMBER: &str =
    "it is too large, or has another decimal mark than the table (see --decimal)";

#[derive(Clone, Default)]
pub struct Numbers {
    pub has_truth_values: bool,
    has_others_than_0_and_1: bool,
    pub fault: FirstFault,
}

/// What to tell the user about the cells that are not numbers.
#[derive(Clone, Copy)]
pub struct Advice {
    /// It is `None` if a gap is no fault.
    pub for_gap: Option<&'static str>,
    pub for_word: &'static str,
}

impl Numbers {
    /// The cell's number, or NaN for a gap or a fault.
    #[inline(always)]
    pub fn take(&mut self, row: usize, cell: Cell, meaning: Meaning, advice: Advice) -> f64 {
        let number = match meaning {
            Meaning::Number(number) => number,
            Meaning::Truth(truth) => {
                self.has_truth_values = true;
                f64::from(truth)
            }
            Meaning::Gap | Meaning::Placeholder if advice.for_gap.is_none() => return f64::NAN,
            _ => {
                self.fault.note(row, move || problem(cell, meaning, advice));
                return f64::NAN;
            }
        };
        self.has_others_than_0_and_1 |= (number != 0.0) & (number != 1.0);
        // A `True` among measurements is a mistake, and not a 1.
        if self.has_truth_values && self.has_others_than_0_and_1 {
            self.fault.note(row, move || {
                format!(
                    ": with {:?}, the column has both True or False and numbers other than 1 and \
                     0; keep to one kind",
                    excerpt(&cell.text())
                )
            });
        }
        number
    }

    /// Whether `number` could be taken with no further check.
    #[inline(always)]
    pub fn take_plain(&mut self, number: f64) -> bool {
        self.has_others_than_0_and_1 |= (number != 0.0) & (number != 1.0);
        !self.has_truth_values
    }

    /// Whether a later part can be joined without missing the cell that mixes two kinds.
    pub fn fits(&self, later: &Self) -> bool {
        let is_mixed = (self.has_truth_values || later.has_truth_values)
            && (self.has_others_than_0_and_1 || later.has_others_than_0_and_1);
        !is_mixed || self.fault.0.is_some()
    }

    pub fn join(&mut self, later: Self, rows_before: usize) {
        self.has_truth_values |= later.has_truth_values;
        self.has_others_than_0_and_1 |= later.has_others_than_0_and_1;
        self.fault.join(later.fault, rows_before);
    }
}

fn problem(cell: Cell, meaning: Meaning, advice: Advice) -> String {
    let text = excerpt(&cell.text());
    let fix = match meaning {
        Meaning::BadNumber => BAD_NUMBER,
        Meaning::Word => advice.for_word,
        _ => advice.for_gap.unwrap_or_default(),
    };
    match text.is_empty() {
        true => format!(" is empty; {fix}"),
        false => format!(": {text:?} is not a number; {fix}"),
    }
}
