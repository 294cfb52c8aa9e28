//! The real algorithms and executor under a seeded network, with a death at any point.
//!
//! `POPDIST_SEEDS=100000 cargo test -p popdist simulation` runs more seeds than CI does.

mod cases;
mod network;

use self::{
    cases::{Case, Part},
    network::Network,
};
use super::{Executor, Fault, Memory, Plan, Progress};
use crate::{protocol::call::Call, random::Random};

/// How an instance's call ended.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Finished,
    /// It found the fault, or was told of it.
    Failed(Fault),
    Died,
    /// Nothing can move and nobody has failed. A coordinator would compare the waits.
    Stuck,
}

struct Instance<'a> {
    call: &'a Call,
    plans: std::slice::Iter<'a, Plan>,
    executor: Option<Executor<'a>>,
    memory: Memory<'a>,
    ending: Option<Ending>,
}

impl<'a> Instance<'a> {
    fn new(part: &'a mut Part) -> Self {
        Self {
            call: &part.call,
            plans: part.plans.iter(),
            executor: None,
            memory: Memory {
                input: &part.input,
                output: &mut part.output,
                scratch: &mut part.scratch,
            },
            ending: None,
        }
    }

    /// Returns whether anything happened.
    fn take_turn(&mut self, network: &mut Network) -> bool {
        let Some(executor) = &mut self.executor else {
            self.executor = self.plans.next().map(|plan| Executor::new(plan, self.call));
            self.ending = self.executor.is_none().then_some(Ending::Finished);
            return true;
        };
        match executor.advance(&mut self.memory, network) {
            Ok(Progress::Blocked { .. }) => return false,
            Ok(Progress::Moved) => {}
            Ok(Progress::Done) => self.executor = None,
            Err(fault) => self.ending = Some(Ending::Failed(fault)),
        }
        true
    }
}

/// `death` is an instance and the number of turns that it lives for. As with a coordinator, the
/// first fault that anybody finds reaches the others a little later.
fn simulate(
    parts: &mut [Part],
    network: &mut Network,
    mut death: Option<(usize, usize)>,
) -> Vec<Ending> {
    let mut instances: Vec<_> = parts.iter_mut().map(Instance::new).collect();
    let mut first_fault = None;
    let mut is_moving = true;
    while std::mem::take(&mut is_moving) | std::mem::take(&mut network.has_delayed) {
        for (index, instance) in instances.iter_mut().enumerate() {
            if instance.ending.is_some() {
                continue;
            }
            network.me = index;
            is_moving |= match (&mut death, network.random.below(8)) {
                (_, 0) => true,
                (Some((victim, 0)), _) if *victim == index => {
                    (network.dead, instance.ending) = (Some(index), Some(Ending::Died));
                    true
                }
                (Some((victim, turns)), _) if *victim == index => {
                    *turns -= 1;
                    instance.take_turn(network)
                }
                (_, 1) if first_fault.is_some() => {
                    instance.ending = first_fault;
                    true
                }
                _ => instance.take_turn(network),
            };
            if let Some(Ending::Failed(_)) = instance.ending {
                first_fault = first_fault.or(instance.ending);
            }
        }
    }
    let endings = instances.iter().map(|i| i.ending.or(first_fault));
    endings
        .map(|ending| ending.unwrap_or(Ending::Stuck))
        .collect()
}

/// Returns whether the death, if there was one, failed the call.
fn check(seed: u64, case: &Case, mut random: Random, death: Option<(usize, usize)>) -> bool {
    let mut parts = case.parts();
    let capacity = match case.instances {
        ..=12 => random.pick(&[1, 7, 64, 4096]),
        _ => 4096,
    };
    let mut network = Network::new(random, case.instances, capacity);
    let endings = simulate(&mut parts, &mut network, death);
    let expected = case.expected();
    for (index, (ending, part)) in endings.iter().zip(&parts).enumerate() {
        let is_right = match *ending {
            Ending::Finished => expected(index)
                .iter()
                .all(|(at, values)| part.holds(*at, values)),
            Ending::Failed(Fault::Closed { peer }) => network.dead == Some(peer),
            Ending::Died => true,
            _ => false,
        };
        assert!(
            is_right,
            "seed {seed}: instance {index} is {ending:?} in {case:?}"
        );
    }
    assert!(
        network.dead.is_some() || network.is_drained(),
        "seed {seed}"
    );
    endings
        .iter()
        .any(|ending| matches!(ending, Ending::Failed(_)))
}

fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("POPDIST_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

#[test]
fn every_case_ends_in_the_reference_bits_or_names_the_dead() {
    let mut failed_calls = 0;
    for seed in seeds(900) {
        let mut random = Random(seed);
        let most = random.pick(&[2, 4, 12, 12, 40]);
        let instances = 1 + random.below(most);
        let case = Case::random(&mut random, instances);
        let lifetime = 1 << random.below(10);
        let death = (random.below(instances), random.below(lifetime));
        failed_calls += usize::from(check(seed, &case, random, (seed % 2 == 1).then_some(death)));
    }
    assert!(failed_calls > 100, "deaths came too late to matter");
}

#[test]
fn up_to_1024_instances() {
    for (seed, instances, elements, small_bytes, death) in [
        (1, 1024, 3, 4096, None),
        (2, 1024, 3, 4096, Some((700, 4))),
        (3, 1024, 150, 0, None),
        (4, 1000, 100, 0, Some((999, 40))),
        (5, 257, 600, 0, None),
    ] {
        let case = Case::all_reduce(
            instances,
            instances + seed as usize - 1,
            elements,
            small_bytes,
        );
        assert_eq!(check(seed, &case, Random(seed), death), death.is_some());
    }
}

#[test]
fn nobody_finishes_a_call_that_one_instance_got_wrong() {
    for seed in seeds(400) {
        let mut random = Random(seed);
        let instances = 2 + random.below(9);
        let usual = Case::random(&mut random, instances);
        let odd_one = random.below(instances);
        let mut parts = usual.parts();
        parts[odd_one] = Case::random(&mut random, instances)
            .parts()
            .swap_remove(odd_one);
        parts[odd_one].call.argument = u64::MAX;
        let endings = simulate(&mut parts, &mut Network::new(random, instances, 64), None);
        assert!(
            !endings.contains(&Ending::Finished),
            "seed {seed}: {usual:?}"
        );
    }
}

#[test]
fn the_ring_sends_what_the_docs_say() {
    let case = Case::all_reduce(8, 8, 8000, 0);
    let mut network = Network::new(Random(0), 8, 4096);
    simulate(&mut case.parts(), &mut network, None);
    assert_eq!(network.bytes_sent, [48 + 2 * 7 * 32_000 / 8; 8]);
}
