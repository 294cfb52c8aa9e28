//! What a training split teaches about a table's columns, and the samples that result.

use serde::{Deserialize, Serialize};

use super::bytes::Bytes;
use super::number::Sample;

/// How a table's cells become a model's numbers. A run folder remembers it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encoding {
    /// One for each feature column.
    pub treatments: Vec<Treatment>,
    pub standardized: bool,
    /// One for each label column, if the labels are quantities and are standardized.
    pub target_scales: Vec<Scale>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Treatment {
    /// A gap is read as the mean.
    Numbers(Scale),
    /// Each name has an input of its own, which is 1 or 0. The empty name stands for a gap.
    Categories(Vec<String>),
    /// The training split has no value in this column.
    LeftOut,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scale {
    pub mean: f32,
    /// It is 1 where the numbers are all the same.
    pub std: f32,
}

impl Encoding {
    /// Whether a row with no gaps reaches the model as it is.
    pub fn is_plain(&self) -> bool {
        let is_numbers = |treatment: &Treatment| matches!(treatment, Treatment::Numbers(_));
        !self.standardized && self.treatments.iter().all(is_numbers)
    }

    /// The count of numbers in a sample.
    pub fn width(&self) -> usize {
        self.treatments.iter().map(Treatment::width).sum()
    }
}

impl Treatment {
    fn width(&self) -> usize {
        match self {
            Self::Numbers(_) => 1,
            Self::Categories(names) => names.len(),
            Self::LeftOut => 0,
        }
    }
}

impl Scale {
    pub fn standardize(self, value: f32) -> f32 {
        (value - self.mean) / self.std
    }

    pub fn restore(self, value: f32) -> f32 {
        value * self.std + self.mean
    }
}

/// Sums that give a [`Scale`] in one pass.
#[derive(Clone, Copy, Default)]
pub struct Moments {
    count: usize,
    /// The sums are taken about the first value, so that a large mean does not cancel the variance.
    origin: f64,
    sum: f64,
    squares: f64,
}

impl Moments {
    #[inline]
    pub fn add(&mut self, value: f32) {
        if self.count == 0 {
            self.origin = value.into();
        }
        let offset = f64::from(value) - self.origin;
        self.count += 1;
        self.sum += offset;
        self.squares += offset * offset;
    }

    /// The scale of a column of `rows` cells, whose gaps have the mean, unless it has only gaps.
    pub fn scale(self, rows: usize) -> Option<Scale> {
        let offset = self.sum / self.count as f64;
        let std = ((self.squares - self.sum * offset) / rows as f64).sqrt() as f32;
        (self.count > 0).then_some(Scale {
            mean: (self.origin + offset) as f32,
            std: if std.is_normal() { std } else { 1.0 },
        })
    }
}

/// A table's rows, which are encoded as they are read: a category takes one number until then.
pub struct EncodedRows {
    /// A little-endian `f32` for each cell: its number, its name's code, or NaN for neither.
    pub cells: Bytes,
    pub encoding: Encoding,
    /// For each column, the category that each code stands for, if the encoding has it.
    pub categories: Vec<Vec<Option<usize>>>,
}

impl EncodedRows {
    pub fn rows(&self) -> usize {
        self.cells.len() / (4 * self.encoding.treatments.len())
    }

    pub fn copy_row<T: Sample>(&self, row: usize, mut out: &mut [T]) {
        let treatments = &self.encoding.treatments;
        let cells = &self.cells.as_chunks().0[row * treatments.len()..];
        out.fill(T::default());
        for ((treatment, categories), &cell) in treatments.iter().zip(&self.categories).zip(cells) {
            let cell = f32::from_le_bytes(cell);
            match treatment {
                Treatment::Numbers(scale) => {
                    let mut value = if cell.is_nan() { scale.mean } else { cell };
                    if self.encoding.standardized {
                        value = scale.standardize(value);
                    }
                    out[0] = T::from_float(value.into());
                }
                Treatment::Categories(_) if !cell.is_nan() => {
                    if let Some(category) = categories[cell as usize] {
                        out[category] = T::from_integer(1);
                    }
                }
                _ => {}
            }
            out = &mut out[treatment.width()..];
        }
    }

    /// Checkpoints store it, so the recipe must never change.
    pub fn checksum(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        sum.update(&self.cells);
        sum.update(&[self.encoding.standardized.into()]);
        for (treatment, categories) in self.encoding.treatments.iter().zip(&self.categories) {
            if let Treatment::Numbers(Scale { mean, std }) = treatment {
                sum.update(&mean.to_le_bytes());
                sum.update(&std.to_le_bytes());
            }
            for category in categories {
                sum.update(&category.map_or(u32::MAX, |it| it as u32).to_le_bytes());
            }
        }
        sum.finalize()
    }
}
