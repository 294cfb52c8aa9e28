//! Options that exist so that a `torchrun` command line runs unchanged.

use clap::Args;

use super::{instance_count, names_given};

const DEFAULT_MASTER_PORT: u16 = 29_500;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "As in torchrun (underscores work too)")]
pub(crate) struct TorchrunOptions {
    /// Instances on each host: a number, or "cpu" for one on each core
    #[arg(long, alias = "nproc_per_node", value_name = "N", value_parser = per_node, conflicts_with = "num_instances")]
    pub nproc_per_node: Option<PerNode>,

    /// Run the program as a Python module
    #[arg(short, long, conflicts_with = "no_python")]
    pub module: bool,

    /// Run the program itself, even if it is a .py file
    #[arg(long, alias = "no_python")]
    pub no_python: bool,

    /// Run on this host alone, on a free port, which is the default
    #[arg(long)]
    pub standalone: bool,

    /// Hosts in the job, on each of which you start a launcher
    #[arg(long, value_name = "H", default_value = "1", value_parser = node_count)]
    pub nnodes: u32,

    /// Which of those hosts this is, from 0
    #[arg(long, alias = "node_rank", value_name = "I")]
    pub node_rank: Option<u32>,

    /// The address of node 0
    #[arg(long, alias = "master_addr", value_name = "HOST")]
    master_addr: Option<String>,

    /// MASTER_PORT [default: a free port, or 29500 with several nodes]
    #[arg(long, alias = "master_port", value_name = "PORT")]
    master_port: Option<u16>,

    #[arg(long, alias = "rdzv_endpoint", hide = true, value_parser = endpoint)]
    rdzv_endpoint: Option<(String, u16)>,
    #[arg(long, alias = "local_ranks_filter", hide = true, value_delimiter = ',')]
    pub local_ranks_filter: Vec<u32>,

    #[arg(long, alias = "local_addr", hide = true)]
    local_addr: Option<String>,
    #[arg(long, alias = "monitor_interval", hide = true)]
    monitor_interval: Option<String>,
    #[arg(long, alias = "rdzv_backend", hide = true)]
    rdzv_backend: Option<String>,
    #[arg(long, alias = "rdzv_conf", hide = true)]
    rdzv_conf: Option<String>,
    #[arg(long, alias = "rdzv_id", hide = true)]
    rdzv_id: Option<String>,
    #[arg(short, long, hide = true)]
    redirects: Option<String>,
    #[arg(long, hide = true)]
    role: Option<String>,
    #[arg(long, alias = "start_method", hide = true)]
    start_method: Option<String>,
    #[arg(short, long, hide = true)]
    tee: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PerNode {
    Count(u32),
    OnePerCore,
}

impl TorchrunOptions {
    pub fn master_host(&self) -> Option<&str> {
        let endpoint = self.rdzv_endpoint.as_ref().map(|(host, _)| host);
        let host = endpoint.or(self.master_addr.as_ref())?;
        Some(host.trim_start_matches('[').trim_end_matches(']'))
    }

    pub fn has_endpoint(&self) -> bool {
        self.rdzv_endpoint.is_some()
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
        self.nproc_per_node.is_some() || self.standalone || self.nnodes > 1
    }

    pub fn without_effect(&self) -> impl Iterator<Item = &'static str> {
        names_given([
            ("--local-addr", self.local_addr.is_some()),
            ("--monitor-interval", self.monitor_interval.is_some()),
            ("--rdzv-backend", self.rdzv_backend.is_some()),
            ("--rdzv-conf", self.rdzv_conf.is_some()),
            ("--rdzv-id", self.rdzv_id.is_some()),
            ("--redirects", self.redirects.is_some()),
            ("--role", self.role.is_some()),
            ("--start-method", self.start_method.is_some()),
            ("--tee", self.tee.is_some()),
        ])
    }
}

fn per_node(text: &str) -> Result<PerNode, String> {
    match text {
        "cpu" | "auto" => Ok(PerNode::OnePerCore),
        _ => instance_count()(text)
            .map(PerNode::Count)
            .map_err(|advice| format!("{advice}, or cpu")),
    }
}

fn node_count(text: &str) -> Result<u32, String> {
    match text.split_once(':') {
        Some((least, most)) if least != most => {
            Err("give one number; --min-instances lets a job carry on with fewer".into())
        }
        Some((count, _)) => instance_count()(count),
        None => instance_count()(text),
    }
}

fn endpoint(text: &str) -> Result<(String, u16), String> {
    match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => Ok((host.into(), port.parse().map_err(|_| "give HOST:PORT")?)),
        None => Ok((text.into(), DEFAULT_MASTER_PORT)),
    }
}
