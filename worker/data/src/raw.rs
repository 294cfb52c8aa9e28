//! What passes between a reader and the rest: its request, and the split as the files hold it.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use unicode_normalization::UnicodeNormalization;

use super::array::Array;
use super::bytes::Spool;
use super::encoding::EncodedRows;
use super::excerpt;
use super::image::ImageFiles;
use super::number::{ByteOrder, Element};
use super::options::DataOptions;
use super::preparation::Channels;
use super::schema::{Columns, Needs};

/// The most classes that a data set may have.
pub const CLASSES_MAX: usize = 1 << 17;

/// What a reader is asked for.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub options: &'a DataOptions,
    pub needs: &'a Needs,
    /// If this is false, labels that are missing or unreadable are no error.
    pub labelled: bool,
    /// Whether it is a training split, which a table's encoding may be learnt from.
    pub trains: bool,
}

pub fn refuse_label_option(request: Request, data: &str) -> Result<()> {
    ensure!(
        request.options.label.is_none(),
        "--label names a column or an array, and {data} have neither"
    );
    Ok(())
}

pub struct RawSplit {
    /// Where it is from, for messages.
    pub origin: String,
    pub inputs: Vec<RawInput>,
    pub labels: Option<RawLabels>,
    pub columns: Option<Columns>,
    /// What was done to the columns.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl RawSplit {
    pub fn new(origin: impl ToString, inputs: Vec<RawInput>, labels: Option<RawLabels>) -> Self {
        Self {
            origin: origin.to_string(),
            inputs,
            labels,
            columns: None,
            notes: Vec::new(),
            warnings: Vec::new(),
        }
    }
}

#[derive(Clone)]
pub enum RawInput {
    /// Numbers, with their channel order where the format fixes it.
    Array(Array, Option<Channels>),
    Files(Arc<ImageFiles>),
    /// A table that has categories or gaps, or is standardized.
    Table(Arc<EncodedRows>),
}

impl RawInput {
    pub fn rows(&self) -> usize {
        match self {
            Self::Array(array, _) => array.rows(),
            Self::Files(files) => files.len(),
            Self::Table(table) => table.rows(),
        }
    }
}

#[derive(Clone)]
pub struct RawLabels {
    /// Where they are, for messages.
    pub origin: String,
    pub array: Array,
    /// Where labels are text, the names that `array` indexes.
    pub names: Option<Vec<String>>,
    /// Whether the format numbers the classes in the order of `names`.
    pub names_in_class_order: bool,
}

impl RawLabels {
    pub fn new(origin: impl ToString, array: Array) -> Self {
        Self {
            origin: origin.to_string(),
            array,
            names: None,
            names_in_class_order: false,
        }
    }
}

/// Collects text labels, one sample at a time.
#[derive(Default)]
pub struct TextLabels {
    numbers: HashMap<String, u32>,
    names: Vec<String>,
    rows: Spool,
}

impl TextLabels {
    pub fn push(&mut self, name: &str) -> Result<()> {
        let number = self.number(name)?;
        self.rows.push(&number.to_le_bytes())
    }

    /// Adds the samples that another has collected.
    pub fn append(&mut self, later: Self) -> Result<()> {
        let numbers = later.names.iter().map(|name| self.number(name));
        let numbers = numbers.collect::<Result<Vec<_>>>()?;
        for &theirs in later.rows.finish()?.as_chunks().0 {
            let ours = numbers[u32::from_le_bytes(theirs) as usize];
            self.rows.push(&ours.to_le_bytes())?;
        }
        Ok(())
    }

    pub fn classes(&self) -> usize {
        self.names.len()
    }

    fn number(&mut self, name: &str) -> Result<u32> {
        // macOS spells é in a file name as two code points, and most other systems as one.
        let composed = (!name.is_ascii()).then(|| name.nfc().collect::<String>());
        let name = composed.as_deref().unwrap_or(name);
        if let Some(&number) = self.numbers.get(name) {
            return Ok(number);
        }
        let number = self.names.len();
        ensure!(number < CLASSES_MAX, "there are over {CLASSES_MAX} classes");
        self.numbers.insert(name.into(), number as u32);
        self.names.push(name.into());
        Ok(number as u32)
    }

    pub fn finish(self, origin: impl ToString) -> Result<RawLabels> {
        let bytes = self.rows.finish()?;
        let array = Array::new(&bytes, Element::U32, ByteOrder::Little, &[bytes.len() / 4])?;
        Ok(RawLabels {
            names: Some(self.names),
            ..RawLabels::new(origin, array)
        })
    }
}

/// Keeps two class names from becoming one where their bytes are not valid text.
#[derive(Default)]
pub struct Spellings(HashMap<String, Vec<u8>>);

impl Spellings {
    /// Notes that `bytes` were read as `name`, which no other bytes may have been.
    pub fn check(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        match self.0.get(name) {
            Some(earlier) => ensure!(
                earlier == bytes,
                "two classes both read as {:?}, because a name is not valid UTF-8: rename them",
                excerpt(name)
            ),
            None => drop(self.0.insert(name.into(), bytes.into())),
        }
        Ok(())
    }
}
