//! Recurrent layers, unrolled over their steps. What the inputs add to the gates is one product.

mod cell;

use super::matmul::matmul;
use super::{Call, Lowered, Operator};
use crate::error::{Result, ensure, invalid};
use crate::kernels::elementwise::Add;
use crate::program::{BufferId, Program, Value};
use crate::tensor::DType;
use cell::{Cell, Kind};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new(
        "GRU",
        3..=6,
        &[
            "activation_alpha",
            "activation_beta",
            "activations",
            "clip",
            "direction",
            "hidden_size",
            "layout",
            "linear_before_reset",
        ],
        |program, call| Layer::new(call, Kind::Gru)?.lower(program),
    ),
    Operator::new(
        "LSTM",
        3..=8,
        &[
            "activation_alpha",
            "activation_beta",
            "activations",
            "clip",
            "direction",
            "hidden_size",
            "input_forget",
            "layout",
        ],
        |program, call| Layer::new(call, Kind::Lstm)?.lower(program),
    ),
];

// The places of the inputs. An LSTM's second state follows its first.
const WEIGHTS: usize = 1;
const RECURRENT_WEIGHTS: usize = 2;
const BIASES: usize = 3;
const LENGTHS: usize = 4;
const FIRST_STATE: usize = 5;
const PEEPHOLES: usize = 7;

/// Each step has kernels of its own, which take time and memory to plan.
const MOST_STEPS: usize = 4096;

struct Layer<'a> {
    call: &'a Call<'a>,
    kind: Kind,
    /// `[steps, batch, features]`
    x: Value,
    hidden: usize,
    /// Whether each direction starts at the last step.
    backwards: &'static [bool],
    is_batch_first: bool,
}

impl<'a> Layer<'a> {
    fn new(call: &'a Call, kind: Kind) -> Result<Self> {
        let (x, recurrent) = (call.float_input(0)?, call.input(RECURRENT_WEIGHTS)?);
        let (3, &[_, _, hidden]) = (x.rank(), &recurrent.shape[..]) else {
            return Err(invalid!("its input and its weights need three axes"));
        };
        let is_batch_first = call.flag("layout", false)?;
        let layer = Self {
            call,
            kind,
            x: x.transposed(if is_batch_first {
                &[1, 0, 2]
            } else {
                &[0, 1, 2]
            }),
            hidden: call.count("hidden_size", hidden, 1)?,
            backwards: match call.choice("direction", &["forward", "reverse", "bidirectional"])? {
                "forward" => &[false],
                "reverse" => &[true],
                _ => &[false, true],
            },
            is_batch_first,
        };
        layer.check_inputs()?;
        Ok(layer)
    }

    fn check_inputs(&self) -> Result<()> {
        let [steps, batch, features] = [0, 1, 2].map(|axis| self.x.shape[axis]);
        ensure!(
            (1..=MOST_STEPS).contains(&steps),
            "a sequence must have from 1 to {MOST_STEPS} steps, not {steps}"
        );
        let (ways, hidden, width) = (
            self.backwards.len(),
            self.hidden,
            self.kind.gates() * self.hidden,
        );
        self.call.checked_len(&[steps, ways, batch, width])?;
        let state = if self.is_batch_first {
            [batch, ways, hidden]
        } else {
            [ways, batch, hidden]
        };
        let shapes: [&[usize]; 7] = [
            &[ways, width, features],
            &[ways, width, hidden],
            &[ways, 2 * width],
            &[batch],
            &state,
            &state,
            &[ways, 3 * hidden],
        ];
        for (index, shape) in (WEIGHTS..).zip(shapes) {
            let Some(input) = self.call.optional(index) else {
                continue;
            };
            let dtype = match index {
                LENGTHS => self.call.int_input(index)?.dtype,
                _ => self.x.dtype,
            };
            ensure!(
                input.shape == shape && input.dtype == dtype,
                "input {index} must be {dtype}{shape:?}"
            );
        }
        Ok(())
    }

    /// The state at every step, and then each kind of state after the last step.
    fn lower(&self, program: &mut Program) -> Lowered {
        let ways = (0..self.backwards.len()).map(|way| self.run(program, way));
        let ways = ways.collect::<Result<Vec<_>>>()?;
        let (steps, batch) = (self.x.shape[0], self.x.shape[1]);
        let outputs = (0..ways[0].len()).map(|output| {
            // The directions lie side by side, which is how the next layer reads them.
            let joined = program.join(&Vec::from_iter(ways.iter().map(|way| way[output])), 1);
            let shape = [steps, batch, ways.len(), self.hidden];
            let (shape, order): (&[usize], &[usize]) = match (output, self.is_batch_first) {
                (0, false) => (&shape, &[0, 2, 1, 3]),
                (0, true) => (&shape, &[1, 0, 2, 3]),
                (_, false) => (&shape[1..], &[1, 0, 2]),
                (_, true) => (&shape[1..], &[0, 1, 2]),
            };
            let buffer = program.reshape(joined, shape);
            program.value_in(buffer, self.x.dtype, order)
        });
        Ok(outputs.collect())
    }

    /// One direction's part of an input, without the axis of the directions.
    fn part(&self, program: &mut Program, index: usize, way: usize) -> Option<BufferId> {
        let input = self.call.optional(index)?;
        let axis = usize::from(self.is_batch_first && (FIRST_STATE..PEEPHOLES).contains(&index));
        let (dense, mut shape) = (program.dense(input), input.shape.clone());
        shape.remove(axis);
        let part = program.narrow(dense, axis, way..way + 1);
        Some(program.reshape(part, &shape))
    }

    /// One direction's outputs, each as rows of the hidden size.
    fn run(&self, program: &mut Program, way: usize) -> Result<Vec<BufferId>> {
        let [steps, batch, features] = [0, 1, 2].map(|axis| self.x.shape[axis]);
        let [weights, recurrent] = [WEIGHTS, RECURRENT_WEIGHTS].map(|index| {
            let matrix = self.part(program, index, way).expect("a required input");
            program.permute(matrix, &[1, 0])
        });
        let biases = self
            .part(program, BIASES, way)
            .map(|both| program.cut(both, 0, 2));
        let rows = program.reshaped(&self.x, &[steps * batch, features]).buffer;
        let of_inputs = affine(
            program,
            self.call,
            rows,
            weights,
            biases.as_ref().map(|it| it[0]),
        )?;
        let of_inputs = program.cut(of_inputs, 0, steps);
        let peepholes = self.part(program, PEEPHOLES, way);
        let own = (recurrent, biases.map(|both| both[1]));
        let cell = Cell::new(program, self.call, self.kind, way, own, peepholes)?;

        let zero = program.scalar(0.0);
        let zeros = program.expand(zero, &[batch, self.hidden]);
        let first = |index| {
            self.part(program, FIRST_STATE + index, way)
                .unwrap_or(zeros)
        };
        let mut states = Vec::from_iter((0..self.kind.states()).map(first));
        let lengths = self.call.optional(LENGTHS);
        let lengths = lengths.map(|lengths| program.reshaped(lengths, &[batch, 1]).buffer);
        let mut outputs = vec![zeros; steps];
        for done in 0..steps {
            let step = if self.backwards[way] {
                steps - 1 - done
            } else {
                done
            };
            let mut next = cell.step(program, of_inputs[step], &states)?;
            outputs[step] = next[0];
            if let Some(lengths) = lengths {
                // Beyond its end, a sequence gives zeros and keeps its state.
                let at = program.integer(step as i64);
                let goes_on = program.zip_integers(|at, len| (at < len).into(), at, lengths);
                outputs[step] = program.select(goes_on, next[0], zeros);
                for (new, &old) in next.iter_mut().zip(&states) {
                    *new = program.select(goes_on, *new, old);
                }
            }
            states = next;
        }
        Ok([vec![program.join(&outputs, 0)], states].concat())
    }
}

/// `rows × weights + bias`
fn affine(
    program: &mut Program,
    call: &Call,
    rows: BufferId,
    weights: BufferId,
    bias: Option<BufferId>,
) -> Result<BufferId> {
    let [rows, weights] = [rows, weights].map(|matrix| program.value(matrix, DType::F32));
    let product = matmul(program, call, &rows, &weights)?.buffer;
    Ok(bias.map_or(product, |bias| program.zip(Add, product, bias)))
}
