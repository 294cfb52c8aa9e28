//! The header that opens a call's traffic on each channel.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::element::{DataType, Kernel, Reduction};

/// The header's size decides where the payload lands in the kernel's buffer. After 32 bytes, a
/// payload from `malloc` would land 16 bytes further into a page than its source, and some CPUs
/// copy ten times more slowly at that distance.
pub const HEADER_BYTES: usize = 48;
pub type Header = [u8; HEADER_BYTES];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Barrier,
    AllReduce,
    ReduceScatter,
    AllGather,
    AllGatherUneven,
    Broadcast,
    Gather,
    Scatter,
    AllToAll,
    Message,
    AllReduceReplicas,
    ReduceScatterSegments,
    AllGatherSegments,
    BroadcastValue,
    GatherValues,
    AllGatherValues,
    AllReduceReplicasInto,
}

const KINDS: [(Kind, &str); 17] = [
    (Kind::Barrier, "barrier"),
    (Kind::AllReduce, "all_reduce"),
    (Kind::ReduceScatter, "reduce_scatter"),
    (Kind::AllGather, "all_gather"),
    (Kind::AllGatherUneven, "all_gather_uneven"),
    (Kind::Broadcast, "broadcast"),
    (Kind::Gather, "gather"),
    (Kind::Scatter, "scatter"),
    (Kind::AllToAll, "all_to_all"),
    (Kind::Message, "send/receive"),
    (Kind::AllReduceReplicas, "all_reduce_replicas"),
    (Kind::ReduceScatterSegments, "reduce_scatter_segments"),
    (Kind::AllGatherSegments, "all_gather_segments"),
    (Kind::BroadcastValue, "broadcast_value"),
    (Kind::GatherValues, "gather_values"),
    (Kind::AllGatherValues, "all_gather_values"),
    (Kind::AllReduceReplicasInto, "all_reduce_replicas_into"),
];

/// What all members of a collective must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub kind: Kind,
    pub data_type: DataType,
    pub reduction: Reduction,
    /// Names the instances that take part.
    pub context: u64,
    /// Counts the calls in that context.
    pub sequence: u64,
    /// The root, or the size of a replica group.
    pub argument: u64,
    /// The number of elements.
    pub count: u64,
    /// A digest of segments or uneven lengths, or the stride of a replica group.
    pub shape: u64,
}

impl Call {
    pub fn new(kind: Kind, data_type: DataType, count: usize) -> Self {
        Self {
            kind,
            data_type,
            reduction: Reduction::Sum,
            context: 0,
            sequence: 0,
            argument: 0,
            count: count as u64,
            shape: 0,
        }
    }

    pub fn kernel(&self) -> Kernel {
        Kernel {
            data_type: self.data_type,
            reduction: self.reduction,
        }
    }

    pub fn encode(&self) -> Header {
        let tags = [
            self.kind as u8,
            self.data_type as u8,
            self.reduction as u8,
            0,
            0,
            0,
            0,
            0,
        ];
        let words = [
            u64::from_le_bytes(tags),
            self.context,
            self.sequence,
            self.argument,
            self.count,
            self.shape,
        ];
        bytemuck::cast(words.map(u64::to_le))
    }

    /// Headers are compared as bytes, and decoded only to word an error.
    pub fn decode(header: &Header) -> Option<Self> {
        let words: [u64; 6] = bytemuck::cast(*header);
        let [tags, context, sequence, argument, count, shape] = words.map(u64::from_le);
        let [kind, data_type, reduction, 0, 0, 0, 0, 0] = tags.to_le_bytes().map(usize::from)
        else {
            return None;
        };
        Some(Self {
            kind: KINDS.get(kind)?.0,
            data_type: *DataType::ALL.get(data_type)?,
            reduction: *Reduction::ALL.get(reduction)?,
            context,
            sequence,
            argument,
            count,
            shape,
        })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            reduction,
            argument,
            shape,
            ..
        } = *self;
        let name = KINDS[self.kind as usize].1;
        let data = format!("{} x {}", self.count, self.data_type);
        match self.kind {
            Kind::Barrier | Kind::AllGatherValues => write!(f, "{name}()"),
            Kind::BroadcastValue | Kind::GatherValues => write!(f, "{name}(root {argument})"),
            Kind::AllGatherUneven => write!(f, "{name}({})", self.data_type),
            Kind::AllReduce | Kind::ReduceScatter | Kind::AllReduceReplicasInto => {
                write!(f, "{name}({data}, {reduction})")
            }
            Kind::AllGather | Kind::AllToAll | Kind::Message => write!(f, "{name}({data})"),
            Kind::Broadcast | Kind::Gather | Kind::Scatter => {
                write!(f, "{name}({data}, root {argument})")
            }
            Kind::AllReduceReplicas => write!(
                f,
                "{name}({data}, {reduction}, groups of {argument} with stride {shape})"
            ),
            Kind::ReduceScatterSegments | Kind::AllGatherSegments => {
                write!(f, "{name}({data}, {argument} replicas, segments {shape:x})")
            }
        }
    }
}

/// Says who called what, the lower instance first.
pub fn disagreement(mut callers: [(usize, Call); 2]) -> String {
    callers.sort_unstable_by_key(|(instance, _)| *instance);
    let [first, second] = callers.map(|(instance, call)| {
        let number = call.sequence.wrapping_add(1);
        format!("instance {instance} called {call} as its call {number}")
    });
    let groups = match callers[0].1.context == callers[1].1.context {
        true => "",
        false => ", in another group",
    };
    format!("instances disagree: {first}, but {second}{groups}")
}

/// A quick hash, good enough to notice that two instances have different numbers. It is no defence
/// against an attacker.
pub fn digest(numbers: impl IntoIterator<Item = usize>) -> u64 {
    numbers.into_iter().fold(1, |state: u64, number| {
        let mixed = (state ^ number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ (mixed >> 29)).wrapping_add(1)
    })
}
