//! The weights of bilinear resizing along one axis.
//!
//! The filter is widened when an image shrinks, as in Pillow and torchvision.

use std::ops::Range;

/// For each pixel that is kept, the source pixels that make it up.
pub struct Filters {
    /// The first source pixel, and the place in `weights` of its weight and the next ones'.
    taps: Vec<(usize, Range<usize>)>,
    weights: Vec<f32>,
}

impl Filters {
    /// `kept` are pixels of an axis that is resized from `length` to `resized`.
    pub fn new(length: usize, resized: usize, kept: &[usize]) -> Self {
        let step = length as f64 / resized as f64;
        let reach = step.max(1.0);
        let (mut taps, mut weights) = (Vec::with_capacity(kept.len()), Vec::new());
        let mut exact = Vec::new();
        for &index in kept {
            let centre = (index as f64 + 0.5) * step;
            let weight = |source: usize| 1.0 - (source as f64 + 0.5 - centre).abs() / reach;
            let mut near = (centre - reach) as usize..length.min((centre + reach) as usize + 1);
            near.start = (near.clone().find(|&source| weight(source) > 0.0))
                .expect("the pixel at the centre has weight");
            exact.clear();
            exact.extend(near.clone().map(weight).take_while(|&weight| weight > 0.0));
            let total: f64 = exact.iter().sum();
            taps.push((near.start, weights.len()..weights.len() + exact.len()));
            weights.extend(exact.iter().map(|weight| (weight / total) as f32));
        }
        Self { taps, weights }
    }

    /// Each kept pixel's first source pixel, and the weights from there on.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &[f32])> {
        let taps = self.taps.iter();
        taps.map(|(first, range)| (*first, &self.weights[range.clone()]))
    }
}
