//! The terms of a job whose nodes come and go, from `--nnodes` and `--rdzv-conf`.

use std::time::Duration;

use super::{NodeRange, Options, seconds};
use crate::error::BadOptions;

/// Long enough for a script to import PyTorch and make its `Job`.
pub(crate) const START_UP_TIME: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub(crate) struct Elastic {
    pub nodes: NodeRange,
    /// The longest wait for the minimum of nodes, before the job has first started.
    pub first_join_timeout: Duration,
    /// The same from then on. A node that was cut off tries as long to come back.
    pub join_timeout: Duration,
    /// How long a job that has its minimum waits for more nodes before it starts.
    pub last_call: Duration,
    /// How long a program has to say that it heals, before it is restarted for a node that arrives.
    pub start_up_time: Duration,
    /// Whether this node supervises, where the user has said.
    pub is_host: Option<bool>,
    pub without_effect: Vec<String>,
}

impl Elastic {
    /// `None` if the hosts are fixed.
    pub fn of(options: &Options) -> Result<Option<Self>, BadOptions> {
        let torchrun = &options.torchrun;
        if !torchrun.is_elastic() {
            return Ok(None);
        }
        refuse_conflicts(options)?;
        let mut elastic = Self {
            nodes: torchrun.nnodes,
            first_join_timeout: options.join_timeout(),
            join_timeout: options.collective_timeout(),
            last_call: Duration::from_secs(2),
            start_up_time: START_UP_TIME,
            is_host: None,
            without_effect: Vec::new(),
        };
        let entries = torchrun.rdzv_conf.iter().flat_map(|it| it.split(','));
        for entry in entries.filter(|it| !it.trim().is_empty()) {
            (elastic.set(entry)).map_err(|advice| format!("--rdzv-conf {entry:?}: {advice}"))?;
        }
        Ok(Some(elastic))
    }

    fn set(&mut self, entry: &str) -> Result<(), String> {
        let (key, value) = entry.split_once('=').ok_or("give KEY=VALUE")?;
        match (key.trim(), value.trim().to_lowercase().as_str()) {
            ("join_timeout", value) => {
                self.join_timeout = seconds(value)?;
                self.first_join_timeout = self.join_timeout;
            }
            ("last_call_timeout", value) => self.last_call = seconds(value)?,
            ("start_up_time", value) => self.start_up_time = seconds(value)?,
            ("is_host", "1" | "true" | "t" | "yes" | "y") => self.is_host = Some(true),
            ("is_host", "0" | "false" | "f" | "no" | "n") => self.is_host = Some(false),
            ("is_host", _) => return Err("give 0 or 1".into()),
            (other, _) => self.without_effect.push(format!("--rdzv-conf {other}")),
        }
        Ok(())
    }
}

fn refuse_conflicts(options: &Options) -> Result<(), BadOptions> {
    let (torchrun, nodes) = (&options.torchrun, options.torchrun.nnodes);
    let backend = torchrun.rdzv_backend.as_deref().unwrap_or("c10d");
    let problem = if backend != "c10d" {
        format!(
            "cannot use --rdzv-backend {backend}: give c10d, with one of the nodes as --rdzv-endpoint"
        )
    } else if torchrun.asks_for_free_port() {
        "needs a port in --rdzv-endpoint that the other nodes know, and not 0".into()
    } else if options.instances().is_some() {
        "has no fixed number of instances: give --nproc-per-node in its place".into()
    } else if options.min_instances.is_some() {
        "takes its minimum from --nnodes MIN:MAX: leave --min-instances out".into()
    } else {
        return Ok(());
    };
    Err(format!("a job whose nodes come and go (--nnodes {nodes}) {problem}").into())
}
