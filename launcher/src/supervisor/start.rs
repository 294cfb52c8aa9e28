//! Opens the rendezvous, and tells each agent to start its instances.

use std::collections::HashSet;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};

use popdist::Elasticity;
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
        let interface = match job.elasticity.is_open {
            true => Ipv6Addr::UNSPECIFIED.into(),
            false => addresses::to_listen_on(&addresses),
        };
        let mut settings = job.settings_of(0, &self.job_secret);
        settings.encryption = self.config.options.encrypt.unwrap_or_default();
        let coordinator =
            Coordinator::bind((interface, 0).into(), &settings).map_err(io::Error::other)?;
        coordinator.allow(Policy {
            restarts: self.restart_count,
            max_restarts: self.config.options.max_restarts,
            shrink_to: self.shrink_to.map(|least| least as usize),
            balances: self.config.options.balance,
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
            if host == hosts[0] {
                self.last_start = Some(start.clone());
            }
            self.agents.agent(host).expect("it is ready").start(start);
        }
        Ok(Some(coordinator))
    }

    /// Starts a newcomer for `instance`, and returns true, if its host is ready.
    pub(super) fn replace_if_ready(&mut self, instance: u32, rendezvous: SocketAddr) -> bool {
        let host = self.layout.host_of(instance);
        let (Some(ready), Some(last)) = (self.agents.ready(host), &self.last_start) else {
            return false;
        };
        let addresses = addresses::choose(&[ready]).remove(0);
        let launcher = Some(rendezvous.ip()).filter(|it| !it.is_unspecified());
        let start = Start {
            job: Job {
                layout: self.layout.clone(),
                host_names: self.distinct_host_names(),
                restart_count: self.restart_count,
                ..last.job.clone()
            },
            host,
            replaces: Some(instance),
            rendezvous: (launcher.unwrap_or(addresses.launcher), rendezvous.port()).into(),
            address: Some(addresses.own).filter(|it| !it.is_loopback()),
            check_master_port: false,
            ..last.clone()
        };
        self.agents.agent(host).expect("it is ready").start(start);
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
            may_change: options.max_restarts > 0 || options.balance || self.door.is_some(),
            elasticity: Elasticity {
                is_open: match &self.door {
                    Some(door) => door.is_open,
                    None => self.can_grow() && self.config.hosts.len() > 1,
                },
                healing_replicas: self
                    .replicas
                    .is_none()
                    .then_some(self.config.layout.replicas as usize),
                may_leave: self.door.is_some(),
            },
            nonce: crate::secret::random(16)?,
            ipus_per_replica: options.ipus_per_replica.unwrap_or(1),
            transport: options.transport.unwrap_or_default(),
            timeout: options.timeout(),
            collective_timeout: options.collective_timeout(),
            subnet: self.config.subnet(),
        })
    }
}
