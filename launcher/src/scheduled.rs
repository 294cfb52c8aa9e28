//! Launch options on a command line that another scheduler runs once for each instance.

use crate::options::{Options, names_given, print_without_effect};

impl Options {
    /// If a scheduler started this process as one instance of a job, and the options ask for no
    /// instances of their own: the variables through which the options reach that instance.
    /// Instance 0 also says which options only a launcher could follow.
    pub fn as_scheduled_instance(&self) -> Option<Vec<(&'static str, String)>> {
        let asks_for_launcher =
            self.num_instances.is_some() || self.torchrun.is_used() || self.dry_run;
        if asks_for_launcher || popdist::Scheduler::detect().is_none() {
            return None;
        }
        if popdist::Topology::from_env().is_ok_and(|topology| topology.instance_index() == 0) {
            let names = self
                .for_a_launcher()
                .map(|name| format!("{name} without --num-instances, under a scheduler,"));
            let others = self
                .poprun
                .without_effect()
                .chain(self.torchrun.without_effect())
                .map(String::from);
            print_without_effect(&names.chain(others).collect::<Vec<_>>());
        }
        let seconds = |duration: std::time::Duration| duration.as_secs_f64().to_string();
        let variables = [
            (
                "POPDIST_NUM_TOTAL_REPLICAS",
                self.num_replicas.map(|count| count.to_string()),
            ),
            (
                "POPDIST_NUM_IPUS_PER_REPLICA",
                self.ipus_per_replica.map(|count| count.to_string()),
            ),
            (
                "POPDIST_TRANSPORT",
                self.transport.map(|transport| transport.to_string()),
            ),
            ("POPDIST_TIMEOUT", self.timeout.map(seconds)),
            (
                "POPDIST_COLLECTIVE_TIMEOUT",
                self.collective_timeout.map(seconds),
            ),
            (
                "POPDIST_HOST_SUBNET",
                self.host_subnet.map(|subnet| subnet.to_string()),
            ),
            (
                "POPRUN_THREADS",
                self.threads.map(|count| count.to_string()),
            ),
        ];
        Some(
            variables
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?)))
                .collect(),
        )
    }

    fn for_a_launcher(&self) -> impl Iterator<Item = &'static str> {
        names_given([
            ("--host", !self.host.is_empty()),
            ("--hostfile", self.hostfile.is_some()),
            ("--rsh", self.rsh.is_some()),
            ("--remote-binary", self.remote_binary.is_some()),
            (
                "--bind-to",
                self.bind_to.or(self.poprun.binding()).is_some(),
            ),
            ("-x", !self.export.is_empty()),
            ("--grace-period", self.grace_period.is_some()),
            ("--save-grace-period", self.save_grace_period.is_some()),
            ("--max-restarts", self.max_restarts > 0),
            ("--min-instances", self.min_instances.is_some()),
            (
                "--only-output-from-instance",
                !self.only_output_from_instance.is_empty(),
            ),
            ("--log-dir", self.log_dir.is_some()),
            ("--mpi-global-args", !self.poprun.mpi_global_args.is_empty()),
            (
                "--instance-mpi-local-args",
                !self.poprun.instance_mpi_local_args.is_empty(),
            ),
            ("--print-topology", self.poprun.print_topology == Some(true)),
            ("--verbose", self.verbose > 0),
            (
                "--local-ranks-filter",
                !self.torchrun.local_ranks_filter.is_empty(),
            ),
            ("--node-rank", self.torchrun.node_rank.is_some()),
            ("--master-addr", self.torchrun.master_host().is_some()),
            ("--master-port", self.torchrun.chosen_port().is_some()),
        ])
    }
}
