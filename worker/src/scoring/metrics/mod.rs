//! Metrics that are counted and summed exactly, so that no layout or batch size changes them.

mod exact;
mod report;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::exact::ExactSum;
pub use self::report::{ClassMetrics, ErrorMetrics, LabelMetrics, Metrics};
use crate::data::IGNORED;
use crate::scoring::Ending;

/// The running totals of some samples. Tallies merge in any order to the same result.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    samples: u64,
    among_top_five: u64,
    /// The count of each pair of a true and a predicted class that occurred.
    confusion: BTreeMap<(usize, usize), u64>,
    /// Cross-entropy, or squared error.
    loss: ExactSum,
    absolute_error: ExactSum,
    first_non_finite: Option<usize>,
}

impl Tally {
    /// Scores the sample in `row`, whose class is `label`.
    pub fn add_class(&mut self, row: usize, logits: &[f32], label: usize) {
        self.add_label(row, logits, label);
        self.samples += 1;
    }

    /// Scores a sample that has a class at each of several places. The scores of one place lie
    /// `stride` apart.
    pub fn add_several(&mut self, row: usize, output: &[f32], labels: &[f64], stride: usize) {
        let mut logits = vec![0.0; output.len() / labels.len()];
        for (place, &label) in labels.iter().enumerate() {
            if label != IGNORED as f64 {
                let first = place / stride * stride * logits.len() + place % stride;
                let scores = output[first..].iter().step_by(stride);
                logits
                    .iter_mut()
                    .zip(scores)
                    .for_each(|(logit, score)| *logit = *score);
                self.add_label(row, &logits, label as usize);
            }
        }
        self.samples += 1;
    }

    fn add_label(&mut self, row: usize, logits: &[f32], label: usize) {
        let logits = Logits::new(logits);
        let logits = logits.as_slice();
        let (best, total) = softmax_parts(logits);
        let loss = f64::from(logits[best]) - f64::from(logits[label]) + libm::log(total);
        if !loss.is_finite() {
            return self.note_non_finite(Some(row));
        }
        // If two logits are equal, the lower class ranks first, as it does in `best`.
        let is_ahead = |&(class, &logit): &(usize, &f32)| {
            logit > logits[label] || (logit == logits[label] && class < label)
        };
        let ahead = logits.iter().enumerate().filter(is_ahead).count();
        self.among_top_five += u64::from(ahead < 5);
        *self.confusion.entry((label, best)).or_default() += 1;
        self.loss.add(loss);
    }

    /// Scores the sample in `row` against its target values.
    pub fn add_values(&mut self, row: usize, predicted: &[f32], targets: &[f64]) {
        for (&predicted, target) in predicted.iter().zip(targets) {
            let error = f64::from(predicted) - target;
            if !error.is_finite() {
                return self.note_non_finite(Some(row));
            }
            self.loss.add(error * error);
            self.absolute_error.add(error);
        }
        self.samples += 1;
    }

    fn note_non_finite(&mut self, row: Option<usize>) {
        self.first_non_finite = self.first_non_finite.into_iter().chain(row).min();
    }

    pub fn merge(&mut self, other: &Self) {
        self.samples += other.samples;
        self.among_top_five += other.among_top_five;
        for (&pair, count) in &other.confusion {
            *self.confusion.entry(pair).or_default() += count;
        }
        self.loss.merge(&other.loss);
        self.absolute_error.merge(&other.absolute_error);
        self.note_non_finite(other.first_non_finite);
    }
}

/// A sample's logits, one for each class. A model with one output scores the second of two.
enum Logits<'a> {
    Each(&'a [f32]),
    Pair([f32; 2]),
}

impl<'a> Logits<'a> {
    fn new(output: &'a [f32]) -> Self {
        if let &[logit] = output {
            Self::Pair([0.0, logit])
        } else {
            Self::Each(output)
        }
    }

    fn as_slice(&self) -> &[f32] {
        match self {
            Self::Each(logits) => logits,
            Self::Pair(logits) => logits,
        }
    }
}

/// The likeliest class, and the inverse of its probability. `libm` gives the same bits everywhere.
fn softmax_parts(logits: &[f32]) -> (usize, f64) {
    let best = (1..logits.len()).fold(0, |best, class| {
        if logits[class] > logits[best] {
            class
        } else {
            best
        }
    });
    let shifted = logits
        .iter()
        .map(|&logit| f64::from(logit) - f64::from(logits[best]));
    (best, shifted.map(libm::exp).sum())
}

/// The likeliest class of a sample, and its probability.
pub(crate) fn best_class(logits: &[f32], ending: Ending) -> (usize, f32) {
    let (best, mut total) = softmax_parts(Logits::new(logits).as_slice());
    if ending == Ending::Sigmoid && logits.len() > 1 && !total.is_nan() {
        total = 1.0 + libm::exp(-f64::from(logits[best]));
    }
    (best, total.recip() as f32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Target;

    #[test]
    fn classes_are_scored_as_worked_by_hand() {
        let mut tally = Tally::default();
        let falling = [6.0f32, 5.0, 4.0, 3.0, 2.0, 1.0].map(f32::ln);
        for (row, label) in [0, 0, 4, 5].into_iter().enumerate() {
            tally.add_class(row, &falling, label);
        }
        tally.add_class(4, &[0.0; 6], 5);
        let metrics = tally.finish(Target::Classes(6)).unwrap();
        let chances = [6.0 / 21.0, 6.0 / 21.0, 2.0 / 21.0, 1.0 / 21.0, 1.0 / 6.0];
        assert!((metrics.loss + chances.map(f64::ln).iter().sum::<f64>() / 5.0).abs() < 1e-6);
        assert_eq!((metrics.correct, metrics.accuracy), (Some(2), Some(0.4)));
        let classes = metrics.classes.unwrap();
        assert_eq!(classes.top5_accuracy, 0.6);
        assert_eq!(
            (classes.precision[0], classes.precision[4]),
            (Some(0.4), None)
        );
        assert_eq!(
            (classes.recall[0], classes.recall[4], classes.recall[1]),
            (Some(1.0), Some(0.0), None)
        );
        assert_eq!(classes.confusion_matrix.unwrap()[5], [2, 0, 0, 0, 0, 0]);
    }

    #[test]
    fn one_output_is_the_logit_of_the_second_class() {
        assert_eq!(best_class(&[3f32.ln()], Ending::Sigmoid), (1, 0.75));
        assert_eq!(best_class(&[-3f32.ln()], Ending::Plain), (0, 0.75));
    }

    #[test]
    fn errors_are_averaged_over_every_value() {
        let mut tally = Tally::default();
        tally.add_values(0, &[1.0, 2.0], &[0.0, 5.0]);
        tally.add_values(1, &[1.0, 2.0], &[1.0, 0.0]);
        let metrics = tally.finish(Target::Values(2)).unwrap();
        let errors = metrics.errors.unwrap();
        assert_eq!(
            (metrics.loss, errors.mse, errors.mae, metrics.accuracy),
            (3.5, 3.5, 1.5, None)
        );
    }

    #[test]
    fn the_first_sample_that_is_not_finite_is_named() {
        let (mut tally, mut other) = (Tally::default(), Tally::default());
        tally.add_class(9, &[f32::NAN, 1.0], 1);
        other.add_class(7, &[1.0, f32::NAN], 0);
        tally.merge(&other);
        assert!(
            tally
                .finish(Target::Classes(2))
                .unwrap_err()
                .to_string()
                .contains("sample 7")
        );
    }
}
