//! The launch options as they were typed. [`crate::config`] turns them into decisions.

mod elastic;
pub(crate) mod mpi;
mod mpirun;
mod poprun;
mod spelling;
mod torchrun;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args};
use popdist::{Encryption, Subnet, Transport};

pub(crate) use self::elastic::{Elastic, START_UP_TIME};
pub(crate) use self::torchrun::NodeRange;
use crate::sys::cpus::Binding;

pub(crate) const MAX_INSTANCES: u32 = 4096;
/// The variable that carries `--replace-gloo` to the Python package.
pub(crate) const REPLACE_GLOO: &str = "POPDIST_REPLACE_GLOO";
const MAX_REPLICAS: u32 = 65_536;
const MAX_SECONDS: f64 = 1e8;

/// Everything on the command line that comes before the program or the job.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Layout")]
pub struct Options {
    /// Worker processes [default: 1]
    #[arg(short = 'n', long, alias = "num-instance", value_name = "N", value_parser = instance_count())]
    pub(crate) num_instances: Option<u32>,

    /// Replicas in the job, at least one for each instance [default: N]
    #[arg(long, value_name = "R", value_parser = count(MAX_REPLICAS))]
    pub(crate) num_replicas: Option<u32>,

    /// Stages of each replica's graph [default: 1]
    #[arg(long, value_name = "K", value_parser = count(1024))]
    pub(crate) ipus_per_replica: Option<u32>,

    /// Threads of each instance [default: the host's cores ÷ its instances]
    #[arg(long, value_name = "T", value_parser = count(1024))]
    pub(crate) threads: Option<u32>,

    /// Where instances may run [default: numa]
    #[arg(long, value_name = "WHAT")]
    pub(crate) bind_to: Option<Binding>,

    /// How instances exchange data [default: auto, which is shared memory within a host]
    #[arg(long, value_name = "KIND", value_parser = transport())]
    pub(crate) transport: Option<Transport>,

    /// Move replicas from slow instances to fast ones, in a program that heals
    #[arg(long)]
    pub(crate) balance: bool,

    /// Give a PyTorch script that asks for the backend "gloo" the backend "popdist"
    #[arg(long)]
    pub(crate) replace_gloo: bool,

    /// Check the options, print the layout and start nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Hosts to spread the instances over: a,b or node[1-4] or a:SLOTS
    #[arg(short = 'H', long, value_name = "A,B", help_heading = "Hosts")]
    pub(crate) host: Vec<String>,

    /// A file with one host on each line
    #[arg(
        long,
        alias = "host-file",
        value_name = "FILE",
        conflicts_with = "host",
        help_heading = "Hosts"
    )]
    pub(crate) hostfile: Option<PathBuf>,

    /// Reaches a host, run as COMMAND HOST REMOTE_COMMAND [default: ssh]
    #[arg(long, value_name = "COMMAND", help_heading = "Hosts")]
    pub(crate) rsh: Option<String>,

    /// Where poprun-rs is on the other hosts [default: as here, else on their PATH]
    #[arg(long, value_name = "PATH", help_heading = "Hosts")]
    pub(crate) remote_binary: Option<PathBuf>,

    /// The network that carries data between hosts, such as 10.1.0.0/16
    #[arg(long, value_name = "CIDR", help_heading = "Hosts")]
    pub(crate) host_subnet: Option<Subnet>,

    /// Which TCP connections are encrypted [default: auto, which is those between hosts]
    #[arg(long, value_name = "WHEN", value_parser = encryption(), help_heading = "Hosts")]
    pub(crate) encrypt: Option<Encryption>,

    /// Forward a variable to every instance, or set it there
    #[arg(short = 'x', value_name = "NAME[=VALUE]", help_heading = "Hosts")]
    pub(crate) export: Vec<OsString>,

    /// An instance or host that is silent for this many seconds has failed [default: 30]
    #[arg(long, value_name = "S", value_parser = timeout, help_heading = "Failures")]
    pub(crate) timeout: Option<Duration>,

    /// The longest wait for a live instance to join a collective [default: 600]
    #[arg(long, value_name = "S", value_parser = timeout, help_heading = "Failures")]
    pub(crate) collective_timeout: Option<Duration>,

    /// Fail the job, and show its Python stacks, if no instance prints for this long
    #[arg(long, value_name = "S", value_parser = timeout, help_heading = "Failures")]
    pub(crate) output_timeout: Option<Duration>,

    /// Seconds between SIGTERM and SIGKILL [default: 5, or 30 on a torchrun line]
    #[arg(long, value_name = "S", value_parser = seconds, help_heading = "Failures")]
    pub(crate) grace_period: Option<Duration>,

    /// Seconds to save in when the launcher is told to stop
    /// [default: 25 for a program that uses popdist, else the grace period]
    #[arg(long, value_name = "S", value_parser = seconds, help_heading = "Failures")]
    pub(crate) save_grace_period: Option<Duration>,

    /// Failures to survive, by healing in place or by restarting the job
    #[arg(
        long,
        alias = "max_restarts",
        value_name = "K",
        default_value_t = 0,
        help_heading = "Failures"
    )]
    pub(crate) max_restarts: u32,

    /// Leave out what failed, until a lost host is back, and give up below M instances [default: N]
    #[arg(long, value_name = "M", value_parser = instance_count(), help_heading = "Failures")]
    pub(crate) min_instances: Option<u32>,

    /// Leave out the "[N] " before each line
    #[arg(long, conflicts_with = "tag_output", help_heading = "Output")]
    pub(crate) no_tags: bool,

    /// Tag lines as poprun does: `[1,N]<stdout>:`
    #[arg(long, help_heading = "Output")]
    pub(crate) tag_output: bool,

    /// Show the output of these instances alone
    #[arg(long, value_name = "N", value_delimiter = ',', help_heading = "Output")]
    pub(crate) only_output_from_instance: Vec<u32>,

    /// Also write each instance's output to files in this folder
    #[arg(long, alias = "log_dir", value_name = "DIR", help_heading = "Output")]
    pub(crate) log_dir: Option<PathBuf>,

    /// Print the layout, and say what the launcher does
    #[arg(short, long, alias = "vv", action = ArgAction::Count, help_heading = "Output")]
    pub(crate) verbose: u8,

    #[command(flatten)]
    pub(crate) mpirun: mpirun::MpirunOptions,

    #[command(flatten)]
    pub(crate) torchrun: torchrun::TorchrunOptions,

    #[command(flatten)]
    pub(crate) poprun: poprun::PoprunOptions,
}

impl Options {
    pub(crate) fn instances(&self) -> Option<u32> {
        self.num_instances.or(self.mpirun.np)
    }

    pub(crate) fn without_effect(&self) -> impl Iterator<Item = String> {
        let names = self
            .poprun
            .without_effect()
            .chain(self.torchrun.without_effect());
        names.chain(self.mpirun.without_effect()).map(String::from)
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(30))
    }

    pub(crate) fn grace_period(&self) -> Duration {
        let by_default = Duration::from_secs(if self.torchrun.is_used() { 30 } else { 5 });
        (self.grace_period.or(self.torchrun.shutdown_timeout)).unwrap_or(by_default)
    }

    /// The default is within the 30 s that Slurm and Kubernetes allow after their own SIGTERM.
    pub(crate) fn save_grace_period(&self, uses_popdist: bool) -> Duration {
        let least = if uses_popdist {
            Duration::from_secs(25)
        } else {
            Duration::ZERO
        };
        self.save_grace_period
            .unwrap_or(self.grace_period().max(least))
    }

    pub(crate) fn collective_timeout(&self) -> Duration {
        self.collective_timeout.unwrap_or(Duration::from_secs(600))
    }

    /// People start the launchers of nodes one by one, so the default is longer than `--timeout`'s.
    pub(crate) fn join_timeout(&self) -> Duration {
        self.timeout.unwrap_or(self.collective_timeout())
    }

    /// Whether the first word after the options names a program or a Python module even
    /// when a built-in job has that name.
    pub fn names_a_program(&self) -> bool {
        self.torchrun.module || self.torchrun.run_path
    }
}

fn transport() -> impl TypedValueParser<Value = Transport> {
    PossibleValuesParser::new(["auto", "tcp", "shm"]).try_map(|name| name.parse::<Transport>())
}

fn encryption() -> impl TypedValueParser<Value = Encryption> {
    PossibleValuesParser::new(["auto", "on", "off"]).try_map(|name| name.parse::<Encryption>())
}

fn count(most: u32) -> impl Fn(&str) -> Result<u32, String> + Clone {
    move |text| {
        let count = text.parse().ok().filter(|count| (1..=most).contains(count));
        count.ok_or_else(|| format!("give a whole number from 1 to {most}"))
    }
}

fn instance_count() -> impl Fn(&str) -> Result<u32, String> + Clone {
    count(MAX_INSTANCES)
}

fn seconds(text: &str) -> Result<Duration, String> {
    seconds_from(0.0, text)
}

fn timeout(text: &str) -> Result<Duration, String> {
    seconds_from(0.1, text)
}

fn seconds_from(least: f64, text: &str) -> Result<Duration, String> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| (least..=MAX_SECONDS).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| format!("give a number of seconds from {least} to {MAX_SECONDS}"))
}

/// The names of the options in `given` that have a value.
pub(crate) fn names_given<const N: usize>(
    given: [(&'static str, bool); N],
) -> impl Iterator<Item = &'static str> {
    given
        .into_iter()
        .filter_map(|(name, is_given)| is_given.then_some(name))
}

pub(crate) fn print_without_effect(names: &[String]) {
    for name in names {
        let _ = writeln!(io::stderr(), "poprun-rs: {name} has no effect here");
    }
}
