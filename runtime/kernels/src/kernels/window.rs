//! The geometry of a window that slides over an image, for convolution and pooling.

use std::ops::Range;

/// A window along one axis.
#[derive(Clone, Copy)]
pub struct Slide {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub after: usize,
}

impl Slide {
    /// The window along an axis that an image does not have.
    pub(crate) const SINGLE: Self = Self {
        input: 1,
        output: 1,
        kernel: 1,
        stride: 1,
        dilation: 1,
        before: 0,
        after: 0,
    };

    /// The same windows on an image that includes the padding.
    pub fn padded(&self) -> Self {
        Self {
            input: self.before + self.input + self.after,
            before: 0,
            after: 0,
            ..*self
        }
    }

    /// The input position that `tap` of the window at `output` reads, unless it is padding.
    pub fn source(&self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation)
            .checked_sub(self.before)
            .filter(|&at| at < self.input)
    }

    /// The window whose `tap` reads `input`.
    pub(crate) fn reader(&self, input: usize, tap: usize) -> Option<usize> {
        let start = (input + self.before).checked_sub(tap * self.dilation)?;
        Some(start / self.stride)
            .filter(|&output| start.is_multiple_of(self.stride) && output < self.output)
    }

    /// The taps of the window at `output` that lie on the image.
    pub fn taps(&self, output: usize) -> Range<usize> {
        let reach = |edge: usize| {
            edge.saturating_sub(output * self.stride)
                .div_ceil(self.dilation)
                .min(self.kernel)
        };
        reach(self.before)..reach(self.before + self.input)
    }
}

/// Each window, pixel and tap at which a window meets one image, in the order of windows and taps.
pub fn unchecked_reads(slides: &[Slide]) -> Vec<[u32; 3]> {
    let mut reads = vec![[0u32; 3]];
    for slide in slides {
        let sizes = [slide.output, slide.input, slide.kernel].map(|size| size as u32);
        let mut finer = Vec::new();
        for window in reads.chunk_by(|a, b| a[0] == b[0]) {
            for output in 0..slide.output {
                for outer in window {
                    finer.extend(slide.taps(output).filter_map(|tap| {
                        let inner = [output, slide.source(output, tap)?, tap];
                        // Only a pool can have enough taps for their number to wrap, and a pool
                        // does not use that number.
                        Some([0, 1, 2].map(|it| {
                            outer[it]
                                .wrapping_mul(sizes[it])
                                .wrapping_add(inner[it] as u32)
                        }))
                    }));
                }
            }
        }
        reads = finer;
    }
    reads
}

/// The input pixels under each window of one image.
pub struct Windows {
    starts: Vec<usize>,
    pixels: Vec<u32>,
    /// The pixels of one input image.
    pub input_pixels: usize,
    pub(crate) read_each_pixel_once: bool,
}

impl Windows {
    pub fn new(slides: &[Slide], reads: &[[u32; 3]]) -> Self {
        let count: usize = slides.iter().map(|slide| slide.output).product();
        let start = |window| reads.partition_point(|read| (read[0] as usize) < window);
        let tiles = |it: &Slide| {
            (it.stride, it.dilation, it.before) == (it.kernel, 1, 0)
                && it.output * it.kernel >= it.input
        };
        Self {
            read_each_pixel_once: slides.iter().all(tiles),
            starts: (0..=count).map(start).collect(),
            pixels: reads.iter().map(|read| read[1]).collect(),
            input_pixels: slides.iter().map(|slide| slide.input).product(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline(always)]
    pub fn get(&self, window: usize) -> &[u32] {
        &self.pixels[self.starts[window]..self.starts[window + 1]]
    }
}
