//! Options that exist so that a `poprun` command line runs unchanged.

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};

use super::{Binding, names_given};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "As in poprun (its IPU options are accepted too)")]
pub(crate) struct PoprunOptions {
    /// mpirun words: -x, --mca, --tag-output, --output-filename and --bind-to are honoured
    #[arg(
        long,
        visible_alias = "mpi-local-args",
        value_name = "WORDS",
        allow_hyphen_values = true
    )]
    pub mpi_global_args: Vec<String>,

    /// The same for one instance
    #[arg(long, value_name = "N:WORDS")]
    pub instance_mpi_local_args: Vec<String>,

    /// Print the layout at the start
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub print_topology: Option<bool>,

    #[arg(long, hide = true, value_parser = BoolishValueParser::new())]
    numa_aware: Option<bool>,
    #[arg(long, hide = true)]
    process_placement: Option<Placement>,

    #[arg(long, hide = true)]
    allow_run_as_root: Option<String>,
    #[arg(long, hide = true)]
    distribute_ssh_key: Option<String>,
    #[arg(long, hide = true)]
    executable_cache_path: Option<String>,
    #[arg(long, hide = true)]
    num_ilds: Option<String>,
    #[arg(long, hide = true)]
    offline_mode: Option<String>,
    #[arg(long, hide = true)]
    remove_partition: Option<String>,
    #[arg(long, hide = true)]
    reset_partition: Option<String>,
    #[arg(long, hide = true)]
    sync_type: Option<String>,
    #[arg(long, hide = true)]
    synchronise_poplar_sdk: Option<String>,
    #[arg(long, hide = true)]
    synchronise_python_venv: Option<String>,
    #[arg(long, hide = true)]
    update_partition: Option<String>,
    #[arg(long, hide = true)]
    vipu_allocation: Option<String>,
    #[arg(long, hide = true)]
    vipu_cluster: Option<String>,
    #[arg(long, hide = true)]
    vipu_partition: Option<String>,
    #[arg(long, hide = true)]
    vipu_partition_attempts: Option<String>,
    #[arg(long, hide = true)]
    vipu_server_host: Option<String>,
    #[arg(long, hide = true)]
    vipu_server_port: Option<String>,
    #[arg(long, hide = true)]
    vipu_server_timeout: Option<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Placement {
    Spreadnuma,
    Disabled,
}

impl PoprunOptions {
    pub fn binding(&self) -> Option<Binding> {
        let spread = self
            .process_placement
            .map(|placement| matches!(placement, Placement::Spreadnuma));
        spread
            .or(self.numa_aware)
            .map(|spread| if spread { Binding::Numa } else { Binding::None })
    }

    pub fn without_effect(&self) -> impl Iterator<Item = &'static str> {
        names_given([
            ("--allow-run-as-root", self.allow_run_as_root.is_some()),
            ("--distribute-ssh-key", self.distribute_ssh_key.is_some()),
            (
                "--executable-cache-path",
                self.executable_cache_path.is_some(),
            ),
            ("--num-ilds", self.num_ilds.is_some()),
            ("--offline-mode", self.offline_mode.is_some()),
            ("--remove-partition", self.remove_partition.is_some()),
            ("--reset-partition", self.reset_partition.is_some()),
            ("--sync-type", self.sync_type.is_some()),
            (
                "--synchronise-poplar-sdk",
                self.synchronise_poplar_sdk.is_some(),
            ),
            (
                "--synchronise-python-venv",
                self.synchronise_python_venv.is_some(),
            ),
            ("--update-partition", self.update_partition.is_some()),
            ("--vipu-allocation", self.vipu_allocation.is_some()),
            ("--vipu-cluster", self.vipu_cluster.is_some()),
            ("--vipu-partition", self.vipu_partition.is_some()),
            (
                "--vipu-partition-attempts",
                self.vipu_partition_attempts.is_some(),
            ),
            ("--vipu-server-host", self.vipu_server_host.is_some()),
            ("--vipu-server-port", self.vipu_server_port.is_some()),
            ("--vipu-server-timeout", self.vipu_server_timeout.is_some()),
        ])
    }
}
