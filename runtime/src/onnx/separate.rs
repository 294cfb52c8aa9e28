//! Tries whether a graph keeps its samples apart, where its ops alone do not show that.

use crate::error::{Error, Result};
use crate::random::Stream;
use crate::{AnchorKind, DataFlow, Graph, InferenceSession, Local, SessionOptions};
use ndarray::{ArrayD, Axis};

/// A sample's results may differ by this share of the largest, from one place in a batch to another.
const TOLERANCE: f32 = 1e-4;

/// Whether each result of `graph` has a row for each sample, which depends neither on the other
/// samples nor on its place among them. Made-up samples are run twice, moved along by one place.
pub(super) fn stay_apart(graph: &Graph) -> Result<bool> {
    let rows = graph.batch_size();
    let has_rows = |id: &crate::TensorId| graph.tensors[id.index].shape.first() == Some(&rows);
    if !graph.outputs().iter().all(has_rows) || rows == 1 {
        return Ok(graph.outputs().iter().all(has_rows));
    }
    let [before, after] = match results(graph) {
        Ok(both) => both,
        Err(error @ Error::OutOfMemory(_)) => return Err(error),
        Err(_) => return Ok(false),
    };
    Ok(before.iter().zip(&after).all(|(before, after)| {
        let finite = before.iter().filter(|value| value.is_finite());
        let slack = TOLERANCE * finite.fold(0f32, |most, value| most.max(value.abs()));
        let mut pairs = before
            .axis_iter(Axis(0))
            .skip(1)
            .zip(after.axis_iter(Axis(0)));
        pairs.all(|(old, new)| {
            old.iter()
                .zip(&new)
                .all(|(a, b)| a == b || (a - b).abs() <= slack)
        })
    }))
}

/// The outputs for the samples 0, 1, 2, … and for the samples 1, 2, 3, ….
fn results(graph: &Graph) -> Result<[Vec<ArrayD<f32>>; 2]> {
    let anchor = |flow: DataFlow, &id| flow.anchor(id, AnchorKind::All);
    let flow = graph.outputs().iter().fold(DataFlow::new(1), anchor);
    let mut session = InferenceSession::new(graph, flow, SessionOptions::default(), Local::new(1))?;
    let mut run = |first_sample: usize| -> Result<Vec<_>> {
        for (input, number) in graph.inputs().zip(0..) {
            let width = match input.shape.split_first() {
                Some((&rows, row)) if rows == graph.batch_size() => row.iter().product(),
                _ => 0,
            };
            let stream = Stream::new(&[number]);
            let draws = (first_sample * width..).map(|at| stream.bits(at as u32));
            if input.dtype.is_float() {
                let room = session.input_mut::<f32>(input.id)?.iter_mut();
                room.zip(draws)
                    .for_each(|(value, bits)| *value = bits as f32 / u32::MAX as f32);
            } else {
                // These suit any vocabulary and any mask. Each row starts with 1, so none is all masked.
                let room = session.input_mut::<i64>(input.id)?.iter_mut().enumerate();
                for ((at, value), bits) in room.zip(draws) {
                    *value = if width > 1 && at % width == 0 {
                        1
                    } else {
                        (bits >> 31).into()
                    };
                }
            }
        }
        session.run()?;
        let outputs = graph.outputs().iter();
        outputs
            .map(|&id| Ok(session.anchor(id)?.to_f32()))
            .collect()
    };
    Ok([run(0)?, run(1)?])
}
