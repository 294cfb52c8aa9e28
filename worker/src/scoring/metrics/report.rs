//! Finished metrics, for programs and for people.

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::Tally;
use crate::data::{Target, excerpt};

const MATRIX_CLASSES_MAX: usize = 1024;
/// With more classes than this, the per-class table is left to `--json`.
const TABLE_CLASSES_MAX: usize = 30;

/// How well a model did on some samples.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Metrics {
    /// How many were scored.
    pub samples: u64,
    /// How many a classifier got right: samples, or labels if a sample has several.
    pub correct: Option<u64>,
    /// The same as a share, from 0 to 1.
    pub accuracy: Option<f64>,
    /// The mean cross-entropy, or the mean squared error.
    pub loss: f64,
    /// For a classifier.
    #[serde(flatten)]
    pub classes: Option<ClassMetrics>,
    /// Only a regression model has these.
    #[serde(flatten)]
    pub errors: Option<ErrorMetrics>,
    /// For samples that have several labels each.
    #[serde(flatten)]
    pub several: Option<LabelMetrics>,
}

/// The further metrics of labels for each pixel or token, or of several labels for a sample.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LabelMetrics {
    /// How many labels were scored. The accuracy and the loss are means over these.
    pub labels: u64,
    /// For masks, each class's intersection over union; `None` for one that is in neither.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iou: Option<Vec<Option<f64>>>,
    /// The mean of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_iou: Option<f64>,
    /// For labels that are each 0 or 1, the F1 score of all of them together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub f1: Option<f64>,
}

/// The further metrics of a classifier.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ClassMetrics {
    /// The share of samples whose class is among the five best.
    pub top5_accuracy: f64,
    /// `None` for a class that was never predicted.
    pub precision: Vec<Option<f64>>,
    /// `None` for a class that has no samples.
    pub recall: Vec<Option<f64>>,
    /// A row for each true class and a column for each predicted one, unless there are too many.
    pub confusion_matrix: Option<Vec<Vec<u64>>>,
    /// The class that was predicted for nearly everything, and how often, if the labels vary more.
    #[serde(skip)]
    pub(crate) collapsed_to: Option<(usize, u64)>,
}

/// The errors of a regression, over every predicted value.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct ErrorMetrics {
    /// The mean squared error.
    pub mse: f64,
    /// The mean absolute error.
    pub mae: f64,
}

impl Tally {
    pub(crate) fn finish(&self, target: Target) -> Result<Metrics> {
        if let Some(row) = self.first_non_finite {
            bail!(
                "the loss of sample {row} is NaN or infinite: check its values and the model's weights"
            );
        }
        ensure!(self.samples > 0, "no sample was scored");
        let (samples, count) = (self.samples, self.samples as f64);
        let blank = Metrics {
            samples,
            correct: None,
            accuracy: None,
            loss: 0.0,
            classes: None,
            errors: None,
            several: None,
        };
        Ok(match target {
            Target::Classes(classes) => Metrics {
                classes: Some(self.class_metrics(classes)),
                ..self.with_accuracy(blank)?
            },
            Target::Tags(tags) => {
                let iou = tags.is_mask.then(|| self.overlaps(tags.classes()));
                let present = Vec::from_iter(iou.iter().flatten().flatten());
                let mean = present.iter().copied().sum::<f64>() / present.len() as f64;
                Metrics {
                    classes: Some(ClassMetrics {
                        collapsed_to: None,
                        ..self.class_metrics(tags.classes())
                    }),
                    several: Some(LabelMetrics {
                        labels: self.labels(),
                        mean_iou: tags.is_mask.then_some(mean),
                        iou,
                        f1: None,
                    }),
                    ..self.with_accuracy(blank)?
                }
            }
            Target::Flags(_) => Metrics {
                several: Some(LabelMetrics {
                    labels: self.labels(),
                    iou: None,
                    mean_iou: None,
                    f1: self.overlaps(2)[1].map(|iou| 2.0 * iou / (1.0 + iou)),
                }),
                ..self.with_accuracy(blank)?
            },
            Target::Values(width) => {
                let [mse, mae] = [&self.loss, &self.absolute_error]
                    .map(|sum| sum.value() / (count * width as f64));
                Metrics {
                    loss: mse,
                    errors: Some(ErrorMetrics { mse, mae }),
                    ..blank
                }
            }
            other => anyhow::bail!("there are no metrics for {other:?}"),
        })
    }

    fn labels(&self) -> u64 {
        self.confusion.values().sum()
    }

    fn with_accuracy(&self, metrics: Metrics) -> Result<Metrics> {
        let count = self.labels() as f64;
        ensure!(
            count > 0.0,
            "every pixel or token that was scored is marked to be ignored"
        );
        let hits = self
            .confusion
            .iter()
            .filter(|((label, best), _)| label == best);
        let correct = hits.map(|(_, count)| count).sum();
        Ok(Metrics {
            correct: Some(correct),
            accuracy: Some(correct as f64 / count),
            loss: self.loss.value() / count,
            ..metrics
        })
    }

    fn count(&self, label: usize, best: usize) -> u64 {
        self.confusion.get(&(label, best)).copied().unwrap_or(0)
    }

    /// How often each class is the label, and how often it is predicted.
    fn totals(&self, classes: usize) -> (Vec<u64>, Vec<u64>) {
        let (mut labelled, mut predicted) = (vec![0; classes], vec![0; classes]);
        for (&(label, best), count) in &self.confusion {
            labelled[label] += count;
            predicted[best] += count;
        }
        (labelled, predicted)
    }

    /// Each class's intersection over union.
    fn overlaps(&self, classes: usize) -> Vec<Option<f64>> {
        let (labelled, predicted) = self.totals(classes);
        let overlap = |class: usize| {
            let both = self.count(class, class);
            let either = labelled[class] + predicted[class] - both;
            (either > 0).then(|| both as f64 / either as f64)
        };
        (0..classes).map(overlap).collect()
    }

    fn class_metrics(&self, classes: usize) -> ClassMetrics {
        let ((labelled, predicted), labels) = (self.totals(classes), self.labels());
        let count = |label, best| self.count(label, best);
        let share_of = |totals: Vec<u64>| {
            let share =
                |(class, total)| (total > 0).then(|| count(class, class) as f64 / total as f64);
            totals.into_iter().enumerate().map(share).collect()
        };
        let row = |label| (0..classes).map(|best| count(label, best)).collect();
        let collapsed_to = (0..classes).find(|&class| {
            let [missed, others] = [&predicted, &labelled].map(|counts| labels - counts[class]);
            others > 0 && 50 * missed <= labels && 10 * missed < others
        });
        ClassMetrics {
            collapsed_to: collapsed_to.map(|class| (class, predicted[class])),
            top5_accuracy: self.among_top_five as f64 / labels as f64,
            precision: share_of(predicted),
            recall: share_of(labelled),
            confusion_matrix: (classes <= MATRIX_CLASSES_MAX)
                .then(|| (0..classes).map(row).collect()),
        }
    }
}

impl Metrics {
    /// One line with the main figures.
    pub fn summary(&self) -> String {
        let Self { samples, loss, .. } = self;
        if let (Some(correct), Some(several)) = (self.correct, &self.several) {
            let named = [("mean IoU", several.mean_iou), ("F1", several.f1)];
            let further = named.iter().filter(|(_, share)| share.is_some());
            let further: String = further
                .map(|(name, share)| format!("{name} {}, ", percent(*share)))
                .collect();
            return format!(
                "accuracy {} ({correct} of {} labels in {samples} samples), {further}loss {loss:.6}",
                percent(self.accuracy),
                several.labels
            );
        }
        match (self.correct, &self.classes, self.errors) {
            (Some(correct), Some(classes), _) => format!(
                "accuracy {} ({correct} of {samples}), top-5 {}, loss {loss:.6}",
                percent(self.accuracy),
                percent(Some(classes.top5_accuracy))
            ),
            (_, _, Some(ErrorMetrics { mse, mae })) => {
                format!(
                    "mean squared error {}, mean absolute error {} ({samples} samples)",
                    mse as f32, mae as f32
                )
            }
            _ => format!("loss {loss:.6} ({samples} samples)"),
        }
    }

    /// Each class's precision, recall and row of the confusion matrix, if there are few classes.
    pub(crate) fn class_table(&self, names: Option<&[String]>) -> Option<String> {
        let classes = self.classes.as_ref()?;
        let matrix = classes
            .confusion_matrix
            .as_ref()
            .filter(|rows| rows.len() <= TABLE_CLASSES_MAX)?;
        let name = |class: usize| match names {
            Some(names) => format!("{class:>2} {}", excerpt(&names[class])),
            None => format!("{class:>2}"),
        };
        let name_width = (0..matrix.len())
            .map(|class| name(class).chars().count())
            .max()?
            .max(5);
        let width = matrix.iter().flatten().max()?.to_string().len().max(2) + 1;
        let line = |name: &str, precision: &str, recall: &str, counts: &[u64]| {
            let counts: String = counts
                .iter()
                .map(|count| format!("{count:>width$}"))
                .collect();
            format!("{name:name_width$} {precision:>9} {recall:>7}  {counts}")
        };
        let heading = line(
            "class",
            "precision",
            "recall",
            &Vec::from_iter(0..matrix.len() as u64),
        );
        let rows = matrix.iter().enumerate().map(|(class, counts)| {
            line(
                &name(class),
                &percent(classes.precision[class]),
                &percent(classes.recall[class]),
                counts,
            )
        });
        Some(format!(
            "{heading}  ← predicted\n{}",
            rows.collect::<Vec<_>>().join("\n")
        ))
    }
}

fn percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |share| format!("{:.2}%", 100.0 * share))
}
