//! A job's status as text.

use std::fmt::Write;

use crate::layout::counted;
use crate::printable::printable;
use crate::snapshot::{Instance, Snapshot};
use crate::stacks::{self, Stacks};

const HEADER: [&str; 8] = [
    "instance",
    "host",
    "pid",
    "state",
    "cpu",
    "memory",
    "collective",
    "last output",
];
const MAX_OUTPUT_CHARACTERS: usize = 60;

pub(super) fn render(job: &Snapshot) -> String {
    let mut text = format!(
        "job {}, running for {}, with {}: {}\n",
        job.pid,
        duration(job.seconds),
        counted(job.restarts, "restart"),
        printable(&job.command)
    );
    let mut rows = vec![HEADER.map(String::from)];
    rows.extend(job.instances.iter().map(row));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; 8] = std::array::from_fn(|column| width(column).unwrap_or(0));
    for row in &rows {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("  {cell:width$}"));
        let _ = writeln!(text, "{}", String::from_iter(cells).trim_end());
    }
    let stacks_of = |it: &Instance| -> Option<(u32, Stacks)> {
        Some((
            it.instance,
            it.stacks
                .clone()
                .map(Ok)
                .or(it.stacks_error.clone().map(Err))?,
        ))
    };
    let stacks = Vec::from_iter(job.instances.iter().filter_map(stacks_of));
    match stacks::describe(stacks.iter().map(|(instance, own)| (*instance, own))) {
        _ if stacks.is_empty() => text,
        none if none.is_empty() => text + "\nNo instance runs Python code.\n",
        described => format!("{text}\n{described}"),
    }
}

fn row(it: &Instance) -> [String; 8] {
    let mut state = format!("{:?}", it.state).to_lowercase();
    state.extend(it.exit_status.map(|status| format!(" ({status})")));
    let waited = it
        .seconds_in_collective
        .map(|it| format!(" for {}", duration(it)));
    let output = it
        .last_output
        .as_ref()
        .zip(it.seconds_since_output)
        .map(|(line, age)| {
            let line = String::from_iter(printable(line).chars().take(MAX_OUTPUT_CHARACTERS));
            format!("{} ago: {line}", duration(age))
        });
    let cells = [
        Some(it.instance.to_string()),
        Some(it.host.clone()),
        it.pid.map(|pid| pid.to_string()),
        Some(state),
        it.cpu_percent.map(|percent| format!("{percent}%")),
        it.memory_bytes
            .map(|bytes| format!("{} MiB", bytes.div_ceil(1 << 20))),
        it.collective
            .clone()
            .map(|call| call + &waited.unwrap_or_default()),
        output,
    ];
    cells.map(|cell| cell.unwrap_or("-".into()))
}

fn duration(seconds: f64) -> String {
    match seconds as u64 {
        whole @ ..120 => format!("{whole} s"),
        whole @ ..7200 => format!("{} min", whole / 60),
        whole => format!("{} h {} min", whole / 3600, whole / 60 % 60),
    }
}
