//! Kernels that go along one axis in order: running sums, and the places of extremes.

use crate::error::Result;
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::{Lane, Word};
use std::cmp::Ordering;

/// The middle axis of `[outer, len, inner]`.
#[derive(Clone, Copy)]
pub struct Lines {
    len: usize,
    inner: usize,
    lane: Lane,
}

impl Lines {
    pub fn new(shape: &[usize], axis: usize, lane: Lane) -> Self {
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

#[derive(Clone, Copy)]
pub struct RunningSum {
    pub lines: Lines,
    pub exclusive: bool,
    pub reverse: bool,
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

pub struct Search {
    pub lines: Lines,
    pub better: Ordering,
    pub takes_last: bool,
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

/// Writes the places of the `count` best values of each line, from the best on. Of equal values the
/// first is better, and a NaN is above every number. The second output is room for one line.
pub struct Rank {
    pub lines: Lines,
    pub count: usize,
    pub largest: bool,
}

impl Rank {
    fn find<T: Word + PartialOrd>(&self, x: &[T], places: &mut [i64], room: &mut [i64]) {
        let ranked = Lines {
            len: self.count,
            ..self.lines
        };
        for line in 0..places.len() / self.count {
            let order = |a: &i64, b: &i64| {
                let [left, right] = [a, b].map(|&place| x[self.lines.at(line, place as usize)]);
                let is_nan = |value: T| value.partial_cmp(&value).is_none();
                let rising = left.partial_cmp(&right);
                let rising = rising.unwrap_or_else(|| is_nan(left).cmp(&is_nan(right)));
                (if self.largest {
                    rising.reverse()
                } else {
                    rising
                })
                .then(a.cmp(b))
            };
            room.iter_mut().zip(0..).for_each(|(place, at)| *place = at);
            room.select_nth_unstable_by(self.count - 1, order);
            room[..self.count].sort_unstable_by(order);
            for (rank, &place) in room[..self.count].iter().enumerate() {
                places[ranked.at(line, rank)] = place;
            }
        }
    }
}

impl Kernel for Rank {
    fn run(&self, _: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (places, room) = (outputs.take(), outputs.take());
        match self.lines.lane {
            _ if self.count == 0 => {}
            Lane::Float => self.find::<f32>(inputs.get(0), places, room),
            Lane::Int => self.find::<i64>(inputs.get(0), places, room),
        }
        Ok(())
    }
}
