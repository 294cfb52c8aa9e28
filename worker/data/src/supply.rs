//! Producing one input of a sample: read, resize if need be, then scale.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::array::Array;
use super::augment::Draw;
use super::encoding::EncodedRows;
use super::image::{ImageFiles, Transform};
use super::number::Sample;
use super::preparation::{Channels, Preparation};

#[derive(Clone)]
pub enum Reader {
    /// The array's samples are already in the model's order.
    Plain(Array),
    /// The array's samples are images, with their channels last.
    Images(Array, Transform),
    Files(Arc<ImageFiles>, Transform),
    Table(Arc<EncodedRows>),
}

#[derive(Clone)]
pub struct Supply {
    pub reader: Reader,
    pub scaling: Scaling,
}

impl Supply {
    /// Whether a sample takes far longer than a copy.
    pub fn is_slow(&self) -> bool {
        matches!(self.reader, Reader::Images(..) | Reader::Files(..))
    }

    /// `draw` applies only to a supply that [is slow](Self::is_slow).
    pub fn copy_row<T: Sample>(&self, row: usize, draw: Draw, out: &mut [T]) -> Result<()> {
        match T::as_f32(out) {
            Some(floats) => self.copy_scaled(row, draw, floats),
            None => self.copy_as_stored(row, draw, out),
        }
    }

    /// It is not generic, so its loops are compiled in this crate, which is optimised for speed.
    #[inline(never)]
    fn copy_scaled(&self, row: usize, draw: Draw, out: &mut [f32]) -> Result<()> {
        self.copy_as_stored(row, draw, out)?;
        self.scaling.apply(out);
        Ok(())
    }

    fn copy_as_stored<T: Sample>(&self, row: usize, draw: Draw, out: &mut [T]) -> Result<()> {
        match &self.reader {
            Reader::Plain(array) => array.copy_row(row, out),
            Reader::Table(table) => table.copy_row(row, out),
            Reader::Images(array, transform) => {
                as_floats(out, |out| {
                    transform.apply(&array.sample(row), 1.0, draw, out)
                })?;
            }
            Reader::Files(files, transform) => {
                let picture = files.decode(row)?;
                let divisor = picture.white / 255.0;
                as_floats(out, |out| {
                    transform.apply(&picture.pixels, divisor, draw, out)
                })
                .with_context(|| format!("cannot use {}", files.path(row).display()))?;
            }
        }
        Ok(())
    }

    pub fn file(&self, row: usize) -> Option<&Path> {
        match &self.reader {
            Reader::Files(files, _) => Some(files.name(row)),
            _ => None,
        }
    }

    pub fn checksum(&self) -> u32 {
        match &self.reader {
            Reader::Plain(array) | Reader::Images(array, _) => array.checksum(),
            Reader::Files(files, _) => files.checksum(),
            Reader::Table(table) => table.checksum(),
        }
    }
}

fn as_floats<T: Sample>(out: &mut [T], write: impl Fn(&mut [f32]) -> Result<()>) -> Result<()> {
    if let Some(floats) = T::as_f32(out) {
        return write(floats);
    }
    let mut floats = vec![0.0; out.len()];
    write(&mut floats)?;
    (out.iter_mut().zip(floats)).for_each(|(out, value)| *out = T::from_float(value.into()));
    Ok(())
}

/// `(value / divisor - mean) / std`, with a mean and a std for each channel.
#[derive(Clone)]
pub struct Scaling {
    divisor: f32,
    /// Empty where there is nothing to do.
    mean_and_std: Vec<(f32, f32)>,
    /// How many numbers in a row belong to one channel.
    run: usize,
}

impl Scaling {
    pub fn new(
        preparation: &Preparation,
        bytes: bool,
        shape: &[usize],
        channels: Option<Channels>,
    ) -> Result<Self> {
        let (count, run) = match (shape, channels) {
            (&[count, height, width], Some(Channels::First)) => (count, height * width),
            _ => (shape.last().copied().unwrap_or(1), 1),
        };
        let Preparation { mean, std, .. } = preparation;
        for (option, values) in [("--mean", mean), ("--std", std)] {
            ensure!(
                values.len() <= 1 || values.len() == count,
                "{option} has {} numbers: give one, or {count} for samples of {}",
                values.len(),
                super::shape_text(shape)
            );
        }
        let nth = |values: &[f32], index: usize| values.get(index).or(values.first()).copied();
        let pair = |index| {
            (
                nth(mean, index).unwrap_or(0.0),
                nth(std, index).unwrap_or(1.0),
            )
        };
        let mean_and_std = (0..mean.len().max(std.len())).map(pair).collect();
        // A division gives the very numbers that NumPy's and PyTorch's `x / 255` give.
        let divisor = preparation
            .scale
            .map_or(if bytes { 255.0 } else { 1.0 }, f32::recip);
        Ok(Self {
            divisor,
            mean_and_std,
            run,
        })
    }

    pub fn divides(&self) -> bool {
        self.divisor != 1.0
    }

    fn apply(&self, values: &mut [f32]) {
        let divisor = self.divisor;
        if divisor != 1.0 {
            values.iter_mut().for_each(|value| *value /= divisor);
        }
        for (run, &(mean, std)) in values
            .chunks_mut(self.run)
            .zip(self.mean_and_std.iter().cycle())
        {
            run.iter_mut()
                .for_each(|value| *value = (*value - mean) / std);
        }
    }
}
