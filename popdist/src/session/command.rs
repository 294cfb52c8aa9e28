//! What the program's threads and the control thread say to each other.

use std::sync::{Arc, mpsc as blocking};

use super::{Status, mesh::Mesh};
use crate::{
    Result, Topology,
    protocol::message::{Roster, Standing, ToCoordinator},
};

pub enum Command {
    Tell(ToCoordinator),
    Dial {
        mesh: Arc<Mesh>,
        lane: u64,
        peer: usize,
        seat: usize,
    },
    Rejoin(Standing, Applicant),
    /// `_done` is dropped once the instance has left.
    Leave {
        with_goodbye: bool,
        _done: blocking::Sender<()>,
    },
}

/// The thread that waits to enter a generation.
#[derive(Clone)]
pub struct Applicant {
    pub status: Arc<Status>,
    /// It gets `None` if it is a newcomer, which has to ask for admission.
    pub answer: blocking::Sender<Result<Option<Entry>>>,
}

/// This instance's place in a generation.
pub struct Entry {
    pub topology: Topology,
    pub roster: Roster,
    pub mesh: Arc<Mesh>,
}
