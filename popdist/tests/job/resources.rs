//! Allocation, memory, listeners and huge buffers.

use std::fs;

use popdist::{Communicator, Reduction, ReplicaGroup, Transport};

use crate::{processes::start, support::*};

#[test]
fn repeated_calls_allocate_nothing() {
    for transport in TRANSPORTS {
        run(configs(3, 6, transport), |communicator| {
            let set = ReplicaGroup::All.set_of(0, 6).unwrap();
            let (mut rows, segments) = (vec![0f32; 200_000], [0..10, 10..100_000]);
            let mut step = || {
                communicator
                    .reduce_scatter_segments(set, &mut rows, &segments)
                    .unwrap();
                communicator
                    .all_gather_segments(set, &mut rows[..100_000], &segments)
                    .unwrap();
                communicator
                    .all_reduce(&mut [0f64; 2], Reduction::Sum)
                    .unwrap();
            };
            let mut allocations_in_a_step = || allocation_counter::measure(&mut step).count_total;
            assert!(allocations_in_a_step() > 0);
            // A wait of 100 ms is reported to the coordinator, which may allocate.
            let clean = (0..20).filter(|_| allocations_in_a_step() == 0).count();
            assert!(clean >= 10, "{clean} of 20 steps");
        });
    }
}

fn peak_kibibytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let (_, rest) = status.split_once("VmHWM:").unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// The local addresses, as the kernel prints them, of this process's TCP listeners.
fn listeners() -> Vec<String> {
    let files = fs::read_dir("/proc/self/fd").unwrap();
    let own: Vec<_> = files
        .filter_map(|file| fs::read_link(file.ok()?.path()).ok())
        .collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/self/net/{name}")));
    let rows = tables.iter().flatten().flat_map(|table| table.lines());
    rows.map(|row| row.split_whitespace().collect::<Vec<_>>())
        .filter(|row| row[3] == "0A" && own.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| row[1].to_owned())
        .collect()
}

/// `role` is a number of bytes to sum and broadcast.
pub fn play(role: &str, communicator: &Communicator) -> popdist::Result<()> {
    let (me, size) = (communicator.index() as u8, communicator.size() as u8);
    let pattern = |scale: u8, offset: u8| -> Vec<u8> {
        (0..251u8)
            .map(|at| at.wrapping_mul(scale).wrapping_add(offset))
            .collect()
    };
    let mut buffer = pattern(1, me).repeat(role.parse::<usize>().unwrap().div_ceil(251));
    let before = peak_kibibytes();
    communicator.all_reduce(&mut buffer, Reduction::Sum)?;
    let expected = pattern(size, (0..size).sum());
    assert!(buffer.chunks(251).all(|chunk| chunk == expected));
    buffer.fill(me);
    communicator.broadcast(&mut buffer, 1)?;
    assert!(buffer.chunks(251).all(|chunk| chunk == [1; 251]));
    assert!(peak_kibibytes() - before < 16 << 10);
    let listeners = listeners();
    assert!(
        listeners.len() == 1 && listeners[0].starts_with("0100007F:"),
        "{listeners:?}"
    );
    Ok(())
}

fn assert_carries(instances: usize, transport: Transport, bytes: usize) {
    for mut process in start(
        &configs(instances, instances, transport),
        &bytes.to_string(),
    ) {
        assert_eq!(process.finish(), (Some(0), String::new()));
    }
}

#[test]
fn extra_memory_is_bounded_and_listeners_stay_on_loopback() {
    TRANSPORTS
        .into_iter()
        .for_each(|transport| assert_carries(3, transport, 96 << 20));
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn buffers_beyond_4_gib() {
    TRANSPORTS
        .into_iter()
        .for_each(|transport| assert_carries(2, transport, (1 << 32) + 4099));
}
