//! Reads a [`Config`] from environment variables, and writes one as such.

use std::{fmt::Display, str::FromStr, time::Duration};

use super::{Config, Elasticity, Scheduler, Secret, scheduler::Placement};
use crate::{Error, Result, Topology};

pub(super) const NUM_INSTANCES: &str = "POPDIST_NUM_INSTANCES";
pub(super) const INSTANCE_INDEX: &str = "POPDIST_INSTANCE_INDEX";
pub(super) const LOCAL_INSTANCE_INDEX: &str = "POPDIST_LOCAL_INSTANCE_INDEX";
pub(super) const NUM_LOCAL_INSTANCES: &str = "POPDIST_NUM_LOCAL_INSTANCES";
pub(super) const LAUNCHED: &str = "POPDIST_LAUNCHED";
pub(super) const GENERATION: &str = "POPDIST_GENERATION";
const REPLACES: &str = "POPDIST_REPLACES";
const OPEN: &str = "POPDIST_OPEN";
const HEALING_REPLICAS: &str = "POPDIST_HEALING_REPLICAS";
const MAY_LEAVE: &str = "POPDIST_MAY_LEAVE";
const NUM_TOTAL_REPLICAS: &str = "POPDIST_NUM_TOTAL_REPLICAS";
const NUM_IPUS_PER_REPLICA: &str = "POPDIST_NUM_IPUS_PER_REPLICA";
const RENDEZVOUS: &str = "POPDIST_RENDEZVOUS";
const SECRET: &str = "POPDIST_SECRET";
const TRANSPORT: &str = "POPDIST_TRANSPORT";
const ENCRYPT: &str = "POPDIST_ENCRYPT";
const TIMEOUT: &str = "POPDIST_TIMEOUT";
const COLLECTIVE_TIMEOUT: &str = "POPDIST_COLLECTIVE_TIMEOUT";
const HOST_SUBNET: &str = "POPDIST_HOST_SUBNET";

/// A source of variables: the process's environment, or a table in a test.
#[derive(Clone, Copy)]
pub(super) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub const PROCESS: Variables<'static> =
        Variables(&|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()));

    /// A blank variable counts as unset.
    pub fn text(self, name: &str) -> Option<String> {
        let value = self.0(name)?.trim().to_owned();
        (!value.is_empty()).then_some(value)
    }

    pub fn parsed<T: FromStr<Err: Display>>(self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.text(name) else {
            return Ok(None);
        };
        text.parse()
            .map(Some)
            .map_err(|problem| Error::Config(format!("{name} is {text:?}: {problem}")))
    }

    pub fn required(self, name: &str) -> Result<usize> {
        self.parsed(name)?.ok_or_else(|| {
            Error::Config(format!(
                "this process has an index in a job, but {name} is not set: set it to the \
                 number of instances"
            ))
        })
    }
}

struct Seconds(Duration);

impl FromStr for Seconds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse::<f64>() {
            // A century stands for "never", and can still be added to a clock.
            Ok(seconds) if seconds > 0.0 => Ok(Self(Duration::from_secs_f64(seconds.min(3e9)))),
            _ => Err("expected a positive number of seconds"),
        }
    }
}

impl Topology {
    /// The layout that the launcher or the scheduler describes, or [`single`](Self::single).
    pub fn from_env() -> Result<Self> {
        let variables = Variables::PROCESS;
        topology(variables, &Placement::read(variables)?)
    }
}

impl Config {
    /// The settings that the launcher or a [`Scheduler`] left in the environment.
    /// With neither, the job has one instance.
    pub fn from_env() -> Result<Self> {
        Self::read(Variables::PROCESS)
    }

    pub(super) fn read(variables: Variables) -> Result<Self> {
        let placement = Placement::read(variables)?;
        let mut config = Self::new(topology(variables, &placement)?);
        config.launched = Scheduler::find(variables) == Some(Scheduler::Poprun);
        if config.launched {
            config.replaces = variables.parsed(REPLACES)?;
            config.elasticity = Elasticity {
                is_open: variables.text(OPEN).is_some(),
                healing_replicas: variables.parsed(HEALING_REPLICAS)?,
                may_leave: variables.text(MAY_LEAVE).is_some(),
            };
        }
        config.generation = placement.generation;
        config.secret = variables.text(SECRET).map(Secret::new);
        config.transport = variables.parsed(TRANSPORT)?.unwrap_or_default();
        config.encryption = variables.parsed(ENCRYPT)?.unwrap_or_default();
        config.host_subnet = variables.parsed(HOST_SUBNET)?;
        config.rendezvous = variables
            .text(RENDEZVOUS)
            .or_else(|| placement.default_rendezvous(config.topology.spans_hosts()));
        if let Some(Seconds(timeout)) = variables.parsed(TIMEOUT)? {
            config.timeout = timeout;
        }
        if let Some(Seconds(timeout)) = variables.parsed(COLLECTIVE_TIMEOUT)? {
            config.collective_timeout = timeout;
        }
        Ok(config)
    }

    /// The variables from which [`from_env`](Self::from_env) reads these settings back.
    /// What is not set is blank, so that nothing is inherited from an enclosing job.
    #[doc(hidden)]
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let topology = &self.topology;
        let numbers = [
            (NUM_INSTANCES, topology.num_instances()),
            (INSTANCE_INDEX, topology.instance_index()),
            (LOCAL_INSTANCE_INDEX, topology.local_instance_index()),
            (NUM_LOCAL_INSTANCES, topology.num_local_instances()),
            (NUM_TOTAL_REPLICAS, topology.num_total_replicas()),
            ("POPDIST_NUM_LOCAL_REPLICAS", topology.num_local_replicas()),
            (
                "POPDIST_REPLICA_INDEX_OFFSET",
                topology.replica_index_offset(),
            ),
            (NUM_IPUS_PER_REPLICA, topology.num_ipus_per_replica()),
            (
                "POPDIST_UNIFORM_REPLICAS_PER_INSTANCE",
                topology.is_uniform().into(),
            ),
            (GENERATION, self.generation as usize),
            (LAUNCHED, self.launched.into()),
        ];
        let seconds = |duration: Duration| duration.as_secs_f64().to_string();
        let secret = self.secret.as_ref().map_or("", Secret::expose);
        let subnet = self.host_subnet.map(|subnet| subnet.to_string());
        let optional = |number: Option<usize>| number.map_or(String::new(), |it| it.to_string());
        let texts = [
            (REPLACES, optional(self.replaces)),
            (OPEN, optional(self.elasticity.is_open.then_some(1))),
            (HEALING_REPLICAS, optional(self.elasticity.healing_replicas)),
            (MAY_LEAVE, optional(self.elasticity.may_leave.then_some(1))),
            (RENDEZVOUS, self.rendezvous.clone().unwrap_or_default()),
            (SECRET, secret.to_owned()),
            (TRANSPORT, self.transport.to_string()),
            (ENCRYPT, self.encryption.to_string()),
            (TIMEOUT, seconds(self.timeout)),
            (COLLECTIVE_TIMEOUT, seconds(self.collective_timeout)),
            (HOST_SUBNET, subnet.unwrap_or_default()),
        ];
        let numbers = numbers.map(|(name, number)| (name, number.to_string()));
        numbers.into_iter().chain(texts).collect()
    }
}

/// An error quotes the variables, which the user may not know to be set.
fn topology(variables: Variables, placement: &Placement) -> Result<Topology> {
    let replicas = variables.parsed(NUM_TOTAL_REPLICAS)?;
    let ipus = variables.parsed(NUM_IPUS_PER_REPLICA)?;
    let instances = placement.instances;
    Topology::new(instances, replicas.unwrap_or(instances), placement.index)
        .and_then(|topology| topology.with_ipus_per_replica(ipus.unwrap_or(1)))
        .and_then(|topology| on_its_host(topology, variables, placement))
        .map_err(|problem| {
            let names = placement.sources.iter();
            let assignments: Vec<_> = names
                .chain(&[NUM_TOTAL_REPLICAS, NUM_IPUS_PER_REPLICA])
                .filter_map(|name| Some(format!("{name}={}", variables.text(name)?)))
                .collect();
            Error::Config(format!("{problem} ({})", assignments.join(", ")))
        })
}

fn on_its_host(
    topology: Topology,
    variables: Variables,
    placement: &Placement,
) -> Result<Topology> {
    if let Some(count) = placement.local_instances {
        let index = placement.local_index;
        return topology.with_host(index.unwrap_or(placement.index % count.max(1)), count);
    }
    // Nothing says who shares this host, except that a local rendezvous means everyone does.
    let on_one_host = match variables.text(RENDEZVOUS) {
        Some(rendezvous) => is_local(&rendezvous),
        None => placement.first_host.as_deref().is_some_and(is_loopback),
    };
    match placement.local_index {
        _ if on_one_host => Ok(topology),
        Some(index) => topology.with_host(index, index.saturating_add(1)),
        None => topology.with_host(0, 1),
    }
}

/// Whether only this host can reach `rendezvous`.
pub(crate) fn is_local(rendezvous: &str) -> bool {
    rendezvous.split(',').map(str::trim).all(|address| {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        address.starts_with('@') || is_loopback(host)
    })
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}
