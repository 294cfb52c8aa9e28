//! Padding, one axis at a time.

use super::call::resolve_axes;
use super::{Call, Lowered, Operator};
use crate::error::{Result, ensure};
use crate::kernels::gather::take;
use crate::program::{BufferId, Program};
use crate::tensor::{MAX_ELEMENTS, Tensor};
use ndarray::Array1;

pub(super) const OPERATORS: &[Operator] = &[Operator::new("Pad", 2..=4, &["mode"], pad)];

fn pad(program: &mut Program, call: &Call) -> Lowered {
    let (x, pads) = (call.input(0)?, call.constant_ints(1)?.unwrap_or_default());
    let axes = call
        .constant_ints(3)?
        .unwrap_or_else(|| (0..x.rank() as i64).collect());
    let most = MAX_ELEMENTS as u64;
    ensure!(
        pads.len() == 2 * axes.len() && pads.iter().all(|pad| pad.unsigned_abs() <= most),
        "it needs two sizes for each of {} axes, not {pads:?}",
        axes.len()
    );
    let mode = call.choice("mode", &["constant", "edge", "reflect", "wrap"])?;
    let filler = match call.optional(2) {
        Some(value) => {
            let fits = value.len() == 1 && value.dtype == x.dtype;
            ensure!(fits, "input 2 must be one {}", x.dtype);
            program.reshaped(value, &[]).buffer
        }
        None => program.whole_number(0, x.dtype.lane()),
    };
    let mut padded = x.buffer;
    for (index, axis) in resolve_axes(&axes, x.rank())?.into_iter().enumerate() {
        let (sides, axis) = ([pads[index], pads[axes.len() + index]], x.buffer_axis(axis));
        let added = sides.map(|side| side.max(0) as usize);
        let mut shape = program.shape(padded);
        shape[axis] += added[0] + added[1];
        call.checked_len(&shape)?;
        padded = if added == [0, 0] {
            crop(program, padded, axis, sides)?
        } else if mode == "constant" {
            let surrounded = surround(program, padded, axis, added, filler);
            crop(program, surrounded, axis, sides)?
        } else {
            let cropped = crop(program, padded, axis, sides)?;
            extend(program, cropped, axis, added, mode)?
        };
    }
    Ok(vec![program.value_in(padded, x.dtype, &x.order)])
}

/// Shortens `axis` at each end whose entry in `sides` is negative.
fn crop(program: &mut Program, x: BufferId, axis: usize, sides: [i64; 2]) -> Result<BufferId> {
    let ([before, after], size) = (
        sides.map(|side| (-side).max(0) as usize),
        program.shape(x)[axis],
    );
    ensure!(
        before + after <= size,
        "it takes more off an axis than its {size} positions"
    );
    Ok(program.narrow(x, axis, before..size - after))
}

fn surround(
    program: &mut Program,
    x: BufferId,
    axis: usize,
    sides: [usize; 2],
    filler: BufferId,
) -> BufferId {
    let [before, after] = sides.map(|side| {
        let mut shape = program.shape(x);
        shape[axis] = side;
        program.expand(filler, &shape)
    });
    program.join(&[before, x, after], axis)
}

/// Pads with elements of `x` itself.
fn extend(
    program: &mut Program,
    x: BufferId,
    axis: usize,
    sides: [usize; 2],
    mode: &str,
) -> Result<BufferId> {
    let size = program.shape(x)[axis] as i64;
    ensure!(size > 0, "an empty axis has nothing to repeat");
    let period = (2 * size - 2).max(1);
    let sources = (-(sides[0] as i64)..size + sides[1] as i64).map(|at| match mode {
        "edge" => at.clamp(0, size - 1),
        "wrap" => at.rem_euclid(size),
        _ => at.rem_euclid(period).min(period - at.rem_euclid(period)),
    });
    let sources = program.constant(Tensor::from(Array1::from_iter(sources)));
    Ok(take(program, x, axis, sources))
}
