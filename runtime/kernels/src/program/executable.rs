//! A program whose buffers have their places, ready to run without allocating.

use super::arena::Arena;
use super::{AreaId, BufferId, Context, Kernel, Memory, Place, Program, Rows, Source, Step, Work};
use crate::error::{Error, Result};
use std::collections::HashMap;
use std::time::Instant;

/// The most memory that is spent on keeping threads out of each other's cache lines.
const MOST_SPARE_BYTES: usize = 64 << 20;

/// A kernel with the places of its buffers.
pub struct Instruction {
    kernel: Box<dyn Kernel>,
    inputs: Vec<Place>,
    outputs: Vec<Place>,
    pub node: usize,
    is_backward: bool,
    /// How many instructions of its list end with it.
    count: usize,
}

pub struct Executable {
    /// Runs after the weights change: what depends on them alone, such as packing.
    pub prologue: Vec<Instruction>,
    /// Runs for each micro-batch.
    pub body: Vec<Instruction>,
}

impl Executable {
    /// Plans the memory of `program`, with `slots` copies of its activations, for steps that each run
    /// on so many `threads`.
    pub fn new(
        mut program: Program,
        memory: &mut Memory,
        slots: usize,
        threads: usize,
    ) -> Result<Self> {
        let is_fixed = |step: &Step| {
            step.outputs
                .iter()
                .all(|&output| program.buffers[output.0].fixed)
        };
        let (prologue, body): (Vec<_>, Vec<_>) = std::mem::take(&mut program.steps)
            .into_iter()
            .partition(is_fixed);
        place_constants(&mut program, memory, prologue.iter().chain(&body))?;
        let fixed = Layout::new(&program, &prologue, &body, Arena::default());
        fixed.place(&mut program, memory, Rows::Single)?;
        let tight = Layout::new(&program, &body, &[], Arena::default());
        let roomy = (threads > 1)
            .then(|| Layout::new(&program, &body, &[], Arena::by_size()))
            .filter(|roomy| roomy.bytes.saturating_sub(tight.bytes) * slots <= MOST_SPARE_BYTES);
        (roomy.unwrap_or(tight)).place(&mut program, memory, Rows::PerSlot(slots))?;
        let finish = |steps: Vec<Step>| {
            steps
                .into_iter()
                .zip(1..)
                .map(|(step, count)| Instruction::new(&program, step, count))
                .collect()
        };
        Ok(Self {
            prologue: finish(prologue),
            body: finish(body),
        })
    }
}

impl Instruction {
    fn new(program: &Program, step: Step, count: usize) -> Self {
        let place = |id: &BufferId| match program.buffer(*id).source {
            Source::Placed(place) => place,
            _ => unreachable!("every buffer that a step uses has been placed"),
        };
        let inputs: Vec<Place> = step.inputs.iter().map(place).collect();
        let outputs: Vec<Place> = step.outputs.iter().map(place).collect();
        for (index, output) in outputs.iter().enumerate() {
            let clash = inputs
                .iter()
                .chain(&outputs[..index])
                .any(|other| output.overlaps(*other));
            assert!(!clash, "an output has its memory to itself");
        }
        Self {
            kernel: step.kernel,
            inputs,
            outputs,
            node: step.node,
            is_backward: step.is_backward,
            count,
        }
    }

    pub fn touches(&self, area: AreaId) -> bool {
        self.inputs
            .iter()
            .chain(&self.outputs)
            .any(|place| place.area == area)
    }

    /// Runs `instructions` for one micro-batch, and returns a failure with its node.
    ///
    /// # Safety
    ///
    /// Nobody holds a borrow of `memory`'s areas, and whatever runs at the same time is other
    /// instructions of the same body, in another slot.
    pub unsafe fn run_all(
        instructions: &[Self],
        memory: &Memory,
        context: &Context,
    ) -> Result<(), (usize, Error)> {
        for instruction in instructions
            .iter()
            .filter(|it| it.outputs.iter().any(|output| output.bytes > 0))
        {
            let start = Instant::now();
            // SAFETY: `new` checked the step's own places. Another slot has other activations, and
            // each place outside the slots is written by one instruction and read by no other.
            let (inputs, outputs) = unsafe {
                memory.views(context.position, &instruction.inputs, &instruction.outputs)
            };
            instruction
                .kernel
                .run(context, inputs, outputs)
                .map_err(|error| (instruction.node, error))?;
            if let Some(recorder) = context.recorder {
                recorder.record(
                    Work::Node {
                        index: instruction.node,
                        is_backward: instruction.is_backward,
                    },
                    start,
                );
            }
            if let Some(report) = context.on_progress {
                report(instruction.count);
            }
        }
        Ok(())
    }
}

impl Memory {
    /// Runs instructions that were planned in this memory, with nothing else running.
    pub fn run(
        &mut self,
        instructions: &[Instruction],
        context: &Context,
    ) -> Result<(), (usize, Error)> {
        // SAFETY: the memory is borrowed exclusively.
        unsafe { Instruction::run_all(instructions, self, context) }
    }
}

fn place_constants<'a>(
    program: &mut Program,
    memory: &mut Memory,
    steps: impl Iterator<Item = &'a Step>,
) -> Result<()> {
    let mut arena = Arena::default();
    let mut offsets = HashMap::new();
    for &id in steps.flat_map(|step| &step.inputs) {
        if matches!(program.buffer(id).source, Source::Constant(_)) {
            offsets
                .entry(id)
                .or_insert_with(|| arena.take(program.bytes(id)));
        }
    }
    let area = memory.add_area(arena.peak, Rows::Single)?;
    for (id, offset) in offsets {
        let words = program.constant_words(id).expect("a constant");
        let bytes = words.bytes().len();
        memory.area_mut::<u8>(area)[offset..offset + bytes].copy_from_slice(words.bytes());
        program.place(id, area, offset);
    }
    Ok(())
}

/// Where computed buffers lie in an area of their own.
struct Layout {
    offsets: HashMap<BufferId, usize>,
    bytes: usize,
}

impl Layout {
    /// Finds room for the outputs of `steps`. Those that `later` reads keep it.
    fn new(program: &Program, steps: &[Step], later: &[Step], mut arena: Arena) -> Self {
        let mut last_use = HashMap::new();
        for (index, step) in steps.iter().chain(later).enumerate() {
            last_use.extend(
                step.inputs
                    .iter()
                    .chain(&step.outputs)
                    .map(|&id| (id, index)),
            );
        }
        let mut offsets = HashMap::new();
        for (index, step) in steps.iter().enumerate() {
            for &id in &step.outputs {
                if matches!(program.buffer(id).source, Source::Computed) {
                    offsets.insert(id, arena.take(program.bytes(id)));
                }
            }
            let ending = step
                .inputs
                .iter()
                .chain(&step.outputs)
                .filter(|id| last_use[*id] == index);
            ending
                .filter_map(|id| offsets.get(id))
                .for_each(|&offset| arena.release(offset));
        }
        Self {
            offsets,
            bytes: arena.peak,
        }
    }

    fn place(self, program: &mut Program, memory: &mut Memory, rows: Rows) -> Result<()> {
        let area = memory.add_area(self.bytes, rows)?;
        for (id, offset) in self.offsets {
            program.place(id, area, offset);
        }
        Ok(())
    }
}
