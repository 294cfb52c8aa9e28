//! Resizing, one axis at a time. This file works out which positions each new one is made from.

use super::call::resolve_axes;
use super::{Call, Lowered, Operator};
use crate::error::{Result, ensure, invalid};
use crate::kernels::gather::take;
use crate::kernels::resample::{Taps, resample};
use crate::program::{BufferId, Program, Value};
use crate::tensor::Tensor;
use ndarray::Array1;

pub(super) const OPERATORS: &[Operator] = &[Operator::new(
    "Resize",
    1..=4,
    &[
        "antialias",
        "axes",
        "coordinate_transformation_mode",
        "cubic_coeff_a",
        "exclude_outside",
        "extrapolation_value",
        "keep_aspect_ratio_policy",
        "mode",
        "nearest_mode",
    ],
    resize,
)];

const CROP: &str = "tf_crop_and_resize";
const TRANSFORMS: [&str; 7] = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    CROP,
];
const ROUNDINGS: [&str; 4] = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"];

/// What happens to one axis.
struct Stretch {
    axis: usize,
    old: usize,
    new: usize,
    /// It may differ from `new / old`, since `new` is rounded.
    scale: f64,
    /// The start and the end of the part that a crop keeps, from 0 to 1.
    region: [f64; 2],
}

fn resize(program: &mut Program, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let mode = call.choice("mode", &["nearest", "linear", "cubic"])?;
    let transform = call.choice("coordinate_transformation_mode", &TRANSFORMS)?;
    ensure!(
        mode == "nearest" || x.dtype.is_float(),
        "only the mode `nearest` resizes integers"
    );
    let (mut result, mut beyond) = (x.buffer, Vec::new());
    for stretch in stretches(call, x, transform == CROP)? {
        let (axis, mut shape) = (x.buffer_axis(stretch.axis), program.shape(result));
        shape[axis] = stretch.new;
        call.checked_len(&shape)?;
        let places = Vec::from_iter((0..stretch.new).map(|at| stretch.source(transform, at)));
        if stretch.new == stretch.old && places.iter().zip(0..).all(|(&a, b)| a == f64::from(b)) {
            continue;
        }
        result = if mode == "nearest" {
            let rounding = call.choice("nearest_mode", &ROUNDINGS)?;
            let sources = places.iter().map(|&place| stretch.nearest(rounding, place));
            let sources = integers(program, sources);
            take(program, result, axis, sources)
        } else {
            let filter = Filter::new(call, mode, &stretch)?;
            let taps = places.iter().map(|&place| filter.taps(place, stretch.old));
            resample(program, result, axis, taps.collect())
        };
        if transform == CROP {
            let inside = 0.0..=(stretch.old - 1) as f64;
            let mask = integers(
                program,
                places.iter().map(|it| (!inside.contains(it)).into()),
            );
            shape.fill(1);
            shape[axis] = stretch.new;
            beyond.push(program.reshape(mask, &shape));
        }
    }
    for mask in beyond {
        let filler = match call.float("extrapolation_value", 0.0)? {
            value if x.dtype.is_float() => program.scalar(value),
            value => program.integer(value as i64),
        };
        result = program.select(mask, filler, result);
    }
    Ok(vec![program.value_in(result, x.dtype, &x.order)])
}

fn integers(program: &mut Program, values: impl Iterator<Item = i64>) -> BufferId {
    program.constant(Tensor::from(Array1::from_iter(values)))
}

fn stretches(call: &Call, x: &Value, crops: bool) -> Result<Vec<Stretch>> {
    let axes = match call.ints("axes")? {
        Some(axes) => resolve_axes(axes, x.rank())?,
        None => (0..x.rank()).collect(),
    };
    let old = Vec::from_iter(axes.iter().map(|&axis| x.shape[axis]));
    ensure!(!old.contains(&0), "it cannot resize an empty axis");
    let (new, scales) = sizes_and_scales(call, &old)?;
    let count = axes.len();
    let region = match crops {
        true => call.constant_floats(1)?.unwrap_or_default(),
        false => [vec![0.0; count], vec![1.0; count]].concat(),
    };
    ensure!(
        region.len() == 2 * count && region.iter().all(|edge| edge.abs() < 1e6),
        "its region needs a start and an end for each of {count} axes"
    );
    let stretch = |index: usize| Stretch {
        axis: axes[index],
        old: old[index],
        new: new[index],
        scale: scales[index],
        region: [region[index].into(), region[count + index].into()],
    };
    Ok((0..count).map(stretch).collect())
}

/// Older opsets give an empty tensor for the one of the two inputs that is left out.
fn sizes_and_scales(call: &Call, old: &[usize]) -> Result<(Vec<usize>, Vec<f64>)> {
    let scales = call.constant_floats(2)?.unwrap_or_default();
    let sizes = call.constant_ints(3)?.unwrap_or_default();
    let misfit = || {
        invalid!(
            "it needs a positive scale or size for each of {} axes",
            old.len()
        )
    };
    if scales.len() == old.len() && sizes.is_empty() {
        // As in ONNX Runtime, the product is rounded to f32 first, so that 0.7 × 10 is 7.
        let new = old
            .iter()
            .zip(&scales)
            .map(|(&size, scale)| (size as f32 * scale) as usize);
        let new = Some(Vec::from_iter(new)).filter(|new| !new.contains(&0));
        return Ok((
            new.ok_or_else(misfit)?,
            scales.into_iter().map(f64::from).collect(),
        ));
    }
    if sizes.len() != old.len() || !scales.is_empty() || sizes.iter().any(|&size| size <= 0) {
        return Err(misfit());
    }
    let scales = sizes
        .iter()
        .zip(old)
        .map(|(&new, &old)| new as f64 / old as f64);
    let policies = ["stretch", "not_larger", "not_smaller"];
    let common = match call.choice("keep_aspect_ratio_policy", &policies)? {
        "stretch" => {
            return Ok((
                sizes.iter().map(|&size| size as usize).collect(),
                scales.collect(),
            ));
        }
        "not_larger" => scales.fold(f64::INFINITY, f64::min),
        _ => scales.fold(0.0, f64::max),
    };
    let new = old
        .iter()
        .map(|&size| (common * size as f64).round() as usize);
    Ok((new.collect(), vec![common; old.len()]))
}

impl Stretch {
    /// Where the new position `at` lies among the old ones.
    fn source(&self, transform: &str, at: usize) -> f64 {
        let (at, old, new, [start, end]) =
            (at as f64, self.old as f64, self.new as f64, self.region);
        // Where the scale is a ratio of the sizes, dividing last keeps whole and half places exact.
        let unscaled = |place: f64| match self.scale == new / old {
            true => place * old / new,
            false => place / self.scale,
        };
        let (centred, unrounded) = (unscaled(at + 0.5) - 0.5, old * self.scale);
        match transform {
            "asymmetric" => unscaled(at),
            "tf_half_pixel_for_nn" => unscaled(at + 0.5),
            "half_pixel_symmetric" => centred + old / 2.0 * (1.0 - new / unrounded),
            "align_corners" | "pytorch_half_pixel" if self.new == 1 => 0.0,
            "align_corners" => at * (old - 1.0) / (new - 1.0),
            CROP if self.new == 1 => (start + end) * (old - 1.0) / 2.0,
            CROP => start * (old - 1.0) + at * (end - start) * (old - 1.0) / (new - 1.0),
            _ => centred,
        }
    }

    fn nearest(&self, rounding: &str, place: f64) -> i64 {
        let rounded = match rounding {
            "floor" => place.floor(),
            "ceil" => place.ceil(),
            "round_prefer_ceil" => (place + 0.5).floor(),
            _ => (place - 0.5).ceil(),
        };
        (rounded as i64).clamp(0, self.old as i64 - 1)
    }
}

/// The weight of an old position, by its distance from the new one.
struct Filter {
    /// The cubic's coefficient, or `None` for a triangle.
    cubic: Option<f64>,
    /// Against aliasing, distances shrink by this factor.
    shrink: f64,
    excludes_outside: bool,
}

impl Filter {
    fn new(call: &Call, mode: &str, stretch: &Stretch) -> Result<Self> {
        let coefficient = call.float("cubic_coeff_a", -0.75)?.into();
        let smooths = call.flag("antialias", false)?;
        Ok(Self {
            cubic: (mode == "cubic").then_some(coefficient),
            shrink: if smooths { stretch.scale.min(1.0) } else { 1.0 },
            excludes_outside: call.flag("exclude_outside", false)?,
        })
    }

    fn weight(&self, distance: f64) -> f64 {
        let x = (distance * self.shrink).abs();
        match self.cubic {
            None => (1.0 - x).max(0.0),
            Some(a) if x < 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            Some(a) if x < 2.0 => a * (((x - 5.0) * x + 8.0) * x - 4.0),
            Some(_) => 0.0,
        }
    }

    /// A position beyond an axis of `size` stands for the nearest one within it.
    fn taps(&self, place: f64, size: usize) -> Taps {
        let reach = if self.cubic.is_some() { 2.0 } else { 1.0 } / self.shrink;
        let last = size as i64 - 1;
        let sources = (place - reach).ceil() as i64..=(place + reach).floor() as i64;
        let sources =
            sources.filter(|source| !self.excludes_outside || (0..=last).contains(source));
        let taps =
            sources.map(|source| (source.clamp(0, last), self.weight(source as f64 - place)));
        let taps = Vec::from_iter(taps.filter(|&(_, weight)| weight != 0.0));
        let total: f64 = taps.iter().map(|(_, weight)| weight).sum();
        let share = |&(source, weight): &(i64, f64)| (source as usize, (weight / total) as f32);
        taps.iter().map(share).collect()
    }
}
