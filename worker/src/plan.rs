//! `plan`: the layout, a model's split over a replica's IPUs, and their memory. Nothing is run.

use std::path::PathBuf;

use anyhow::{Context, Result};
use popdist::Topology;
use poprun_runtime::{GradientReduction, Graph, Plan, SessionOptions};
use serde::Serialize;

use crate::console::Console;
use crate::data::{DataOptions, Target};
use crate::options::{OutputOptions, SplitOptions, positive_count};
use crate::train::model::Source;
use crate::train::objective::ObjectiveOptions;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// mlp, cnn, a run folder or a model file
    #[arg(long, default_value = "mlp")]
    model: PathBuf,
    /// Samples that each replica takes at a time [default: what the model's file fixes, else 32]
    #[arg(long, value_name = "N", value_parser = positive_count)]
    batch_size: Option<usize>,
    /// Count the optimizer's state and the saved activations too
    #[arg(long)]
    training: bool,
    #[command(flatten)]
    split: SplitOptions,
    #[command(flatten)]
    pub format: OutputOptions,
    #[command(flatten, next_help_heading = "With --training")]
    objective: ObjectiveOptions,
    #[command(flatten, next_help_heading = "Data, which gives the model its shapes")]
    data: DataOptions,
}

#[derive(Serialize)]
struct Planned<'a> {
    instances: usize,
    replicas: usize,
    ipus_per_replica: usize,
    #[serde(flatten)]
    plan: &'a Plan,
}

impl Options {
    pub fn validate(&self) -> Result<(), String> {
        if !self.training && self.objective != ObjectiveOptions::default() {
            return Err("the optimizer's options and --precision need --training".into());
        }
        self.objective.validate()
    }
}

pub fn run(options: &Options, topology: &Topology, console: Console) -> Result<()> {
    let (instances, replicas) = (topology.num_instances(), topology.num_total_replicas());
    let ipus_per_replica = topology.num_ipus_per_replica();
    let session = SessionOptions::default()
        .ipus_per_replica(ipus_per_replica)
        .reduction(GradientReduction::Mean);
    let (graph, target) = graph(options)?;
    let plan = make(options, &graph, target, &options.split.apply(session))?;
    if options.format.json {
        console.json(&Planned {
            instances,
            replicas,
            ipus_per_replica,
            plan: &plan,
        });
        return Ok(());
    }
    console.say(format_args!(
        "instances: {instances}, replicas: {replicas}, IPUs per replica: {ipus_per_replica}"
    ));
    for instance in 0..instances {
        let held = topology.replicas_of(instance);
        console.say(format_args!(
            "  instance {instance}: replicas {} to {}",
            held.start,
            held.end - 1
        ));
    }
    let purpose = if options.training {
        "training"
    } else {
        "inference"
    };
    console.say(format_args!(
        "each replica, for {purpose} with a batch size of {}:",
        graph.batch_size()
    ));
    console.say(plan.to_string().trim_end());
    Ok(())
}

fn make(
    options: &Options,
    graph: &Graph,
    target: Option<Target>,
    session: &SessionOptions,
) -> Result<Plan> {
    if !options.training {
        return Ok(Plan::inference(graph, session)?);
    }
    let objective = options.objective.objective(graph, target)?;
    Ok(Plan::training(
        &objective.graph,
        objective.loss,
        &objective.optimizer,
        session,
    )?)
}

/// With no data, a model file is planned as it is, and a built-in model for the digits.
fn graph(options: &Options) -> Result<(Graph, Option<Target>)> {
    let (source, batch_size) = (
        Source::open(&options.model)?,
        options.batch_size.unwrap_or(32),
    );
    if let Source::File { file, .. } = &source
        && options.data == DataOptions::default()
    {
        let declared = file
            .model
            .inputs()
            .iter()
            .map(|port| port.shape().iter().copied().collect());
        if let (Some(shapes), None) = (declared.collect::<Option<Vec<_>>>(), options.batch_size) {
            return Ok((file.model.graph(&shapes)?, None));
        }
        let shapes = file
            .sample_shapes()
            .context("the model leaves the size of its input open: give --data")?;
        return Ok((file.graph(batch_size, &shapes)?, None));
    }
    let data = options.data.load_splits(&source.needs())?.train;
    Ok((
        source.fit(&data, batch_size, 0, false)?.graph,
        data.target(),
    ))
}
