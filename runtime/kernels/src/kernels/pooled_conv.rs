//! The gradients of a convolution that feeds a max pool, whose own gradient is mostly zeros.
//!
//! Each element of that gradient which is not zero is multiplied by a whole patch. Every sum takes
//! its terms in the order of the dense products, so the bits are theirs.

use super::copy::Window;
use super::max_pool::is_thinned_by_pool;
use super::window::{Slide, unchecked_reads};
use crate::cpu::gemm::are_finite;
use crate::cpu::isa::vectorized;
use crate::error::Result;
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::Lane;
use std::cmp::Reverse;

/// Every strip is a multiple of this, so that it is whole vectors.
const SHORTEST_STRIP: usize = 16;
/// A strip of this length fits the registers, and the strips of 64 features fit the L1 cache.
const LONGEST_STRIP: usize = 96;
/// How many features one mask covers, with a bit for each.
const WORD: usize = u64::BITS as usize;
/// A filter that outgrows the L2 cache is faster in the dense products, which take it in blocks.
const MOST_FILTER_FLOATS: usize = 1 << 17;
/// The least windows in a whole batch. With fewer, transposing the filter and its gradient costs
/// more than these loops save.
const LEAST_WINDOWS: usize = 256;
/// The most floats in all patches of one image. This limits the size of the table of strips.
const MOST_PATCH_FLOATS: usize = 1 << 25;

pub(super) fn pays(program: &Program, flow: &Backward, slides: &[Slide]) -> bool {
    let (filter, result) = (
        program.shape(flow.inputs[1]),
        program.shape(flow.outputs[0]),
    );
    let (patch, windows) = (&filter[..filter.len() - 1], &result[1..result.len() - 1]);
    let floats = patch.iter().chain(windows).copied();
    // The filter's gradient reads a padded copy of the image.
    let padded = slides.iter().map(|slide| slide.padded().input);
    let padded_len = padded.fold(result[0] * patch[patch.len() - 1], usize::saturating_mul);
    is_thinned_by_pool(program, flow.gradient())
        && padded_len <= (4 * program.len(flow.inputs[0])).min(1 << 31)
        && patch[patch.len() - 1].is_multiple_of(SHORTEST_STRIP)
        && (1..=MOST_FILTER_FLOATS).contains(&program.len(flow.inputs[1]))
        && result[0] * windows.iter().product::<usize>() >= LEAST_WINDOWS
        && floats.fold(1, usize::saturating_mul) <= MOST_PATCH_FLOATS
}

/// Appends the steps for the gradients of the image, `[batch, pixels…, channels]`, and of the
/// filter, `[taps…, channels, features]`.
pub(super) fn gradients(program: &mut Program, flow: &Backward, slides: &[Slide]) -> Gradients {
    let (image, filter, gradient) = (flow.inputs[0], flow.inputs[1], flow.gradient());
    let (shape, last) = (program.shape(image), slides.len() + 1);
    let features_first: Vec<_> = [last].into_iter().chain(0..last).collect();
    let by_feature = program.permuted_copy(filter, &features_first);
    let filter_shape = program.shape(by_feature);
    let patches = Patches {
        strips: strips(slides, shape[last]),
        windows: slides.iter().map(|slide| slide.output).product(),
        features: filter_shape[0],
        image_len: shape[1..].iter().product(),
        patch_len: filter_shape[1..].iter().product(),
    };

    let features = patches.features;
    let masks_shape = [shape[0], patches.windows, features.div_ceil(WORD)];
    let operands = [gradient, image, filter];
    let masks = program.emit(Masks { features }, &operands, Lane::Int, &masks_shape);
    let (kernel, padded) = OfFilter::new(program, image, slides, features);
    let of_filter = program.emit(
        kernel,
        &[gradient, masks, padded],
        Lane::Float,
        &filter_shape,
    );
    let of_filter = program.permute(of_filter, &(1..=last).chain([0]).collect::<Vec<_>>());
    let inputs = [gradient, masks, by_feature];
    let of_image = program.emit(OfImage(patches), &inputs, Lane::Float, &shape);
    Ok(vec![Some(of_image), Some(of_filter)])
}

/// Floats that are neighbours both in the image and in one window's patch.
#[derive(Clone, Copy)]
struct Strip {
    window: u32,
    in_image: u32,
    in_patch: u32,
    len: u32,
}

/// The strips of one image: those late in their patches first, and then by window.
fn strips(slides: &[Slide], channels: usize) -> Vec<Strip> {
    let (channels, longest) = (channels as u32, LONGEST_STRIP as u32);
    let mut strips: Vec<Strip> = Vec::new();
    for [window, pixel, tap] in unchecked_reads(slides) {
        for channel in (0..channels).step_by(SHORTEST_STRIP) {
            let (in_image, in_patch) = (pixel * channels + channel, tap * channels + channel);
            let len = SHORTEST_STRIP as u32;
            match strips.last_mut() {
                Some(last)
                    if (last.window, last.in_image + last.len) == (window, in_image)
                        && last.in_patch + last.len == in_patch
                        && !in_patch.is_multiple_of(longest) =>
                {
                    last.len += len;
                }
                _ => strips.push(Strip {
                    window,
                    in_image,
                    in_patch,
                    len,
                }),
            }
        }
    }
    strips.sort_by_key(|strip| Reverse(strip.in_patch / longest));
    strips
}

/// Calls `function` with the length of a strip as its constant.
macro_rules! with_len {
    ($strip:expr, $function:ident $arguments:tt) => {
        match $strip.len as usize {
            SHORTEST_STRIP => $function::<SHORTEST_STRIP> $arguments,
            32 => $function::<32> $arguments,
            48 => $function::<48> $arguments,
            64 => $function::<64> $arguments,
            80 => $function::<80> $arguments,
            _ => $function::<LONGEST_STRIP> $arguments,
        }
    };
}

struct Patches {
    strips: Vec<Strip>,
    windows: usize,
    features: usize,
    image_len: usize,
    patch_len: usize,
}

impl Patches {
    #[inline(always)]
    fn terms<'a>(
        &self,
        (gradient, masks): (&'a [f32], &'a [i64]),
        sample: usize,
        strip: &Strip,
    ) -> Terms<'a> {
        let (row, words) = (
            sample * self.windows + strip.window as usize,
            self.features.div_ceil(WORD),
        );
        Terms {
            factors: &gradient[row * self.features..][..self.features],
            masks: &masks[row * words..][..words],
            patch_len: self.patch_len,
        }
    }
}

/// The gradient at one window.
#[derive(Clone, Copy)]
struct Terms<'a> {
    factors: &'a [f32],
    masks: &'a [i64],
    patch_len: usize,
}

/// Visits the number of each bit that is set, from the lowest on.
#[inline(always)]
fn for_each_bit(mut mask: u64, mut visit: impl FnMut(usize)) {
    while mask != 0 {
        visit(mask.trailing_zeros() as usize);
        mask &= mask - 1;
    }
}

/// Writes a bit for each element of the gradient that is not zero. If the image or the filter is
/// not finite, every bit is set, because zero times such a value is NaN.
struct Masks {
    features: usize,
}

impl Kernel for Masks {
    fn factors(&self) -> &'static [usize] {
        &[0, 1, 2]
    }

    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (masks, words) = (outputs.take::<i64>(), self.features.div_ceil(WORD));
        if !vectorized!(
            context.isa,
            are_finite(inputs.get(1)) && are_finite(inputs.get(2))
        ) {
            masks.fill(!0);
            let last = (u64::MAX >> (words * WORD - self.features)) as i64;
            masks
                .chunks_mut(words)
                .for_each(|row| row[words - 1] = last);
            return Ok(());
        }
        context.split_weighted(masks, words, WORD, |start, masks| {
            let rows = inputs.get::<f32>(0)[start / words * self.features..].chunks(self.features);
            vectorized!(context.isa, {
                for (masks, row) in masks.chunks_mut(words).zip(rows) {
                    let (whole, rest) = row.as_chunks::<WORD>();
                    for (mask, factors) in masks.iter_mut().zip(whole) {
                        *mask = nonzero_bits(factors);
                    }
                    if !rest.is_empty() {
                        masks[words - 1] = nonzero_bits(rest);
                    }
                }
            });
        });
        Ok(())
    }
}

#[inline(always)]
fn nonzero_bits(values: &[f32]) -> i64 {
    let mut bits = 0;
    for (bit, &value) in values.iter().enumerate() {
        bits |= i64::from(value != 0.0) << bit;
    }
    bits
}

struct OfImage(Patches);

impl Kernel for OfImage {
    fn factors(&self) -> &'static [usize] {
        &[0, 2]
    }

    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (patches, filter) = (&self.0, inputs.get::<f32>(2));
        let gradient = (inputs.get(0), inputs.get(1));
        let (len, weight) = (patches.image_len, patches.features);
        context.split_weighted(outputs.take::<f32>(), len, weight, |start, images| {
            vectorized!(context.isa, {
                for (sample, image) in (start / len..).zip(images.chunks_mut(len)) {
                    image.fill(0.0);
                    // The strips go in reverse so that each pixel gets its terms in the order of
                    // the taps: a later window reads it with an earlier tap.
                    for strip in patches.strips.iter().rev() {
                        let terms = patches.terms(gradient, sample, strip);
                        let sums = &mut image[strip.in_image as usize..];
                        let filter = &filter[strip.in_patch as usize..];
                        with_len!(strip, gather(sums, terms, filter));
                    }
                }
            });
        });
        Ok(())
    }
}

/// Adds each term times its feature's strip of `filter` to `totals`.
#[inline(always)]
fn gather<const LEN: usize>(totals: &mut [f32], terms: Terms, filter: &[f32]) {
    let mut sums = [0.0; LEN];
    sums.copy_from_slice(&totals[..LEN]);
    for (word, &mask) in terms.masks.iter().enumerate() {
        for_each_bit(
            mask as u64,
            #[inline(always)]
            |bit| {
                let feature = word * WORD + bit;
                add_scaled(
                    &mut sums,
                    terms.factors[feature],
                    &filter[feature * terms.patch_len..],
                );
            },
        );
    }
    for (total, sum) in totals[..LEN].iter_mut().zip(sums) {
        *total = sum + 0.0;
    }
}

/// It reads a padded image, in which every window's patch has the same strips.
struct OfFilter {
    /// The strips of the first window.
    strips: Vec<Strip>,
    /// How far each window lies from the first.
    origins: Vec<u32>,
    features: usize,
    image_len: usize,
    patch_len: usize,
}

/// The windows whose terms are listed together.
const LISTED_WINDOWS: usize = 255;
/// A window's origin and its gradient's bits, for each that counts. The odd length spreads the lists
/// over the cache.
type List = [[u32; 2]; LISTED_WINDOWS];

impl OfFilter {
    /// The kernel, and the padded image.
    fn new(
        program: &mut Program,
        mut image: BufferId,
        slides: &[Slide],
        features: usize,
    ) -> (Self, BufferId) {
        let shape = program.shape(image);
        let (mut padded, mut corner) = (shape.clone(), vec![0; shape.len()]);
        let slides = Vec::from_iter(slides.iter().enumerate().map(|(axis, slide)| {
            (padded[axis + 1], corner[axis + 1]) = (slide.padded().input, slide.before);
            slide.padded()
        }));
        if padded != shape {
            image = program.embed(image, Window::block(&padded, &corner, &shape), &padded);
        }
        let channels = shape[shape.len() - 1];
        let first_window = Vec::from_iter(slides.iter().map(|&slide| Slide { output: 1, ..slide }));
        let first_taps = Vec::from_iter(slides.iter().map(|&slide| Slide { kernel: 1, ..slide }));
        let origins = unchecked_reads(&first_taps)
            .into_iter()
            .map(|[_, pixel, _]| pixel * channels as u32);
        let kernel = Self {
            strips: strips(&first_window, channels),
            origins: origins.collect(),
            features,
            image_len: padded[1..].iter().product(),
            patch_len: slides.iter().map(|slide| slide.kernel).product::<usize>() * channels,
        };
        (kernel, image)
    }

    /// Adds all terms to `filter`, which holds the patches of some features of one mask, from `first` on.
    #[inline(always)]
    fn add_terms(&self, inputs: Inputs, first: usize, filter: &mut [f32], lists: &mut [List]) {
        let (gradient, masks, images) = (
            inputs.get::<f32>(0),
            inputs.get::<i64>(1),
            inputs.get::<f32>(2),
        );
        let (own, words) = (
            u64::MAX >> (WORD - filter.len() / self.patch_len),
            self.features.div_ceil(WORD),
        );
        let mut row = 0;
        for image in images.chunks(self.image_len) {
            for origins in self.origins.chunks(LISTED_WINDOWS) {
                let mut counts = [0; WORD];
                for &origin in origins {
                    let factors = &gradient[row * self.features + first..];
                    let mask = masks[row * words + first / WORD] as u64 >> (first % WORD);
                    for_each_bit(mask & own, |feature| {
                        lists[feature][counts[feature]] = [origin, factors[feature].to_bits()];
                        counts[feature] += 1;
                    });
                    row += 1;
                }
                for ((patch, list), count) in
                    filter.chunks_mut(self.patch_len).zip(&*lists).zip(counts)
                {
                    for strip in &self.strips {
                        let (sums, image) = (
                            &mut patch[strip.in_patch as usize..],
                            &image[strip.in_image as usize..],
                        );
                        with_len!(strip, add_listed(sums, &list[..count], image));
                    }
                }
            }
        }
    }
}

impl Kernel for OfFilter {
    fn factors(&self) -> &'static [usize] {
        &[0, 2]
    }

    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        // A power of two, so that no thread's features straddle two masks.
        let each = self
            .features
            .div_ceil(context.pool.threads())
            .next_power_of_two()
            .min(WORD);
        let shares = outputs.take::<f32>().chunks_mut(each * self.patch_len);
        context
            .pool
            .for_each(shares.enumerate(), |(index, filter), scratch| {
                let words: &mut [[u32; 2]] = bytemuck::cast_slice_mut(scratch);
                filter.fill(0.0);
                vectorized!(
                    context.isa,
                    self.add_terms(inputs, index * each, filter, words.as_chunks_mut().0)
                );
            });
        Ok(())
    }
}

/// Adds each term of `list` times its window's strip of `image` to `totals`.
#[inline(always)]
fn add_listed<const LEN: usize>(totals: &mut [f32], list: &[[u32; 2]], image: &[f32]) {
    let mut sums = [0.0; LEN];
    sums.copy_from_slice(&totals[..LEN]);
    for &[origin, factor] in list {
        add_scaled(&mut sums, f32::from_bits(factor), &image[origin as usize..]);
    }
    for (total, sum) in totals[..LEN].iter_mut().zip(sums) {
        *total = sum + 0.0;
    }
}

#[inline(always)]
fn add_scaled<const LEN: usize>(sums: &mut [f32; LEN], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(&values[..LEN]) {
        *sum = factor.mul_add(*value, *sum);
    }
}
