//! What a run remembers beside its session's state.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::rules::Rules;
use crate::scoring::metrics::Metrics;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct History {
    rules: Rules,
    epoch_loss_sum: f64,
    epoch_samples: f64,
    /// The best score of a whole epoch whose weights were kept. Higher is better.
    best_score: Option<f64>,
}

impl History {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            ..Self::default()
        }
    }

    pub fn start_epoch(&mut self) {
        (self.epoch_loss_sum, self.epoch_samples) = (0.0, 0.0);
    }

    pub fn add_step(&mut self, loss: f64, samples: usize) {
        self.epoch_loss_sum += loss * samples as f64;
        self.epoch_samples += samples as f64;
    }

    /// The mean training loss of the current epoch so far.
    pub fn epoch_loss(&self) -> Option<f64> {
        (self.epoch_samples > 0.0).then(|| self.epoch_loss_sum / self.epoch_samples)
    }

    /// Whether `metrics` beat every earlier epoch's: by mean IoU, F1 or accuracy, or else by loss.
    pub fn improves(&mut self, metrics: &Metrics) -> bool {
        let of_several = metrics
            .several
            .as_ref()
            .and_then(|it| it.mean_iou.or(it.f1));
        let score = of_several.or(metrics.accuracy).unwrap_or(-metrics.loss);
        let improves = self.best_score.is_none_or(|best| score > best);
        if improves {
            self.best_score = Some(score);
        }
        improves
    }

    /// A float's text in Rust reads back to the same bits.
    pub fn to_notes(self) -> BTreeMap<String, String> {
        let values = [
            ("epoch_loss_sum", Some(self.epoch_loss_sum)),
            ("epoch_samples", Some(self.epoch_samples)),
            ("best_score", self.best_score),
        ];
        values
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?.to_string())))
            .chain(self.rules.to_notes())
            .collect()
    }

    pub fn from_notes(notes: &BTreeMap<String, String>) -> Result<Self> {
        let value = |name| notes.get(name).and_then(|text| text.parse().ok());
        let required = |name| value(name).with_context(|| format!("the checkpoint has no {name}"));
        Ok(Self {
            rules: Rules::from_notes(notes)?,
            epoch_loss_sum: required("epoch_loss_sum")?,
            epoch_samples: required("epoch_samples")?,
            best_score: value("best_score"),
        })
    }
}
