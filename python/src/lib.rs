//! `popdist._core`: thin bindings. The Python package checks arguments and owns the public API.

mod buffer;
mod communicator;
mod errors;
mod layout;
mod member;
mod run;
mod runtime;
mod waiting;

#[pyo3::pymodule]
mod _core {
    #[pymodule_export]
    use super::{
        communicator::Communicator,
        layout::{Topology, TrainingOrder, has_scheduler},
        member::Member,
        run::{Checkpoint, Run},
        runtime::{Model, Session},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
