//! How a process ended, and the exit status that a shell gives for it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    Status(u8),
    Signal(i32),
}

impl Ending {
    pub fn status(self) -> u8 {
        match self {
            Ending::Status(status) => status,
            Ending::Signal(signal) => 128 | signal as u8,
        }
    }
}
