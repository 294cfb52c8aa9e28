//! Topology, sharding and collectives for data-parallel programs.
//!
//! A *job* is a set of processes, its *instances*, and each holds one or more *replicas* of a
//! model. Start a program with `poprun-rs`, `srun`, `mpirun`, `torchrun` or as a Kubernetes
//! Indexed Job, and [`init`] finds the others. Started by itself, it is a job of one.
//!
//! ```
//! use popdist::{Reduction, shard::evaluation_shard};
//!
//! let communicator = popdist::init()?;
//! let mine = evaluation_shard(1000, communicator.topology());
//! let mut total = [mine.sum::<usize>() as i64];
//! communicator.all_reduce(&mut total, Reduction::Sum)?;
//! assert_eq!(total, [499_500]);
//! # Ok::<(), popdist::Error>(())
//! ```
//!
//! # Order of summation
//!
//! A buffer of n elements is cut into one slice for each of the R members of a reduction. Slice s
//! covers `s * n / R..(s + 1) * n / R`, and is reduced from left to right in the member order
//! s, s + 1, …, R - 1, 0, …, s - 1. Every transport and algorithm gives those bits. In
//! [`Communicator::all_reduce_replicas`] the members are replicas, so its result does not depend
//! on how they are laid over instances.
//!
//! # Failure
//!
//! No call returns a result unless all members made the same call. If they disagree, or one dies
//! or stays away, every instance gets an [`Error::Failed`] that names the cause.
//!
//! A program that calls [`Communicator::start_healing`] outlives a lost instance: the others get
//! [`Error::Regrouping`], divide its replicas among them, and go on.
//!
//! # Security
//!
//! Each connection proves that it knows the job's [`Secret`]. Those between hosts are
//! encrypted, unless [`Encryption`] says otherwise.

#![deny(missing_docs)]

#[cfg(not(all(target_os = "linux", target_endian = "little")))]
compile_error!("popdist runs on little-endian Linux");

mod algorithms;
mod communicator;
mod config;
#[doc(hidden)]
pub mod coordinator;
mod copy;
mod element;
mod error;
#[doc(hidden)]
pub mod framing;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod group;
mod handover;
mod mutex;
#[doc(hidden)]
pub mod net;
mod protocol;
#[cfg(test)]
mod random;
mod session;
pub mod shard;
mod topology;
mod transport;

#[doc(hidden)]
pub use communicator::Probe;
pub use communicator::{Communicator, Handle};
#[doc(hidden)]
pub use config::Elasticity;
pub use config::{Config, Encryption, Scheduler, Secret, Subnet, Transport};
pub use element::{Element, Reduction};
pub use error::{Error, Failure, FailureKind, Result};
pub use group::{ReplicaGroup, ReplicaSet};
pub use half::{bf16, f16};
pub use handover::Handover;
pub use topology::Topology;

/// Joins the job that the environment describes, and returns once all its instances have.
pub fn init() -> Result<Communicator> {
    Communicator::connect(Config::from_env()?)
}
