//! The runtime through its public API.

mod convolution;
mod gradients;
mod products;
mod support;
