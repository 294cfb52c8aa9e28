//! Resizing, cropping and recolouring one image.
//!
//! Only the pixels that survive the crop are computed.

use anyhow::{Result, ensure};

use super::filter::Filters;
use crate::array::Array;
use crate::augment::Draw;
use crate::preparation::{Channels, Size};

#[derive(Clone, Copy, Debug)]
pub struct Transform {
    pub resize: Option<Size>,
    /// The height and width that are kept.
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
    pub fn apply(&self, image: &Array, divisor: f32, draw: Draw, out: &mut [f32]) -> Result<()> {
        let (height, width) = (image.rows(), image.shape()[0]);
        let channels = image.width() / width;
        self.check([height, width], channels)?;
        let [resized_height, resized_width] = self.resized([height, width]);
        let [kept_height, kept_width] = self.size;
        let rows = draw.rows(resized_height, kept_height);
        let columns = draw.columns(resized_width, kept_width);
        let rows = Filters::new(height, resized_height, &rows);
        let columns = Filters::new(width, resized_width, &columns);

        // A colour pixel is read as four numbers, so the line has one to spare.
        let (mut stored, mut line) = (vec![0.0; image.width()], vec![0.0; image.width() + 1]);
        let mut pixels = vec![0.0; kept_width * channels];
        for (y, (first, weights)) in rows.iter().enumerate() {
            line.fill(0.0);
            for (source, &weight) in (first..).zip(weights) {
                match image.plain_bytes(source) {
                    Some(bytes) => add_weighted(&mut line, bytes, weight),
                    None => {
                        image.copy_row::<f32>(source, &mut stored);
                        add_weighted(&mut line, &stored, weight);
                    }
                }
            }
            match channels {
                1 => resize_line::<1, 1>(&line, &columns, &mut pixels),
                3 => resize_line::<3, 4>(&line, &columns, &mut pixels),
                _ => resize_any_line(&line, channels, &columns, &mut pixels),
            }
            if divisor != 1.0 {
                pixels.iter_mut().for_each(|value| *value /= divisor);
            }
            self.write_line(&pixels, channels, y, out);
        }
        Ok(())
    }

    /// Writes line `y` of the result, from pixels that have the image's own count of `channels`.
    fn write_line(&self, pixels: &[f32], channels: usize, y: usize, out: &mut [f32]) {
        let [height, width] = self.size;
        for channel in 0..self.channels {
            let (start, step) = match self.order {
                Channels::First => ((channel * height + y) * width, 1),
                Channels::Last => (y * width * self.channels + channel, self.channels),
            };
            let places = out[start..].chunks_mut(step);
            let pairs = places.zip(pixels.chunks_exact(channels));
            if channels == self.channels {
                pairs.for_each(|(out, pixel)| out[0] = pixel[channel]);
            } else {
                pairs.for_each(|(out, pixel)| out[0] = recolour(pixel, channel, self.channels));
            }
        }
    }
}

/// [`resize_any_line`] for one count of channels, which are summed in a vector of `LANES`.
fn resize_line<const CHANNELS: usize, const LANES: usize>(
    line: &[f32],
    columns: &Filters,
    pixels: &mut [f32],
) {
    let pixels = pixels.as_chunks_mut::<CHANNELS>().0;
    for (pixel, (first, weights)) in pixels.iter_mut().zip(columns.iter()) {
        let mut sums = [0.0; LANES];
        for (source, &weight) in (first..).zip(weights) {
            add_weighted(&mut sums, &line[source * CHANNELS..][..LANES], weight);
        }
        pixel.copy_from_slice(&sums[..CHANNELS]);
    }
}

fn resize_any_line(line: &[f32], channels: usize, columns: &Filters, pixels: &mut [f32]) {
    for (pixel, (first, weights)) in pixels.chunks_exact_mut(channels).zip(columns.iter()) {
        pixel.fill(0.0);
        for (source, &weight) in (first..).zip(weights) {
            add_weighted(pixel, &line[source * channels..], weight);
        }
    }
}

#[inline]
fn add_weighted(sums: &mut [f32], values: &[impl Copy + Into<f32>], weight: f32) {
    sums.iter_mut()
        .zip(values)
        .for_each(|(sum, &value)| *sum += value.into() * weight);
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
