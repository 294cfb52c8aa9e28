//! Max pooling, channels last.

use super::cast::convert;
use super::window::{channels_last, output_shape, pool_slides, reads};
use super::{Call, Lowered, Operator};
use crate::error::ensure;
use crate::kernels::elementwise::{Map, Relu};
use crate::kernels::max_pool::{Indices, MaxPool, Maxima};
use crate::kernels::window::Windows;
use crate::program::Program;
use crate::tensor::{DType, Lane};
use std::sync::Arc;

pub(super) const OPERATORS: &[Operator] = &[Operator::new(
    "MaxPool",
    1..=1,
    &[
        "auto_pad",
        "ceil_mode",
        "dilations",
        "kernel_shape",
        "pads",
        "storage_order",
        "strides",
    ],
    max_pool,
)];

fn max_pool(program: &mut Program, call: &Call) -> Lowered {
    let given = call.input(0)?;
    let x = &convert(program, given, DType::F32);
    ensure!(
        given.dtype.is_float() || given.dtype == DType::U8,
        "input 0 must hold floats or u8, not {}",
        given.dtype
    );
    let (slides, order) = (pool_slides(call, x)?, channels_last(x.rank()));
    let shape = output_shape(call, x.shape[0], &slides, x.shape[1])?;
    let pool = MaxPool {
        windows: Arc::new(Windows::new(&slides, &reads(call, &slides)?)),
        channels: x.shape[1],
    };
    let indices = Indices {
        pool: pool.clone(),
        reversed_axes: call
            .flag("storage_order", false)?
            .then(|| x.shape[2..].to_vec()),
    };

    // A ReLU before the pool is moved after it. That gives the same values and gradients, and works
    // on far fewer elements.
    let relu = program
        .producer(x.buffer)
        .filter(|step| step.kernel_as::<Map<Relu>>().is_some() && call.output_count == 1);
    let before_relu = relu.map(|step| step.inputs[0]);
    let image = program.arrange(&x.with_buffer(before_relu.unwrap_or(x.buffer)), &order);
    let [mut pooled, winners] = [(); 2].map(|()| program.add_buffer(Lane::Float, &shape));
    if program.is_training || call.output_count > 1 {
        program.push(pool, &[image], &[pooled, winners]);
    } else {
        program.push(Maxima(pool), &[image], &[pooled]);
    }
    if before_relu.is_some() {
        pooled = program.map(Relu, pooled);
    }
    let indices = program.emit(indices, &[winners], Lane::Int, &shape);
    let pooled = program.value_in(pooled, x.dtype, &order);
    Ok(vec![
        convert(program, &pooled, given.dtype),
        program.value_in(indices, DType::I64, &order),
    ])
}
