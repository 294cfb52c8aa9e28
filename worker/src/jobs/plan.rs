//! `plan`: the layout, a model's split over a replica's IPUs, and their memory. Nothing is run.

use std::path::PathBuf;

use anyhow::{Context, Result};
use popdist::Topology;
use poprun_runtime::{GradientReduction, Graph, Plan, SessionOptions};
use serde::Serialize;

use crate::data::arguments::positive_count;
use crate::data::{DataOptions, Target};
use crate::jobs::options::{OutputOptions, SplitOptions};
use crate::jobs::train::freeze::Authored;
use crate::jobs::train::model::{Fitting, Model, Source};
use crate::jobs::train::objective::{ObjectiveOptions, Treatment};
use crate::jobs::train::rates::Rates;
use crate::jobs::train::rules::Rules;
use crate::models::ModelOptions;
use poprun_run::console::Console;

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
    let subject = subject(options)?;
    let plan = make(options, &subject, &options.split.apply(session))?;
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
        subject.graph.batch_size()
    ));
    console.say(plan.to_string().trim_end());
    Ok(())
}

fn make(options: &Options, subject: &Subject, session: &SessionOptions) -> Result<Plan> {
    if !options.training {
        return Ok(Plan::inference(&subject.graph, session)?);
    }
    let treatment = Treatment {
        authored: &subject.authored,
        new_head: &[],
        // A plan does not depend on the learning rate, so any will do.
        rates: Rates::uniform(1.0),
    };
    let objective = options
        .objective
        .objective(&subject.graph, subject.target, &treatment)?;
    Ok(Plan::training(
        &objective.graph,
        objective.loss,
        &objective.optimizer,
        session,
    )?)
}

/// The model whose split is planned.
struct Subject {
    graph: Graph,
    target: Option<Target>,
    authored: Authored,
}

/// With no data, a model file is planned as it is, and a built-in model for the digits.
fn subject(options: &Options) -> Result<Subject> {
    let mut source = Source::open(&options.model, ModelOptions::default())?;
    let (batch_size, freeze) = (options.batch_size.unwrap_or(32), &options.objective.freeze);
    if let Source::File(file) = &mut source
        && options.data == DataOptions::default()
    {
        let authored = match options.training {
            true => freeze.find_parameters(&mut file.model)?,
            false => Authored::default(),
        };
        let inputs = file.model.inputs().iter();
        let declared = inputs.map(|port| port.shape().iter().copied().collect());
        let graph = match (declared.collect::<Option<Vec<_>>>(), options.batch_size) {
            (Some(shapes), None) => file.model.graph(&shapes)?,
            _ => {
                let shapes = file
                    .sample_shapes()
                    .context("the model leaves the size of its input open: give --data")?;
                file.graph(batch_size, &shapes)?
            }
        };
        return Ok(Subject {
            graph,
            target: None,
            authored,
        });
    }
    let data = options.data.load_splits(&source.needs())?.train;
    let fitting = Fitting {
        batch_size,
        seed: 0,
        new_head: false,
        freeze,
        // Inference takes the file's tensors as they are stored.
        rules: if options.training {
            Rules::default()
        } else {
            Rules::FIRST
        },
        session: SessionOptions::default(),
    };
    let Model {
        graph, authored, ..
    } = source.fit(&data, &fitting)?;
    Ok(Subject {
        graph,
        target: data.target(),
        authored,
    })
}
