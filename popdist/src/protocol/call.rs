//! The header that opens a call's traffic on each link.

use std::fmt;

use crate::element::{DataType, Kernel, Reduction};

pub const HEADER_BYTES: usize = 32;
pub type Header = [u8; HEADER_BYTES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

const KINDS: [(Kind, &str); 16] = [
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
];

/// What all members of a collective must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub kind: Kind,
    pub data_type: DataType,
    pub reduction: Reduction,
    /// Names the instances that take part.
    pub context: u32,
    /// Counts the calls in that context.
    pub sequence: u32,
    /// The root, or the size of a replica group.
    pub argument: u32,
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
        let mut header = [0; HEADER_BYTES];
        header[0] = self.kind as u8;
        header[1] = self.data_type as u8;
        header[2] = self.reduction as u8;
        header[4..8].copy_from_slice(&self.context.to_le_bytes());
        header[8..12].copy_from_slice(&self.sequence.to_le_bytes());
        header[12..16].copy_from_slice(&self.argument.to_le_bytes());
        header[16..24].copy_from_slice(&self.count.to_le_bytes());
        header[24..32].copy_from_slice(&self.shape.to_le_bytes());
        header
    }

    /// Headers are compared as bytes, and decoded only to word an error.
    pub fn decode(header: &Header) -> Option<Self> {
        let (words, _) = header.as_chunks::<4>();
        let (longs, _) = header.as_chunks::<8>();
        let [kind, data_type, reduction, 0] = words[0].map(usize::from) else {
            return None;
        };
        Some(Self {
            kind: KINDS.get(kind)?.0,
            data_type: *DataType::ALL.get(data_type)?,
            reduction: *Reduction::ALL.get(reduction)?,
            context: u32::from_le_bytes(words[1]),
            sequence: u32::from_le_bytes(words[2]),
            argument: u32::from_le_bytes(words[3]),
            count: u64::from_le_bytes(longs[2]),
            shape: u64::from_le_bytes(longs[3]),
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
            Kind::AllReduce | Kind::ReduceScatter => write!(f, "{name}({data}, {reduction})"),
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

/// The call in `header`, in words.
pub fn describe(header: &Header) -> String {
    Call::decode(header).map_or("an unknown call".into(), |call| call.to_string())
}

/// Says who called what, the lower instance first.
pub fn disagreement(mut callers: [(usize, &Header); 2]) -> String {
    callers.sort_unstable();
    let contexts = callers.map(|(_, header)| Call::decode(header).map(|call| call.context));
    let [first, second] = callers.map(|(instance, header)| {
        let number = Call::decode(header).map_or(0, |call| call.sequence.wrapping_add(1));
        let call = describe(header);
        format!("instance {instance} called {call} as its call {number}")
    });
    let groups = match contexts[0] == contexts[1] {
        true => "",
        false => ", in another group",
    };
    format!("instances disagree: {first}, but {second}{groups}")
}

/// A quick digest that tells honest mistakes apart.
pub fn digest(numbers: impl IntoIterator<Item = usize>) -> u64 {
    numbers.into_iter().fold(1, |state: u64, number| {
        let mixed = (state ^ number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ (mixed >> 29)).wrapping_add(1)
    })
}
