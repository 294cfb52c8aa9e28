//! Elementwise work on integers and masks. It is rare and small, so it calls a function for each
//! element rather than being compiled for each function.

use super::elementwise::broadcast_walk;
use crate::cpu::walk::Walk;
use crate::error::Result;
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::{DType, Lane, Tensor, Word};

struct ToInteger<T> {
    function: fn(T, T) -> i64,
    walk: Walk<2>,
}

impl<T: Word> Kernel for ToInteger<T> {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (a, b, [step_a, step_b]) = (inputs.get(0), inputs.get(1), self.walk.steps());
        context.split_weighted(outputs.take::<i64>(), 1, 4, |start, chunk| {
            for (range, [from_a, from_b]) in self.walk.runs(start, chunk.len()) {
                for (index, y) in (0..).zip(&mut chunk[range]) {
                    let (at_a, at_b) = (from_a + index * step_a, from_b + index * step_b);
                    *y = (self.function)(a[at_a as usize], b[at_b as usize]);
                }
            }
        });
        Ok(())
    }
}

/// Takes input 1 where input 0 is not zero, and input 2 elsewhere.
struct Select {
    walk: Walk<3>,
    lane: Lane,
}

impl Select {
    fn pick<T: Word>(&self, context: &Context, inputs: Inputs, output: &mut [T]) {
        let (mask, yes, no) = (inputs.get::<i64>(0), inputs.get(1), inputs.get(2));
        let steps = self.walk.steps();
        context.split(output, 1, |start, chunk| {
            for (range, starts) in self.walk.runs(start, chunk.len()) {
                for (index, y) in (0..).zip(&mut chunk[range]) {
                    let at = |operand: usize| (starts[operand] + index * steps[operand]) as usize;
                    *y = if mask[at(0)] != 0 {
                        yes[at(1)]
                    } else {
                        no[at(2)]
                    };
                }
            }
        });
    }
}

impl Kernel for Select {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        match self.lane {
            Lane::Float => self.pick::<f32>(context, inputs, outputs.take()),
            Lane::Int => self.pick::<i64>(context, inputs, outputs.take()),
        }
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let (mask, gradient, zero) = (flow.inputs[0], flow.gradient(), program.scalar(0.0));
        let mut gradient_of = |yes, no, input: usize| {
            let full = program.select(mask, yes, no);
            Some(program.sum_to(full, &program.shape(flow.inputs[input])))
        };
        Ok(vec![
            None,
            gradient_of(gradient, zero, 1),
            gradient_of(zero, gradient, 2),
        ])
    }
}

/// Writes 0, 1, 2, …
struct Count;

impl Kernel for Count {
    fn run(&self, _: &Context, _: Inputs, mut outputs: Outputs) -> Result<()> {
        for (number, y) in (0i64..).zip(outputs.take()) {
            *y = number;
        }
        Ok(())
    }
}

impl Program {
    /// `function` of each pair of integers. The caller has checked that the shapes broadcast.
    pub fn zip_integers(
        &mut self,
        function: fn(i64, i64) -> i64,
        a: BufferId,
        b: BufferId,
    ) -> BufferId {
        self.zip_to_integers(function, a, b)
    }

    /// [`zip_integers`](Self::zip_integers) for floats, with integer results.
    pub fn compare_floats(
        &mut self,
        function: fn(f32, f32) -> i64,
        a: BufferId,
        b: BufferId,
    ) -> BufferId {
        self.zip_to_integers(function, a, b)
    }

    fn zip_to_integers<T: Word>(
        &mut self,
        function: fn(T, T) -> i64,
        a: BufferId,
        b: BufferId,
    ) -> BufferId {
        let (shape, walk) = broadcast_walk([a, b].map(|operand| self.shape(operand)));
        self.emit(ToInteger { function, walk }, &[a, b], Lane::Int, &shape)
    }

    /// `yes` where `mask` is not zero, and `no` elsewhere. The shapes must broadcast.
    pub fn select(&mut self, mask: BufferId, yes: BufferId, no: BufferId) -> BufferId {
        let (inputs, lane) = ([mask, yes, no], self.lane(yes));
        let (shape, walk) = broadcast_walk(inputs.map(|operand| self.shape(operand)));
        self.emit(Select { walk, lane }, &inputs, lane, &shape)
    }

    /// The integers from 0, in `shape`.
    pub fn count(&mut self, shape: &[usize]) -> BufferId {
        self.emit(Count, &[], Lane::Int, shape)
    }

    pub fn integer(&mut self, value: i64) -> BufferId {
        self.constant(Tensor::from(ndarray::arr0(value)))
    }

    /// The least and the greatest value of `dtype`, as scalars.
    pub fn limits(&mut self, dtype: DType) -> [BufferId; 2] {
        let limits = match dtype {
            DType::F32 | DType::F16 => {
                return [-1.0, 1.0].map(|sign| self.scalar(sign * f32::INFINITY));
            }
            DType::I64 => [i64::MIN, i64::MAX],
            DType::I32 => [i32::MIN, i32::MAX].map(i64::from),
            DType::U8 => [0, 255],
            DType::Bool => [0, 1],
        };
        limits.map(|limit| self.integer(limit))
    }

    /// A scalar in `lane`.
    pub fn whole_number(&mut self, value: i64, lane: Lane) -> BufferId {
        match lane {
            Lane::Float => self.scalar(value as f32),
            Lane::Int => self.integer(value),
        }
    }
}
