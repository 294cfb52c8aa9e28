//! Training and recovery, through the real binary.

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../cluster/network.rs"]
mod network;

mod allocation;
mod chaos;
mod defaults;
mod disks;
mod elastic;
mod errors;
mod existing;
mod fine_tune;
mod harness;
mod hosts;
mod moves;
mod own_loop;
mod plan;
mod preemption;
mod pytorch;
mod report;
mod restart;
mod resume;
mod same_bits;
mod tables;
