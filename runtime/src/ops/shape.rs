//! Ops that only relabel or reorder elements.

use super::call::{resolve_axes, resolve_axis};
use super::window::channels_last;
use super::{Call, Lowered, Operator};
use crate::error::{ensure, invalid};
use crate::program::Program;
use crate::tensor::checked_len;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new(
        "DepthToSpace",
        1..=1,
        &["blocksize", "mode"],
        depth_to_space,
    ),
    Operator::new("Flatten", 1..=1, &["axis"], flatten),
    Operator::new("Identity", 1..=1, &[], |_, call| {
        Ok(vec![call.input(0)?.clone()])
    }),
    Operator::new("Reshape", 2..=2, &["allowzero"], reshape),
    Operator::new("Squeeze", 1..=2, &["axes"], squeeze),
    Operator::new("Transpose", 1..=1, &["perm"], transpose),
    Operator::new("Unsqueeze", 1..=2, &["axes"], unsqueeze),
];

fn depth_to_space(program: &mut Program, call: &Call) -> Lowered {
    let (x, block) = (call.input(0)?, call.count("blocksize", 0, 1)?);
    let [batch, depth, height, width] = x.shape[..] else {
        return Err(invalid!(
            "it needs an image of [batch, channels, height, width]"
        ));
    };
    ensure!(
        depth > 0 && depth.is_multiple_of(block * block),
        "its {depth} channels do not fill blocks of {block} by {block}"
    );
    let channels = depth / (block * block);
    // From one image that has its channels last to another, as convolutions want them.
    let (within_pixel, order) = match call.choice("mode", &["DCR", "CRD"])? {
        "DCR" => ([block, block, channels], [0, 1, 3, 2, 4, 5]),
        _ => ([channels, block, block], [0, 1, 4, 2, 5, 3]),
    };
    let pixels = program.arrange(x, &channels_last(4));
    let blocks = program.reshape(pixels, &[[batch, height, width], within_pixel].concat());
    let spread = program.permute(blocks, &order);
    let image = program.reshape(spread, &[batch, height * block, width * block, channels]);
    Ok(vec![program.value_in(image, x.dtype, &channels_last(4))])
}

fn flatten(program: &mut Program, call: &Call) -> Lowered {
    let (x, axis) = (call.input(0)?, call.int("axis", 1)?);
    let axis = if axis == x.rank() as i64 {
        x.rank()
    } else {
        resolve_axis(axis, x.rank())?
    };
    let (outer, inner) = x.shape.split_at(axis);
    Ok(vec![program.reshaped(
        x,
        &[outer.iter().product(), inner.iter().product()],
    )])
}

fn reshape(program: &mut Program, call: &Call) -> Lowered {
    let (x, wanted) = (call.input(0)?, call.constant_ints(1)?.unwrap_or_default());
    let zero_copies = !call.flag("allowzero", false)?;
    let misfit = || invalid!("its {} elements do not fit the shape {wanted:?}", x.len());
    let mut shape = Vec::new();
    for (axis, &size) in wanted.iter().enumerate() {
        shape.push(match size {
            0 if zero_copies => *x.shape.get(axis).ok_or_else(misfit)?,
            -1 => 1,
            _ => usize::try_from(size).map_err(|_| misfit())?,
        });
    }
    let known = checked_len(&shape)?;
    let open: Vec<usize> = (0..shape.len())
        .filter(|&axis| wanted[axis] == -1)
        .collect();
    if let [axis] = open[..] {
        shape[axis] = x.len().checked_div(known).ok_or_else(misfit)?;
    }
    if open.len() > 1 || checked_len(&shape)? != x.len() {
        return Err(misfit());
    }
    // An image whose pixels become a row of tokens keeps its channels last.
    if x.rank() > 3
        && x.order == channels_last(x.rank())
        && shape.len() == 3
        && shape[..2] == x.shape[..2]
    {
        let tokens = program.reshape(x.buffer, &[shape[0], shape[2], shape[1]]);
        return Ok(vec![program.value_in(tokens, x.dtype, &channels_last(3))]);
    }
    Ok(vec![program.reshaped(x, &shape)])
}

fn squeeze(program: &mut Program, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let units: Vec<usize> = (0..x.rank()).filter(|&axis| x.shape[axis] == 1).collect();
    let axes = call.axes(1, x.rank())?.unwrap_or_else(|| units.clone());
    ensure!(
        axes.iter().all(|axis| units.contains(axis)),
        "the axes {axes:?} must have length 1"
    );
    let kept = (0..x.rank()).filter(|axis| !axes.contains(axis));
    let shape: Vec<usize> = kept.map(|axis| x.shape[axis]).collect();
    Ok(vec![program.reshaped(x, &shape)])
}

fn unsqueeze(program: &mut Program, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let axes = call
        .named_axes(1)?
        .ok_or_else(|| invalid!("its axes are missing"))?;
    let mut axes = resolve_axes(&axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    let mut shape = x.shape.clone();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    Ok(vec![program.reshaped(x, &shape)])
}

fn transpose(_: &mut Program, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let axes = match call.ints("perm")? {
        Some(axes) => resolve_axes(axes, x.rank())?,
        None => (0..x.rank()).rev().collect(),
    };
    ensure!(
        axes.len() == x.rank(),
        "attribute `perm` must name all {} axes",
        x.rank()
    );
    Ok(vec![x.transposed(&axes)])
}
