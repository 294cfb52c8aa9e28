//! Reading a table's label columns, as numbers or as the names of classes.

use anyhow::Result;

use super::cell::{Cell, Fault, FirstFault, Meaning};
use super::numbers::{Advice, Numbers};
use crate::array::Array;
use crate::bytes::Spool;
use crate::decimal::Decimal;
use crate::number::{ByteOrder, Element};
use crate::raw::{CLASSES_MAX, RawLabels, Request, TextLabels};
use crate::schema::Task;

const NO_LABEL: &str = "every row needs a label: fill it in, or remove the row. If it is a class, \
                        give --task classification";
const ADVICE: Advice = Advice {
    for_gap: Some(NO_LABEL),
    for_word: "if it is a class, give --task classification",
};

/// How many cells must be words for the labels to be names.
#[derive(Clone, Copy, PartialEq)]
enum NamesIf {
    Never,
    /// Something says that the labels are classes.
    Any,
    /// A few words among numbers are mistakes.
    Half,
}

pub struct LabelColumns {
    names_if: NamesIf,
    numbers: Vec<Numbers>,
    values: Spool,
    /// They are collected if the first label is a word, or if an earlier scan found words.
    names: Option<TextLabels>,
    name_fault: FirstFault,
    words: usize,
    rows: usize,
    is_first_part: bool,
}

impl LabelColumns {
    pub fn new(count: usize, Request { options, needs, .. }: Request, are_names: bool) -> Self {
        let schema = needs.schema.as_ref();
        let named = schema.is_some_and(|schema| schema.class_names.is_some());
        let names_if = match options.task.or(needs.task) {
            _ if count != 1 => NamesIf::Never,
            Some(Task::Regression) => NamesIf::Never,
            _ if named || options.task.is_some() || !options.classes.is_empty() => NamesIf::Any,
            _ => NamesIf::Half,
        };
        Self::with(count, names_if, are_names)
    }

    fn with(count: usize, names_if: NamesIf, are_names: bool) -> Self {
        Self {
            names_if,
            numbers: vec![Numbers::default(); count],
            values: Spool::default(),
            names: are_names.then(TextLabels::default),
            name_fault: FirstFault::default(),
            words: 0,
            rows: 0,
            is_first_part: true,
        }
    }

    /// Takes a row's cell of the label column with this index.
    #[inline]
    pub fn take(
        &mut self,
        row: usize,
        index: usize,
        cell: Cell,
        decimal: Option<Decimal>,
    ) -> Result<()> {
        let meaning = cell.meaning(decimal);
        if self.names_if != NamesIf::Never {
            let is_word = !matches!(meaning, Meaning::Number(_));
            if is_word && self.rows == 0 && self.is_first_part {
                self.names.get_or_insert_default();
            }
            self.words += usize::from(is_word);
            self.rows += 1;
        }
        if let Some(names) = &mut self.names {
            let name = cell.text();
            if name.is_empty() {
                let problem = || " is empty; every row needs a label".into();
                self.name_fault.note(row, problem);
            } else if let Err(error) = names.push(&name) {
                self.name_fault.note(row, || format!(": {error:#}"));
            }
        }
        let value = self.numbers[index].take(row, cell, meaning, ADVICE);
        self.values.push(&value.to_le_bytes())
    }

    /// A reader for a later part of the table, which goes on as this one would.
    pub fn fork(&self) -> Self {
        Self {
            is_first_part: false,
            ..Self::with(self.numbers.len(), self.names_if, self.names.is_some())
        }
    }

    /// Whether joining a later part gives what reading on would.
    pub fn fits(&self, later: &Self) -> bool {
        let classes = |it: &Self| it.names.as_ref().map(TextLabels::classes);
        let names_fit = match (classes(self), classes(later)) {
            (Some(ours), Some(theirs)) => ours + theirs < CLASSES_MAX,
            (ours, theirs) => ours == theirs,
        };
        names_fit && (self.numbers.iter().zip(&later.numbers)).all(|(it, later)| it.fits(later))
    }

    pub fn join(&mut self, later: Self, rows_before: usize) -> Result<()> {
        self.words += later.words;
        self.rows += later.rows;
        self.name_fault.join(later.name_fault, rows_before);
        for (numbers, later) in self.numbers.iter_mut().zip(later.numbers) {
            numbers.join(later, rows_before);
        }
        if let (Some(names), Some(later)) = (&mut self.names, later.names) {
            names.append(later)?;
        }
        self.values.push(&later.values.finish()?)
    }

    pub fn are_names(&self) -> bool {
        match self.names_if {
            NamesIf::Never => false,
            NamesIf::Any => self.words > 0,
            NamesIf::Half => 2 * self.words >= self.rows,
        }
    }

    /// Whether the labels turned out to be names, and were not collected as such.
    pub fn were_misread(&self) -> bool {
        self.are_names() && self.names.is_none()
    }

    /// The first bad label, with the index of its column.
    pub fn fault(&self) -> Option<(usize, &Fault)> {
        if self.are_names() {
            return Some((0, self.name_fault.0.as_ref()?));
        }
        let faults = self.numbers.iter().enumerate();
        faults
            .filter_map(|(index, numbers)| Some((index, numbers.fault.0.as_ref()?)))
            .min_by_key(|(_, fault)| fault.row)
    }

    pub fn finish(self, origin: String) -> Result<RawLabels> {
        let are_names = self.are_names();
        if let Some(names) = self.names.filter(|_| are_names) {
            return names.finish(origin);
        }
        let (values, count) = (self.values.finish()?, self.numbers.len());
        let shape = [values.len() / (8 * count), count];
        let array = Array::new(&values, Element::F64, ByteOrder::Little, &shape)?;
        Ok(RawLabels::new(origin, array))
    }
}
