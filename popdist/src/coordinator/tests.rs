use std::time::Duration;

use super::{
    Event,
    state::{Output, State},
};
use crate::{
    Config, Failure, FailureKind, Topology, Transport,
    element::DataType,
    protocol::{
        call::{Call, Kind},
        message::{
            Cores, Endpoint, Join, Machine, Peer, Settings, ToCoordinator, ToInstance, Wait,
        },
    },
};

const INSTANCES: usize = 3;

pub(super) fn join(index: usize) -> Join {
    Join {
        index,
        first_on_host: 0,
        settings: Settings {
            instances: INSTANCES,
            replicas: INSTANCES,
            transport: Transport::Auto,
        },
        endpoint: Endpoint {
            addresses: vec![],
            port: 1,
            socket: 1,
        },
        machine: Machine {
            boot_id: "a".into(),
            network_namespace: 1,
            cpus: vec![1 << index],
            quota: None,
        },
    }
}

fn joined(joins: impl IntoIterator<Item = Join>) -> State {
    let config = Config::new(Topology::new(INSTANCES, INSTANCES, 0).unwrap());
    let mut state = State::new(&config, [0; 32]);
    joins.into_iter().for_each(|join| state.join(join).unwrap());
    state
}

fn running() -> State {
    joined([0, 1, 2].map(join))
}

fn waiting(kind: Kind) -> ToCoordinator {
    let call = Call::new(kind, DataType::F32, 4);
    ToCoordinator::Waiting(Wait {
        lane: 0,
        call,
        members: None,
        peer: 0,
    })
}

/// Lets time pass with heartbeats from `alive`, and returns the notices and failures so far.
fn pass(state: &mut State, seconds: u32, alive: &[usize]) -> Vec<Event> {
    for _ in 0..seconds {
        alive
            .iter()
            .for_each(|&i| state.message(i, ToCoordinator::Ping(0)));
        state.tick(Duration::from_secs(1));
    }
    let events = state
        .take_outputs()
        .into_iter()
        .filter_map(|output| match output {
            Output::Event(event @ (Event::Waiting { .. } | Event::Failed(_))) => Some(event),
            _ => None,
        });
    events.collect()
}

fn verdict(events: Vec<Event>) -> (FailureKind, usize) {
    match &events[..] {
        [Event::Failed(failure)] => (failure.kind, failure.instance),
        _ => panic!("expected one failure, got {events:?}"),
    }
}

fn notice(text: &str) -> [Event; 1] {
    let message = format!("still waiting after 30 s: {text}");
    [Event::Waiting { message }]
}

fn roster(mut state: State) -> Vec<Peer> {
    match state.take_outputs().pop() {
        Some(Output::All(ToInstance::Roster(roster))) => roster.peers,
        other => panic!("expected the roster, got {other:?}"),
    }
}

#[test]
fn a_long_wait_is_announced_once_and_then_fails() {
    let mut state = running();
    state.message(0, waiting(Kind::Barrier));
    assert_eq!(pass(&mut state, 29, &[0, 1, 2]), []);
    state.message(2, waiting(Kind::Barrier));
    let expected = notice("instance 1 has not arrived at barrier()");
    assert_eq!(pass(&mut state, 570, &[0, 1, 2]), expected);
    assert_eq!(
        verdict(pass(&mut state, 1, &[0, 1, 2])),
        (FailureKind::Late, 1)
    );
}

#[test]
fn a_wait_that_ends_is_forgotten() {
    let mut state = running();
    state.message(0, waiting(Kind::Barrier));
    state.message(0, ToCoordinator::Resumed { lane: 0 });
    assert_eq!(pass(&mut state, 1000, &[0, 1, 2]), []);
}

#[test]
fn waits_in_different_calls_are_a_mismatch() {
    let mut state = running();
    state.message(0, waiting(Kind::Barrier));
    state.message(2, waiting(Kind::AllReduce));
    assert_eq!(
        verdict(pass(&mut state, 0, &[])),
        (FailureKind::Mismatch, 2)
    );
}

#[test]
fn the_rendezvous_names_who_is_missing() {
    let mut state = joined([join(1)]);
    let expected = notice("instance 0 and instance 2 have not arrived at the rendezvous");
    assert_eq!(pass(&mut state, 599, &[1]), expected);
    assert_eq!(verdict(pass(&mut state, 1, &[1])), (FailureKind::Late, 0));
}

#[test]
fn silence_fails_only_an_instance_that_has_joined() {
    assert_eq!(pass(&mut joined([]), 1000, &[]), []);
    assert_eq!(
        verdict(pass(&mut running(), 31, &[0, 2])),
        (FailureKind::Silent, 1)
    );
}

#[test]
fn an_exit_fails_the_job_once_somebody_waits() {
    let mut state = joined([]);
    state.exited(2);
    assert_eq!(pass(&mut state, 5, &[]), []);
    state.join(join(0)).unwrap();
    assert_eq!(verdict(pass(&mut state, 0, &[])), (FailureKind::Died, 2));
}

#[test]
fn the_first_failure_stands_and_greets_latecomers() {
    let mut state = joined([0, 1].map(join));
    let first = Failure::new(FailureKind::BadInput, 1, "first");
    state.message(1, ToCoordinator::Fail(first.clone()));
    state.fail(Failure::new(FailureKind::Died, 0, "second"));
    assert_eq!(state.join(join(2)), Err(ToInstance::Abort(first.clone())));
    assert_eq!(pass(&mut state, 100, &[]), [Event::Failed(first)]);
}

#[test]
fn a_seat_is_taken_once_per_round() {
    let mut state = running();
    assert!(matches!(state.join(join(1)), Err(ToInstance::Refused(_))));
    for index in 0..INSTANCES {
        state.message(index, ToCoordinator::Goodbye);
        state.closed(index);
        state.join(join(index)).unwrap();
    }
    assert_eq!(roster(state).len(), INSTANCES);
}

#[test]
fn pinned_instances_are_not_crowded_but_a_quota_crowds_them() {
    assert!(
        roster(running())
            .iter()
            .all(|peer| peer.cores == Cores::Own)
    );
    let mut joins = [0, 1, 2].map(join);
    joins[0].machine.quota = Some(2);
    assert!(
        roster(joined(joins))
            .iter()
            .all(|peer| peer.cores == Cores::Rationed)
    );
}

#[test]
fn another_network_namespace_is_another_host() {
    let mut joins = [0, 1, 2].map(join);
    joins[2].machine.network_namespace = 2;
    let hosts: Vec<_> = roster(joined(joins.clone()))
        .iter()
        .map(|peer| peer.host)
        .collect();
    assert_eq!(hosts, [0, 0, 1]);
    joins
        .iter_mut()
        .for_each(|join| join.settings.transport = Transport::Shm);
    assert_eq!(
        verdict(pass(&mut joined(joins), 0, &[])),
        (FailureKind::Mismatch, 2)
    );
}
