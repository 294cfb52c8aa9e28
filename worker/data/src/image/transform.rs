//! Resizing, cropping and recolouring one image.
//!
//! Resizing is bilinear, with the filter widened when it shrinks, as in Pillow and torchvision.
//! Only the pixels that survive the crop are computed.

use anyhow::{Result, ensure};

use crate::array::Array;
use crate::number::Sample;
use crate::preparation::{Channels, Size};

#[derive(Clone, Copy, Debug)]
pub struct Transform {
    pub resize: Option<Size>,
    /// The height and width that are kept, from the middle.
    pub size: [usize; 2],
    pub channels: usize,
    pub order: Channels,
}

impl Transform {
    fn resized(&self, size @ [height, width]: [usize; 2]) -> [usize; 2] {
        match self.resize {
            None => size,
            Some(Size::Exact(size)) => size,
            Some(Size::Side(side)) if height <= width => [side, side * width / height],
            Some(Size::Side(side)) => [side * height / width, side],
        }
    }

    /// Checks that an image of this size and channel count can be transformed.
    pub fn check(&self, size: [usize; 2], channels: usize) -> Result<()> {
        let ([height, width], [kept_height, kept_width]) = (self.resized(size), self.size);
        ensure!(
            kept_height <= height && kept_width <= width,
            "an image of {height}×{width} is too small to crop to {kept_height}×{kept_width}: give a larger --resize"
        );
        ensure!(
            channels == self.channels || (channels <= 4 && matches!(self.channels, 1 | 3 | 4)),
            "images with {channels} channels cannot be given {}",
            self.channels
        );
        Ok(())
    }

    /// Transforms an image whose rows are lines of pixels, and divides it by `divisor`.
    pub fn apply<T: Sample>(&self, image: &Array, divisor: f32, out: &mut [T]) -> Result<()> {
        let (height, width) = (image.rows(), image.shape()[0]);
        let channels = image.width() / width;
        self.check([height, width], channels)?;
        let [resized_height, resized_width] = self.resized([height, width]);
        let rows = filters(height, resized_height, self.size[0]);
        let columns = filters(width, resized_width, self.size[1]);

        let (mut stored, mut line) = (vec![0.0; image.width()], vec![0.0f32; image.width()]);
        let mut pixel = vec![0.0; channels];
        let [row_step, column_step, channel_step] = match self.order {
            Channels::First => [self.size[1], 1, self.size[0] * self.size[1]],
            Channels::Last => [self.size[1] * self.channels, self.channels, 1],
        };
        for (y, row) in rows.iter().enumerate() {
            line.fill(0.0);
            for (source, weight) in row.taps() {
                image.copy_row(source, &mut stored);
                add_weighted(&mut line, &stored, weight);
            }
            for (x, column) in columns.iter().enumerate() {
                pixel.fill(0.0);
                for (source, weight) in column.taps() {
                    add_weighted(&mut pixel, &line[source * channels..], weight);
                }
                pixel.iter_mut().for_each(|value| *value /= divisor);
                for channel in 0..self.channels {
                    let value = recolour(&pixel, channel, self.channels);
                    out[y * row_step + x * column_step + channel * channel_step] =
                        T::from_float(value.into());
                }
            }
        }
        Ok(())
    }
}

#[inline]
fn add_weighted(sums: &mut [f32], values: &[f32], weight: f32) {
    sums.iter_mut()
        .zip(values)
        .for_each(|(sum, value)| *sum += value * weight);
}

/// One channel of a grey, grey and alpha, RGB or RGBA pixel, in an image with `count` channels.
fn recolour(pixel: &[f32], channel: usize, count: usize) -> f32 {
    match (pixel, count, channel) {
        _ if pixel.len() == count => pixel[channel],
        (&[_, alpha], _, 3) => alpha,
        (_, _, 3) => 255.0,
        (&[red, green, blue, ..], 1, _) => (299.0 * red + 587.0 * green + 114.0 * blue) / 1000.0,
        ([_, _, _, ..], _, _) => pixel[channel],
        _ => pixel[0],
    }
}

/// The source pixels that make up one resized pixel, along one axis.
struct Filter {
    first: usize,
    weights: Vec<f32>,
}

impl Filter {
    fn taps(&self) -> impl Iterator<Item = (usize, f32)> {
        (self.first..).zip(self.weights.iter().copied())
    }
}

/// A filter for each of the middle `kept` pixels of an axis that is resized from `length`.
fn filters(length: usize, resized: usize, kept: usize) -> Vec<Filter> {
    let start = ((resized - kept) as f64 / 2.0).round_ties_even() as usize;
    let step = length as f64 / resized as f64;
    let reach = step.max(1.0);
    let filter = |index: usize| {
        let centre = (index as f64 + 0.5) * step;
        let weight = |source: usize| 1.0 - (source as f64 + 0.5 - centre).abs() / reach;
        let near = (centre - reach) as usize..length.min((centre + reach) as usize + 1);
        let sources: Vec<usize> = near.filter(|&source| weight(source) > 0.0).collect();
        let total: f64 = sources.iter().map(|&source| weight(source)).sum();
        let weights = sources
            .iter()
            .map(|&source| (weight(source) / total) as f32)
            .collect();
        Filter {
            first: sources[0],
            weights,
        }
    };
    (start..start + kept).map(filter).collect()
}
