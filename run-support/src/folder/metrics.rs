//! `metrics.jsonl`, which has one line for each step, and its twin for TensorBoard.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::events::{Encoder, append_header};
use super::tensorboard;
use crate::recovery::Folder;

pub const FILE: &str = "metrics.jsonl";
/// TensorBoard polls its file every few seconds, so events are written in batches.
const EVENTS_SECONDS: f64 = 1.0;
const EVENTS_BYTES: usize = 1 << 16;

/// What is recorded of one training step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub step: u64,
    pub epoch: u64,
    pub loss: f64,
    pub learning_rate: f32,
    pub samples: u64,
    pub seconds: f64,
    /// Seconds since 1970.
    pub time: f64,
    /// Only on the first step after the job started or restarted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Start>,
    /// This and the next two are only on the last step of an epoch, or of the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_loss: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instance_seconds: Vec<InstanceSeconds>,
    /// A script's other values. The names of its scores begin with [`TEST_PREFIX`].
    #[serde(skip)]
    pub values: BTreeMap<String, f64>,
}

pub const TEST_PREFIX: &str = "test_";

/// Who wrote a folder, which decides what the keys of its lines mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Author {
    #[default]
    Train,
    /// Its lines have the values that it chose to record, under its own names.
    Script,
}

#[derive(Deserialize)]
struct ScriptLine {
    step: u64,
    epoch: u64,
    samples: u64,
    seconds: f64,
    time: f64,
    start: Option<Start>,
    /// JSON has no NaN, so that is a null.
    #[serde(flatten)]
    values: BTreeMap<String, Option<f64>>,
}

impl Author {
    /// A loss or a learning rate that a script did not record is NaN.
    pub fn parse(self, line: &[u8]) -> serde_json::Result<Record> {
        if self == Author::Train {
            return serde_json::from_slice(line);
        }
        let line: ScriptLine = serde_json::from_slice(line)?;
        let number = |(name, value): (_, Option<f64>)| Some((name, value?));
        let mut values: BTreeMap<String, _> = line.values.into_iter().filter_map(number).collect();
        Ok(Record {
            step: line.step,
            epoch: line.epoch,
            loss: values.remove("loss").unwrap_or(f64::NAN),
            learning_rate: values.remove("learning_rate").unwrap_or(f64::NAN) as f32,
            samples: line.samples,
            seconds: line.seconds,
            time: line.time,
            start: line.start,
            accuracy: values.remove("test_accuracy"),
            test_loss: values.remove("test_loss"),
            instance_seconds: Vec::new(),
            values,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub restarts: u64,
    pub instances: usize,
}

/// Where one instance's time went.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InstanceSeconds {
    pub host: String,
    pub data: f64,
    pub compute: f64,
    pub communication: f64,
    pub waiting: f64,
}

/// The lines of `text` that are not blank.
pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n')
        .map(<[u8]>::trim_ascii)
        .filter(|line| !line.is_empty())
}

/// The records in `text`, each with its line. One that a kill cut short is passed over.
pub fn parse(text: &[u8], author: Author) -> impl Iterator<Item = (Record, &[u8])> {
    lines(text).filter_map(move |line| Some((author.parse(line).ok()?, line)))
}

#[derive(Debug)]
pub struct MetricsLog {
    folder: PathBuf,
    lines: File,
    line: Vec<u8>,
    events_name: String,
    events: File,
    encoder: Encoder,
    pending_events: Vec<u8>,
    events_time: f64,
}

impl MetricsLog {
    /// Keeps the records of the first `steps` steps. The later ones are about to be made again.
    pub fn open(folder: &Folder, steps: u64) -> Result<Self> {
        let old = folder.read(FILE)?.unwrap_or_default();
        let kept = parse(&old, Author::Train).take_while(|(record, _)| record.step <= steps);
        Self::beginning_with(folder, kept)
    }

    pub fn beginning_with<'a>(
        folder: &Folder,
        records: impl Iterator<Item = (Record, &'a [u8])>,
    ) -> Result<Self> {
        let (mut lines, mut events) = (Vec::new(), Vec::new());
        let mut encoder = Encoder::default();
        append_header(&mut events);
        for (record, line) in records {
            lines.extend(line.iter().chain(b"\n"));
            encoder.append(&mut events, &record);
        }
        // New files, so that what a straggler still appends goes to nameless ones.
        let lines = folder.publish_bytes(FILE, &lines)?;
        let (events_name, events) = tensorboard::publish(folder, &events)?;
        Ok(Self {
            folder: folder.path().to_owned(),
            lines,
            line: Vec::with_capacity(512),
            events_name,
            events,
            encoder,
            pending_events: Vec::with_capacity(EVENTS_BYTES + 512),
            events_time: 0.0,
        })
    }

    pub fn append(&mut self, record: &Record) -> Result<()> {
        self.line.clear();
        serde_json::to_writer(&mut self.line, record)?;
        self.write_line(record)
    }

    /// Appends a line that was written elsewhere, and from which `record` was read.
    pub fn append_line(&mut self, line: &str, record: &Record) -> Result<()> {
        self.line.clear();
        self.line.extend(line.as_bytes());
        self.write_line(record)
    }

    fn write_line(&mut self, record: &Record) -> Result<()> {
        self.line.push(b'\n');
        self.lines
            .write_all(&self.line)
            .with_context(|| self.unwritable(FILE))?;
        self.encoder.append(&mut self.pending_events, record);
        if self.pending_events.len() > EVENTS_BYTES
            || record.time > self.events_time + EVENTS_SECONDS
        {
            self.events_time = record.time;
            self.flush()?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        let written = self.events.write_all(&self.pending_events);
        self.pending_events.clear();
        written.with_context(|| self.unwritable(&self.events_name))
    }

    fn unwritable(&self, name: &str) -> String {
        format!("cannot write {}", self.folder.join(name).display())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reopening_drops_later_steps_and_half_a_line() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder::claim(root.path(), "token", None).unwrap().unwrap();
        let record = |step| Record {
            step,
            ..Record::default()
        };
        let mut straggler = MetricsLog::open(&folder, 0).unwrap();
        (1..=3).for_each(|step| straggler.append(&record(step)).unwrap());
        straggler.lines.write_all(b"{\"step\":4,\"ep").unwrap();

        MetricsLog::open(&folder, 2)
            .unwrap()
            .append(&record(3))
            .unwrap();
        straggler.append(&record(5)).unwrap();
        let text = folder.read(FILE).unwrap().unwrap();
        assert_eq!(
            Vec::from_iter(parse(&text, Author::Train).map(|(record, _)| record)),
            [1, 2, 3].map(record)
        );
        assert_eq!(text.iter().filter(|&&byte| byte == b'\n').count(), 3);
    }
}
