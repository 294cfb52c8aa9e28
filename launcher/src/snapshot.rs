//! What a running job's instances are doing.

use serde::{Deserialize, Serialize};

use crate::stacks::Stack;

/// The names of the fields are those of `--json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub pid: u32,
    pub command: String,
    pub seconds: f64,
    pub restarts: u32,
    pub instances: Vec<Instance>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Instance {
    pub instance: u32,
    pub host: String,
    pub pid: Option<u32>,
    pub state: State,
    pub exit_status: Option<u8>,
    /// Of one core. This and the memory include the instance's child processes.
    pub cpu_percent: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub last_output: Option<String>,
    pub seconds_since_output: Option<f64>,
    /// The call in which it has made no progress for 100 ms or more.
    pub collective: Option<String>,
    pub seconds_in_collective: Option<f64>,
    pub stacks: Option<Vec<Stack>>,
    pub stacks_error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    #[default]
    Starting,
    Running,
    Sleeping,
    Stopped,
    Debugging,
    Exited,
    /// Its host did not answer.
    Unknown,
}
