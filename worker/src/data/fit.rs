//! Matching a file's arrays to a model's inputs.

use anyhow::Result;

use super::array::{Array, Element, Sample};
use super::set::Input;

/// Produces one input of each sample.
#[derive(Clone)]
pub struct Feed(Array);

impl Feed {
    pub fn copy_row<T: Sample>(&self, row: usize, out: &mut [T]) -> Result<()> {
        self.0.copy_row(row, out);
        if let (Element::U8, Some(pixels)) = (self.0.element(), T::as_f32(out)) {
            pixels.iter_mut().for_each(|pixel| *pixel /= 255.0);
        }
        Ok(())
    }

    pub fn checksum(&self) -> u32 {
        self.0.checksum()
    }
}

pub fn input(name: &str, array: &Array) -> Input {
    let mut shape = array.shape();
    if shape.len() == 2 {
        shape.insert(0, 1);
    }
    Input {
        name: name.into(),
        shape,
        feed: Feed(array.clone()),
    }
}
