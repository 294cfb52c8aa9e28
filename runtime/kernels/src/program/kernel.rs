//! What a kernel implements, and what it is told when it runs.

use super::{BufferId, Inputs, Outputs, Program, Recorder};
use crate::cpu::finish::{Finish, Fused, InPlace, Operand, Operands};
use crate::cpu::isa::Isa;
use crate::cpu::threads::Pool;
use crate::error::{Error, Result, unsupported};
use std::any::Any;

/// Elementwise work on fewer elements than this is not worth another thread.
const LEAST_CHUNK: usize = 1 << 14;

/// The gradient of each input of a step, in that input's shape. Missing entries count as `None`.
pub type Gradients = Result<Vec<Option<BufferId>>>;

pub(crate) fn no_gradient() -> Error {
    unsupported!("it has no gradient")
}

/// One loop over buffers.
pub trait Kernel: Any + Send + Sync {
    /// Writes every element of every output, whose old contents are arbitrary. It must not
    /// allocate, and is not called when all its outputs are empty.
    fn run(&self, context: &Context, inputs: Inputs, outputs: Outputs) -> Result<()>;

    /// Appends the steps that give the inputs' gradients. Those that nobody needs are dropped.
    fn gradients(&self, _program: &mut Program, _flow: &Backward) -> Gradients {
        Err(no_gradient())
    }

    /// Whether equal inputs may give other outputs in another micro-batch.
    fn varies(&self) -> bool {
        false
    }

    /// The inputs that are factors of a matrix product, and so are rounded in a bf16 session.
    fn factors(&self) -> &'static [usize] {
        &[]
    }

    /// Its work as a step that another kernel can take over, if it is a function of one float.
    fn in_place(&self) -> Option<InPlace> {
        None
    }

    /// Whether it can apply a step with this operand to its only output.
    fn can_finish_with(&self, _operand: Operand) -> bool {
        false
    }

    /// Takes over a step that it [can](Self::can_finish_with).
    fn finish_with(&mut self, _step: Finish) {
        unreachable!("it takes no step")
    }
}

impl Operands for Inputs<'_> {
    fn values(&self, input: usize) -> &[f32] {
        self.get(input)
    }
}

/// A step as autodiff passes back through it.
pub struct Backward<'a> {
    pub inputs: &'a [BufferId],
    pub outputs: &'a [BufferId],
    /// The gradient of each output that the loss depends on; there is at least one.
    pub gradients: &'a [Option<BufferId>],
}

impl Backward<'_> {
    /// The gradient of the one output that has one.
    pub fn gradient(&self) -> BufferId {
        *self
            .gradients
            .iter()
            .flatten()
            .next()
            .expect("an output has a gradient")
    }
}

/// Which micro-batch of a run is being computed.
#[derive(Clone, Copy, Default)]
pub struct Position {
    pub batch: usize,
    pub accumulation: usize,
    pub local_replica: usize,
    /// The copy of the activations that it uses; a pipeline has several in flight.
    pub slot: usize,
}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub isa: Isa,
    pub pool: &'a Pool,
    pub recorder: Option<&'a Recorder>,
    /// Is told how many instructions of the micro-batch have run, after each.
    pub on_progress: Option<&'a (dyn Fn(usize) + Sync)>,
    pub position: Position,
    /// The real rows of this micro-batch; the rest is padding.
    pub rows: usize,
    pub loss_scale: f32,
    /// The seed, step, accumulation index and replica. A kernel adds a number of its own to these
    /// to choose its random stream.
    pub coordinates: [u64; 4],
}

impl<'a> Context<'a> {
    /// The context of a first micro-batch of `rows`.
    pub fn new(isa: Isa, pool: &'a Pool, rows: usize) -> Self {
        Self {
            isa,
            pool,
            recorder: None,
            on_progress: None,
            position: Position::default(),
            rows,
            loss_scale: 1.0,
            coordinates: [0; 4],
        }
    }

    pub(crate) fn fused<'b>(&self, steps: &'b [Finish], operands: &'b dyn Operands) -> Fused<'b> {
        Fused {
            isa: self.isa,
            steps,
            operands,
        }
    }

    /// The length of the chunks into which `len` elements are divided among the threads. It is a
    /// multiple of `unit`. `weight` is the work for one element, in elementwise operations.
    pub(crate) fn chunk_len(&self, len: usize, unit: usize, weight: usize) -> usize {
        let least = LEAST_CHUNK / weight.max(1);
        len.div_ceil(self.pool.threads())
            .max(least)
            .max(1)
            .next_multiple_of(unit.max(1))
    }

    /// Divides `output` among the threads in multiples of `unit`. `work` gets each chunk, and the
    /// index at which it starts.
    pub fn split<T: Send>(
        &self,
        output: &mut [T],
        unit: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        self.split_weighted(output, unit, 1, work);
    }

    /// [`split`](Self::split) for elements that each take `weight` operations.
    pub(crate) fn split_weighted<T: Send>(
        &self,
        output: &mut [T],
        unit: usize,
        weight: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        self.for_each_chunk(output, self.chunk_len(output.len(), unit, weight), &work);
    }

    /// `work` is `dyn` so that this is compiled once for each element type, not for each kernel.
    fn for_each_chunk<T: Send>(
        &self,
        output: &mut [T],
        len: usize,
        work: &(dyn Fn(usize, &mut [T]) + Sync),
    ) {
        self.pool
            .for_each(output.chunks_mut(len).enumerate(), |(index, chunk), _| {
                work(index * len, chunk)
            });
    }
}

/// Tells a kernel that mixes rows where the padding of a buffer starts.
#[derive(Clone, Copy)]
pub struct RealRows {
    /// The elements for each row of a micro-batch, if the buffer runs over its rows.
    pub(super) row_len: Option<usize>,
}

impl RealRows {
    /// How many of a buffer's `len` elements are not padding.
    pub fn len(self, context: &Context, len: usize) -> usize {
        self.row_len.map_or(len, |row_len| row_len * context.rows)
    }

    /// Whether the number of real elements can differ between micro-batches.
    pub fn varies(self) -> bool {
        self.row_len.is_some()
    }
}
