//! Finds the coordinator, or holds it, and describes this instance to it.

use std::{
    io::{self, Write},
    net::{Ipv4Addr, Ipv6Addr},
    os::unix::fs::MetadataExt,
    time::Duration,
};

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::{
    Config, Error, Failure, FailureKind, Result,
    config::is_local,
    coordinator::{Coordinator, NOTICE_AFTER, missing_secret, rendezvous_credentials, seconds},
    net::{self, Address, Socket, sleep_while_running},
    protocol::message::Machine,
};

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE_MAX: Duration = Duration::from_millis(250);

/// Where the coordinator is: `host:port` or `@name`, with alternatives.
pub struct Rendezvous(Vec<String>);

impl Rendezvous {
    pub fn new(config: &Config) -> Result<Self> {
        let spans_hosts = config.topology.spans_hosts();
        if spans_hosts && config.secret.is_none() {
            return Err(missing_secret());
        }
        let text = config.rendezvous.as_deref().ok_or_else(|| {
            Error::Config(
                "the instances have nowhere to meet: set POPDIST_RENDEZVOUS to HOST:PORT, with \
                 the host of instance 0 and a free port"
                    .into(),
            )
        })?;
        let candidates = text.split(',').map(str::trim).map(|candidate| {
            if candidate.starts_with('@') {
                return Ok(candidate.to_owned());
            }
            let port = port_of(candidate).ok_or_else(|| {
                Error::Config(format!(
                    "POPDIST_RENDEZVOUS is {text:?}: expected HOST:PORT, such as node1:29411 or \
                     [::1]:29411"
                ))
            })?;
            // A job on one host listens on loopback only, whatever that host was called.
            Ok(
                match config.launched || spans_hosts || is_local(candidate) {
                    true => candidate.to_owned(),
                    false => format!("{}:{port}", Ipv4Addr::LOCALHOST),
                },
            )
        });
        candidates.collect::<Result<_>>().map(Self)
    }

    /// Starts the coordinator in this process, and points the rendezvous at it.
    pub async fn hold(&mut self, config: &Config) -> Result<Coordinator> {
        let first = &self.0[0];
        // This host's own name may resolve to an address that no other host can reach.
        if let Some(port) = port_of(first).filter(|_| !is_local(first)) {
            self.0 = vec![format!("127.0.0.1:{port}"), format!("[::1]:{port}")];
            let everywhere = Address::Tcp((Ipv6Addr::UNSPECIFIED, port).into());
            return Coordinator::listen(&everywhere, config);
        }
        let addresses = self.resolve().await;
        let mut addresses = addresses.map_err(|e| Error::io(format!("resolve {first}"), e))?;
        // `localhost` may name ::1 on a host without IPv6.
        addresses.sort_by_key(|address| matches!(address, Address::Tcp(tcp) if tcp.is_ipv6()));
        self.0 = vec![addresses[0].to_string()];
        Coordinator::listen(&addresses[0], config)
    }

    /// Instance 0 may start last, so this keeps trying. A launcher is there from the start.
    pub async fn reach(&self, config: &Config) -> Result<Socket> {
        let place = self.0.join(",");
        let mut last_error = io::Error::from(io::ErrorKind::TimedOut);
        let attempts = async {
            let mut pause = Duration::from_millis(2);
            loop {
                match self.attempt(config).await {
                    Err(error) if !config.launched && !is_refusal(&error) => last_error = error,
                    outcome => return outcome,
                }
                tokio::time::sleep(pause).await;
                pause = (2 * pause).min(PAUSE_MAX);
            }
        };
        let absent = format!("instance 0 has not arrived at the rendezvous {place}");
        let deadline = async {
            let limit = config.collective_timeout;
            sleep_while_running(limit.min(NOTICE_AFTER)).await;
            if limit > NOTICE_AFTER {
                let waited = seconds(NOTICE_AFTER);
                writeln!(
                    io::stderr(),
                    "popdist: still waiting after {waited}: {absent}"
                )
                .ok();
                sleep_while_running(limit - NOTICE_AFTER).await;
            }
        };
        tokio::select! {
            outcome = attempts => {
                return outcome.map_err(|cause| Error::io(format!("join the job at {place}"), cause));
            }
            () = deadline => {}
        }
        let limit = seconds(config.collective_timeout);
        let message = format!("timed out after {limit}: {absent} ({last_error})");
        Err(Error::Failed(Failure::new(FailureKind::Late, 0, message)))
    }

    async fn attempt(&self, config: &Config) -> io::Result<Socket> {
        let dial =
            async { net::dial(&self.resolve().await?, &rendezvous_credentials(config)).await };
        let patience = match config.launched {
            true => config.timeout.max(ATTEMPT_TIMEOUT),
            false => ATTEMPT_TIMEOUT,
        };
        tokio::select! {
            outcome = dial => outcome,
            () = sleep_while_running(patience) => Err(io::ErrorKind::TimedOut.into()),
        }
    }

    /// At least one address.
    async fn resolve(&self) -> io::Result<Vec<Address>> {
        let mut addresses = Vec::new();
        let mut error = io::Error::from(io::ErrorKind::NotFound);
        for candidate in &self.0 {
            match Address::resolve(candidate).await {
                Ok(found) => addresses.extend(found),
                Err(latest) => error = latest,
            }
        }
        if addresses.is_empty() {
            Err(error)
        } else {
            Ok(addresses)
        }
    }
}

fn is_refusal(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}

fn port_of(address: &str) -> Option<u16> {
    let (host, port) = address.rsplit_once(':')?;
    port.parse()
        .ok()
        .filter(|&port| port != 0 && !host.is_empty())
}

pub fn this_machine() -> Machine {
    let mask = sched_getaffinity(None).unwrap_or_default();
    let mut cpus = vec![0u64; CpuSet::MAX_CPU / 64];
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)) {
        cpus[cpu / 64] |= 1 << (cpu % 64);
    }
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    Machine {
        boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        network_namespace: std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |ns| ns.ino()),
        cpus,
        quota: Some(usable).filter(|&usable| usable < mask.count() as usize),
    }
}
