//! Launch options on a command line that another scheduler runs once for each instance.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use nix::sys::signal::SigSet;
use popdist::{Scheduler, Topology};

use crate::error::BadOptions;
use crate::options::{Options, REPLACE_GLOO, names_given, print_without_effect};
use crate::program::Program;

/// Another launcher's name and job, if that has started this command more than once.
fn outer_job() -> Option<(&'static str, Topology)> {
    let name = match Scheduler::detect()? {
        Scheduler::Torchrun => "torchrun",
        Scheduler::OpenMpi | Scheduler::Mpich => "mpiexec",
        Scheduler::Slurm => "srun",
        Scheduler::Kubernetes => "Kubernetes",
        _ => return None,
    };
    Some((name, Topology::from_env().ok()?)).filter(|(_, job)| job.num_instances() > 1)
}

/// Replaces this process with the program, as one instance of another launcher's job. Returns only
/// if there is no such job, or with the status of a program that cannot run.
pub(crate) fn become_instance(
    options: &Options,
    program: &Program,
) -> Result<Option<ExitCode>, BadOptions> {
    let has_program = matches!(program, Program::External(words) if !words.is_empty());
    if !has_program || outer_job().is_none() {
        return Ok(None);
    }
    let (Some(settings), Program::External(words)) = (
        options.as_scheduled_instance(),
        program.clone().with_interpreter(options),
    ) else {
        return Ok(None);
    };
    for (name, value) in settings {
        // SAFETY: no other thread has been started, so none is reading the environment.
        unsafe { std::env::set_var(name, value) };
    }
    let config = popdist::Config::from_env().map_err(|error| error.to_string())?;
    let (job, (host, port)) = (config.topology, Scheduler::master());
    let host = if job.num_local_instances() == job.num_instances() {
        Some("127.0.0.1".into())
    } else {
        host
    };
    let for_pytorch = [
        ("RANK", Some(job.instance_index().to_string())),
        ("WORLD_SIZE", Some(job.num_instances().to_string())),
        ("LOCAL_RANK", Some(job.local_instance_index().to_string())),
        (
            "LOCAL_WORLD_SIZE",
            Some(job.num_local_instances().to_string()),
        ),
        ("MASTER_ADDR", host),
        ("MASTER_PORT", port.map(|port| port.to_string())),
    ];
    let unset = for_pytorch
        .into_iter()
        .filter(|(name, _)| std::env::var_os(name).is_none());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(config.variables());
    command.envs(unset.filter_map(|(name, value)| Some((name, OsString::from(value?)))));
    let _ = SigSet::from(nix::sys::signal::Signal::SIGXFSZ).thread_unblock();
    let error = command.exec();
    let _ = writeln!(
        io::stderr(),
        "error: cannot run {}: {error}",
        words[0].display()
    );
    Ok(Some(
        if error.kind() == io::ErrorKind::NotFound {
            127
        } else {
            126
        }
        .into(),
    ))
}

/// For a launcher that another has started several times: makes those the nodes of one job if
/// `--nnodes` is their number, and otherwise says that they stay apart.
pub(crate) fn take_place_as_launcher(options: &mut Options) {
    let Some((name, job)) = outer_job().filter(|_| !options.dry_run) else {
        return;
    };
    let (torchrun, count) = (&mut options.torchrun, job.num_instances());
    if torchrun.is_elastic()
        || (torchrun.nnodes.most as usize == count && torchrun.node_rank.is_none())
    {
        if !torchrun.is_elastic() {
            torchrun.node_rank = Some(job.instance_index() as u32);
        }
        if torchrun.master_host().is_none() {
            let (host, port) = Scheduler::master();
            torchrun.master_addr = host.filter(|_| job.num_local_instances() < count);
            torchrun.master_port = torchrun.master_port.or(port);
        }
    } else if torchrun.nnodes.most == 1 && job.instance_index() == 0 {
        let _ = writeln!(
            io::stderr(),
            "warning: {name} has started this command {count} times, and each runs a separate job. \
             For one job, leave out the number of instances, or add --nnodes {count}"
        );
    }
}

impl Options {
    /// If a scheduler started this process as one instance of a job, and the options ask for no
    /// instances of their own: the variables through which the options reach that instance.
    /// Instance 0 also says which options only a launcher could follow.
    pub fn as_scheduled_instance(&self) -> Option<Vec<(&'static str, String)>> {
        let has_layout = self.instances().or(self.mpirun.per_host()).is_some();
        let asks_for_launcher = has_layout || self.torchrun.is_used() || self.dry_run;
        if asks_for_launcher || Scheduler::detect().is_none() {
            return None;
        }
        if Topology::from_env().is_ok_and(|topology| topology.instance_index() == 0) {
            let names = self
                .for_a_launcher()
                .map(|name| format!("{name} without --num-instances, under a scheduler,"));
            print_without_effect(&names.chain(self.without_effect()).collect::<Vec<_>>());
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
            ("POPDIST_ENCRYPT", self.encrypt.map(|when| when.to_string())),
            (REPLACE_GLOO, self.replace_gloo.then(|| "1".into())),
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
            ("--output-timeout", self.output_timeout.is_some()),
            ("--mpi", self.mpirun.mpi.is_some()),
            ("--wdir", self.mpirun.wdir.is_some()),
            ("--mca or -genv", self.mpirun.exports().next().is_some()),
            ("--redirects or --tee", self.torchrun.needs_logs()),
            ("--role", self.torchrun.role() != "default"),
            ("--rdzv-id", self.torchrun.rdzv_id.is_some()),
            (
                "--shutdown-timeout",
                self.torchrun.shutdown_timeout.is_some(),
            ),
            ("--virtual-local-rank", self.torchrun.virtual_local_rank),
            ("--max-restarts", self.max_restarts > 0),
            ("--balance", self.balance),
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
