//! The gradients of a convolution that feeds a max pool, whose own gradient is mostly zeros.
//!
//! Each element of that gradient which is not zero is multiplied by a whole patch. Every sum takes
//! its terms in the order of the dense products, so the bits are theirs.

use super::max_pool::is_thinned_by_pool;
use super::window::{Slide, unchecked_reads};
use crate::cpu::gemm::are_finite;
use crate::cpu::isa::vectorized;
use crate::error::Result;
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::Lane;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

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

pub(super) fn pays(program: &Program, flow: &Backward) -> bool {
    let (filter, result) = (
        program.shape(flow.inputs[1]),
        program.shape(flow.outputs[0]),
    );
    let (patch, windows) = (&filter[..filter.len() - 1], &result[1..result.len() - 1]);
    let floats = patch.iter().chain(windows).copied();
    is_thinned_by_pool(program, flow.gradient())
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
    let patches = Arc::new(Patches {
        strips: strips(slides, shape[last]),
        windows: slides.iter().map(|slide| slide.output).product(),
        features: filter_shape[0],
        image_len: shape[1..].iter().product(),
        patch_len: filter_shape[1..].iter().product(),
    });

    let features = patches.features;
    let masks_shape = [shape[0], patches.windows, features.div_ceil(WORD)];
    let operands = [gradient, image, filter];
    let masks = program.emit(Masks { features }, &operands, Lane::Int, &masks_shape);
    let (kernel, inputs) = (OfFilter(Arc::clone(&patches)), [gradient, masks, image]);
    let of_filter = program.emit(kernel, &inputs, Lane::Float, &filter_shape);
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

impl Terms<'_> {
    /// Visits the factor of each of `features` that counts, and the distance to its patch.
    #[inline(always)]
    fn for_each(self, features: Range<usize>, mut visit: impl FnMut(f32, usize)) {
        for word in features.start / WORD..features.end.div_ceil(WORD) {
            let first = word * WORD;
            let mut mask = self.masks[word] as u64
                & u64::MAX << features.start.saturating_sub(first)
                & u64::MAX >> (first + WORD).saturating_sub(features.end);
            while mask != 0 {
                let feature = first + mask.trailing_zeros() as usize;
                visit(
                    self.factors[feature],
                    (feature - features.start) * self.patch_len,
                );
                mask &= mask - 1;
            }
        }
    }
}

/// Writes a bit for each element of the gradient that is not zero. If the image or the filter is
/// not finite, every bit is set, because zero times such a value is NaN.
struct Masks {
    features: usize,
}

impl Kernel for Masks {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (masks, words) = (outputs.take::<i64>(), self.features.div_ceil(WORD));
        if !vectorized!(
            context.isa,
            are_finite(inputs.get(1)) && are_finite(inputs.get(2))
        ) {
            masks.fill(!0);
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

struct OfImage(Arc<Patches>);

impl Kernel for OfImage {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (patches, filter) = (&*self.0, inputs.get::<f32>(2));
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
    terms.for_each(
        0..terms.factors.len(),
        #[inline(always)]
        |factor, offset| add_scaled::<LEN>(&mut sums, factor, &filter[offset..]),
    );
    for (total, sum) in totals[..LEN].iter_mut().zip(sums) {
        *total = sum + 0.0;
    }
}

struct OfFilter(Arc<Patches>);

impl Kernel for OfFilter {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (patches, images) = (&*self.0, inputs.get::<f32>(2));
        let gradient = (inputs.get(0), inputs.get(1));
        let (len, weight) = (patches.patch_len, patches.windows);
        context.split_weighted(outputs.take::<f32>(), len, weight, |start, filter| {
            let features = start / len..(start + filter.len()) / len;
            filter.fill(0.0);
            vectorized!(context.isa, {
                for (sample, image) in images.chunks(patches.image_len).enumerate() {
                    for strip in &patches.strips {
                        let terms = patches.terms(gradient, sample, strip);
                        let sums = &mut filter[strip.in_patch as usize..];
                        let image = &image[strip.in_image as usize..];
                        with_len!(strip, scatter(sums, terms, features.clone(), image));
                    }
                }
                filter.iter_mut().for_each(|sum| *sum += 0.0);
            });
        });
        Ok(())
    }
}

/// Adds each term times the strip of `image` to its feature's strip of `sums`.
#[inline(always)]
fn scatter<const LEN: usize>(
    sums: &mut [f32],
    terms: Terms,
    features: Range<usize>,
    image: &[f32],
) {
    let mut values = [0.0; LEN];
    values.copy_from_slice(&image[..LEN]);
    terms.for_each(
        features,
        #[inline(always)]
        |factor, offset| add_scaled::<LEN>(&mut sums[offset..], factor, &values),
    );
}

#[inline(always)]
fn add_scaled<const LEN: usize>(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums[..LEN].iter_mut().zip(&values[..LEN]) {
        *sum = factor.mul_add(*value, *sum);
    }
}
