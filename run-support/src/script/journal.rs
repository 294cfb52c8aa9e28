//! A script's `metrics.jsonl`, which keeps each step once while its writers come and go.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use popdist::Communicator;
use serde::{Deserialize, Serialize};

use crate::folder::metrics::{self, Author, MetricsLog, Record};
use crate::recovery::Folder;
use crate::recovery::restore::broadcast;

/// A writer is at most this many steps behind its peers, and a step or two once its log is open.
const RECENT_LINES: usize = 256;

#[derive(Debug, Default)]
pub struct Journal {
    /// Every instance keeps the last lines, in case it becomes a writer.
    recent: VecDeque<String>,
    log: Option<MetricsLog>,
    /// A long log takes a while to rewrite, so the loop goes on and its lines wait here.
    opening: Option<(Opening, Vec<(String, Record)>)>,
}

type Opening = JoinHandle<Result<MetricsLog>>;

/// What an instance tells the others when a generation begins.
#[derive(Serialize, Deserialize)]
struct Holdings {
    has_folder: bool,
    has_log: bool,
    /// Only the source of a handover gives these.
    recent: VecDeque<String>,
}

impl Journal {
    /// Keeps the first `steps` steps of `text`, or of the folder's own file.
    pub fn open(&mut self, folder: &Arc<Folder>, text: Option<Vec<u8>>, steps: u64) -> Result<()> {
        let (folder, recent) = (folder.clone(), self.recent.clone());
        let open = move || {
            let own = || Ok::<_, anyhow::Error>(folder.read(metrics::FILE)?.unwrap_or_default());
            let mut text = text.map_or_else(own, Ok)?;
            for line in recent {
                text.extend(format!("\n{line}").as_bytes());
            }
            let mut last = 0;
            let records = metrics::parse(&text, Author::Script).filter(|(record, _)| {
                let is_next = last < record.step && record.step <= steps;
                last = if is_next { record.step } else { last };
                is_next
            });
            MetricsLog::beginning_with(&folder, records)
        };
        let thread = std::thread::Builder::new().name("metrics".into());
        let thread = thread.spawn(open).context("cannot start a thread")?;
        self.opening = Some((thread, Vec::new()));
        Ok(())
    }

    /// Opens the log on each new writer, from that of an old one if there is any.
    pub fn regroup(
        &mut self,
        communicator: &Communicator,
        folder: Option<&Arc<Folder>>,
        steps: u64,
    ) -> Result<()> {
        let handover = communicator.handover();
        let is_source = handover.source == communicator.index();
        let all = communicator.all_gather_values(&Holdings {
            has_folder: folder.is_some(),
            has_log: self.log.is_some() || self.opening.is_some(),
            recent: self.recent.iter().filter(|_| is_source).cloned().collect(),
        })?;
        if self.recent.is_empty() {
            self.recent = all[handover.source].recent.clone();
        }
        // With no log left, a survivor's folder is more up to date than a newcomer's.
        let mut writers: Vec<_> = (0..all.len()).filter(|&it| all[it].has_folder).collect();
        writers.sort_by_key(|it| (!all[*it].has_log, handover.newcomers.contains(it)));
        let source = writers.first().copied();
        writers.retain(|&it| Some(it) == source || !all[it].has_log);
        let Some(folder) = folder.filter(|_| writers.contains(&communicator.index())) else {
            return Ok(());
        };
        let mut text = None;
        if writers.len() > 1 {
            if source == Some(communicator.index()) {
                self.await_opening()?;
                text = folder.read(metrics::FILE)?;
            }
            text = broadcast(&communicator.subgroup(&writers)?, text, 0)?;
        }
        match all[communicator.index()].has_log {
            true => Ok(()),
            false => self.open(folder, text, steps),
        }
    }

    pub fn append(&mut self, line: String, record: Record) -> Result<()> {
        if let Some((thread, waiting)) = &self.opening
            && (thread.is_finished() || waiting.len() >= RECENT_LINES / 2)
        {
            self.await_opening()?;
        }
        if let Some(log) = &mut self.log {
            log.append_line(&line, &record)?;
        } else if let Some((_, waiting)) = &mut self.opening {
            waiting.push((line.clone(), record));
        }
        self.recent.push_back(line);
        self.recent
            .drain(..self.recent.len().saturating_sub(RECENT_LINES));
        Ok(())
    }

    pub fn await_opening(&mut self) -> Result<()> {
        if let Some((thread, waiting)) = self.opening.take() {
            let joined = thread.join();
            let opened = joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            let log = self.log.insert(opened?);
            for (line, record) in waiting {
                log.append_line(&line, &record)?;
            }
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        self.await_opening()?;
        self.log.as_mut().map_or(Ok(()), MetricsLog::flush)
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        let _ = self.flush();
    }
}
