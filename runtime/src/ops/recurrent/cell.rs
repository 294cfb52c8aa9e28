//! One step of an LSTM or a GRU.

use super::affine;
use crate::error::{Result, ensure, invalid, unsupported};
use crate::graph::Attribute;
use crate::kernels::activation::{
    Clamp, HardSigmoid, LeakyRelu, Selu, Sigmoid, Softplus, Softsign, Tanh,
};
use crate::kernels::arithmetic::Sub;
use crate::kernels::elementwise::{Add, Function, Mul, Relu};
use crate::ops::Call;
use crate::program::{BufferId, Program};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Gru,
    Lstm,
}

impl Kind {
    pub(super) fn gates(self) -> usize {
        self.states() + 2
    }

    pub(super) fn states(self) -> usize {
        match self {
            Self::Gru => 1,
            Self::Lstm => 2,
        }
    }
}

type Activation = Box<dyn Fn(&mut Program, BufferId) -> BufferId>;
/// A matrix that multiplies the state, and a bias.
type Weights = (BufferId, Option<BufferId>);

pub(super) struct Cell<'a> {
    call: &'a Call<'a>,
    kind: Kind,
    /// For all gates at once, or else for a GRU's two gates and then for its candidate.
    weights: Vec<Weights>,
    /// For the input, output and forget gates, or none.
    peepholes: Vec<BufferId>,
    /// For the gates, the candidate, and an LSTM's output.
    activations: Vec<Activation>,
    clip: f32,
}

impl<'a> Cell<'a> {
    pub(super) fn new(
        program: &mut Program,
        call: &'a Call,
        kind: Kind,
        way: usize,
        (matrix, bias): Weights,
        peepholes: Option<BufferId>,
    ) -> Result<Self> {
        let mut weights = vec![(matrix, bias)];
        if kind == Kind::Gru && !call.flag("linear_before_reset", false)? {
            let hidden = program.shape(matrix)[0];
            let parts = [0..2 * hidden, 2 * hidden..3 * hidden].map(|part| {
                let bias = bias.map(|bias| program.narrow(bias, 0, part.clone()));
                (program.narrow(matrix, 1, part), bias)
            });
            weights = parts.into();
        }
        let (mut activations, count) = (activations(call)?, kind.states() + 1);
        let ways = call.input(1)?.shape[0];
        ensure!(
            [0, ways * count].contains(&activations.len()),
            "attribute `activations` needs {count} names for each direction"
        );
        Ok(Self {
            call,
            kind,
            weights,
            peepholes: peepholes.map_or(Vec::new(), |all| program.cut(all, 0, 3)),
            activations: match activations.is_empty() {
                true => vec![boxed(Sigmoid), boxed(Tanh), boxed(Tanh)],
                false => activations.split_off(way * count),
            },
            clip: call.float("clip", f32::INFINITY)?,
        })
    }

    /// The next states. `of_input` is what this step's input adds to the gates.
    pub(super) fn step(
        &self,
        program: &mut Program,
        of_input: BufferId,
        states: &[BufferId],
    ) -> Result<Vec<BufferId>> {
        let (matrix, bias) = self.weights[0];
        let of_state = affine(program, self.call, states[0], matrix, bias)?;
        match self.kind {
            Kind::Gru => self.gru(program, [of_input, of_state], states[0]),
            Kind::Lstm => self.lstm(program, [of_input, of_state], states[1]),
        }
    }

    fn activate(&self, program: &mut Program, which: usize, mut x: BufferId) -> BufferId {
        if self.clip.is_finite() {
            let (low, high) = (-self.clip, self.clip);
            x = program.map(Clamp { low, high }, x);
        }
        self.activations[which](program, x)
    }

    fn lstm(
        &self,
        program: &mut Program,
        [a, b]: [BufferId; 2],
        memory: BufferId,
    ) -> Result<Vec<BufferId>> {
        let sums = program.zip(Add, a, b);
        let sums = program.cut(sums, 1, 4);
        let gate = |program: &mut Program, index: usize, memory| {
            let seen = self
                .peepholes
                .get(index)
                .map(|&peephole| program.zip(Mul, memory, peephole));
            let sum = seen.map_or(sums[index], |seen| program.zip(Add, sums[index], seen));
            self.activate(program, 0, sum)
        };
        let input = gate(program, 0, memory);
        let forget = if self.call.flag("input_forget", false)? {
            let one = program.scalar(1.0);
            program.zip(Sub, one, input)
        } else {
            gate(program, 2, memory)
        };
        let candidate = self.activate(program, 1, sums[3]);
        let (kept, added) = (
            program.zip(Mul, forget, memory),
            program.zip(Mul, input, candidate),
        );
        let memory = program.zip(Add, kept, added);
        let (output, shown) = (
            gate(program, 1, memory),
            self.activations[2](program, memory),
        );
        Ok(vec![program.zip(Mul, output, shown), memory])
    }

    fn gru(
        &self,
        program: &mut Program,
        [a, b]: [BufferId; 2],
        state: BufferId,
    ) -> Result<Vec<BufferId>> {
        let (of_input, of_state) = (
            program.cut(a, 1, 3),
            program.cut(b, 1, 4 - self.weights.len()),
        );
        let [update, reset] = [0, 1].map(|gate| {
            let sum = program.zip(Add, of_input[gate], of_state[gate]);
            self.activate(program, 0, sum)
        });
        let recalled = match self.weights.get(1) {
            Some(&(matrix, bias)) => {
                let kept = program.zip(Mul, reset, state);
                affine(program, self.call, kept, matrix, bias)?
            }
            None => program.zip(Mul, reset, of_state[2]),
        };
        let sum = program.zip(Add, of_input[2], recalled);
        let candidate = self.activate(program, 1, sum);
        let distance = program.zip(Sub, state, candidate);
        let kept = program.zip(Mul, update, distance);
        Ok(vec![program.zip(Add, candidate, kept)])
    }
}

fn boxed(function: impl Function) -> Activation {
    Box::new(move |program, x| program.map(function, x))
}

/// The functions that the op names. Those that have parameters take them from two lists, in turn.
fn activations(call: &Call) -> Result<Vec<Activation>> {
    let names = match call.attribute("activations") {
        Some(Attribute::Texts(names)) => &names[..],
        Some(_) => return Err(invalid!("attribute `activations` must be a list of names")),
        None => &[],
    };
    let parameters = |name| match call.attribute(name) {
        Some(Attribute::Floats(values)) => Ok(values.clone().into_iter()),
        Some(_) => Err(invalid!("attribute `{name}` must be a list of numbers")),
        None => Ok(Vec::new().into_iter()),
    };
    let (mut alphas, mut betas) = (
        parameters("activation_alpha")?,
        parameters("activation_beta")?,
    );
    let activation = |name: &String| {
        let mut alpha = |default| alphas.next().unwrap_or(default);
        Ok(match &*name.to_lowercase() {
            "elu" => boxed(Selu {
                alpha: alpha(1.0),
                gamma: 1.0,
            }),
            "hardsigmoid" => boxed(HardSigmoid {
                alpha: alpha(0.2),
                beta: betas.next().unwrap_or(0.5),
            }),
            "leakyrelu" => boxed(LeakyRelu { alpha: alpha(0.01) }),
            "relu" => boxed(Relu),
            "sigmoid" => boxed(Sigmoid),
            "softplus" => boxed(Softplus),
            "softsign" => boxed(Softsign),
            "tanh" => boxed(Tanh),
            _ => return Err(unsupported!("the activation `{name}` is not supported")),
        })
    };
    names.iter().map(activation).collect()
}
