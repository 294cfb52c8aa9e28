//! Notices a classifier that has ended up giving one class for everything.

use anyhow::Result;
use popdist::shard::evaluation_shard;
use poprun_runtime::{Graph, NamedTensors};

use crate::data::{DataSet, Target, excerpt};
use crate::jobs::instance::Instance;
use crate::scoring::Scorer;
use crate::scoring::metrics::Metrics;

/// How many training samples are scored if the data has no test split.
const CHECKED_SAMPLES: usize = 128;

/// Warns if the final weights have collapsed. `metrics` are those of the test split, if any.
pub fn check(
    instance: &Instance,
    graph: &Graph,
    weights: &NamedTensors,
    train: &DataSet,
    metrics: Option<&Metrics>,
    learning_rate: f32,
) -> Result<()> {
    let metrics = match (metrics, train.target()) {
        (Some(metrics), _) => metrics.clone(),
        (None, Some(Target::Classes(_))) => score_some(instance, graph, weights, train)?,
        (None, _) => return Ok(()),
    };
    let Some((class, count)) = metrics.classes.and_then(|classes| classes.collapsed_to) else {
        return Ok(());
    };
    let name = train
        .class_names()
        .map_or(class.to_string(), |names| excerpt(&names[class]));
    instance.console.warn(format_args!(
        "the model has collapsed to one class: it predicts {name} for {count} of {} samples. Try \
         --learning-rate {:.0e}, more --epochs, or --train-only with its last layer, and check that \
         --scale, --mean and --std give it the inputs that it expects",
        metrics.samples,
        learning_rate / 10.0
    ));
    Ok(())
}

fn score_some(
    instance: &Instance,
    graph: &Graph,
    weights: &NamedTensors,
    data: &DataSet,
) -> Result<Metrics> {
    let communicator = &instance.communicator;
    let mut scorer = Scorer::of_logits(graph, data, instance.unsplit_options(), communicator)?;
    scorer.set_weights(weights)?;
    let count = data.len().min(CHECKED_SAMPLES);
    let samples =
        evaluation_shard(count, communicator.topology()).map(|at| at * data.len() / count);
    scorer.score_shards(samples, communicator, |_| {})
}
