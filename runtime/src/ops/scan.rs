//! Ops that go along one axis in order: running sums, and the places of extremes.

use super::arithmetic::wrapped;
use super::call::resolve_axis;
use super::{Call, Lowered, Operator};
use crate::error::{Result, ensure};
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program, Word};
use crate::tensor::{DType, Lane};
use std::cmp::Ordering;

const SEARCH_ATTRIBUTES: &[&str] = &["axis", "keepdims", "select_last_index"];

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("ArgMax", 1..=1, SEARCH_ATTRIBUTES, |program, call| {
        search(program, call, Ordering::Greater)
    }),
    Operator::new("ArgMin", 1..=1, SEARCH_ATTRIBUTES, |program, call| {
        search(program, call, Ordering::Less)
    }),
    Operator::new("CumSum", 2..=2, &["exclusive", "reverse"], running_sum),
];

/// The middle axis of `[outer, len, inner]`.
#[derive(Clone, Copy)]
struct Lines {
    len: usize,
    inner: usize,
    lane: Lane,
}

impl Lines {
    fn new(shape: &[usize], axis: usize, lane: Lane) -> Self {
        Self {
            len: shape[axis],
            inner: shape[axis + 1..].iter().product(),
            lane,
        }
    }

    /// The offset of a position on a line.
    fn at(self, line: usize, position: usize) -> usize {
        (line / self.inner * self.len + position) * self.inner + line % self.inner
    }
}

fn running_sum(program: &mut Program, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let axis = resolve_axis(call.constant_int(1)?.unwrap_or(0), x.rank())?;
    let (shape, lane) = (program.shape(x.buffer), x.dtype.lane());
    let kernel = RunningSum {
        lines: Lines::new(&shape, x.buffer_axis(axis), lane),
        exclusive: call.flag("exclusive", false)?,
        reverse: call.flag("reverse", false)?,
    };
    let sums = x.with_buffer(program.emit(kernel, &[x.buffer], lane, &shape));
    Ok(vec![wrapped(program, sums)])
}

#[derive(Clone, Copy)]
struct RunningSum {
    lines: Lines,
    exclusive: bool,
    reverse: bool,
}

impl RunningSum {
    fn accumulate<T: Word>(&self, x: &[T], sums: &mut [T], add: impl Fn(T, T) -> T) {
        let len = self.lines.len;
        for line in 0..x.len() / len {
            let mut total = T::default();
            for step in 0..len {
                let at = self
                    .lines
                    .at(line, if self.reverse { len - 1 - step } else { step });
                let before = total;
                total = add(total, x[at]);
                sums[at] = if self.exclusive { before } else { total };
            }
        }
    }
}

impl Kernel for RunningSum {
    fn run(&self, _: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        match self.lines.lane {
            Lane::Float => self.accumulate(inputs.get(0), outputs.take(), |a: f32, b| a + b),
            Lane::Int => self.accumulate(inputs.get(0), outputs.take(), i64::wrapping_add),
        }
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let mirrored = Self {
            reverse: !self.reverse,
            ..*self
        };
        let shape = program.shape(flow.inputs[0]);
        Ok(vec![Some(program.emit(
            mirrored,
            &[flow.gradient()],
            Lane::Float,
            &shape,
        ))])
    }
}

fn search(program: &mut Program, call: &Call, better: Ordering) -> Lowered {
    let x = call.input(0)?;
    let axis = resolve_axis(call.int("axis", 0)?, x.rank())?;
    ensure!(x.shape[axis] > 0, "axis {axis} is empty");
    let kernel = Search {
        lines: Lines::new(&x.shape, axis, x.dtype.lane()),
        better,
        takes_last: call.flag("select_last_index", false)?,
    };
    let mut shape = x.shape.clone();
    shape.splice(axis..=axis, call.flag("keepdims", true)?.then_some(1));
    let dense = program.dense(x);
    let places = program.emit(kernel, &[dense], Lane::Int, &shape);
    Ok(vec![program.value(places, DType::I64)])
}

struct Search {
    lines: Lines,
    better: Ordering,
    takes_last: bool,
}

impl Search {
    fn find<T: Word + PartialOrd>(&self, x: &[T], places: &mut [i64]) {
        for (line, place) in places.iter_mut().enumerate() {
            let value = |position| x[self.lines.at(line, position)];
            let best = (1..self.lines.len).fold(0, |best, position| {
                let wins = match value(position).partial_cmp(&value(best)) {
                    Some(Ordering::Equal) => self.takes_last,
                    Some(ordering) => ordering == self.better,
                    // The first NaN wins, as in NumPy.
                    None => value(best).partial_cmp(&value(best)).is_some(),
                };
                if wins { position } else { best }
            });
            *place = best as i64;
        }
    }
}

impl Kernel for Search {
    fn run(&self, _: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        match self.lines.lane {
            Lane::Float => self.find::<f32>(inputs.get(0), outputs.take()),
            Lane::Int => self.find::<i64>(inputs.get(0), outputs.take()),
        }
        Ok(())
    }
}
