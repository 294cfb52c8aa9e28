//! The runtime through its public API.

mod allocation;
mod bf16;
mod convolution;
mod data_flow;
mod error_kinds;
mod failed_exchange;
mod fusion;
mod gradients;
mod groups;
mod half_precision;
mod layers;
mod mistakes;
mod model_gradients;
mod onnx_files;
mod onnx_models;
mod onnx_parameters;
mod optimizers;
mod overlap;
mod products;
mod rebatching;
mod roi_align;
mod support;
mod tracing;
mod training_forms;
mod virtual_graphs;
