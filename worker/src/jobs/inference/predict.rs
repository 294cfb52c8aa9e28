//! The `predict` job.
//!
//! The samples go in rounds. Each round is sharded over the instances, which send their rows to
//! instance 0. So only that one writes, and no instance holds more than a round.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use popdist::shard::evaluation_shard;
use popdist::{Communicator, Topology};
use poprun_runtime::InferenceSession;

use super::progress::Progress;
use super::writer::{Content, Format, Writer, row_bytes};
use super::{CommonOptions, Loaded};
use crate::data::{DataOptions, DataSet, Task, listed};
use crate::jobs::instance::Instance;
use crate::scoring::{self, Classifier, Column, Ending, Runner};

/// About how many bytes of results a replica makes in a round.
const ROUND_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub common: CommonOptions,
    /// Where to write: .npy (the first output), .npz (every output by name) or .csv
    #[arg(long, value_name = "FILE", value_parser = output_path)]
    output: PathBuf,
}

fn output_path(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    Format::of(&path)
        .map(|_| path)
        .ok_or("expected a name that ends in .npy, .npz or .csv")
}

impl Options {
    pub fn validate(&self) -> Result<(), String> {
        let real = |path: &Path| path.canonicalize().ok();
        let data = self.common.data.data.as_deref().and_then(real);
        let (Some(data), Some(existing)) = (data, real(&self.output)) else {
            return Ok(());
        };
        let output = self.output.display();
        if existing == data {
            Err(format!("--output {output} would overwrite the data"))
        } else if existing.starts_with(data) {
            Err(format!(
                "--output {output} would overwrite a file in the --data folder: remove it first, or write elsewhere"
            ))
        } else {
            Ok(())
        }
    }

    /// What the file holds, and the tensors that it is made from. The graph may be changed for it.
    fn content(&self, loaded: &mut Loaded, instance: &Instance) -> Result<(Content, Vec<Column>)> {
        let format = Format::of(&self.output).context("--output has no known extension")?;
        let first = Column::new(&loaded.graph, scoring::first_output(&loaded.graph)?)?;
        let task = self.common.data.task.or(loaded.data.task());
        let has_classes = task.map_or(first.long_axes() == 1, |task| task == Task::Classification);
        if format == Format::Csv && has_classes && !first.integer {
            let Classifier {
                graph,
                mut warnings,
            } = loaded.classifier(instance)?;
            let (logits, ending) = scoring::logits(&graph)?;
            warnings.extend(classes_warning(first.width(), ending, task));
            warnings
                .iter()
                .for_each(|warning| instance.console.warn(warning));
            loaded.graph = graph;
            return Ok((
                Content::Classes(ending),
                vec![Column::new(&loaded.graph, logits)?],
            ));
        }
        self.common.check_scores_unused()?;
        let outputs = loaded.graph.outputs().iter();
        let columns = match format {
            Format::Npy => vec![first],
            _ => outputs
                .map(|&id| Column::new(&loaded.graph, id))
                .collect::<Result<_>>()?,
        };
        Ok((Content::Outputs(format), columns))
    }
}

/// What a file of best classes assumes or leaves out.
fn classes_warning(width: usize, ending: Ending, task: Option<Task>) -> Option<String> {
    let what = match (ending, task) {
        (Ending::Sigmoid, _) if width > 1 => "are separate probabilities",
        (Ending::Plain, None) => "are taken for the logits of classes",
        _ => return None,
    };
    Some(format!(
        "the model's {width} outputs {what}, and only the best is written; for all of them, give \
         --task regression or an .npy --output"
    ))
}

pub fn run(options: &Options, instance: &mut Instance) -> Result<()> {
    instance.is_bf16 = options.common.is_bf16();
    let instance = &*instance;
    let (communicator, console) = (&instance.communicator, instance.console);
    let topology = communicator.topology();
    let mut loaded = options
        .common
        .load(instance, DataOptions::load_unlabelled)?;
    let model = loaded.graph.clone();
    let (content, columns) = options.content(&mut loaded, instance)?;
    let Loaded { graph, data, .. } = loaded;
    if columns.len() < model.outputs().len() {
        let names = model
            .outputs()
            .iter()
            .filter_map(|&output| Some(model.info(output).ok()?.name()));
        console.warn(format_args!(
            "only the first output is written; an .npz file holds them all: {}",
            listed(names)
        ));
    }
    let create = || Writer::create(&options.output, content, &columns, &data);
    let mut writer = (communicator.index() == 0).then(create).transpose()?;
    let mut runner = Runner::new(
        &graph,
        &columns,
        &data,
        instance.session_options(),
        topology.num_local_replicas(),
    )?;

    let batch_bytes = graph.batch_size() * columns.iter().map(row_bytes).sum::<usize>();
    let round_samples =
        (ROUND_BYTES / batch_bytes).max(1) * graph.batch_size() * topology.num_total_replicas();
    let mut blocks = vec![Vec::new(); columns.len()];
    communicator.barrier()?;
    let mut progress = Progress::start(console, evaluation_shard(data.len(), topology).len());
    for start in (0..data.len()).step_by(round_samples) {
        let round = start..data.len().min(start + round_samples);
        blocks.iter_mut().for_each(Vec::clear);
        runner.run(shard(&round, topology), |step, session| {
            progress.advance(step.len());
            communicator.check()?;
            keep_rows(session, step.len(), &columns, &data, &mut blocks)
        })?;
        match &mut writer {
            Some(writer) => write_round(writer, &round, &columns, &mut blocks, communicator)?,
            None => blocks
                .iter()
                .try_for_each(|block| communicator.send(block, 0))?,
        }
    }
    writer.map(Writer::finish).transpose()?;
    communicator.barrier()?;

    let (samples, path) = (data.len(), options.output.display());
    let samples_per_second = samples as f64 / progress.seconds();
    console.note(format_args!(
        "predicted {samples} samples, {samples_per_second:.0} samples/s"
    ));
    console.say(format_args!("wrote {path}"));
    console
        .json(&serde_json::json!({ "samples": samples, "samples_per_second": samples_per_second }));
    Ok(())
}

fn shard(round: &Range<usize>, topology: &Topology) -> Range<usize> {
    let within = evaluation_shard(round.len(), topology);
    round.start + within.start..round.start + within.end
}

/// Appends the real rows of a step's results to each column's block, as little-endian bytes.
fn keep_rows(
    session: &InferenceSession,
    rows: usize,
    columns: &[Column],
    data: &DataSet,
    blocks: &mut [Vec<u8>],
) -> Result<()> {
    for (index, (column, block)) in columns.iter().zip(blocks).enumerate() {
        let bytes: &[u8] = match column.integer {
            true => bytemuck::cast_slice(session.anchor_slice::<i64>(column.tensor)?),
            // The first output is the one that was trained.
            false if index == 0 => {
                let values = &data.in_label_units(session.anchor_slice(column.tensor)?);
                block.extend_from_slice(bytemuck::cast_slice(&values[..rows * column.width()]));
                continue;
            }
            false => bytemuck::cast_slice(session.anchor_slice::<f32>(column.tensor)?),
        };
        block.extend_from_slice(&bytes[..rows * row_bytes(column)]);
    }
    Ok(())
}

/// Writes instance 0's own blocks, then those of each other instance in turn.
fn write_round(
    writer: &mut Writer,
    round: &Range<usize>,
    columns: &[Column],
    blocks: &mut [Vec<u8>],
    communicator: &Communicator,
) -> Result<()> {
    writer.append(blocks)?;
    for from in 1..communicator.size() {
        let theirs = Topology::new(
            communicator.size(),
            communicator.topology().num_total_replicas(),
            from,
        )?;
        for (column, block) in columns.iter().zip(&mut *blocks) {
            block.resize(shard(round, &theirs).len() * row_bytes(column), 0);
            communicator.receive(block, from)?;
        }
        writer.append(blocks)?;
    }
    Ok(())
}
