//! Offers PMI-1 and PMIx to one start of this host's instances.

mod gateway;
mod pmi;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;

use self::gateway::Gateway;
use self::pmi::Pmi;
use super::Host;
use crate::mpi::{Group, Protocols, Reply};
use crate::protocol::Start;

/// Another launcher, around this one, may have set these for its own ranks.
const NOT_INHERITED: [&str; 10] = [
    "PMI_",
    "MPI_LOCAL",
    "OMPI_COMM_WORLD_",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_",
    "PMIX_DSTORE_",
    "PMIX_ID",
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "PMIX_SERVER_",
];

#[derive(Default)]
pub(super) struct Mpi {
    pmi: Option<Pmi>,
    gateway: Option<Gateway>,
    inherited: Vec<std::ffi::OsString>,
}

impl Mpi {
    pub fn new(host: &Host, start: &Start) -> io::Result<Self> {
        let protocols = host.setup.mpi;
        if protocols == Protocols::None || host.setup.program.is_built_in() {
            return Ok(Self::default());
        }
        // Open MPI by itself makes a job of one, which can do more than one that we serve.
        let has_gateway = protocols == Protocols::Pmix || start.job.layout.instances() > 1;
        let names = std::env::vars_os().map(|(name, _)| name);
        let is_anothers = |name: &str| NOT_INHERITED.iter().any(|it| name.starts_with(it));
        Ok(Self {
            pmi: Some(Pmi::new(host, start)),
            gateway: has_gateway
                .then(|| Gateway::open(host, start))
                .transpose()?,
            inherited: names
                .filter(|it| it.to_str().is_some_and(is_anothers))
                .collect(),
        })
    }

    /// Sets the variables of an instance, and returns the socket that it is to inherit.
    pub fn equip(
        &mut self,
        command: &mut Command,
        host: &Host,
        start: &Start,
        instance: u32,
    ) -> io::Result<Option<OwnedFd>> {
        let Some(pmi) = &mut self.pmi else {
            return Ok(None);
        };
        let socket = pmi.connect(instance)?;
        let layout = &start.job.layout;
        let (size, local_size) = (layout.instances(), layout.per_host[start.host]);
        let local_rank = layout.local_index(instance);
        let mut numbers = vec![
            ("PMI_FD", socket.as_raw_fd() as u32),
            ("PMI_RANK", instance),
            ("PMI_SIZE", size),
            ("MPI_LOCALRANKID", local_rank),
            ("MPI_LOCALNRANKS", local_size),
        ];
        if host.setup.poses_as_mpirun {
            numbers.extend([
                ("OMPI_COMM_WORLD_RANK", instance),
                ("OMPI_COMM_WORLD_SIZE", size),
                ("OMPI_COMM_WORLD_LOCAL_RANK", local_rank),
                ("OMPI_COMM_WORLD_NODE_RANK", local_rank),
                ("OMPI_COMM_WORLD_LOCAL_SIZE", local_size),
            ]);
        }
        let exported = Vec::from_iter(command.get_envs().map(|(name, _)| name.to_owned()));
        for name in self.inherited.iter().filter(|it| !exported.contains(it)) {
            command.env_remove(name);
        }
        command.envs(
            numbers
                .iter()
                .map(|(name, number)| (name, number.to_string())),
        );
        if let Some(gateway) = &self.gateway {
            gateway.equip(command, instance);
        }
        Ok(Some(socket))
    }

    pub fn is_absent(&self) -> bool {
        self.pmi.is_none()
    }

    /// The PMIx server would count as a process that an instance left behind.
    pub fn end_server(&mut self) {
        if self.gateway.as_ref().is_some_and(Gateway::has_server) {
            self.gateway = None;
        }
    }

    pub fn hear(&self, reply: Reply) {
        match (reply, &self.pmi, &self.gateway) {
            (Reply::Fenced(Group::Pmi, data), Some(pmi), _) => pmi.end_fence(&data),
            (reply, _, Some(gateway)) => gateway.pass_on(reply),
            _ => {}
        }
    }
}
