//! Topology, sharding and collectives for data-parallel programs.

#![deny(missing_docs)]

mod config;
mod error;
pub mod shard;
mod topology;

pub use config::{Config, Scheduler, Secret, Subnet, Transport};
pub use error::{Error, Failure, FailureKind, Result};
pub use topology::Topology;
