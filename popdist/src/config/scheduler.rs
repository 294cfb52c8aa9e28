//! Recognises who started this process, and reads that scheduler's variables.

use sha2::{Digest, Sha256};

use super::ancestors;
use super::variables::{
    GENERATION, INSTANCE_INDEX, LAUNCHED, LOCAL_INSTANCE_INDEX, NUM_INSTANCES, NUM_LOCAL_INSTANCES,
    Variables,
};
use crate::Result;

/// Slurm numbers its batch, external and interactive steps from here up.
const SLURM_SPECIAL_STEPS: u32 = 0xffff_fff0;
/// Every pod has an address of its own, so one port serves all jobs.
const KUBERNETES_PORT: u16 = 29411;
/// Below both the kernel's ephemeral ports and PyTorch's customary ones.
const DERIVED_PORTS: std::ops::Range<u16> = 20000..29000;

/// What started this process as one instance of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scheduler {
    /// The `poprun-rs` launcher.
    Poprun,
    /// Something else that set the `POPDIST_` variables.
    Manual,
    /// `torchrun`, or anything that sets `RANK` and `WORLD_SIZE`.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// A step of Slurm's `srun`. A batch script is not one.
    Slurm,
    /// A Kubernetes Indexed Job.
    Kubernetes,
    /// MPICH's `mpiexec`, or anything else that sets `PMI_RANK` and `PMI_SIZE`.
    Mpich,
}

impl Scheduler {
    /// Looks at the environment. Where schedulers nest, the one that usually runs innermost wins.
    pub fn detect() -> Option<Self> {
        Self::find(Variables::PROCESS)
    }

    pub(super) fn find(variables: Variables) -> Option<Self> {
        let is_set = |name| variables.text(name).is_some();
        if is_set(INSTANCE_INDEX) {
            let launched = variables.text(LAUNCHED).is_some_and(|value| value == "1");
            Some(if launched { Self::Poprun } else { Self::Manual })
        } else if is_set("RANK") && is_set("WORLD_SIZE") {
            Some(Self::Torchrun)
        } else if is_set("OMPI_COMM_WORLD_RANK") {
            Some(Self::OpenMpi)
        } else if is_set("PMI_RANK") && is_set("MPI_LOCALNRANKS") {
            Some(Self::Mpich)
        } else if is_set("SLURM_PROCID") && slurm_step(variables).is_some() {
            (!is_typed_in_slurms_terminal(variables)).then_some(Self::Slurm)
        } else if is_set("PMI_RANK") && is_set("PMI_SIZE") {
            Some(Self::Mpich)
        } else {
            is_set("JOB_COMPLETION_INDEX").then_some(Self::Kubernetes)
        }
    }

    /// The host of instance 0, and a port there on which the job's instances agree and popdist does
    /// not listen. The scheduler may not tell either.
    #[doc(hidden)]
    pub fn master() -> (Option<String>, Option<u16>) {
        let placement = Placement::read(Variables::PROCESS).unwrap_or_default();
        let port = placement.job_digest().map(|it| placement.port_for(&it) + 1);
        (placement.first_host, port)
    }
}

/// What a scheduler says about this process.
#[derive(Default)]
pub(super) struct Placement {
    pub index: usize,
    pub instances: usize,
    pub local_index: Option<usize>,
    pub local_instances: Option<usize>,
    pub generation: u32,
    /// The variables that the indices and counts were read from.
    pub sources: Vec<&'static str>,
    /// The host of instance 0.
    pub first_host: Option<String>,
    /// Text that all instances of this job share, and no other running job.
    job: Option<String>,
    port: Option<u16>,
}

impl Placement {
    pub fn read(variables: Variables) -> Result<Self> {
        match Scheduler::find(variables) {
            None => Ok(Self {
                instances: 1,
                ..Self::default()
            }),
            Some(Scheduler::Poprun | Scheduler::Manual) => Self::popdist(variables),
            Some(Scheduler::Torchrun) => Self::torchrun(variables),
            Some(Scheduler::OpenMpi) => Self::open_mpi(variables),
            Some(Scheduler::Mpich) => Self::mpich(variables),
            Some(Scheduler::Slurm) => Self::slurm(variables),
            Some(Scheduler::Kubernetes) => Self::kubernetes(variables),
        }
    }

    /// On one host, a socket named after the job, which cannot collide as a port could.
    pub fn default_rendezvous(&self, spans_hosts: bool) -> Option<String> {
        let digest = self.job_digest()?;
        if !spans_hosts {
            let name = hex::encode(&digest[..12]);
            return Some(format!("@popdist-{name}-{}", self.generation));
        }
        let port = self.port_for(&digest);
        let host = self.first_host.as_ref()?.trim_matches(['[', ']']);
        Some(match host.contains(':') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        })
    }

    fn job_digest(&self) -> Option<[u8; 32]> {
        Some(Sha256::digest(self.job.as_ref()?).into())
    }

    fn port_for(&self, digest: &[u8; 32]) -> u16 {
        let offset = u16::from_le_bytes([digest[0], digest[1]]) % DERIVED_PORTS.len() as u16;
        self.port.unwrap_or(DERIVED_PORTS.start + offset)
    }

    fn ranks(variables: Variables, names: [&'static str; 4]) -> Result<Self> {
        let [index, instances, local_index, local_instances] = names;
        Ok(Self {
            index: variables.required(index)?,
            instances: variables.required(instances)?,
            local_index: variables.parsed(local_index)?,
            local_instances: variables.parsed(local_instances)?,
            sources: names.into(),
            ..Self::default()
        })
    }

    fn popdist(variables: Variables) -> Result<Self> {
        let names = [
            INSTANCE_INDEX,
            NUM_INSTANCES,
            LOCAL_INSTANCE_INDEX,
            NUM_LOCAL_INSTANCES,
        ];
        Ok(Self {
            generation: variables.parsed(GENERATION)?.unwrap_or(0),
            ..Self::ranks(variables, names)?
        })
    }

    fn torchrun(variables: Variables) -> Result<Self> {
        let names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];
        let mut placement = Self::ranks(variables, names)?;
        placement.first_host = variables.text("MASTER_ADDR");
        placement.job = variables
            .text("MASTER_PORT")
            .map(|port| format!("torchrun {port}"));
        // Each host's agent counts restarts by itself, so only one host's counts must agree.
        if placement.local_instances == Some(placement.instances) {
            placement.generation = variables.parsed("TORCHELASTIC_RESTART_COUNT")?.unwrap_or(0);
        }
        Ok(placement)
    }

    fn open_mpi(variables: Variables) -> Result<Self> {
        let names = [
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_RANK",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
        ];
        let job = variables
            .text("PMIX_NAMESPACE")
            .or_else(|| variables.text("OMPI_MCA_ess_base_jobid"));
        Ok(Self {
            first_host: variables
                .text("MASTER_ADDR")
                .or_else(|| mpirun_host(variables)),
            job: job.map(|job| format!("mpirun {job}")),
            ..Self::ranks(variables, names)?
        })
    }

    fn mpich(variables: Variables) -> Result<Self> {
        let names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"];
        let mpiexec = ancestors::option_value("--control-port");
        let host = (mpiexec.as_deref()).and_then(|it| Some(it.rsplit_once(':')?.0.to_owned()));
        Ok(Self {
            first_host: variables.text("MASTER_ADDR").or(host),
            job: mpiexec.map(|address| format!("mpiexec {address}")),
            ..Self::ranks(variables, names)?
        })
    }

    fn slurm(variables: Variables) -> Result<Self> {
        let either = |step_name, job_name| match variables.text(step_name) {
            Some(_) => step_name,
            None => job_name,
        };
        let tasks = either("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS");
        let names = ["SLURM_PROCID", tasks, "SLURM_LOCALID", NUM_LOCAL_INSTANCES];
        let mut placement = Self::ranks(variables, names)?;
        let nodes = variables.parsed(either("SLURM_STEP_NUM_NODES", "SLURM_NNODES"))?;
        placement.local_instances = match nodes {
            Some(1usize) => Some(placement.instances),
            _ => slurm_tasks_here(variables),
        };
        placement.first_host = variables
            .text(either("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"))
            .map(|list| first_slurm_host(&list));
        placement.generation = variables.parsed("SLURM_RESTART_COUNT")?.unwrap_or(0);
        let job = variables.text("SLURM_JOB_ID").unwrap_or_default();
        placement.job = slurm_step(variables).map(|step| format!("slurm {job}.{step}"));
        Ok(placement)
    }

    fn kubernetes(variables: Variables) -> Result<Self> {
        let names = [
            "JOB_COMPLETION_INDEX",
            NUM_INSTANCES,
            LOCAL_INSTANCE_INDEX,
            NUM_LOCAL_INSTANCES,
        ];
        let placement = Self::ranks(variables, names)?;
        // The pods of an Indexed Job have the host names `JOB-INDEX`.
        let suffix = format!("-{}", placement.index);
        let host = variables.text("HOSTNAME");
        let job = host.and_then(|host| host.strip_suffix(&suffix).map(str::to_owned));
        Ok(Self {
            first_host: job.as_ref().map(|job| format!("{job}-0.{job}")),
            job,
            port: Some(KUBERNETES_PORT),
            ..placement
        })
    }
}

fn slurm_step(variables: Variables) -> Option<u32> {
    let step = variables
        .text("SLURM_STEP_ID")
        .or_else(|| variables.text("SLURM_STEPID"))?;
    step.parse().ok().filter(|&step| step < SLURM_SPECIAL_STEPS)
}

/// Under `srun --pty bash`, only task 0 gets the terminal, and so only it runs what is typed there.
/// A shell gives such a command a process group of its own, unlike those of a script.
fn is_typed_in_slurms_terminal(variables: Variables) -> bool {
    let task = variables.text("SLURM_TASK_PID");
    variables.text("SLURM_PTY_PORT").is_some()
        && variables.text("SLURM_PROCID").as_deref() == Some("0")
        && task.and_then(|pid| ancestors::group_of(&pid)) != ancestors::group_of("self")
}

/// This node's entry in a list such as `2(x3),1`.
fn slurm_tasks_here(variables: Variables) -> Option<usize> {
    let mut node: usize = variables.text("SLURM_NODEID")?.parse().ok()?;
    for entry in variables.text("SLURM_STEP_TASKS_PER_NODE")?.split(',') {
        let (tasks, repeats) = entry.split_once("(x").unwrap_or((entry, "1"));
        match node.checked_sub(repeats.trim_end_matches(')').parse().ok()?) {
            Some(later) => node = later,
            None => return tasks.parse().ok(),
        }
    }
    None
}

/// The first name in a list such as `rack[1-2]n[008-011,020],login`.
fn first_slurm_host(list: &str) -> String {
    let mut host = String::new();
    let mut rest = list;
    while let Some(at) = rest.find(['[', ',']) {
        host.push_str(&rest[..at]);
        let Some((ranges, after)) = rest[at..].strip_prefix('[').and_then(|r| r.split_once(']'))
        else {
            return host;
        };
        host.extend(ranges.chars().take_while(char::is_ascii_digit));
        rest = after;
    }
    host + rest
}

/// Open MPI 4 gives `ID;tcp://ADDRESS,…:PORT`, and 5 names the job `prterun-HOST-PID@N`.
fn mpirun_host(variables: Variables) -> Option<String> {
    if let Some(uri) = variables.text("OMPI_MCA_orte_hnp_uri") {
        let (_, addresses) = uri.split_once("tcp://")?;
        return addresses.split([',', ':']).next().map(str::to_owned);
    }
    let namespace = variables.text("PMIX_NAMESPACE")?;
    let (host, _) = namespace.split_once('-')?.1.rsplit_once('-')?;
    Some(host.to_owned())
}
