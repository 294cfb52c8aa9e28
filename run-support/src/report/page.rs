//! The page: a summary, the curves and the tables. It has no script and loads nothing.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use super::chart::{Chart, Series};
use super::{Run, escape, tables};
use crate::folder::metrics::{Record, TEST_PREFIX};

/// Steps are averaged in groups, so that a curve has at most this many points.
const POINTS_MAX: usize = 300;

pub fn render(run: &Run) -> String {
    let mut page = String::new();
    write_page(&mut page, run).expect("a string takes any text");
    page
}

fn write_page(out: &mut String, run: &Run) -> fmt::Result {
    let (name, style) = (escape(&run.name), include_str!("style.css"));
    writeln!(out, "<!doctype html>\n<html lang=en><meta charset=utf-8>")?;
    writeln!(
        out,
        "<meta name=viewport content='width=device-width, initial-scale=1'>"
    )?;
    writeln!(
        out,
        "<title>{name}: poprun-rs report</title>\n<style>\n{style}</style>\n<h1>{name}</h1>"
    )?;
    write!(out, "<dl>")?;
    for (term, value) in summary(run) {
        write!(out, "<div><dt>{term}<dd>{}</div>", escape(&value))?;
    }
    writeln!(out, "</dl>")?;
    match &run.result {
        Some(result) => writeln!(
            out,
            "<p>Weights SHA-256 <code>{}</code></p>",
            escape(&result.weights_sha256)
        )?,
        None => writeln!(out, "<p>The run has not finished.</p>")?,
    }
    write!(out, "<div class=charts>")?;
    charts(&run.records)
        .iter()
        .try_for_each(|chart| write!(out, "{chart}"))?;
    writeln!(out, "</div>")?;
    write_starts(out, &run.records)?;
    tables::instances(out, &run.records)?;
    if let Some(matrix) = run
        .result
        .as_ref()
        .and_then(|result| result.confusion_matrix.as_ref())
    {
        tables::confusion(out, matrix, &run.class_names)?;
    }
    writeln!(out, "</html>")
}

fn summary(run: &Run) -> Vec<(&'static str, String)> {
    let last = &run.records[run.records.len() - 1];
    let mut facts = vec![
        ("model", run.model.clone()),
        ("epochs", last.epoch.to_string()),
        ("steps", last.step.to_string()),
    ];
    let newest = |field: fn(&Record) -> Option<f64>| run.records.iter().rev().find_map(field);
    facts.extend(
        newest(|r| r.accuracy).map(|value| ("test accuracy", format!("{:.2}%", 100.0 * value))),
    );
    facts.extend(newest(|r| r.test_loss).map(|value| ("test loss", format!("{value:.4}"))));
    facts.push(("samples/s", format!("{:.0}", throughput(&run.records))));
    facts
}

fn throughput(records: &[Record]) -> f64 {
    let samples: f64 = records.iter().map(|record| record.samples as f64).sum();
    samples / records.iter().map(|record| record.seconds).sum::<f64>()
}

/// The first steps after each restart or resumption.
fn restarts(records: &[Record]) -> impl Iterator<Item = &Record> {
    records.iter().filter(|record| {
        record
            .start
            .is_some_and(|start| start.restarts > 0 || record.step > 1)
    })
}

fn charts(records: &[Record]) -> Vec<Chart> {
    let step = |record: &Record| record.step as f64;
    let elapsed = |record: &Record| record.time - records[0].time;
    let curve = |x: &dyn Fn(&Record) -> f64, y: &dyn Fn(&[Record]) -> f64| {
        let groups = records.chunks(records.len().div_ceil(POINTS_MAX));
        groups
            .map(|group| (x(&group[group.len() - 1]), y(group)))
            .filter(|(_, y)| y.is_finite())
            .collect()
    };
    let mean = |field: &dyn Fn(&Record) -> f64| {
        curve(&step, &|group| {
            let values = group.iter().map(field).filter(|value| value.is_finite());
            values.clone().sum::<f64>() / values.count() as f64
        })
    };
    let scores = |field: &dyn Fn(&Record) -> Option<f64>| {
        records
            .iter()
            .filter_map(|record| Some((step(record), field(record)?)))
            .collect()
    };
    let marks = |x: &dyn Fn(&Record) -> f64| {
        restarts(records)
            .zip(1..)
            .map(|(record, number)| (x(record), format!("R{number}")))
            .collect()
    };
    let train = |points| Series {
        name: "training",
        colour: "train",
        points,
    };
    let test = |points| Series {
        name: "test",
        colour: "test",
        points,
    };
    let by_step = |title: &str, y_from_zero, series| Chart {
        title: title.into(),
        x_label: "step",
        y_from_zero,
        series,
        marks: marks(&step),
    };
    let value = |record: &Record, name: &str| record.values.get(name).copied().unwrap_or(f64::NAN);
    let mut charts = vec![
        by_step(
            "Loss",
            true,
            vec![train(mean(&|r| r.loss)), test(scores(&|r| r.test_loss))],
        ),
        by_step(
            "Accuracy (%)",
            false,
            vec![
                train(mean(&|r| 100.0 * value(r, "accuracy"))),
                test(scores(&|r| Some(100.0 * r.accuracy?))),
            ],
        ),
        Chart {
            title: "Throughput (samples/s)".into(),
            x_label: "seconds since the first step",
            y_from_zero: true,
            series: vec![train(curve(&elapsed, &throughput))],
            marks: marks(&elapsed),
        },
        by_step(
            "Learning rate",
            true,
            vec![train(mean(&|r| r.learning_rate.into()))],
        ),
    ];
    let names = records.iter().flat_map(|record| record.values.keys());
    let names = names.map(|name| name.strip_prefix(TEST_PREFIX).unwrap_or(name));
    for name in BTreeSet::from_iter(names.filter(|&name| name != "accuracy")) {
        let score = format!("{TEST_PREFIX}{name}");
        let series = vec![
            train(mean(&|r| value(r, name))),
            test(scores(&|r| r.values.get(&score).copied())),
        ];
        charts.push(by_step(name, false, series));
    }
    charts
}

fn write_starts(out: &mut String, records: &[Record]) -> fmt::Result {
    if restarts(records).next().is_none() {
        return Ok(());
    }
    write!(
        out,
        "<section><h2>Restarts</h2><table><tr><th>mark<th>cause<th>from step<th>instances"
    )?;
    for (record, number) in restarts(records).zip(1..) {
        let Some(start) = record.start else { continue };
        let cause = match start.restarts {
            0 => "resumed".into(),
            count => format!("restart {count} after a failure"),
        };
        write!(
            out,
            "<tr><td>R{number}<td>{cause}<td>{}<td>{}",
            record.step.saturating_sub(1),
            start.instances
        )?;
    }
    writeln!(out, "</table></section>")
}
