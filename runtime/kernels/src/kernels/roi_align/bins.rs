//! Where the samples of each box lie.

use super::{MAX_SAMPLES, RoiAlign};
use crate::error::{Result, ensure};
use std::ops::Range;

/// The samples of one bin along one axis.
struct Side {
    start: f32,
    length: f32,
    count: usize,
    pixels: usize,
    /// The samples that lie on the image; the others count as zero.
    inside: Range<usize>,
}

impl Side {
    #[inline(always)]
    fn position(&self, sample: usize) -> f32 {
        self.start + (sample as f32 + 0.5) * self.length / self.count as f32
    }

    /// The two pixels around a sample, with their weights.
    #[inline(always)]
    fn neighbours(&self, sample: usize) -> [(usize, f32); 2] {
        let position = self.position(sample).clamp(0.0, (self.pixels - 1) as f32);
        let low = (position as usize).min(self.pixels - 1);
        let past = position - low as f32;
        [(low, 1.0 - past), ((low + 1).min(self.pixels - 1), past)]
    }
}

pub(super) struct Bin {
    rows: Side,
    columns: Side,
    /// The first pixel of its image, counted over the whole batch.
    origin: usize,
}

impl Bin {
    /// Visits the four pixels around each sample with their weights, always in the same order.
    #[inline(always)]
    pub(super) fn for_each_pixel(&self, mut visit: impl FnMut(usize, f32)) {
        for row in self.rows.inside.clone() {
            let rows = self.rows.neighbours(row);
            for column in self.columns.inside.clone() {
                let columns = self.columns.neighbours(column);
                for (y, row_weight) in rows {
                    for (x, column_weight) in columns {
                        visit(
                            self.origin + y * self.columns.pixels + x,
                            row_weight * column_weight,
                        );
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn samples(&self) -> usize {
        self.rows.count * self.columns.count
    }

    /// Whether it has samples, and none of them counts as zero.
    #[inline(always)]
    pub(super) fn is_on_image(&self) -> bool {
        self.samples() > 0 && self.rows.inside.len() * self.columns.inside.len() == self.samples()
    }
}

impl RoiAlign {
    /// Where a box starts along `axis`, the length of its bins, and the samples in each.
    #[inline(always)]
    fn span(&self, corners: &[f32], axis: usize) -> (f32, f32, usize) {
        let shift = if self.aligned { 0.5 } else { 0.0 };
        let [start, end] =
            [corners[1 - axis], corners[3 - axis]].map(|edge| edge * self.scale - shift);
        let whole = if self.aligned {
            end - start
        } else {
            (end - start).max(1.0)
        };
        let length = whole / self.bins[axis] as f32;
        (
            start,
            length,
            if self.sampling_ratio > 0 {
                self.sampling_ratio
            } else {
                length.ceil() as usize
            },
        )
    }

    pub(super) fn check(&self, boxes: &[f32], images: &[i64]) -> Result<()> {
        for (index, (corners, &image)) in boxes.chunks(4).zip(images).enumerate() {
            let (spans, batch) = ([0, 1].map(|axis| self.span(corners, axis)), self.batch);
            ensure!(
                (0..batch as i64).contains(&image),
                "box {index} has batch index {image}, but there are {batch} images"
            );
            let finite = corners.iter().all(|edge| edge.is_finite())
                && spans.iter().all(|span| span.1.is_finite());
            ensure!(finite, "box {index} is not finite: {corners:?}");
            ensure!(
                spans.iter().all(|span| span.2 <= MAX_SAMPLES),
                "box {index} needs over {MAX_SAMPLES} samples along a bin: {corners:?}; set `sampling_ratio`"
            );
        }
        Ok(())
    }

    /// Bin number `index` of the output, counted over all boxes.
    #[inline(always)]
    pub(super) fn bin(&self, boxes: &[f32], images: &[i64], index: usize) -> Bin {
        let (roi, cell) = (
            index / (self.bins[0] * self.bins[1]),
            index % (self.bins[0] * self.bins[1]),
        );
        let side = |axis: usize, bin: usize| {
            let (start, length, count) = self.span(&boxes[4 * roi..], axis);
            let pixels = self.size[axis];
            let mut side = Side {
                start: start + bin as f32 * length,
                length,
                count,
                pixels,
                inside: 0..0,
            };
            let is_inside =
                |&sample: &usize| (-1.0..=pixels as f32).contains(&side.position(sample));
            let first = (0..count).find(is_inside).unwrap_or(count);
            side.inside = first
                ..(first..count)
                    .rfind(is_inside)
                    .map_or(first, |last| last + 1);
            side
        };
        let origin = images[roi] as usize * self.size[0] * self.size[1];
        Bin {
            rows: side(0, cell / self.bins[1]),
            columns: side(1, cell % self.bins[1]),
            origin,
        }
    }
}
