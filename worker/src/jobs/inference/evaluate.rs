//! The `evaluate` job.

use anyhow::{Context, Result, ensure};
use popdist::Topology;
use popdist::shard::{DropRemainder, evaluation_shard};
use serde::Serialize;

use super::progress::Progress;
use super::{CommonOptions, Loaded};
use crate::data::{DataOptions, Target};
use crate::jobs::instance::Instance;
use crate::scoring::Scorer;
use crate::scoring::metrics::Metrics;
use poprun_run::console::Console;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub common: CommonOptions,
    /// Give sample i to instance i mod N, and leave partial batches and steps unscored
    #[arg(long)]
    drop_remainder: bool,
}

#[derive(Serialize)]
struct Outcome<'a> {
    #[serde(flatten)]
    metrics: &'a Metrics,
    class_names: Option<&'a [String]>,
    samples_unscored: u64,
    samples_per_second: f64,
    plan: Plan,
}

/// How the samples divide over an instance and its replicas.
#[derive(Serialize)]
#[serde(untagged)]
enum Plan {
    Dropping(DropRemainder),
    /// The figures of the busiest instance. A short batch counts as a batch.
    Exact {
        samples_per_shard: usize,
        batches_per_shard: usize,
        samples_discarded: usize,
        batches_per_replica: usize,
        batches_discarded: usize,
        steps_per_execution: usize,
    },
}

impl Plan {
    fn exact(samples: usize, batch_size: usize, topology: &Topology) -> Result<Self> {
        let (mut samples_per_shard, mut steps) = (0, 0);
        for index in 0..topology.num_instances() {
            let instance = Topology::new(
                topology.num_instances(),
                topology.num_total_replicas(),
                index,
            )?;
            let shard = evaluation_shard(samples, &instance).len();
            samples_per_shard = samples_per_shard.max(shard);
            steps = steps.max(
                shard
                    .div_ceil(batch_size)
                    .div_ceil(instance.num_local_replicas()),
            );
        }
        Ok(Self::Exact {
            samples_per_shard,
            batches_per_shard: samples_per_shard.div_ceil(batch_size),
            samples_discarded: 0,
            batches_per_replica: steps,
            batches_discarded: 0,
            steps_per_execution: steps,
        })
    }

    fn dropping(
        samples: usize,
        batch_size: usize,
        topology: &Topology,
        console: Console,
    ) -> Result<Self> {
        let plan = DropRemainder::new(samples, batch_size, topology).context("--drop-remainder")?;
        console.say(plan);
        console.say(format_args!("Samples unscored:\t{}", plan.unscored()));
        ensure!(
            plan.unscored() < samples,
            "--drop-remainder leaves nothing to score: {samples} samples do not fill one batch of \
             {batch_size} on each of {} replicas. Leave it out, or lower --batch-size",
            topology.num_total_replicas()
        );
        Ok(Self::Dropping(plan))
    }
}

pub fn run(options: &Options, instance: &mut Instance) -> Result<()> {
    instance.is_bf16 = options.common.is_bf16();
    let instance = &*instance;
    let (communicator, console) = (&instance.communicator, instance.console);
    let (topology, batch_size) = (communicator.topology(), options.common.batch_size);
    let mut loaded = options.common.load(instance, DataOptions::load_test)?;
    if let Some(target) = loaded
        .data
        .target()
        .filter(|it| !matches!(it, Target::Values(_)))
    {
        let classifier = loaded.classifier(instance)?.matched_to(target)?;
        classifier
            .warnings
            .iter()
            .for_each(|warning| console.warn(warning));
        loaded.graph = classifier.graph;
    } else {
        options.common.check_scores_unused()?;
    }
    let Loaded { graph, data, .. } = loaded;
    let plan = match options.drop_remainder {
        true => Plan::dropping(data.len(), batch_size, topology, console)?,
        false => Plan::exact(data.len(), batch_size, topology)?,
    };
    let samples: Box<dyn ExactSizeIterator<Item = usize>> = match &plan {
        Plan::Dropping(plan) => Box::new(plan.samples()),
        Plan::Exact { .. } => Box::new(evaluation_shard(data.len(), topology)),
    };
    let mut scorer = Scorer::of_logits(&graph, &data, instance.session_options(), communicator)?;

    communicator.barrier()?;
    let mut progress = Progress::start(console, samples.len());
    let metrics = scorer.score_shards(samples, communicator, |count| progress.advance(count))?;
    let samples_per_second = metrics.samples as f64 / progress.seconds();

    console.note(format_args!(
        "scored {} samples, {samples_per_second:.0} samples/s",
        metrics.samples
    ));
    if let Some(table) = metrics.class_table(data.class_names()) {
        console.say(table);
    }
    console.say(metrics.summary());
    console.json(&Outcome {
        metrics: &metrics,
        class_names: data.class_names(),
        samples_unscored: data.len() as u64 - metrics.samples,
        samples_per_second,
        plan,
    });
    Ok(())
}
