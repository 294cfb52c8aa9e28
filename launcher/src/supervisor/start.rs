//! Opens the rendezvous, and tells each agent to start its instances.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;

use popdist::coordinator::{Coordinator, Policy};

use super::{Supervisor, addresses};
use crate::protocol::{Job, Start};

impl Supervisor {
    /// Does nothing until every host in use is ready.
    pub(super) fn start_if_ready(&mut self) -> io::Result<Option<Coordinator>> {
        let hosts: Vec<_> = self.layout.hosts_in_use().collect();
        let Some(ready) = hosts
            .iter()
            .map(|&host| self.agents.ready(host))
            .collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        let addresses = addresses::choose(&ready);
        let job = self.describe_job(self.distinct_host_names())?;
        let listen_on = SocketAddr::new(addresses::to_listen_on(&addresses), 0);
        let coordinator = Coordinator::bind(listen_on, &job.settings_of(0, &self.job_secret))
            .map_err(io::Error::other)?;
        coordinator.allow(Policy {
            restarts: self.restart_count,
            max_restarts: self.config.options.max_restarts,
            shrink_to: self.shrink_to.map(|least| least as usize),
        });

        // `--master-addr` and `--master-port` describe the first host, so they no longer apply once
        // a restart has left that host out.
        let (chosen_host, chosen_port) = if hosts[0] == 0 {
            self.config.chosen_master()
        } else {
            (None, None)
        };
        let master_host = chosen_host.map_or(addresses[0].own.to_string(), String::from);
        let master_port = chosen_port.unwrap_or(ready[0].free_port);
        self.starts.clear();
        for (&host, addresses) in hosts.iter().zip(&addresses) {
            let start = Start {
                job: job.clone(),
                host,
                replaces: None,
                rendezvous: SocketAddr::new(addresses.launcher, coordinator.local_addr().port()),
                address: (hosts.len() > 1).then_some(addresses.own),
                master_host: master_host.clone(),
                master_port,
                check_master_port: host == 0 && chosen_port.is_some(),
            };
            self.starts.insert(host, start.clone());
            self.agents.agent(host).expect("it is ready").start(start);
        }
        Ok(Some(coordinator))
    }

    /// Starts a newcomer for `instance`, and returns true, if its host is ready.
    pub(super) fn replace_if_ready(&mut self, instance: u32) -> bool {
        let host = self.layout.host_of(instance);
        let Some(agent) = self.agents.agent(host).filter(|it| it.ready.is_some()) else {
            return false;
        };
        let mut start = self.starts[&host].clone();
        (start.replaces, start.check_master_port) = (Some(instance), false);
        start.job.restart_count = self.restart_count;
        agent.start(start);
        true
    }

    /// MPI takes processes with one host name for neighbours, and containers may share a name.
    fn distinct_host_names(&self) -> Vec<String> {
        let mut taken = HashSet::new();
        let name_of = |host| {
            let own = self.agents.ready(host).map_or("", |it| &it.host_name);
            let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || "-_".contains(*letter);
            let name = String::from_iter(own.chars().take_while(is_plain));
            match !name.is_empty() && taken.insert(name.clone()) {
                true => name,
                false => format!("{name}-host{host}"),
            }
        };
        (0..self.layout.per_host.len()).map(name_of).collect()
    }

    fn describe_job(&self, host_names: Vec<String>) -> io::Result<Job> {
        let options = &self.config.options;
        Ok(Job {
            id: self.job_id.clone(),
            run_id: options
                .torchrun
                .rdzv_id
                .clone()
                .unwrap_or(self.job_id.clone()),
            host_names,
            layout: self.layout.clone(),
            generation: self.generation,
            restart_count: self.restart_count,
            max_restarts: options.max_restarts,
            nonce: crate::secret::random(16)?,
            ipus_per_replica: options.ipus_per_replica.unwrap_or(1),
            transport: options.transport.unwrap_or_default(),
            timeout: options.timeout(),
            collective_timeout: options.collective_timeout(),
            subnet: self.config.subnet(),
        })
    }
}
