//! Writes slices into a copy of a buffer, one after the other.

use crate::cpu::math;
use crate::error::Result;
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::{Lane, Word};

/// What an update makes of the value that it meets.
#[derive(Clone, Copy)]
pub enum Merge {
    Replace,
    Add,
    Multiply,
    Larger,
    Smaller,
}

impl Merge {
    fn floats(self, old: f32, update: f32) -> f32 {
        match self {
            Self::Replace => update,
            Self::Add => old + update,
            Self::Multiply => old * update,
            Self::Larger => math::max(old, update),
            Self::Smaller => math::min(old, update),
        }
    }

    fn integers(self, old: i64, update: i64) -> i64 {
        match self {
            Self::Replace => update,
            Self::Add => old.wrapping_add(update),
            Self::Multiply => old.wrapping_mul(update),
            Self::Larger => old.max(update),
            Self::Smaller => old.min(update),
        }
    }

    /// The gradients of the old value and of the update. A tie gets half, as in `Max`.
    fn chain(self, gradient: f32, old: f32, update: f32) -> [f32; 2] {
        match self {
            Self::Add => [gradient; 2],
            Self::Multiply => [gradient * update, gradient * old],
            Self::Larger | Self::Smaller if old == update => [0.5 * gradient; 2],
            Self::Larger if old > update => [gradient, 0.0],
            Self::Smaller if old < update => [gradient, 0.0],
            _ => [0.0, gradient],
        }
    }
}

/// `x` after each slice of `updates` has gone to the slice that `places` names. A slice has `inner`
/// elements, and the places come from [`Locate`](super::gather::Locate), which has checked them.
pub fn scatter(
    program: &mut Program,
    [x, places, updates]: [BufferId; 3],
    inner: usize,
    merge: Merge,
) -> BufferId {
    let lane = program.lane(x);
    let outputs = [x, updates].map(|like| program.add_buffer(lane, &program.shape(like)));
    let kernel = Scatter { inner, merge, lane };
    program.push(kernel, &[x, places, updates], &outputs);
    outputs[0]
}

/// Its second output is the value that each update met, which the gradients need.
#[derive(Clone, Copy)]
struct Scatter {
    inner: usize,
    merge: Merge,
    lane: Lane,
}

impl Scatter {
    /// Where an element of the updates goes.
    fn target(self, places: &[i64], element: usize) -> usize {
        places[element / self.inner] as usize * self.inner + element % self.inner
    }

    fn write<T: Word>(self, inputs: Inputs, mut outputs: Outputs, merge: fn(Merge, T, T) -> T) {
        let (result, met) = (outputs.take::<T>(), outputs.take::<T>());
        result.copy_from_slice(inputs.get(0));
        let places = inputs.get(1);
        for (element, &update) in inputs.get::<T>(2).iter().enumerate() {
            let value = &mut result[self.target(places, element)];
            met[element] = *value;
            *value = merge(self.merge, *value, update);
        }
    }
}

impl Kernel for Scatter {
    fn run(&self, _: &Context, inputs: Inputs, outputs: Outputs) -> Result<()> {
        match self.lane {
            Lane::Float => self.write(inputs, outputs, Merge::floats),
            Lane::Int => self.write(inputs, outputs, Merge::integers),
        }
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let (places, updates, met) = (flow.inputs[1], flow.inputs[2], flow.outputs[1]);
        let outputs = [flow.inputs[0], updates]
            .map(|like| program.add_buffer(Lane::Float, &program.shape(like)));
        let inputs = [flow.gradient(), places, updates, met];
        program.push(ScatterGradient(*self), &inputs, &outputs);
        Ok(vec![Some(outputs[0]), None, Some(outputs[1])])
    }
}

/// Goes back through the updates, from the last.
struct ScatterGradient(Scatter);

impl Kernel for ScatterGradient {
    fn run(&self, _: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (of_x, of_updates) = (outputs.take::<f32>(), outputs.take::<f32>());
        let (places, updates, met) = (inputs.get(1), inputs.get::<f32>(2), inputs.get::<f32>(3));
        of_x.copy_from_slice(inputs.get(0));
        for element in (0..updates.len()).rev() {
            let at = self.0.target(places, element);
            [of_x[at], of_updates[element]] =
                self.0.merge.chain(of_x[at], met[element], updates[element]);
        }
        Ok(())
    }
}
