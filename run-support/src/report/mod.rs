//! One self-contained HTML page about a run, finished or not.

mod chart;
mod page;
mod tables;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::console::Console;
use crate::files::whole;
use crate::folder::metrics::{self, Author, Record};
use crate::folder::{Info, REPORT, RESULT};

/// The part of `run.json` that the page shows.
#[derive(Deserialize)]
struct Described {
    model: String,
    #[serde(default)]
    author: Author,
    #[serde(default)]
    data: Classes,
}

#[derive(Default, Deserialize)]
struct Classes {
    class_names: Option<Vec<String>>,
}

impl Info for Described {
    const FITS_SCRIPTS: bool = true;
}

/// What the page shows.
struct Run {
    name: String,
    model: String,
    class_names: Vec<String>,
    /// Never empty.
    records: Vec<Record>,
    /// `None` until the run has finished.
    result: Option<Finished>,
}

#[derive(Deserialize)]
struct Finished {
    steps: u64,
    weights_sha256: String,
    confusion_matrix: Option<Vec<Vec<u64>>>,
}

/// Writes the page into the run folder, and returns its path.
pub fn write(folder: &Path, console: Console) -> Result<PathBuf> {
    let path = folder.join(REPORT);
    let page = page::render(&read(folder, console)?);
    whole::write(&path, |file| file.write_all(page.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

fn read(folder: &Path, console: Console) -> Result<Run> {
    let info = Described::read(folder)?;
    let path = folder.join(metrics::FILE);
    let text = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let records: Vec<_> = metrics::parse(&text, info.author)
        .map(|(record, _)| record)
        .collect();
    ensure!(
        !records.is_empty(),
        "{} has no line that records a step",
        path.display()
    );
    if let damaged @ 1.. = metrics::lines(&text).count() - records.len() {
        console.warn(format_args!(
            "left out {damaged} damaged line(s) of {}",
            path.display()
        ));
    }
    let result = std::fs::read(folder.join(RESULT)).ok();
    let result = result.and_then(|text| serde_json::from_slice::<Finished>(&text).ok());
    let name = folder.canonicalize().unwrap_or_else(|_| folder.into());
    Ok(Run {
        name: name
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        model: info.model,
        class_names: info.data.class_names.unwrap_or_default(),
        // A run that is being extended still has the result of its earlier end.
        result: result
            .filter(|result| records.last().is_some_and(|last| last.step == result.steps)),
        records,
    })
}

/// Makes `text` safe between tags and inside a quoted attribute.
fn escape(text: &str) -> String {
    let entities = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('"', "&quot;"),
        ('\'', "&#39;"),
    ];
    entities
        .iter()
        .fold(text.into(), |text: String, (character, entity)| {
            text.replace(*character, entity)
        })
}
