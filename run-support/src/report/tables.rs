//! The page's two tables: each instance's time, and the confusion matrix.

use std::fmt::{self, Write};

use super::escape;
use crate::folder::metrics::{InstanceSeconds, Record};

const PHASES: [&str; 4] = ["data", "compute", "communication", "waiting"];
/// A larger matrix cannot be read, so its worst cells are listed instead.
const MATRIX_CLASSES_MAX: usize = 40;
const LISTED_MISTAKES: usize = 25;

/// Instances change their numbers in a restart, so only the records since the last start count.
pub fn instances(out: &mut String, records: &[Record]) -> fmt::Result {
    let last_start = records
        .iter()
        .rposition(|record| record.start.is_some())
        .unwrap_or(0);
    let mut rows: Vec<(&str, [f64; 4])> = Vec::new();
    for (index, part) in records[last_start..]
        .iter()
        .flat_map(|r| r.instance_seconds.iter().enumerate())
    {
        let InstanceSeconds {
            host,
            data,
            compute,
            communication,
            waiting,
        } = part;
        if index == rows.len() {
            rows.push((host, [0.0; 4]));
        }
        let totals = rows[index].1.iter_mut();
        totals
            .zip([data, compute, communication, waiting])
            .for_each(|(total, part)| *total += part);
    }
    let Some(longest) = rows
        .iter()
        .map(|(_, row)| row.iter().sum())
        .reduce(f64::max)
    else {
        return Ok(());
    };
    write!(
        out,
        "<section><h2>Where the time went</h2><p>Seconds since step {}. ",
        records[last_start].step
    )?;
    write!(
        out,
        "A slow instance is the one that does not wait.</p><table><tr><th>instance<th>host"
    )?;
    PHASES
        .iter()
        .try_for_each(|phase| write!(out, "<th><i class={phase}></i>{phase}"))?;
    write!(out, "<th>")?;
    for (index, (host, row)) in rows.iter().enumerate() {
        write!(out, "<tr><td>{index}<td>{}", escape(host))?;
        row.iter()
            .try_for_each(|seconds| write!(out, "<td>{seconds:.2}"))?;
        write!(out, "<td class=bar>")?;
        for (phase, seconds) in PHASES.iter().zip(row) {
            write!(
                out,
                "<b class={phase} style='width:{:.2}%'></b>",
                99.9 * seconds / longest
            )?;
        }
    }
    writeln!(out, "</table></section>")
}

pub fn confusion(out: &mut String, matrix: &[Vec<u64>], class_names: &[String]) -> fmt::Result {
    let name = |class: usize| {
        class_names
            .get(class)
            .map_or(class.to_string(), |name| escape(name))
    };
    write!(out, "<section><h2>Confusion matrix</h2>")?;
    if matrix.len() > MATRIX_CLASSES_MAX {
        return mistakes(out, matrix, name);
    }
    write!(
        out,
        "<p>Rows are the true classes of the test split, and columns the predicted ones.</p>"
    )?;
    write!(out, "<table class=matrix><tr><th>")?;
    (0..matrix.len()).try_for_each(|class| write!(out, "<th>{}", name(class)))?;
    for (truth, row) in matrix.iter().enumerate() {
        write!(out, "<tr><th>{}", name(truth))?;
        let total = row.iter().map(|&count| count as f64).sum::<f64>().max(1.0);
        for (guess, &count) in row.iter().enumerate() {
            let colour = if guess == truth {
                "37 99 235"
            } else {
                "220 38 38"
            };
            // The root keeps small counts visible beside the diagonal.
            let opacity = 0.6 * (count as f64 / total).sqrt();
            write!(
                out,
                "<td style='background:rgb({colour}/{opacity:.2})'>{count}"
            )?;
        }
    }
    writeln!(out, "</table></section>")
}

fn mistakes(out: &mut String, matrix: &[Vec<u64>], name: impl Fn(usize) -> String) -> fmt::Result {
    let mut cells = Vec::new();
    for (truth, row) in matrix.iter().enumerate() {
        let wrong = row
            .iter()
            .enumerate()
            .filter(|&(guess, &count)| guess != truth && count > 0);
        cells.extend(wrong.map(|(guess, &count)| (count, truth, guess)));
    }
    cells.sort_by_key(|&(count, ..)| std::cmp::Reverse(count));
    write!(
        out,
        "<p>The most frequent mistakes among {} classes.</p>",
        matrix.len()
    )?;
    write!(out, "<table><tr><th>true class<th>predicted<th>samples")?;
    for &(count, truth, guess) in cells.iter().take(LISTED_MISTAKES) {
        write!(out, "<tr><td>{}<td>{}<td>{count}", name(truth), name(guess))?;
    }
    writeln!(out, "</table></section>")
}
