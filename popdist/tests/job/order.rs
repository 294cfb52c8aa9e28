//! Every path gives the bits of the documented order.

use std::ops::Range;

use popdist::{Communicator, Element, Reduction, ReplicaGroup, Transport, bf16, f16};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::support::*;

fn members(communicator: &Communicator, group: ReplicaGroup, replica: usize) -> Vec<usize> {
    let replicas = communicator.topology().num_total_replicas();
    let together = |other: &usize| match group {
        ReplicaGroup::Consecutive(size) => other / size == replica / size,
        ReplicaGroup::Orthogonal(size) => other % (replicas / size) == replica % (replicas / size),
        ReplicaGroup::Ungrouped => *other == replica,
        _ => true,
    };
    (0..replicas).filter(together).collect()
}

fn sum(members: &[usize], length: usize, segment: Range<usize>) -> Vec<f32> {
    let rows = members
        .iter()
        .map(|&r| row(r, length)[segment.clone()].to_vec());
    reference(&rows.collect::<Vec<_>>(), |a, b| a + b)
}

fn check_all_reduce(communicator: &Communicator, group: ReplicaGroup, length: usize) {
    let local = communicator.topology().local_replicas();
    let mut rows: Vec<_> = local.clone().flat_map(|r| row(r, length)).collect();
    communicator
        .all_reduce_replicas(&mut rows, Reduction::Sum, group)
        .unwrap();
    let expected = local.flat_map(|r| sum(&members(communicator, group, r), length, 0..length));
    assert!(
        same_bits(&rows, &expected.collect::<Vec<_>>()),
        "{group:?}, {length}"
    );
}

fn check_segments(communicator: &Communicator, group: ReplicaGroup, length: usize) {
    let topology = communicator.topology();
    let segments = [length / 3..length, 0..length / 50, length / 3..length / 3];
    for first in 0..topology.num_total_replicas() {
        let all = members(communicator, group, first);
        let mut local = all.clone();
        local.retain(|replica| topology.local_replicas().contains(replica));
        if all[0] != first || local.is_empty() {
            continue;
        }
        let set = group.set_of(first, topology.num_total_replicas()).unwrap();
        let mut rows: Vec<_> = local.iter().flat_map(|&r| row(r, length)).collect();
        communicator
            .reduce_scatter_segments(set, &mut rows, &segments)
            .unwrap();
        let mut buffer = vec![0.0; length];
        for (row, replica) in local.iter().enumerate() {
            let slice = (all.binary_search(replica).unwrap() + 1) % all.len();
            for segment in &segments {
                let boundary = |slice| segment.start + slice * segment.len() / all.len();
                let owned = boundary(slice)..boundary(slice + 1);
                buffer[owned.clone()].copy_from_slice(&rows[row * length..][owned]);
            }
        }
        communicator
            .all_gather_segments(set, &mut buffer, &segments)
            .unwrap();
        for segment in segments.clone() {
            assert!(same_bits(
                &buffer[segment.clone()],
                &sum(&all, length, segment)
            ));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        max_shrink_iters: 0,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_layout_group_and_length_gives_the_reference_bits(
        (replicas, instances) in (1..=12usize).prop_flat_map(|r| (Just(r), 1..=r)),
        transport in prop::sample::select(&TRANSPORTS),
        size in any::<prop::sample::Index>(),
        lengths in (0..3000usize, 4000..40_000usize),
    ) {
        let sizes: Vec<_> = (1..=replicas).filter(|size| replicas % size == 0).collect();
        let size = *size.get(&sizes);
        run(configs(instances, replicas, transport), |communicator| {
            use ReplicaGroup::*;
            for group in [All, Consecutive(size), Orthogonal(size), Ungrouped] {
                for length in [0, 1, replicas - 1, lengths.0, lengths.1] {
                    check_all_reduce(communicator, group, length);
                    check_segments(communicator, group, length);
                }
            }
        });
    }
}

#[test]
fn buffers_larger_than_any_link_holds() {
    for (instances, replicas) in [(2, 2), (3, 4)] {
        for transport in TRANSPORTS {
            run(configs(instances, replicas, transport), |communicator| {
                check_all_reduce(communicator, ReplicaGroup::All, 5_000_003);
            });
        }
    }
}

type Operation<T> = (Reduction, fn(T, T) -> T);

fn check_type<T: Element>(
    communicator: &Communicator,
    convert: fn(f32) -> T,
    operations: &[Operation<T>],
) {
    for length in [7, 20_001] {
        let converted = |member| row(member, length).into_iter().map(convert).collect();
        let rows: Vec<Vec<T>> = (0..communicator.size()).map(converted).collect();
        for &(reduction, combine) in operations {
            let mut buffer = rows[communicator.index()].clone();
            communicator.all_reduce(&mut buffer, reduction).unwrap();
            let name = std::any::type_name::<T>();
            assert!(
                same_bits(&buffer, &reference(&rows, combine)),
                "{reduction} of {name}"
            );
        }
    }
}

#[test]
fn every_type_and_reduction() {
    use Reduction::*;
    macro_rules! check {
        ($communicator:expr, $sum:ident, $product:ident: $($type:ty => $convert:expr),*) => {$(
            check_type::<$type>($communicator, $convert, &[
                (Sum, |a, b| a.$sum(b)),
                (Product, |a, b| a.$product(b)),
                (Min, |a, b| if b < a { b } else { a }),
                (Max, |a, b| if b > a { b } else { a }),
            ]);
        )*};
    }
    for instances in [2, 3] {
        on_both(instances, |communicator| {
            use std::ops::{Add, Mul};
            check!(communicator, add, mul:
                f32 => |x| x, f64 => |x| f64::from(x) / 3.0, f16 => f16::from_f32, bf16 => bf16::from_f32);
            check!(communicator, wrapping_add, wrapping_mul:
                u8 => |x| x.to_bits() as u8, i32 => |x| x.to_bits() as i32, i64 => |x| (x * 1e17) as i64);
        });
    }
}

#[test]
fn a_mean_divides_the_sum_once() {
    on_both(3, |communicator| {
        let mut buffer = row(communicator.index(), 100);
        communicator
            .all_reduce(&mut buffer, Reduction::Mean)
            .unwrap();
        let expected: Vec<_> = sum(&[0, 1, 2], 100, 0..100)
            .iter()
            .map(|x| x / 3.0)
            .collect();
        assert!(same_bits(&buffer, &expected));
    });
}

#[test]
fn the_first_nan_in_the_order_wins() {
    let nan = |member: usize| f32::from_bits(0x7fc0_0001 + member as u32);
    for (instances, length) in [(2, 100), (3, 100), (3, 30_000)] {
        on_both(instances, |communicator| {
            let rows: Vec<_> = (0..instances).map(|m| vec![nan(m); length]).collect();
            for reduction in [
                Reduction::Sum,
                Reduction::Product,
                Reduction::Min,
                Reduction::Max,
            ] {
                let mut buffer = rows[communicator.index()].clone();
                communicator.all_reduce(&mut buffer, reduction).unwrap();
                assert!(same_bits(&buffer, &reference(&rows, |first, _| first)));
            }
        });
    }
}

/// TCP reads take another way to a place just past the start of a page.
#[test]
fn where_a_buffer_lies_in_its_page_changes_nothing() {
    const LENGTH: usize = 3 << 16;
    let want = sum(&[0, 1, 2], LENGTH, 0..LENGTH);
    run(configs(3, 3, Transport::Tcp), |communicator| {
        let mut room = vec![0f32; LENGTH + 2048];
        let page = room.as_ptr().align_offset(4096);
        for offset in [0, 1, 4, 8, 16] {
            let buffer = &mut room[page + offset..][..LENGTH];
            buffer.copy_from_slice(&row(communicator.index(), LENGTH));
            communicator.all_reduce(buffer, Reduction::Sum).unwrap();
            assert!(same_bits(buffer, &want), "{offset} elements in");
        }
    });
}
