//! The lowered form of a graph: kernels over dense buffers, in the order that they run.
//!
//! Ops lower into it, and autodiff, fusion and memory planning work on it, so an op that is built
//! from existing kernels needs no gradient of its own.

mod arena;
mod executable;
mod kernel;
mod memory;
mod recorder;
mod value;

pub use executable::{Executable, Instruction};
pub(crate) use kernel::no_gradient;
pub use kernel::{Backward, Context, Gradients, Kernel, Position, RealRows};
pub use memory::{ALIGNMENT, AreaId, Inputs, Memory, Outputs, Place, Rows};
pub use recorder::{Recorder, Work};
pub use value::Value;

use crate::cpu::walk::reorder;
use crate::tensor::{Lane, Tensor, Words};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// Where a buffer's contents come from.
#[derive(Clone)]
pub enum Source {
    /// A step writes it, into memory that the planner finds.
    Computed,
    Constant(Arc<Tensor>),
    /// A variable, whose axis `order[i]` is this buffer's axis `i`. It is placed once all ops are
    /// lowered.
    Variable {
        index: usize,
        order: Vec<usize>,
    },
    /// The session fills or reads it, and gives it its place.
    External,
    Placed(Place),
}

pub struct Buffer {
    pub shape: Vec<usize>,
    pub lane: Lane,
    pub source: Source,
    /// Whether it depends on an input of the graph.
    pub from_input: bool,
    /// Whether it is the same for every micro-batch, until the host writes new weights.
    pub fixed: bool,
    /// Whether it is a variable that the optimizer leaves alone.
    pub frozen: bool,
}

pub struct Step {
    pub kernel: Box<dyn Kernel>,
    pub inputs: Vec<BufferId>,
    pub outputs: Vec<BufferId>,
    /// The graph's node that it belongs to.
    pub node: usize,
    pub is_backward: bool,
}

/// A running average that a variable keeps, in place of being trained.
pub struct Statistic {
    pub variable: BufferId,
    /// One micro-batch's value, in the variable's shape.
    pub sample: BufferId,
    /// The fraction of the old value that an update keeps.
    pub momentum: f32,
}

#[derive(Default)]
pub struct Program {
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    pub statistics: Vec<Statistic>,
    /// The permutations that exist already, by their source and order, so that none is made twice.
    pub permuted: HashMap<(BufferId, Vec<usize>), BufferId>,
    /// The node and the pass that new steps belong to.
    pub node: usize,
    pub is_backward: bool,
    /// Whether ops such as dropout and batch norm take their training form.
    pub is_training: bool,
    /// The rows of a full micro-batch.
    pub batch_size: usize,
}

impl Program {
    pub fn new(is_training: bool, batch_size: usize) -> Self {
        Self {
            is_training,
            batch_size,
            ..Self::default()
        }
    }

    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }

    pub fn buffer_mut(&mut self, id: BufferId) -> &mut Buffer {
        &mut self.buffers[id.0]
    }

    pub fn shape(&self, id: BufferId) -> Vec<usize> {
        self.buffer(id).shape.clone()
    }

    pub fn len(&self, id: BufferId) -> usize {
        self.buffer(id).shape.iter().product()
    }

    pub fn lane(&self, id: BufferId) -> Lane {
        self.buffer(id).lane
    }

    pub fn bytes(&self, id: BufferId) -> usize {
        self.len(id) * self.lane(id).bytes()
    }

    /// A buffer for a step to write.
    pub fn add_buffer(&mut self, lane: Lane, shape: &[usize]) -> BufferId {
        let source = Source::Computed;
        self.buffers.push(Buffer {
            shape: shape.to_vec(),
            lane,
            source,
            from_input: false,
            fixed: false,
            frozen: false,
        });
        BufferId(self.buffers.len() - 1)
    }

    pub fn add_source(&mut self, lane: Lane, shape: &[usize], source: Source) -> BufferId {
        let id = self.add_buffer(lane, shape);
        self.buffer_mut(id).fixed = matches!(source, Source::Constant(_));
        self.buffer_mut(id).source = source;
        id
    }

    pub fn constant(&mut self, tensor: impl Into<Arc<Tensor>>) -> BufferId {
        let tensor = tensor.into();
        self.add_source(
            tensor.dtype().lane(),
            tensor.shape(),
            Source::Constant(Arc::clone(&tensor)),
        )
    }

    pub fn scalar(&mut self, value: f32) -> BufferId {
        self.constant(Tensor::from(ndarray::arr0(value)))
    }

    /// The contents of a constant buffer.
    pub(crate) fn constant_words(&self, id: BufferId) -> Option<Words> {
        if let Source::Constant(tensor) = &self.buffer(id).source {
            Some(tensor.to_words())
        } else {
            None
        }
    }

    /// Appends a step. An output that nothing reads serves the kernel as temporary memory.
    pub fn push(&mut self, kernel: impl Kernel, inputs: &[BufferId], outputs: &[BufferId]) {
        self.push_boxed(Box::new(kernel), inputs, outputs);
    }

    fn push_boxed(&mut self, kernel: Box<dyn Kernel>, inputs: &[BufferId], outputs: &[BufferId]) {
        let from_input = inputs.iter().any(|&input| self.buffer(input).from_input);
        let fixed = !kernel.varies() && inputs.iter().all(|&input| self.buffer(input).fixed);
        for &output in outputs {
            let buffer = self.buffer_mut(output);
            (buffer.from_input, buffer.fixed) = (from_input, fixed);
        }
        let (inputs, outputs) = (inputs.to_vec(), outputs.to_vec());
        self.steps.push(Step {
            kernel,
            inputs,
            outputs,
            node: self.node,
            is_backward: self.is_backward,
        });
    }

    /// Appends a step with one new output.
    pub fn emit(
        &mut self,
        kernel: impl Kernel,
        inputs: &[BufferId],
        lane: Lane,
        shape: &[usize],
    ) -> BufferId {
        self.emit_boxed(Box::new(kernel), inputs, lane, shape)
    }

    pub(crate) fn emit_boxed(
        &mut self,
        kernel: Box<dyn Kernel>,
        inputs: &[BufferId],
        lane: Lane,
        shape: &[usize],
    ) -> BufferId {
        let output = self.add_buffer(lane, shape);
        self.push_boxed(kernel, inputs, &[output]);
        output
    }

    pub fn place(&mut self, id: BufferId, area: AreaId, offset: usize) {
        self.buffer_mut(id).source = Source::Placed(Place {
            area,
            offset,
            bytes: self.bytes(id),
        });
    }

    /// Drops the steps that lead to nothing that the session reads.
    pub fn remove_dead_steps(&mut self) {
        let mut read = HashSet::new();
        let mut kept = Vec::new();
        for step in std::mem::take(&mut self.steps).into_iter().rev() {
            let matters = |id: &BufferId| {
                read.contains(id) || matches!(self.buffer(*id).source, Source::External)
            };
            if step.outputs.iter().any(matters) {
                read.extend(step.inputs.iter().copied());
                kept.push(step);
            }
        }
        kept.reverse();
        self.steps = kept;
    }

    /// The step that writes `id`.
    pub fn producer(&self, id: BufferId) -> Option<&Step> {
        self.steps.iter().rfind(|step| step.outputs.contains(&id))
    }

    /// How to leave the padding out of `id`. It has some only if it depends on an input, and its
    /// first axis could run over the rows of a micro-batch.
    pub fn real_rows(&self, id: BufferId) -> RealRows {
        let buffer = self.buffer(id);
        let over_rows = buffer
            .shape
            .first()
            .is_some_and(|size| size.is_multiple_of(self.batch_size));
        RealRows {
            row_len: (buffer.from_input && over_rows).then(|| self.len(id) / self.batch_size),
        }
    }

    /// If `source` holds a variable that no step has read yet, stores that variable in `target`
    /// instead, which is `source` permuted `by` these axes. Returns whether it did.
    pub(crate) fn move_variable(
        &mut self,
        source: BufferId,
        target: BufferId,
        by: &[usize],
    ) -> bool {
        let Source::Variable { index, order } = &self.buffer(source).source else {
            return false;
        };
        let moved = Source::Variable {
            index: *index,
            order: reorder(order, by),
        };
        let unread = !self.steps.iter().any(|step| step.inputs.contains(&source));
        if unread {
            self.buffer_mut(target).fixed = self.buffer(source).fixed;
            self.buffer_mut(target).source = moved;
            self.buffer_mut(source).source = Source::Computed;
        }
        unread
    }

    /// Each variable's index, the buffer that stores it, and the order of its axes there.
    pub fn variables(&self) -> impl Iterator<Item = (usize, BufferId, &[usize])> {
        self.buffers
            .iter()
            .enumerate()
            .filter_map(|(id, buffer)| match &buffer.source {
                Source::Variable { index, order } => Some((*index, BufferId(id), &order[..])),
                _ => None,
            })
    }
}

impl Step {
    pub fn kernel_as<K: Kernel>(&self) -> Option<&K> {
        (&*self.kernel as &dyn std::any::Any).downcast_ref()
    }

    /// The kernel, which the caller knows to be a `K`.
    pub fn into_kernel<K: Kernel>(self) -> K {
        let kernel: Box<dyn std::any::Any> = self.kernel;
        *kernel.downcast().expect("a kernel of that type")
    }

    pub fn kernel_as_mut<K: Kernel>(&mut self) -> Option<&mut K> {
        (&mut *self.kernel as &mut dyn std::any::Any).downcast_mut()
    }
}
