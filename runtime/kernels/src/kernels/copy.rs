//! Kernels that move elements without changing them.

use super::reduce::add_into;
use crate::cpu::isa::vectorized;
use crate::cpu::walk::{Relocation, Walk, broadcast_strides, inverse, reorder, strides_of};
use crate::error::Result;
use crate::program::{
    Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program, Source, Step,
};
use crate::tensor::{Lane, Word};

/// The same elements under another shape. The planner removes it, so it costs nothing.
pub struct Reshape;

impl Kernel for Reshape {
    fn run(&self, context: &Context, inputs: Inputs, outputs: Outputs) -> Result<()> {
        Duplicate.run(context, inputs, outputs)
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let shape = program.shape(flow.inputs[0]);
        Ok(vec![Some(program.reshape(flow.gradient(), &shape))])
    }
}

/// A copy, which gives a tensor a gradient of its own.
pub struct Duplicate;

impl Kernel for Duplicate {
    fn run(&self, _: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        outputs.take::<u8>().copy_from_slice(inputs.get(0));
        Ok(())
    }

    fn gradients(&self, _: &mut Program, flow: &Backward) -> Gradients {
        Ok(vec![Some(flow.gradient())])
    }
}

/// Hands a micro-batch's values to the session. Sums are of floats, in the order of arrival.
#[derive(Clone, Copy, PartialEq)]
pub enum Collect {
    Latest,
    SumOverStep,
    SumOverRun,
}

impl Kernel for Collect {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let starts_over = match self {
            Self::Latest => true,
            Self::SumOverStep => context.position.accumulation == 0,
            Self::SumOverRun => context.position.accumulation == 0 && context.position.batch == 0,
        };
        if starts_over {
            return Duplicate.run(context, inputs, outputs);
        }
        context.split(outputs.take::<f32>(), 1, |start, totals| {
            vectorized!(context.isa, add_into(totals, &inputs.get(0)[start..]));
        });
        Ok(())
    }
}

/// A strided view of a buffer. A zero stride repeats elements; nothing else may overlap.
#[derive(Clone)]
pub struct Window {
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub offset: usize,
}

impl Window {
    /// The box of `shape` at `corner` in a buffer of shape `whole`.
    pub fn block(whole: &[usize], corner: &[usize], shape: &[usize]) -> Self {
        let strides = strides_of(whole);
        let offset = corner
            .iter()
            .zip(&strides)
            .map(|(&index, &stride)| index * stride as usize)
            .sum();
        Self {
            shape: shape.to_vec(),
            strides,
            offset,
        }
    }

    fn walk(&self) -> Walk<1> {
        Walk::new(&self.shape, [&self.strides])
    }
}

/// How the gradient of an [`Extract`] goes back.
enum Adjoint {
    Permute(Vec<usize>),
    Sum,
    Embed(Window),
}

/// Reads a window into a dense buffer.
pub struct Extract {
    walk: Walk<1>,
    /// The walk from the start of one run to the next.
    outer: Walk<1>,
    offset: usize,
    lane: Lane,
    adjoint: Adjoint,
}

impl Extract {
    /// Where it finds each element.
    pub fn relocation(&self) -> Option<Relocation> {
        Relocation::of(&self.walk, self.offset)
    }

    pub fn is_permutation(&self) -> bool {
        matches!(self.adjoint, Adjoint::Permute(_))
    }

    /// Interleaves `N` planes, as an image's few channels are. Their runs are too short to walk.
    fn interleave<T: Word, const N: usize>(
        &self,
        context: &Context,
        source: &[T],
        target: &mut [T],
    ) {
        let (pixels, [step]) = (&self.outer, self.walk.steps());
        context.split_weighted(target.as_chunks_mut::<N>().0, 1, N, |start, chunk| {
            for (range, [from]) in pixels.runs(start, chunk.len()) {
                let planes: [&[T]; N] = std::array::from_fn(|plane| {
                    &source[self
                        .offset
                        .wrapping_add_signed(from + plane as isize * step)..][..range.len()]
                });
                for (index, pixel) in chunk[range].iter_mut().enumerate() {
                    *pixel = planes.map(|plane| plane[index]);
                }
            }
        });
    }

    fn copy<T: Word>(&self, context: &Context, source: &[T], target: &mut [T]) {
        let [step] = self.walk.steps();
        if self.walk.run_len() == 3 && self.outer.steps() == [1] {
            return self.interleave::<T, 3>(context, source, target);
        }
        context.split(target, 1, |start, chunk| {
            for (range, [from]) in self.walk.runs(start, chunk.len()) {
                let (from, run) = (self.offset.wrapping_add_signed(from), &mut chunk[range]);
                match step {
                    0 => run.fill(source[from]),
                    1 => run.copy_from_slice(&source[from..from + run.len()]),
                    _ => {
                        for (index, element) in run.iter_mut().enumerate() {
                            *element = source[from.wrapping_add_signed(index as isize * step)];
                        }
                    }
                }
            }
        });
    }
}

impl Kernel for Extract {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        match self.lane {
            Lane::Float => self.copy::<f32>(context, inputs.get(0), outputs.take()),
            Lane::Int => self.copy::<i64>(context, inputs.get(0), outputs.take()),
        }
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let (gradient, shape) = (flow.gradient(), program.shape(flow.inputs[0]));
        Ok(vec![Some(match &self.adjoint {
            Adjoint::Permute(order) => program.permute(gradient, order),
            Adjoint::Sum => program.sum_to(gradient, &shape),
            Adjoint::Embed(window) => program.embed(gradient, window.clone(), &shape),
        })])
    }
}

/// Writes a dense buffer into a window of zeros.
struct Embed {
    window: Window,
    walk: Walk<1>,
    lane: Lane,
}

impl Embed {
    /// For long runs. Each thread passes over all of them, and copies what falls to its chunk.
    fn copy_runs<T: Word>(&self, context: &Context, source: &[T], target: &mut [T]) {
        context.split(target, 1, |start, chunk| {
            let mut done = 0;
            for (range, [to]) in self.walk.runs(0, source.len()) {
                let to = self.window.offset.wrapping_add_signed(to);
                let [from, end] =
                    [to, to + range.len()].map(|at| at.saturating_sub(start).min(chunk.len()));
                if from < end {
                    chunk[done.min(from)..from].fill(T::default());
                    chunk[from..end]
                        .copy_from_slice(&source[range][start + from - to..][..end - from]);
                    done = done.max(end);
                }
            }
            chunk[done..].fill(T::default());
        });
    }

    fn copy<T: Word>(&self, context: &Context, source: &[T], target: &mut [T]) {
        const LONG_RUN: usize = 64;
        let [step] = self.walk.steps();
        if step == 1 && self.walk.run_len() >= LONG_RUN {
            return self.copy_runs(context, source, target);
        }
        target.fill(T::default());
        for (range, [to]) in self.walk.runs(0, source.len()) {
            let (to, run) = (self.window.offset.wrapping_add_signed(to), &source[range]);
            if step == 1 {
                target[to..to + run.len()].copy_from_slice(run);
            } else {
                for (index, element) in run.iter().enumerate() {
                    target[to.wrapping_add_signed(index as isize * step)] = *element;
                }
            }
        }
    }
}

impl Kernel for Embed {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        match self.lane {
            Lane::Float => self.copy::<f32>(context, inputs.get(0), outputs.take()),
            Lane::Int => self.copy::<i64>(context, inputs.get(0), outputs.take()),
        }
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        Ok(vec![Some(
            program.extract(flow.gradient(), self.window.clone()),
        )])
    }
}

/// Appends the tensor of `shape` at the start of `source`, with its axes in `order`.
pub fn extend_permuted(target: &mut Vec<f32>, source: &[f32], shape: &[usize], order: &[usize]) {
    let walk = Walk::new(
        &reorder(shape, order),
        [&reorder(&strides_of(shape), order)],
    );
    let step = walk.steps()[0] as usize;
    for (run, [from]) in walk.runs(0, shape.iter().product()) {
        target.extend((0..run.len()).map(|index| source[from as usize + index * step]));
    }
}

impl Program {
    /// Adds a step that hands `source` to the session as soon as it is ready.
    pub fn collect(&mut self, source: BufferId, how: Collect) -> BufferId {
        let sink = self.add_source(self.lane(source), &self.shape(source), Source::External);
        let producer = self
            .steps
            .iter()
            .rposition(|step| step.outputs.contains(&source));
        let neighbour = self.steps.get(producer.unwrap_or(0));
        let (node, is_backward) =
            neighbour.map_or((0, false), |step| (step.node, step.is_backward));
        let step = Step {
            kernel: Box::new(how),
            inputs: vec![source],
            outputs: vec![sink],
            node,
            is_backward,
        };
        self.steps
            .insert(producer.map_or(0, |index| index + 1), step);
        sink
    }

    /// `source` under another shape of the same length.
    pub fn reshape(&mut self, source: BufferId, shape: &[usize]) -> BufferId {
        if self.shape(source) == shape {
            return source;
        }
        self.emit(Reshape, &[source], self.lane(source), shape)
    }

    /// A buffer whose axis `i` is axis `order[i]` of `source`.
    pub fn permute(&mut self, source: BufferId, order: &[usize]) -> BufferId {
        let from = self.shape(source);
        if order.iter().filter(|&&axis| from[axis] != 1).is_sorted() {
            return self.reshape(source, &reorder(&from, order));
        }
        if let Some(&done) = self.permuted.get(&(source, order.to_vec())) {
            return done;
        }
        let target = self.add_buffer(self.lane(source), &reorder(&from, order));
        // A variable is stored in the order that its first reader wants.
        if self.move_variable(source, target, order) {
            self.push_permutation(target, source, &inverse(order));
        } else {
            self.push_permutation(source, target, order);
        }
        self.permuted.insert((source, order.to_vec()), target);
        target
    }

    /// [`permute`](Self::permute) that never moves a variable, as the backward pass must not.
    pub(crate) fn permuted_copy(&mut self, source: BufferId, order: &[usize]) -> BufferId {
        let target = self.add_buffer(self.lane(source), &reorder(&self.shape(source), order));
        self.push_permutation(source, target, order);
        target
    }

    fn push_permutation(&mut self, source: BufferId, target: BufferId, order: &[usize]) {
        let strides = reorder(&strides_of(&self.shape(source)), order);
        let walk = Walk::new(&self.shape(target), [&strides]);
        let adjoint = Adjoint::Permute(inverse(order));
        self.push(
            Extract {
                outer: walk.without_runs(),
                walk,
                offset: 0,
                lane: self.lane(source),
                adjoint,
            },
            &[source],
            &[target],
        );
    }

    /// `source` repeated to fill `shape`, by NumPy's rules.
    pub fn expand(&mut self, source: BufferId, shape: &[usize]) -> BufferId {
        if self.len(source) == shape.iter().product::<usize>() {
            return self.reshape(source, shape);
        }
        let walk = Walk::new(shape, [&broadcast_strides(&self.shape(source), shape)]);
        let lane = self.lane(source);
        self.emit(
            Extract {
                outer: walk.without_runs(),
                walk,
                offset: 0,
                lane,
                adjoint: Adjoint::Sum,
            },
            &[source],
            lane,
            shape,
        )
    }

    /// The elements of `source` that `window` covers, each at most once.
    pub fn extract(&mut self, source: BufferId, window: Window) -> BufferId {
        let (lane, shape) = (self.lane(source), window.shape.clone());
        let (walk, offset) = (window.walk(), window.offset);
        self.emit(
            Extract {
                outer: walk.without_runs(),
                walk,
                offset,
                lane,
                adjoint: Adjoint::Embed(window),
            },
            &[source],
            lane,
            &shape,
        )
    }

    /// Zeros of `shape`, with `source` written into `window`.
    pub fn embed(&mut self, source: BufferId, window: Window, shape: &[usize]) -> BufferId {
        let lane = self.lane(source);
        self.emit(
            Embed {
                walk: window.walk(),
                window,
                lane,
            },
            &[source],
            lane,
            shape,
        )
    }
}
