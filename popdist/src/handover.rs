//! Who has to pass what to whom when a generation begins.

/// What the members of a new generation lack, from the counts that they gave to
/// [`rejoin`](crate::Communicator::rejoin). All of them get the same.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Handover {
    /// The first member that has finished the most operations.
    pub source: usize,
    /// The members that have finished fewer, and need the source's last result.
    pub behind: Vec<usize>,
    /// The members that have no state, and need the source's. If there are any, none is behind.
    pub newcomers: Vec<usize>,
}

impl Handover {
    /// `finished` has each member's count of operations, or `None` for one without state.
    pub(crate) fn of(finished: &[Option<u64>]) -> Self {
        let most = finished.iter().copied().max().flatten();
        let members = || 0..finished.len();
        Self {
            source: members().find(|&m| finished[m] == most).unwrap_or(0),
            behind: members()
                .filter(|&m| finished[m].is_some() && finished[m] < most)
                .collect(),
            newcomers: members().filter(|&m| finished[m].is_none()).collect(),
        }
    }
}
