//! Nobody joins or delays a job without its secret. All sockets here are the tests' own.

use std::{
    io::{Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream},
    time::Duration,
};

use popdist::{
    Communicator, Config, FailureKind, Secret, Transport,
    coordinator::{Coordinator, Event},
};
use tokio::task::spawn_blocking;

use crate::support::*;

/// A coordinator as a launcher holds it, and the settings of its instances.
fn launch(host: IpAddr, instances: usize) -> (Coordinator, Vec<Config>) {
    let mut configs = configs(instances, instances, Transport::Tcp);
    let secret = Secret::random().unwrap();
    for config in &mut configs {
        (config.secret, config.launched, config.generation) = (Some(secret.clone()), true, 2);
    }
    let coordinator = Coordinator::bind((host, 0).into(), &configs[0]).unwrap();
    for config in &mut configs {
        config.rendezvous = Some(coordinator.local_addr().to_string());
    }
    (coordinator, configs)
}

async fn assert_works(configs: Vec<Config>) {
    let gather = |c: &Communicator| c.all_gather_values(&c.index()).unwrap();
    let results = spawn_blocking(move || run(configs, gather)).await.unwrap();
    assert!(
        results
            .iter()
            .all(|indices| indices.iter().copied().eq(0..results.len()))
    );
}

fn refusal(config: Config) -> String {
    Communicator::connect(config).unwrap_err().to_string()
}

#[tokio::test]
async fn idle_and_babbling_clients_do_not_hold_up_the_job() {
    let (coordinator, configs) = launch(Ipv4Addr::LOCALHOST.into(), 3);
    let connect = || TcpStream::connect(coordinator.local_addr()).unwrap();
    let mut strangers: Vec<_> = (0..150).map(|_| connect()).collect();
    strangers[148].write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    strangers[149].write_all(&[0xff; 4096]).unwrap();
    assert_works(configs).await;
    // The oldest made way, having been told nothing but the greeting.
    strangers[0]
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    assert!(strangers[0].read_to_end(&mut Vec::new()).unwrap() <= 32);
}

#[tokio::test]
async fn another_job_and_an_earlier_generation_are_refused() {
    let (_coordinator, configs) = launch(Ipv4Addr::LOCALHOST.into(), 2);
    let [mut foreign, mut secretless, mut straggler] = [0; 3].map(|_| configs[1].clone());
    foreign.secret = Some(Secret::new("another"));
    secretless.secret = None;
    straggler.generation = 1;
    for config in [foreign, secretless, straggler] {
        let error = spawn_blocking(|| refusal(config)).await.unwrap();
        assert!(error.contains("another job or restart"), "{error}");
    }
    assert_works(configs).await;
}

#[tokio::test]
async fn ipv6_works() {
    if TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_err() {
        return eprintln!("this host has no IPv6");
    }
    let (_coordinator, configs) = launch(Ipv6Addr::LOCALHOST.into(), 3);
    assert_works(configs).await;
}

#[tokio::test]
async fn an_address_that_never_answers_is_passed_over() {
    let mute = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (coordinator, mut configs) = launch(Ipv4Addr::LOCALHOST.into(), 2);
    let both = format!(
        "{},{}",
        mute.local_addr().unwrap(),
        coordinator.local_addr()
    );
    configs[1].rendezvous = Some(both);
    assert_works(configs).await;
}

#[tokio::test]
async fn an_instance_tells_pre_emption_from_a_failure() {
    let (mut coordinator, mut configs) = launch(Ipv4Addr::LOCALHOST.into(), 1);
    let join = move || Communicator::connect(configs.remove(0)).unwrap();
    let communicator = spawn_blocking(join).await.unwrap();
    let confirm = || {
        let communicator = communicator.clone();
        spawn_blocking(move || communicator.confirm())
    };
    confirm().await.unwrap().unwrap();
    let killed = popdist::Failure::new(FailureKind::Died, 7, "instance 7 was killed");
    coordinator.abort(killed.clone()).await;
    assert_eq!(failure(confirm().await.unwrap()), killed);
    assert_eq!(
        coordinator.next_event().await,
        Event::Joined { instance: 0 }
    );
    assert_eq!(coordinator.next_event().await, Event::Failed(killed));
    spawn_blocking(|| drop(communicator)).await.unwrap();
}

#[test]
fn a_taken_port_is_named_at_once() {
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let mut config = configs(2, 2, Transport::Auto).remove(0);
    config.rendezvous = Some(address.clone());
    assert!(refusal(config).contains(&address));
}

#[test]
fn a_job_across_hosts_needs_a_secret() {
    let mut config = configs(2, 2, Transport::Auto).remove(1);
    config.topology = config.topology.with_host(0, 1).unwrap();
    assert!(refusal(config).contains("export POPDIST_SECRET="));
}
