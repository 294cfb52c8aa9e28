//! Reading one feature column, and finding out whether it holds numbers or categories.

use super::cell::{Cell, Meaning};
use super::names::Names;
use super::numbers::{Advice, Numbers};
use crate::decimal::Decimal;
use crate::encoding::Treatment;

/// A column with more different names is free text or an id, unless `--categorical` names it.
pub const CATEGORIES_MAX: usize = 1000;
pub const DECLARED_CATEGORIES_MAX: usize = 1 << 16;

const WHEN_LEARNING: Advice = Advice {
    for_gap: None,
    for_word: "mend it, leave the column out with --ignore, or name it in --categorical",
};
const WHEN_REMEMBERED: Advice = Advice {
    for_gap: None,
    for_word: "the model was trained with numbers in this column: mend the cell, or empty it",
};
const WHEN_UNPREPARED: Advice = Advice {
    for_gap: Some("the model has learnt no value for a gap: fill it in"),
    for_word: "the model has learnt no categories: mend it, or leave the column out with --ignore",
};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// No cell has shown it yet.
    Open,
    Numbers,
    Categories,
    Unread,
}

#[derive(Clone)]
pub struct Feature {
    pub kind: Kind,
    /// Whether an option or the model says what the column holds, so that its cells have no say.
    pub is_declared: bool,
    advice: Advice,
    names_max: usize,
    pub numbers: Numbers,
    pub names: Names,
    pub gaps: usize,
    /// The cells that are words, less those that are numbers.
    lead_of_words: i64,
    /// Whether any cell came before the kind was known.
    was_open: bool,
}

impl Feature {
    fn new(kind: Kind, advice: Advice) -> Self {
        Self {
            kind,
            is_declared: kind != Kind::Open,
            advice,
            names_max: CATEGORIES_MAX,
            numbers: Numbers::default(),
            names: Names::default(),
            gaps: 0,
            lead_of_words: 0,
            was_open: false,
        }
    }

    /// A column of a training split, whose first telling cell decides how it is read.
    pub fn open() -> Self {
        Self::new(Kind::Open, WHEN_LEARNING)
    }

    pub fn categorical() -> Self {
        Self {
            names_max: DECLARED_CATEGORIES_MAX,
            ..Self::new(Kind::Categories, WHEN_LEARNING)
        }
    }

    /// A column for a model that has no treatment for it.
    pub fn unprepared() -> Self {
        Self::new(Kind::Numbers, WHEN_UNPREPARED)
    }

    pub fn remembered(treatment: &Treatment) -> Self {
        match treatment {
            Treatment::Numbers(_) => Self::new(Kind::Numbers, WHEN_REMEMBERED),
            Treatment::Categories(names) => Self {
                names: Names::of(names.iter()),
                names_max: names.len() + CATEGORIES_MAX,
                ..Self::new(Kind::Categories, WHEN_REMEMBERED)
            },
            Treatment::LeftOut => Self::new(Kind::Unread, WHEN_REMEMBERED),
        }
    }

    /// The cell's number, or the code of its name, or NaN for neither.
    #[inline(never)]
    pub fn take(&mut self, row: usize, cell: Cell, decimal: Option<Decimal>) -> f32 {
        let meaning = cell.meaning(decimal);
        match meaning {
            Meaning::Gap | Meaning::Placeholder => {}
            Meaning::Word => self.count(1, Kind::Categories),
            _ => self.count(-1, Kind::Numbers),
        }
        let value = match self.kind {
            Kind::Numbers => self.numbers.take(row, cell, meaning, self.advice) as f32,
            Kind::Categories => {
                let code = self.names.code(&cell.name(meaning), self.names_max);
                return code.map_or(f32::NAN, |code| code as f32);
            }
            Kind::Open | Kind::Unread => {
                self.was_open = true;
                f32::NAN
            }
        };
        self.gaps += usize::from(value.is_nan());
        value
    }

    /// [`take`](Self::take) for a parsed number among numbers, which most cells of a large table are.
    #[inline(always)]
    pub fn take_plain(&mut self, number: f64) -> Option<f32> {
        let is_taken = self.kind == Kind::Numbers && self.numbers.take_plain(number);
        self.lead_of_words -= i64::from(is_taken);
        is_taken.then_some(number as f32)
    }

    #[inline]
    fn count(&mut self, vote: i64, kind: Kind) {
        self.lead_of_words += vote;
        if self.kind == Kind::Open {
            self.kind = kind;
        }
    }

    /// A reader for a later part of the column, which goes on as this one would.
    pub fn fork(&self) -> Self {
        Self {
            is_declared: self.is_declared,
            names_max: self.names_max,
            names: Names::of(self.names.counted.iter().map(|(name, _)| name)),
            ..Self::new(self.kind, self.advice)
        }
    }

    /// Whether joining a later part gives what reading on would.
    pub fn fits(&self, later: &Self) -> bool {
        self.kind == later.kind
            && !(later.was_open && later.kind == Kind::Categories)
            && self.numbers.fits(&later.numbers)
            && self.names.fits(&later.names, self.names_max)
    }

    /// Adds a later part, and gives the code here for each code of its names.
    pub fn join(&mut self, later: Self, rows_before: usize) -> Vec<usize> {
        self.gaps += later.gaps;
        self.lead_of_words += later.lead_of_words;
        self.numbers.join(later.numbers, rows_before);
        self.names.join(later.names)
    }

    /// What most of the cells hold. A few words among numbers are mistakes.
    fn verdict(&self) -> Kind {
        match self.kind {
            kind if self.is_declared || kind == Kind::Open => kind,
            _ if self.lead_of_words >= 0 => Kind::Categories,
            _ => Kind::Numbers,
        }
    }

    /// Whether some cells were not read as what the column turned out to hold.
    pub fn was_misread(&self) -> bool {
        self.verdict() != self.kind || (self.kind == Kind::Categories && self.was_open)
    }

    /// `start`, which this column began as, with the kind that it turned out to have.
    pub fn settle(&self, start: Self) -> Self {
        let kind = self.verdict();
        Self { kind, ..start }
    }
}
