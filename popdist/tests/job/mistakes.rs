//! Wrong use is an error on every instance, never a wrong result or a hang.

use std::time::Duration;

use popdist::{Communicator, Error, FailureKind, Reduction, ReplicaGroup, Result, Transport};

use crate::support::*;

type Call = fn(&Communicator) -> Result<()>;

fn sum(communicator: &Communicator, length: usize) -> Result<()> {
    communicator.all_reduce(&mut vec![0f32; length], Reduction::Sum)
}

const CALLS: [(&str, Call); 10] = [
    ("all_reduce(4 x f32, sum)", |c| sum(c, 4)),
    ("all_reduce(0 x f32, sum)", |c| sum(c, 0)),
    ("all_reduce(900000 x f32, sum)", |c| sum(c, 900_000)),
    ("all_reduce(4 x i32, sum)", |c| {
        c.all_reduce(&mut [0; 4], Reduction::Sum)
    }),
    ("all_reduce(4 x f32, max)", |c| {
        c.all_reduce(&mut [0f32; 4], Reduction::Max)
    }),
    ("barrier()", |c| c.barrier()),
    ("broadcast(90000 x u8, root 0)", |c| {
        c.broadcast(&mut [0u8; 90_000], 0)
    }),
    ("broadcast(90000 x u8, root 1)", |c| {
        c.broadcast(&mut [0u8; 90_000], 1)
    }),
    ("gather_values(root 0)", |c| {
        c.gather_values(&1, 0).map(drop)
    }),
    ("groups of 1", |c| {
        c.all_reduce_replicas(&mut [0], Reduction::Sum, ReplicaGroup::Ungrouped)
    }),
];

#[test]
fn everyone_learns_who_called_what() {
    for (case, (usual, unusual)) in (0..10)
        .flat_map(|a| (0..a).map(move |b| (a, b)))
        .enumerate()
    {
        let instances = [2, 3, 5][case % 3];
        let odd_one = case / 3 % instances;
        let failures = run(
            configs(instances, instances, TRANSPORTS[case % 2]),
            |communicator| {
                let call = if communicator.index() == odd_one {
                    unusual
                } else {
                    usual
                };
                let first = failure(CALLS[call].1(communicator));
                assert_eq!(failure(communicator.barrier()), first);
                first
            },
        );
        for failure in failures {
            assert_eq!(failure.kind, FailureKind::Mismatch, "{failure}");
            for part in [
                CALLS[usual].0,
                CALLS[unusual].0,
                &format!("instance {odd_one} called"),
            ] {
                assert!(
                    failure.message.contains(part),
                    "{part} is not in: {failure}"
                );
            }
        }
    }
}

#[test]
fn a_message_of_another_length_fails_both_ends() {
    on_both(2, |communicator| {
        let outcome = match communicator.index() {
            0 => communicator
                .send(&[1, 2], 1)
                .and_then(|()| communicator.barrier()),
            _ => communicator.receive(&mut [0; 3], 0),
        };
        assert!(failure(outcome).message.contains("2 x i32"));
    });
}

#[test]
fn bad_arguments_on_one_instance_release_the_others() {
    on_both(3, |communicator| match communicator.index() {
        1 => {
            let outcome = communicator.all_gather(&[1], &mut [0; 2]);
            assert!(matches!(outcome, Err(Error::Usage(_))));
            assert!(communicator.barrier().is_err());
        }
        _ => {
            let failure = failure(communicator.all_gather(&[1], &mut [0; 3]));
            assert!(
                failure.message.starts_with("instance 1: the output"),
                "{failure}"
            );
        }
    });
}

#[test]
fn an_instance_that_leaves_early_is_named() {
    for calls_before in [0, 1] {
        on_both(4, |communicator| {
            let before = (0..calls_before).try_for_each(|_| communicator.barrier());
            if communicator.index() == 2 {
                return before.unwrap();
            }
            // An instance that lags may hear of it while it is still in the barrier.
            let failure = failure(before.and_then(|()| sum(communicator, 100_000)));
            assert_eq!((failure.kind, failure.instance), (FailureKind::Died, 2));
        });
    }
}

#[test]
fn the_timeout_names_the_absentee_and_not_a_neighbour() {
    let mut configs = configs(5, 5, Transport::Auto);
    configs[0].collective_timeout = Duration::from_secs(3);
    run(configs, |communicator| {
        while communicator.index() == 3 && communicator.check().is_ok() {
            std::thread::sleep(Duration::from_millis(20));
        }
        let failure = failure(sum(communicator, 100_000));
        assert_eq!((failure.kind, failure.instance), (FailureKind::Late, 3));
        assert!(
            failure
                .message
                .contains("instance 3 has not arrived at all_reduce")
        );
    });
}

#[test]
fn timeouts_may_be_endless() {
    let mut configs = configs(2, 2, Transport::Auto);
    for config in &mut configs {
        (config.timeout, config.collective_timeout) = (Duration::MAX, Duration::MAX);
    }
    run(configs, |communicator| sum(communicator, 4).unwrap());
}

#[test]
fn instances_with_different_settings_do_not_start() {
    let mut configs = configs(2, 2, Transport::Auto);
    configs[1].topology = popdist::Topology::new(2, 6, 1).unwrap();
    for failure in in_threads(configs, |config| failure(Communicator::connect(config))) {
        assert!(failure.message.contains("6 replicas"), "{failure}");
    }
}
