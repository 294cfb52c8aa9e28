//! Random collectives, and what plain loops say that they must give.

use std::ops::Range;

use crate::{
    Topology,
    algorithms::{self, Blocks, Collective, Plan, Rows, Team, Tuning, Workspace},
    element::DataType,
    protocol::call::{Call, Kind},
    random::Random,
};

const SIZE: usize = size_of::<f32>();

#[derive(Debug)]
pub struct Case {
    pub instances: usize,
    kind: Kind,
    replicas: usize,
    elements: usize,
    root: usize,
    tuning: Tuning,
}

/// One instance's plans and buffers.
pub struct Part {
    pub call: Call,
    pub plans: Vec<Plan>,
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    pub scratch: Vec<u8>,
}

impl Part {
    pub fn holds(&self, element: usize, values: &[f32]) -> bool {
        self.output[element * SIZE..].starts_with(bytemuck::cast_slice(values))
    }
}

/// Stretches of an instance's output, each with the element at which it starts.
type Stretches = Vec<(usize, Vec<f32>)>;

impl Case {
    pub fn all_reduce(
        instances: usize,
        replicas: usize,
        elements: usize,
        small_bytes: usize,
    ) -> Self {
        let tuning = Tuning {
            small_bytes,
            swap_bytes: 0,
            hub_bytes: 0,
            direct_instances: 0,
            piece_bytes: 256,
            wave_bytes: 512,
        };
        Self {
            instances,
            kind: Kind::AllReduce,
            replicas,
            elements,
            root: 0,
            tuning,
        }
    }

    pub fn random(random: &mut Random, instances: usize) -> Self {
        use Kind::*;
        let over_replicas = [
            AllReduce,
            AllReduce,
            AllReduceReplicasInto,
            ReduceScatterSegments,
            AllGatherSegments,
        ];
        let over_instances = [
            Barrier,
            ReduceScatter,
            AllGather,
            Broadcast,
            Gather,
            Scatter,
            AllToAll,
        ];
        let (kind, replicas) = match random.below(2) {
            0 => (
                random.pick(&over_replicas),
                instances + random.pick(&[0, 0, 1, 2, 5, instances]),
            ),
            _ => (random.pick(&over_instances), instances),
        };
        let most = random.pick(&[2, replicas + 1, 3000 / instances]);
        Self {
            instances,
            kind,
            replicas,
            elements: random.below(most),
            root: random.below(instances),
            tuning: Tuning {
                small_bytes: random.pick(&[0, 64, 1 << 20]),
                swap_bytes: random.pick(&[0, 1 << 20]),
                direct_instances: random.pick(&[0, 8]),
                hub_bytes: random.pick(&[0, 0, 1 << 20]),
                piece_bytes: random.pick(&[4, 24, 1024]),
                wave_bytes: random.pick(&[4, 100, 4096]),
            },
        }
    }

    pub fn parts(&self) -> Vec<Part> {
        let holders = (0..self.replicas).map(|replica| self.topology().instance_of(replica));
        let team = |me| Team::new(holders.clone(), me, self.tuning).unwrap();
        (0..self.instances).map(|me| self.part(&team(me))).collect()
    }

    fn part(&self, team: &Team) -> Part {
        let (me, elements, root) = (team.me, self.elements, self.root);
        let (bytes, segments) = (elements * SIZE, &self.segments());
        let rows = Rows {
            start: 0,
            pitch: bytes,
        };
        let own = || {
            team.members_at(me)
                .flat_map(|replica| self.row(replica))
                .collect()
        };
        let blank = |rows| vec![f32::NAN; rows * elements];
        let (collective, input, output): (_, Vec<f32>, Vec<f32>) = match self.kind {
            Kind::AllReduce => (Collective::AllReduce { rows, elements }, vec![], own()),
            Kind::AllReduceReplicasInto => {
                (Collective::AllReduceFromInput { elements }, own(), blank(1))
            }
            Kind::ReduceScatter => (Collective::ReduceScatter { elements }, vec![], own()),
            Kind::ReduceScatterSegments => (
                Collective::ReduceScatterSegments { rows, segments },
                vec![],
                own(),
            ),
            Kind::AllGatherSegments => (
                Collective::AllGatherSegments { segments },
                vec![],
                self.row(me),
            ),
            Kind::AllGather => {
                let output = [blank(me), own(), blank(self.instances - me - 1)].concat();
                (Collective::AllGather(Blocks::Even(bytes)), vec![], output)
            }
            Kind::Broadcast if me == root => (Collective::Broadcast { root, bytes }, own(), vec![]),
            Kind::Broadcast => (Collective::Broadcast { root, bytes }, vec![], own()),
            Kind::Gather => {
                let blocks = Blocks::Even(bytes);
                (
                    Collective::Gather { root, blocks },
                    own(),
                    blank(self.instances),
                )
            }
            Kind::Scatter => (
                Collective::Scatter { root, bytes },
                self.rows(|to| me + to),
                blank(1),
            ),
            Kind::AllToAll => (
                Collective::AllToAll { bytes },
                self.rows(|to| 100 * me + to),
                blank(self.instances),
            ),
            _ => (Collective::Barrier, vec![], vec![]),
        };
        let mut plans = Vec::new();
        let mut keep = |plan: &Plan| {
            plans.push(plan.clone());
            Ok(())
        };
        let mut workspace = Workspace::new(self.instances);
        let mut planner = workspace.planner(&mut keep);
        algorithms::plan(&mut planner, team, SIZE, collective).unwrap();
        planner.finish().unwrap();
        Part {
            call: Call::new(self.kind, DataType::F32, elements),
            scratch: vec![0xff; plans.iter().map(|plan| plan.scratch_bytes).max().unwrap()],
            plans,
            input: bytemuck::cast_slice(&input).to_vec(),
            output: bytemuck::cast_slice(&output).to_vec(),
        }
    }

    pub fn expected(&self) -> impl Fn(usize) -> Stretches {
        let whole = 0..self.elements;
        let slices = (0..self.replicas).flat_map(|slice| self.total(&whole, slice));
        let total: Vec<f32> = slices.collect();
        move |me| {
            let local = self.topology().replicas_of(me);
            match self.kind {
                Kind::AllReduce => vec![(0, total.repeat(local.len()))],
                Kind::AllReduceReplicasInto => vec![(0, total.clone())],
                Kind::ReduceScatter => vec![(self.slice(&whole, me).start, self.total(&whole, me))],
                Kind::ReduceScatterSegments | Kind::AllGatherSegments => {
                    self.expected_slices(local)
                }
                Kind::AllGather => vec![(0, self.rows(|from| from))],
                Kind::Gather if me == self.root => vec![(0, self.rows(|from| from))],
                Kind::Broadcast if me != self.root => vec![(0, self.row(self.root))],
                Kind::Scatter => vec![(0, self.row(self.root + me))],
                Kind::AllToAll => vec![(0, self.rows(|from| 100 * from + me))],
                _ => vec![],
            }
        }
    }

    fn expected_slices(&self, local: Range<usize>) -> Stretches {
        let mut stretches = Vec::new();
        for segment in self.segments() {
            for owner in 0..self.replicas {
                let slice = (owner + 1) % self.replicas;
                let range = self.slice(&segment, slice);
                if self.kind == Kind::AllGatherSegments {
                    let source = self.row(self.topology().instance_of(owner));
                    stretches.push((range.start, source[range].to_vec()));
                } else if local.contains(&owner) {
                    let at = (owner - local.start) * self.elements + range.start;
                    stretches.push((at, self.total(&segment, slice)));
                }
            }
        }
        stretches
    }

    fn total(&self, segment: &Range<usize>, slice: usize) -> Vec<f32> {
        let order = (slice..self.replicas).chain(0..slice);
        let sum = |at| {
            order
                .clone()
                .map(|replica| value(replica, at))
                .reduce(|a, b| a + b)
        };
        self.slice(segment, slice).filter_map(sum).collect()
    }

    fn slice(&self, segment: &Range<usize>, slice: usize) -> Range<usize> {
        let boundary = |slice| segment.start + slice * segment.len() / self.replicas;
        boundary(slice)..boundary(slice + 1)
    }

    fn segments(&self) -> [Range<usize>; 2] {
        [self.elements / 4..self.elements, 0..self.elements / 5]
    }

    fn topology(&self) -> Topology {
        Topology::new(self.instances, self.replicas, 0).unwrap()
    }

    fn row(&self, label: usize) -> Vec<f32> {
        (0..self.elements).map(|at| value(label, at)).collect()
    }

    fn rows(&self, label: impl Fn(usize) -> usize) -> Vec<f32> {
        (0..self.instances)
            .flat_map(|index| self.row(label(index)))
            .collect()
    }
}

/// Magnitudes vary, so that the order of a sum shows in its bits.
fn value(label: usize, element: usize) -> f32 {
    let mut random = Random((label * 100_003 + element) as u64);
    (random.below(1 << 24) as f32 - 8e6) / (1 << random.below(20)) as f32
}
