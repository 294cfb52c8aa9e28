//! Options that exist so that a `torchrun` command line runs unchanged.

use std::fmt;
use std::time::Duration;

use clap::Args;
use serde::{Deserialize, Serialize};

use super::{instance_count, names_given, seconds};
use crate::sys::{cpus, gpus};

const DEFAULT_MASTER_PORT: u16 = 29_500;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "As in torchrun (underscores work too)")]
pub(crate) struct TorchrunOptions {
    /// Instances on each host: a number, or one for each "cpu" or "gpu"
    #[arg(long, alias = "nproc_per_node", value_name = "N", value_parser = per_node, conflicts_with = "num_instances")]
    pub nproc_per_node: Option<PerNode>,

    /// Run the program as a Python module
    #[arg(short, long, conflicts_with = "no_python")]
    pub module: bool,

    /// Run the program itself, even if it is a .py file
    #[arg(long, alias = "no_python")]
    pub no_python: bool,

    /// Run the program with Python, whatever its name
    #[arg(long, alias = "run_path")]
    pub run_path: bool,

    /// Streams to log and not show: 1 stdout, 2 stderr, 3 both, or LOCAL_RANK:N,…
    #[arg(short, long, value_name = "N", value_parser = streams)]
    redirects: Option<Streams>,

    /// Streams to log and show, in the same form
    #[arg(short, long, value_name = "N", value_parser = streams)]
    tee: Option<Streams>,

    /// ROLE_NAME, which also tags the lines of --tee [default: default]
    #[arg(long, value_name = "NAME")]
    role: Option<String>,

    /// Run on this host alone, on a free port, which is the default
    #[arg(long)]
    pub standalone: bool,

    /// Hosts in the job, on each of which you start a launcher: a number, or MIN:MAX
    #[arg(long, value_name = "H", default_value = "1", value_parser = node_range)]
    pub nnodes: NodeRange,

    /// Where nodes meet that have no --node-rank, and may come and go
    #[arg(long, alias = "rdzv_endpoint", value_name = "HOST:PORT", value_parser = endpoint)]
    rdzv_endpoint: Option<(String, u16)>,

    /// The job's name, which such nodes must share
    #[arg(long, alias = "rdzv_id", value_name = "NAME")]
    pub rdzv_id: Option<String>,

    /// Which host this is, from 0, if the hosts are fixed
    #[arg(long, alias = "node_rank", value_name = "I")]
    pub node_rank: Option<u32>,

    /// The address of node 0
    #[arg(long, alias = "master_addr", value_name = "HOST")]
    pub master_addr: Option<String>,

    /// MASTER_PORT [default: a free port, or 29500 with several nodes]
    #[arg(long, alias = "master_port", value_name = "PORT")]
    pub master_port: Option<u16>,

    #[arg(long, alias = "local_ranks_filter", hide = true, value_delimiter = ',')]
    pub local_ranks_filter: Vec<u32>,

    #[arg(long, alias = "duplicate_stdout_filters", hide = true)]
    duplicate_stdout_filters: Option<String>,
    #[arg(long, alias = "duplicate_stderr_filters", hide = true)]
    duplicate_stderr_filters: Option<String>,
    #[arg(long, alias = "shutdown_timeout", hide = true, value_parser = seconds)]
    pub shutdown_timeout: Option<Duration>,
    #[arg(long, alias = "signals_to_handle", hide = true, value_delimiter = ',')]
    signals_to_handle: Vec<String>,
    #[arg(long, alias = "virtual_local_rank", hide = true)]
    pub virtual_local_rank: bool,

    #[arg(long, alias = "event_log_handler", hide = true)]
    event_log_handler: Option<String>,
    #[arg(long, alias = "local_addr", hide = true)]
    local_addr: Option<String>,
    #[arg(long, alias = "monitor_interval", hide = true)]
    monitor_interval: Option<String>,
    #[arg(long, alias = "rdzv_backend", hide = true)]
    pub rdzv_backend: Option<String>,
    #[arg(long, alias = "rdzv_conf", hide = true)]
    pub rdzv_conf: Option<String>,
    #[arg(long, alias = "logs_specs", hide = true)]
    logs_specs: Option<String>,
    #[arg(long, alias = "numa_binding", hide = true)]
    numa_binding: Option<String>,
    #[arg(long, alias = "start_method", hide = true)]
    start_method: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeRange {
    pub least: u32,
    pub most: u32,
}

impl fmt::Display for NodeRange {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self { least, most } if least == most => write!(out, "{most}"),
            Self { least, most } => write!(out, "{least}:{most}"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PerNode {
    Count(u32),
    OnePerCore,
    OnePerGpu,
    /// One for each GPU, or for each core if there is none.
    Auto,
}

/// A mask of streams for each local rank that is named, or for all.
#[derive(Clone, Debug)]
struct Streams(Vec<(Option<u32>, u8)>);

impl PerNode {
    /// A built-in job uses no GPU.
    pub fn count(self, may_use_gpus: bool) -> Result<u32, String> {
        match self {
            Self::Count(count) => Ok(count),
            Self::Auto if may_use_gpus && gpus::installed() > 0 && gpus::visible() > 0 => Ok(gpus::visible()),
            Self::OnePerCore | Self::Auto => Ok(cpus::available()),
            Self::OnePerGpu => Some(gpus::visible()).filter(|&it| it > 0).ok_or_else(|| {
                "--nproc-per-node gpu finds no GPU, in CUDA_VISIBLE_DEVICES or with nvidia-smi: give a number, or cpu".into()
            }),
        }
    }
}

impl TorchrunOptions {
    pub fn role(&self) -> &str {
        self.role.as_deref().unwrap_or("default")
    }

    /// Whether `--redirects` and `--tee` name this stream, which is 0 for output and 1 for errors.
    pub fn redirects_and_tees(&self, local_rank: u32, stream: usize) -> [bool; 2] {
        let names_it = |&(rank, mask): &(Option<u32>, u8)| {
            rank.is_none_or(|rank| rank == local_rank) && mask >> stream & 1 == 1
        };
        [&self.redirects, &self.tee].map(|given| given.iter().flat_map(|it| &it.0).any(names_it))
    }

    pub fn needs_logs(&self) -> bool {
        let given = self.redirects.iter().chain(&self.tee);
        given.flat_map(|it| &it.0).any(|&(_, mask)| mask != 0)
    }

    /// For each stream, the texts that get a line of `--tee` copied to a file of such lines.
    pub fn duplicate_filters(&self) -> [Vec<String>; 2] {
        // A doubled comma is part of a text.
        let texts = |list: &String| {
            Vec::from_iter(
                list.replace(",,", "\0")
                    .split(',')
                    .map(|it| it.replace('\0', ",")),
            )
        };
        [
            &self.duplicate_stdout_filters,
            &self.duplicate_stderr_filters,
        ]
        .map(|list| list.iter().flat_map(texts).collect())
    }

    pub fn master_host(&self) -> Option<&str> {
        let endpoint = self.rdzv_endpoint.as_ref().map(|(host, _)| host);
        let host = endpoint.or(self.master_addr.as_ref())?;
        Some(host.trim_start_matches('[').trim_end_matches(']'))
    }

    pub fn has_endpoint(&self) -> bool {
        self.rdzv_endpoint.is_some()
    }

    /// Whether nodes come and go. If not, each has its rank.
    pub fn is_elastic(&self) -> bool {
        let is_static = self.node_rank.is_some() || self.rdzv_backend.as_deref() == Some("static");
        let NodeRange { least, most } = self.nnodes;
        least < most || (most > 1 && self.has_endpoint() && !is_static)
    }

    pub fn asks_for_free_port(&self) -> bool {
        matches!(self.rdzv_endpoint, Some((_, 0)))
    }

    /// The port that the user chose. Port 0 asks for a free one.
    pub fn chosen_port(&self) -> Option<u16> {
        let endpoint = self.rdzv_endpoint.as_ref().map(|&(_, port)| port);
        endpoint.or(self.master_port).filter(|&port| port != 0)
    }

    /// The port at which the launchers of several nodes meet.
    pub fn meeting_port(&self) -> u16 {
        self.chosen_port().unwrap_or(DEFAULT_MASTER_PORT)
    }

    /// Whether this reads as a torchrun command line, on which a script is always Python's.
    pub fn is_used(&self) -> bool {
        self.nproc_per_node.is_some() || self.standalone || self.nnodes.most > 1
    }

    pub fn without_effect(&self) -> impl Iterator<Item = &'static str> {
        let is_passed_on = |name: &String| {
            [
                "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2",
            ]
            .contains(&name.trim())
        };
        let has_filters =
            self.duplicate_stdout_filters.is_some() || self.duplicate_stderr_filters.is_some();
        names_given([
            (
                "--duplicate-stdout-filters or --duplicate-stderr-filters without --tee",
                has_filters && self.tee.is_none(),
            ),
            ("--event-log-handler", self.event_log_handler.is_some()),
            ("--logs-specs", self.logs_specs.is_some()),
            ("--numa-binding", self.numa_binding.is_some()),
            (
                "--signals-to-handle, beyond the signals that are always passed on,",
                !self.signals_to_handle.iter().all(is_passed_on),
            ),
            ("--local-addr", self.local_addr.is_some()),
            ("--monitor-interval", self.monitor_interval.is_some()),
            (
                "--node-rank with a range of nodes",
                self.node_rank.is_some() && self.is_elastic(),
            ),
            (
                "--rdzv-backend",
                self.rdzv_backend.is_some() && !self.is_elastic(),
            ),
            (
                "--rdzv-conf",
                self.rdzv_conf.is_some() && !self.is_elastic(),
            ),
            ("--start-method", self.start_method.is_some()),
        ])
    }
}

fn per_node(text: &str) -> Result<PerNode, String> {
    match text {
        "cpu" => Ok(PerNode::OnePerCore),
        "gpu" => Ok(PerNode::OnePerGpu),
        "auto" => Ok(PerNode::Auto),
        _ => instance_count()(text)
            .map(PerNode::Count)
            .map_err(|advice| format!("{advice}, or cpu or gpu")),
    }
}

fn streams(text: &str) -> Result<Streams, String> {
    let mask = |text: &str| text.parse().ok().filter(|&mask| mask <= 3);
    let entry = |entry: &str| match entry.split_once(':') {
        Some((rank, own)) => Some((Some(rank.parse().ok()?), mask(own)?)),
        None => Some((None, mask(text)?)),
    };
    let entries = text.split(',').map(entry).collect::<Option<_>>();
    (entries.map(Streams)).ok_or("give 0 to 3, or a list such as 0:1,1:3".into())
}

fn node_range(text: &str) -> Result<NodeRange, String> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    let (least, most) = (instance_count()(least)?, instance_count()(most)?);
    let range = (least <= most).then_some(NodeRange { least, most });
    range.ok_or("give the smaller number first".into())
}

fn endpoint(text: &str) -> Result<(String, u16), String> {
    match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => Ok((host.into(), port.parse().map_err(|_| "give HOST:PORT")?)),
        None => Ok((text.into(), DEFAULT_MASTER_PORT)),
    }
}
