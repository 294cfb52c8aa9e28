//! The runtime through its public API.

mod allocation;
mod convolution;
mod data_flow;
mod gradients;
mod groups;
mod half_precision;
mod mistakes;
mod optimizers;
mod products;
mod roi_align;
mod support;
mod tracing;
mod virtual_graphs;
