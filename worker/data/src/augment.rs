//! Random changes to training images.

use poprun_kernels::random::digest;

/// Keeps these draws apart from the others that a seed decides.
const PURPOSE: u64 = u64::from_be_bytes(*b"augment\0");
/// A crop may move by this part of its side, even where that takes it past the image's edge.
const SHIFT_DIVISOR: usize = 8;

/// A random change to each training image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[doc(hidden)]
pub enum Augment {
    /// Mirror left and right, half of the time
    Flip,
    /// Keep a random part in place of the middle, or else shift by up to an eighth
    Crop,
}

/// The changes that a run makes.
#[derive(Clone, Copy)]
pub struct Augmentation {
    pub flips: bool,
    pub crops: bool,
    pub seed: u64,
}

impl Augmentation {
    /// Nothing else decides it, so a sample has the same bytes on any layout.
    pub fn draw(self, epoch: u64, row: usize) -> Draw {
        let bits = |index| digest([self.seed, PURPOSE, epoch, row as u64, index]);
        Draw {
            is_flipped: self.flips && bits(0) & 1 == 1,
            place: self.crops.then(|| [bits(1), bits(2)]),
        }
    }
}

/// Which pixels of one image are kept. The default keeps the middle.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Draw {
    is_flipped: bool,
    /// Random bits for each axis.
    place: Option<[u64; 2]>,
}

impl Draw {
    /// The image's row for each of the `kept` rows.
    pub fn rows(self, height: usize, kept: usize) -> Vec<usize> {
        window(height, kept, self.place.map(|[down, _]| down))
    }

    /// The image's column for each of the `kept` columns.
    pub fn columns(self, width: usize, kept: usize) -> Vec<usize> {
        let mut columns = window(width, kept, self.place.map(|[_, across]| across));
        if self.is_flipped {
            columns.reverse();
        }
        columns
    }

    /// Changes an image in place. It has planes of `height` lines of `width` pixels.
    pub fn apply<T: Copy>(self, image: &mut [T], [height, width]: [usize; 2], pixel_len: usize) {
        let (rows, columns) = (self.rows(height, height), self.columns(width, width));
        let numbers = columns
            .iter()
            .flat_map(|x| x * pixel_len..(x + 1) * pixel_len);
        let (numbers, line_len) = (Vec::from_iter(numbers), width * pixel_len);
        for plane in image.chunks_exact_mut(height * line_len) {
            let before = plane.to_vec();
            for (line, row) in plane.chunks_exact_mut(line_len).zip(&rows) {
                let before = &before[row * line_len..];
                (line.iter_mut().zip(&numbers)).for_each(|(out, &from)| *out = before[from]);
            }
        }
    }
}

fn window(length: usize, kept: usize, bits: Option<u64>) -> Vec<usize> {
    let slack = length - kept;
    let margin = (kept / SHIFT_DIVISOR).saturating_sub(slack);
    let start = match bits {
        Some(bits) => (bits % (slack + 2 * margin + 1) as u64) as isize - margin as isize,
        None => (slack as f64 / 2.0).round_ties_even() as isize,
    };
    // Past an edge, the image is mirrored.
    let last = length - 1;
    let inside = |index: isize| last - last.abs_diff(index.unsigned_abs());
    (start..start + kept as isize).map(inside).collect()
}
