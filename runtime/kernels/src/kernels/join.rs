//! Joins buffers along an axis, and cuts them apart.

use super::copy::Window;
use crate::error::Result;
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};

struct Join {
    axis: usize,
    /// The bytes of each input for one index of the axes before `axis`.
    widths: Vec<usize>,
}

impl Kernel for Join {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (output, row_len) = (outputs.take::<u8>(), self.widths.iter().sum());
        context.split(output, row_len, |start, chunk| {
            for (index, mut row) in (start / row_len..).zip(chunk.chunks_mut(row_len)) {
                for (input, &width) in self.widths.iter().enumerate() {
                    let part;
                    (part, row) = row.split_at_mut(width);
                    part.copy_from_slice(&inputs.get(input)[index * width..][..width]);
                }
            }
        });
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let mut start = 0;
        let parts = flow.inputs.iter().map(|&input| {
            let len = program.shape(input)[self.axis];
            start += len;
            Some(program.narrow(flow.gradient(), self.axis, start - len..start))
        });
        Ok(parts.collect())
    }
}

impl Program {
    /// `parts` one after the other along `axis`. They agree in their lane and their other axes.
    pub fn join(&mut self, parts: &[BufferId], axis: usize) -> BufferId {
        if let [only] = parts {
            return *only;
        }
        let (mut shape, lane) = (self.shape(parts[0]), self.lane(parts[0]));
        shape[axis] = parts.iter().map(|&part| self.shape(part)[axis]).sum();
        let width = |&part| self.shape(part)[axis..].iter().product::<usize>() * lane.bytes();
        let widths = parts.iter().map(width).collect();
        self.emit(Join { axis, widths }, parts, lane, &shape)
    }

    /// The positions `range` of one axis of `source`.
    pub fn narrow(
        &mut self,
        source: BufferId,
        axis: usize,
        range: std::ops::Range<usize>,
    ) -> BufferId {
        let whole = self.shape(source);
        if range.len() == whole[axis] {
            return source;
        }
        let (mut corner, mut shape) = (vec![0; whole.len()], whole.clone());
        (corner[axis], shape[axis]) = (range.start, range.len());
        self.extract(source, Window::block(&whole, &corner, &shape))
    }
}
