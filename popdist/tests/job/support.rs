//! Runs a job with one thread per instance.

use std::{thread, time::Duration};

use popdist::{Communicator, Config, Error, Failure, Secret, Topology, Transport};

pub const TRANSPORTS: [Transport; 2] = [Transport::Tcp, Transport::Shm];

/// A rendezvous that no other job can be using.
pub fn private_rendezvous() -> String {
    format!("@popdist-test-{}", Secret::random().unwrap().expose())
}

pub fn configs(instances: usize, replicas: usize, transport: Transport) -> Vec<Config> {
    let rendezvous = private_rendezvous();
    let config = |index| {
        let mut config = Config::new(Topology::new(instances, replicas, index).unwrap());
        config.rendezvous = Some(rendezvous.clone());
        config.transport = transport;
        config.timeout = Duration::from_secs(120);
        config.collective_timeout = Duration::from_secs(120);
        config
    };
    (0..instances).map(config).collect()
}

pub fn in_threads<T: Send>(configs: Vec<Config>, body: impl Fn(Config) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let spawn = |config| scope.spawn(|| body(config));
        let threads: Vec<_> = configs.into_iter().map(spawn).collect();
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

pub fn run<T: Send>(configs: Vec<Config>, body: impl Fn(&Communicator) -> T + Sync) -> Vec<T> {
    in_threads(configs, |config| {
        body(&Communicator::connect(config).unwrap())
    })
}

/// Runs `body` on each transport, with one replica per instance.
pub fn on_both(instances: usize, body: impl Fn(&Communicator) + Sync) {
    for transport in TRANSPORTS {
        run(configs(instances, instances, transport), &body);
    }
}

pub fn failure<T: std::fmt::Debug>(outcome: popdist::Result<T>) -> Failure {
    match outcome {
        Err(Error::Failed(failure)) => failure,
        other => panic!("expected the job to fail, got {other:?}"),
    }
}

/// Values over many magnitudes, so that the order of a sum shows in its bits.
pub fn row(replica: usize, length: usize) -> Vec<f32> {
    let value = |element: usize| {
        let bits = ((replica << 40 | element) as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = (bits ^ bits >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (bits >> 32) as i32 as f32 / (1u64 << (24 + bits % 12)) as f32
    };
    (0..length).map(value).collect()
}

/// The documented order, as a plain loop.
pub fn reference<T: Copy>(rows: &[Vec<T>], combine: impl Fn(T, T) -> T) -> Vec<T> {
    let (members, length) = (rows.len(), rows[0].len());
    let mut result = Vec::new();
    for first in 0..members {
        let slice = first * length / members..(first + 1) * length / members;
        result.extend(slice.map(|element| {
            let values = (0..members).map(|hop| rows[(first + hop) % members][element]);
            values.reduce(&combine).unwrap()
        }));
    }
    result
}

pub fn same_bits<T: bytemuck::Pod>(a: &[T], b: &[T]) -> bool {
    bytemuck::cast_slice::<T, u8>(a) == bytemuck::cast_slice::<T, u8>(b)
}
