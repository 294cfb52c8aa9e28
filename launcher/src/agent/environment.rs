//! The command and the environment of one instance.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use popdist::Topology;

use super::Host;
use crate::program::Program;
use crate::protocol::Start;
use crate::sys::{cpus, network};

const SCRATCH: &str = "POPRUN_SCRATCH";
const ERROR_FILE: &str = "TORCHELASTIC_ERROR_FILE";
const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
/// How Open MPI, libfabric and UCX are told which interface to use.
const MPI_INTERFACES: [&str; 3] = [
    "OMPI_MCA_btl_tcp_if_include",
    "FI_TCP_IFACE",
    "UCX_NET_DEVICES",
];
const LOCK_KEEPER: &str = "POPRUN_LOCK_KEEPER";
/// Says that `POPRUN_THREADS` follows from the layout, and so must not decide a result.
const THREADS_ARE_AUTOMATIC: &str = "POPRUN_THREADS_AUTO";
/// An enclosing job may have set these variables, and they would mislead this job's instances.
const NOT_INHERITED: [&str; 5] = [
    ERROR_FILE,
    SCRATCH,
    LOCK_KEEPER,
    THREADS_ARE_AUTOMATIC,
    "TORCHELASTIC_USE_AGENT_STORE",
];

/// What the instances of a host have in common, worked out once for each start.
pub(super) struct Commands<'a> {
    host: &'a Host,
    start: &'a Start,
    threads: u32,
    /// Variables that the user's own settings override.
    defaults: Vec<(&'static str, String)>,
}

impl<'a> Commands<'a> {
    pub fn new(host: &'a Host, start: &'a Start) -> Self {
        let threads = host
            .setup
            .threads
            .unwrap_or_else(|| cpus::threads_each(start.job.layout.per_host[start.host]));
        let mut defaults = vec![
            ("OMP_NUM_THREADS", threads.to_string()),
            ("PYTHONUNBUFFERED", "1".into()),
        ];
        if host.setup.is_torchrun_line {
            defaults.push(("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into()));
        }
        // Gloo would otherwise advertise whatever the host's own name resolves to. MPI finds its own
        // networks, which may be faster ones, unless the user has chosen.
        if let Some(interface) = start.address.and_then(network::interface_with) {
            let for_mpi = MPI_INTERFACES
                .into_iter()
                .filter(|_| start.job.subnet.is_some());
            defaults.extend(
                for_mpi
                    .chain(["GLOO_SOCKET_IFNAME"])
                    .map(|it| (it, interface.clone())),
            );
        }
        defaults.retain(|(name, _)| std::env::var_os(name).is_none());
        Self {
            host,
            start,
            threads,
            defaults,
        }
    }

    pub fn of(&self, instance: u32, error_file: Option<&Path>) -> Result<Command, String> {
        let (setup, local_rank) = (
            &self.host.setup,
            self.start.job.layout.local_index(instance),
        );
        let (program, arguments) = match &setup.program {
            Program::External(words) => (words[0].as_os_str(), &words[1..]),
            Program::BuiltIn(arguments) => (self.host.binary.as_os_str(), &arguments[..]),
        };
        let mut command = Command::new(program);
        // On any other line, this may be a variable of a shell's command.
        let fill_in = |word: &OsString| match word.to_str().filter(|_| setup.is_torchrun_line) {
            Some(text) => text
                .replace("${local_rank}", &local_rank.to_string())
                .into(),
            None => word.clone(),
        };
        command
            .args(arguments.iter().map(fill_in))
            .envs(self.defaults.iter().cloned());
        let exports = setup
            .exports
            .iter()
            .filter(|export| export.only_instance.is_none_or(|only| only == instance));
        command.envs(exports.map(|export| (&export.name, &export.value)));
        for name in NOT_INHERITED {
            command.env_remove(name);
        }
        command.envs(error_file.map(|path| (ERROR_FILE, path)));
        if self.start.job.may_change {
            command.env(SCRATCH, &self.host.scratch);
        }
        if let Some(socket) = self.host.lock_keeper.get() {
            command.env(LOCK_KEEPER, socket);
        }
        if setup.threads.is_none() {
            command.env(THREADS_ARE_AUTOMATIC, "1");
        }
        let mut settings = self.start.job.settings_of(instance, &setup.job_secret);
        let size = settings.topology.num_instances() as u32;
        settings.encryption = setup.encryption;
        settings.replaces = self.start.replaces.map(|lost| lost as usize);
        if settings.replaces == Some(0) {
            settings.topology = as_last_instance(settings.topology);
        }
        let rank = settings.topology.instance_index() as u32;
        settings.rendezvous = Some(self.start.rendezvous.to_string());
        command
            .envs(settings.variables())
            .envs(self.variables(instance, rank, size));
        if setup.has_virtual_local_ranks {
            command
                .env("LOCAL_RANK", "0")
                .env(VISIBLE_GPUS, own_gpu(local_rank)?);
        }
        Ok(command)
    }

    fn variables(
        &self,
        instance: u32,
        rank: u32,
        size: u32,
    ) -> impl Iterator<Item = (&'static str, String)> {
        let Start {
            job,
            host,
            master_host,
            master_port,
            ..
        } = self.start;
        let layout = &job.layout;
        let numbers = [
            ("POPRUN_THREADS", self.threads),
            ("POPDIST_RESTART_COUNT", job.restart_count),
            ("RANK", rank),
            ("ROLE_RANK", rank),
            ("LOCAL_RANK", layout.local_index(instance)),
            ("WORLD_SIZE", size),
            ("ROLE_WORLD_SIZE", size),
            ("LOCAL_WORLD_SIZE", layout.per_host[*host]),
            (
                "GROUP_RANK",
                layout
                    .hosts_in_use()
                    .take_while(|other| other != host)
                    .count() as u32,
            ),
            ("GROUP_WORLD_SIZE", layout.hosts_in_use().count() as u32),
            ("MASTER_PORT", u32::from(*master_port)),
            ("TORCHELASTIC_RESTART_COUNT", job.restart_count),
            ("TORCHELASTIC_MAX_RESTARTS", job.max_restarts),
        ];
        let texts = [
            ("MASTER_ADDR", master_host.clone()),
            ("POPRUN_JOB_ID", job.id.clone()),
            ("ROLE_NAME", self.host.setup.role.clone()),
            ("TORCHELASTIC_RUN_ID", job.run_id.clone()),
        ];
        numbers
            .into_iter()
            .map(|(name, number)| (name, number.to_string()))
            .chain(texts)
    }
}

fn own_gpu(local_rank: u32) -> Result<String, String> {
    let Ok(list) = std::env::var(VISIBLE_GPUS) else {
        return Ok(local_rank.to_string());
    };
    let gpu = list
        .split(',')
        .nth(local_rank as usize)
        .map(|it| it.trim().into());
    gpu.ok_or(format!(
        "--virtual-local-rank finds no GPU for local rank {local_rank} in {VISIBLE_GPUS}={list}"
    ))
}

/// Scripts leave the work that is done once, such as emptying a folder, to instance 0. A newcomer
/// must not do it again. It keeps its local index, by which scripts choose a device.
fn as_last_instance(first: Topology) -> Topology {
    let instances = first.num_instances();
    Topology::new(instances, first.num_total_replicas(), instances - 1)
        .and_then(|last| last.with_host(first.local_instance_index(), first.num_local_instances()))
        .and_then(|last| last.with_ipus_per_replica(first.num_ipus_per_replica()))
        .expect("only the index differs")
}
