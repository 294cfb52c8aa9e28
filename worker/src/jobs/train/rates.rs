//! The learning rates of a run, and the defaults for a pretrained model.
//!
//! Adam moves every weight by about its rate, however small the weight is. So the usual rate
//! wrecks a pretrained model within a few steps, and the rate that suits one follows the size of
//! its weights, which differs tenfold between models.

use poprun_runtime::{Graph, TensorId};

use super::census::len_of;

/// PyTorch's default for Adam, which suits fresh weights.
pub const USUAL: f32 = 0.001;
/// A step moves a pretrained weight by about this share of a typical weight.
const RELATIVE_STEP: f64 = 0.001;
/// A new head on a pretrained model must catch up within a short run.
const NEW_HEAD: f32 = 0.005;
/// Smaller matrices say too little about how they were made.
const MATRIX_VALUES_MIN: usize = 1024;
/// A smaller model learns again quickly, so it is not worth sparing.
const MODEL_VALUES_MIN: usize = 100_000;
/// Fresh weights are uniform or normal, with a kurtosis of 1.8 or 3. Training raises it.
const FRESH_KURTOSIS_MAX: f64 = 3.3;

#[derive(Clone, Copy, Debug)]
pub struct Rates {
    pub body: f32,
    pub new_head: f32,
}

impl Rates {
    pub fn uniform(rate: f32) -> Self {
        Self {
            body: rate,
            new_head: rate,
        }
    }

    /// The rates for a model whose `inherited` variables look pretrained, if they do.
    pub fn for_pretrained(graph: &Graph, inherited: &[TensorId]) -> Option<Self> {
        let matrices = inherited.iter().filter_map(|&id| graph.info(id).ok());
        let matrices = Vec::from_iter(
            matrices.filter(|it| it.shape().len() > 1 && len_of(it) >= MATRIX_VALUES_MIN),
        );
        if matrices.iter().copied().map(len_of).sum::<usize>() < MODEL_VALUES_MIN {
            return None;
        }
        let (mut sizes, mut kurtoses) = (Vec::new(), Vec::new());
        for values in matrices.iter().filter_map(|matrix| matrix.value()) {
            let values = values.to_f32();
            let squares = values
                .iter()
                .map(|&value| f64::from(value) * f64::from(value));
            let (second, fourth) = squares.fold((0.0, 0.0), |(a, b), square| {
                (a + square, b + square * square)
            });
            if second > 0.0 {
                sizes.push((second / values.len() as f64).sqrt());
                kurtoses.push(fourth * values.len() as f64 / (second * second));
            }
        }
        median(kurtoses).filter(|&kurtosis| kurtosis > FRESH_KURTOSIS_MAX)?;
        // Two digits are easy to give again as --learning-rate.
        let rate: f32 = format!("{:.1e}", median(sizes)? * RELATIVE_STEP)
            .parse()
            .ok()?;
        Some(Self {
            body: rate.min(USUAL),
            new_head: NEW_HEAD,
        })
    }
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
