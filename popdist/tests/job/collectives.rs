//! Each call moves the right data.

use popdist::{Communicator, Reduction};
use serde_json::{Value, json};

use crate::support::*;

/// Empty, on the path with few hops, and on the ring.
const LENGTHS: [usize; 3] = [0, 5, 70_001];

fn at_every_size(check: impl Fn(&Communicator, usize) + Sync) {
    for instances in [1, 2, 4, 7] {
        on_both(instances, |communicator| {
            LENGTHS
                .into_iter()
                .for_each(|length| check(communicator, length));
        });
    }
}

fn all_rows(communicator: &Communicator, length: usize) -> Vec<Vec<f32>> {
    (0..communicator.size())
        .map(|member| row(member, length))
        .collect()
}

#[test]
fn broadcast_gather_and_scatter_from_any_root() {
    at_every_size(|communicator, length| {
        let (me, all) = (communicator.index(), all_rows(communicator, length));
        for root in 0..communicator.size() {
            let mut buffer = all[me].clone();
            communicator.broadcast(&mut buffer, root).unwrap();
            assert!(buffer == all[root]);
            let expected = if me == root { all.concat() } else { vec![] };
            let mut joined = vec![0.0; expected.len()];
            communicator.gather(&all[me], &mut joined, root).unwrap();
            assert!(joined == expected);
            communicator.scatter(&joined, &mut buffer, root).unwrap();
            assert!(buffer == all[me]);
        }
    });
}

#[test]
fn all_gather_even_and_uneven() {
    at_every_size(|communicator, length| {
        let (me, all) = (communicator.index(), all_rows(communicator, length));
        let mut joined = vec![0.0; all.len() * length];
        communicator.all_gather(&all[me], &mut joined).unwrap();
        assert!(joined == all.concat());
        let uneven: Vec<_> = (0..all.len()).map(|m| row(m, m % 3 * length)).collect();
        assert!(communicator.all_gather_uneven(&uneven[me]).unwrap() == uneven);
    });
}

#[test]
fn reduce_scatter_gives_each_member_its_slice() {
    at_every_size(|communicator, length| {
        let (me, all) = (communicator.index(), all_rows(communicator, length));
        let mut buffer = all[me].clone();
        let own = communicator
            .reduce_scatter(&mut buffer, Reduction::Sum)
            .unwrap();
        assert_eq!(own, me * length / all.len()..(me + 1) * length / all.len());
        assert!(same_bits(
            &buffer[own.clone()],
            &reference(&all, |a, b| a + b)[own]
        ));
    });
}

#[test]
fn all_to_all_transposes() {
    at_every_size(|communicator, length| {
        let (me, members) = (communicator.index(), 0..communicator.size());
        let input: Vec<_> = members
            .clone()
            .flat_map(|to| row(10 * me + to, length))
            .collect();
        let mut output = vec![0.0; input.len()];
        communicator.all_to_all(&input, &mut output).unwrap();
        assert!(
            output
                .into_iter()
                .eq(members.flat_map(|from| row(10 * from + me, length)))
        );
    });
}

#[test]
fn values_of_any_shape() {
    at_every_size(|communicator, length| {
        let (me, root) = (communicator.index(), communicator.size() - 1);
        let value = |member| json!({ "from": member, "text": "é".repeat(member * length) });
        let all: Vec<Value> = (0..=root).map(value).collect();
        let own = (me == root).then_some(&all[me]);
        assert!(communicator.broadcast_value(own, root).unwrap() == all[root]);
        assert!(communicator.all_gather_values(&all[me]).unwrap() == all);
        let gathered = communicator.gather_values(&all[me], root).unwrap();
        assert!(gathered == (me == root).then_some(all));
    });
}

#[test]
fn a_barrier_waits_for_the_last() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    let arrivals = AtomicUsize::new(0);
    on_both(5, |communicator| {
        std::thread::sleep(std::time::Duration::from_millis(
            20 * communicator.index() as u64,
        ));
        arrivals.fetch_add(1, SeqCst);
        communicator.barrier().unwrap();
        assert_eq!(arrivals.load(SeqCst) % 5, 0);
    });
}

#[test]
fn messages_cross_and_overtake_collectives() {
    on_both(2, |communicator| {
        let (me, other) = (communicator.index(), 1 - communicator.index());
        let sending = communicator.start_send(row(me, 3_000_000), other);
        communicator.barrier().unwrap();
        let receiving = communicator.start_receive(vec![0f32; 3_000_000], other);
        communicator.send(&[me as i64], other).unwrap();
        let mut small = [9i64];
        communicator.receive(&mut small, other).unwrap();
        assert_eq!(small, [other as i64]);
        assert!(receiving.wait().unwrap() == row(other, 3_000_000));
        sending.wait().unwrap();
    });
}

#[test]
fn started_calls_keep_their_order_and_can_be_awaited() {
    on_both(3, |communicator| {
        let start = |length| {
            communicator.start(move |communicator| {
                let mut ones = vec![1; length];
                communicator
                    .all_reduce(&mut ones, Reduction::Sum)
                    .map(|()| ones)
            })
        };
        let (first, second) = (start(100_000), start(2));
        communicator.barrier().unwrap();
        let third = start(3);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        assert_eq!(runtime.block_on(third).unwrap(), [3; 3]);
        assert_eq!(second.wait().unwrap(), [3; 2]);
        assert!(first.wait().unwrap() == [3; 100_000]);
    });
}

#[test]
fn any_subset_forms_a_group_even_after_instance_0_has_left() {
    on_both(5, |communicator| {
        let me = communicator.index();
        for members in [&[4, 1, 2][..], &[2, 3]] {
            if members.contains(&me) {
                let group = communicator.subgroup(members).unwrap();
                assert_eq!(group.all_gather_values(&me).unwrap(), members);
            } else {
                assert!(communicator.subgroup(members).is_err());
            }
        }
    });
}

#[test]
fn duplicates_do_not_wait_for_each_other() {
    on_both(2, |communicator| {
        let me = communicator.index();
        let start = |name: &'static str| {
            let duplicate = communicator.duplicate(name).unwrap();
            duplicate.start(move |duplicate| duplicate.all_gather_values(&name.to_owned()))
        };
        let names = if me == 0 { ["a", "b"] } else { ["b", "a"] };
        for (name, handle) in names.into_iter().zip(names.map(start)) {
            assert_eq!(handle.wait().unwrap(), [name; 2]);
        }
    });
}
