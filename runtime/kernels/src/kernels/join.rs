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

/// The reverse of a [`Join`] of equal parts.
struct Cut {
    axis: usize,
    parts: usize,
    /// The bytes of each part for one index of the axes before `axis`.
    width: usize,
}

impl Kernel for Cut {
    fn run(&self, _: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        for part in 0..self.parts {
            let rows = inputs.get::<u8>(0).chunks(self.parts * self.width);
            for (target, row) in outputs.take::<u8>().chunks_mut(self.width).zip(rows) {
                target.copy_from_slice(&row[part * self.width..][..self.width]);
            }
        }
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let (zero, shape) = (program.scalar(0.0), program.shape(flow.outputs[0]));
        let zeros = program.expand(zero, &shape);
        let parts = Vec::from_iter(flow.gradients.iter().map(|part| part.unwrap_or(zeros)));
        Ok(vec![Some(program.join(&parts, self.axis))])
    }
}

impl Program {
    /// `source` in equal `parts` along `axis`. Its gradient takes one pass, where that of as many
    /// calls of [`narrow`](Self::narrow) would take one for each.
    pub fn cut(&mut self, source: BufferId, axis: usize, parts: usize) -> Vec<BufferId> {
        let (mut shape, lane) = (self.shape(source), self.lane(source));
        shape[axis] /= parts;
        let width = shape[axis..].iter().product::<usize>() * lane.bytes();
        let outputs = Vec::from_iter((0..parts).map(|_| self.add_buffer(lane, &shape)));
        self.push(Cut { axis, parts, width }, &[source], &outputs);
        outputs
    }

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
