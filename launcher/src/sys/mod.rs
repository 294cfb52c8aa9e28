//! Processes, signals, CPUs and network interfaces, as Linux provides them.

pub(crate) mod cpus;
pub(crate) mod descendants;
pub(crate) mod ending;
pub(crate) mod event_loop;
pub(crate) mod gpus;
pub(crate) mod network;
pub(crate) mod ports;
pub(crate) mod signals;
pub(crate) mod spawn;
pub(crate) mod terminal;
pub(crate) mod title;
