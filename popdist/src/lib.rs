//! Topology, sharding and collectives for data-parallel programs.
