//! Kernels that apply a scalar function to every element.

use crate::cpu::finish::InPlace;
use crate::cpu::isa::vectorized;
use crate::cpu::math;
use crate::cpu::walk::{Walk, broadcast_strides};
use crate::error::{Result, ensure};
use crate::program::{Backward, BufferId, Context, Gradients, Inputs, Kernel, Outputs, Program};
use crate::tensor::Lane;
use std::sync::Arc;

/// Whether a [`Function`]'s derivative is computed from its input or its output. That one is kept
/// until the backward pass.
pub enum Saved {
    Input,
    Output,
    Nothing,
}

/// A function of one float. Its methods must be `#[inline(always)]`.
pub trait Function: Copy + Send + Sync + 'static {
    const SAVED: Saved;
    fn value(self, x: f32) -> f32;
    /// Replaces each value by the function of it.
    #[inline(always)]
    fn apply(self, values: &mut [f32]) {
        for x in values {
            *x = self.value(*x);
        }
    }
    /// The input's gradient, from the output's and the saved side.
    fn chain(self, gradient: f32, saved: f32) -> f32;
    /// Its [`Map`]. Each function makes its own, so that the loops are compiled in this crate.
    fn kernel(self) -> Box<dyn Kernel>;
}

/// Defines a [`Function`] by its parameters, if it has any, its value and its chain rule. A costly
/// one may end with a faster way to replace each value of a slice.
macro_rules! function {
    (@apply { $($parameter:ident),* }) => {};
    (@apply { $($parameter:ident),* } |$slice:ident| $replace:expr) => {
        #[inline(always)]
        fn apply(self, $slice: &mut [f32]) {
            let Self { $($parameter),* } = self;
            $replace
        }
    };
    ($(#[$doc:meta])* $name:ident, $($rules:tt)+) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        pub struct $name;

        function! { @implement $name {}, $($rules)+ }
    };
    ($(#[$doc:meta])* $name:ident { $($parameter:ident),+ }, $($rules:tt)+) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name {
            $(pub $parameter: f32,)+
        }

        function! { @implement $name { $($parameter),+ }, $($rules)+ }
    };
    (
        @implement $name:ident { $($parameter:ident),* },
        |$x:ident| $value:expr, $saved:ident |$gradient:ident, $kept:pat_param| $chain:expr
        $(, |$slice:ident| $replace:expr)?
    ) => {
        impl $crate::kernels::elementwise::Function for $name {
            const SAVED: $crate::kernels::elementwise::Saved =
                $crate::kernels::elementwise::Saved::$saved;

            #[inline(always)]
            fn value(self, $x: f32) -> f32 {
                let Self { $($parameter),* } = self;
                $value
            }

            function! { @apply { $($parameter),* } $(|$slice| $replace)? }

            #[inline(always)]
            fn chain(self, $gradient: f32, $kept: f32) -> f32 {
                #[allow(unused_variables, reason = "a slope may not need every parameter")]
                let Self { $($parameter),* } = self;
                $chain
            }

            #[inline(never)]
            fn kernel(self) -> Box<dyn $crate::program::Kernel> {
                Box::new($crate::kernels::elementwise::Map(self))
            }
        }
    };
}
pub(super) use function;

function! { Relu, |x| math::gated(x, x), Output |gradient, y| math::gated(gradient, y) }
function! {
    Gelu,
    |x| math::gelu(x),
    Input |gradient, x| {
        gradient * (math::normal_cdf(x) + x * math::NORMAL_PEAK * math::exp(-0.5 * x * x))
    },
    |values| math::gelus(values)
}
function! {
    /// Keeps a value and its gradient to what `f16` can hold.
    RoundHalf, |x| math::round_half(x), Nothing |gradient, _| math::round_half(gradient)
}

function! {
    /// Prepares a factor of a bf16 product. It is added after the gradients have been.
    RoundBf16, |x| math::round_bf16(x), Nothing |gradient, _| gradient
}

/// Multiplies by a constant.
#[derive(Clone, Copy)]
pub struct Scale(pub f32);

impl Function for Scale {
    const SAVED: Saved = Saved::Nothing;

    #[inline(always)]
    fn value(self, x: f32) -> f32 {
        x * self.0
    }

    #[inline(always)]
    fn chain(self, gradient: f32, _: f32) -> f32 {
        gradient * self.0
    }

    #[inline(never)]
    fn kernel(self) -> Box<dyn Kernel> {
        Box::new(Map(self))
    }
}

pub struct Map<F>(pub F);

impl<F: Function> Kernel for Map<F> {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (function, input) = (self.0, inputs.get::<f32>(0));
        context.split(outputs.take::<f32>(), 1, |start, chunk| {
            vectorized!(context.isa, {
                for (y, &x) in chunk.iter_mut().zip(&input[start..]) {
                    *y = function.value(x);
                }
            });
        });
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let saved = match F::SAVED {
            Saved::Input => flow.inputs[0],
            Saved::Output => flow.outputs[0],
            Saved::Nothing => flow.gradient(),
        };
        let shape = program.shape(saved);
        Ok(vec![Some(program.emit(
            MapGradient(self.0),
            &[flow.gradient(), saved],
            Lane::Float,
            &shape,
        ))])
    }

    fn in_place(&self) -> Option<InPlace> {
        let function = self.0;
        Some(Arc::new(move |isa, values| {
            vectorized!(isa, function.apply(values));
        }))
    }
}

pub struct MapGradient<F>(F);

impl<F: Function> Kernel for MapGradient<F> {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (function, gradient, saved) = (self.0, inputs.get::<f32>(0), inputs.get::<f32>(1));
        context.split(outputs.take::<f32>(), 1, |start, chunk| {
            vectorized!(context.isa, {
                for ((out, &gradient), &saved) in chunk
                    .iter_mut()
                    .zip(&gradient[start..])
                    .zip(&saved[start..])
                {
                    *out = function.chain(gradient, saved);
                }
            });
        });
        Ok(())
    }
}

/// A function of two floats. `value` must be `#[inline(always)]`.
pub trait Pair: Copy + Send + Sync + 'static {
    fn value(self, a: f32, b: f32) -> f32;
    /// Both inputs' gradients in the output's shape; broadcasting is undone afterwards.
    fn gradients(self, program: &mut Program, flow: &Backward) -> [BufferId; 2];
    /// Its [`Zip`]. Each pair makes its own, so that the loops are compiled in this crate.
    fn kernel(self, walk: Walk<2>) -> Box<dyn Kernel>;
}

/// Defines a [`Pair`] by its value and the steps that give its gradients.
macro_rules! pair {
    ($name:ident, |$a:ident, $b:ident| $value:expr, |$program:pat_param, $flow:ident| $gradients:expr) => {
        #[derive(Clone, Copy, Default)]
        pub struct $name;

        impl $crate::kernels::elementwise::Pair for $name {
            #[inline(always)]
            fn value(self, $a: f32, $b: f32) -> f32 {
                $value
            }

            fn gradients(
                self,
                $program: &mut $crate::program::Program,
                $flow: &$crate::program::Backward,
            ) -> [$crate::program::BufferId; 2] {
                $gradients
            }

            #[inline(never)]
            fn kernel(self, walk: $crate::cpu::walk::Walk<2>) -> Box<dyn $crate::program::Kernel> {
                Box::new($crate::kernels::elementwise::Zip {
                    function: self,
                    walk,
                })
            }
        }
    };
}
pub(super) use pair;

pair!(Add, |a, b| a + b, |_, flow| [flow.gradient(); 2]);
pair!(Mul, |a, b| a * b, |program, flow| {
    [1, 0].map(|other| program.zip(Mul, flow.gradient(), flow.inputs[other]))
});
pair!(Div, |a, b| a / b, |program, flow| {
    let of_dividend = program.zip(Div, flow.gradient(), flow.inputs[1]);
    let scaled = program.zip(Mul, of_dividend, flow.outputs[0]);
    [of_dividend, program.map(Scale(-1.0), scaled)]
});

pub struct Zip<F> {
    pub(super) function: F,
    pub walk: Walk<2>,
}

impl<F: Pair> Kernel for Zip<F> {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (function, a, b) = (self.function, inputs.get::<f32>(0), inputs.get::<f32>(1));
        context.split(outputs.take::<f32>(), 1, |start, chunk| {
            vectorized!(context.isa, {
                for (range, [from_a, from_b]) in self.walk.runs(start, chunk.len()) {
                    let (run, a, b) = (
                        &mut chunk[range],
                        &a[from_a as usize..],
                        &b[from_b as usize..],
                    );
                    zip_run(function, run, a, b, self.walk.steps());
                }
            });
        });
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let full = self.function.gradients(program, flow);
        let sides = full.into_iter().zip(flow.inputs);
        Ok(sides
            .map(|(full, &input)| Some(program.sum_to(full, &program.shape(input))))
            .collect())
    }
}

#[inline(always)]
fn zip_run(function: impl Pair, run: &mut [f32], a: &[f32], b: &[f32], steps: [isize; 2]) {
    let (first_a, first_b) = (a[0], b[0]);
    match steps {
        [0, _] => {
            for (y, &b) in run.iter_mut().zip(b) {
                *y = function.value(first_a, b);
            }
        }
        [_, 0] => {
            for (y, &a) in run.iter_mut().zip(a) {
                *y = function.value(a, first_b);
            }
        }
        _ => {
            for ((y, &a), &b) in run.iter_mut().zip(a).zip(b) {
                *y = function.value(a, b);
            }
        }
    }
}

/// The shape that `a` and `b` broadcast to, by NumPy's rules.
pub fn broadcast_shape(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let rank = a.len().max(b.len());
    let size = |shape: &[usize], axis: usize| {
        (axis + shape.len())
            .checked_sub(rank)
            .map_or(1, |own| shape[own])
    };
    let sizes = (0..rank).map(|axis| {
        let (left, right) = (size(a, axis), size(b, axis));
        ensure!(
            left == right || left == 1 || right == 1,
            "shapes {a:?} and {b:?} do not broadcast"
        );
        Ok(if left == 1 { right } else { left })
    });
    sizes.collect()
}

/// The shape that `shapes` are known to broadcast to, and the walk over it.
pub(super) fn broadcast_walk<const N: usize>(shapes: [Vec<usize>; N]) -> (Vec<usize>, Walk<N>) {
    let shape = shapes.iter().fold(Vec::new(), |shape, own| {
        broadcast_shape(&shape, own).expect("checked by the op")
    });
    let strides = shapes.map(|own| broadcast_strides(&own, &shape));
    let walk = Walk::new(&shape, strides.each_ref().map(Vec::as_slice));
    (shape, walk)
}

impl Program {
    /// `function` of each element.
    pub fn map(&mut self, function: impl Function, x: BufferId) -> BufferId {
        self.emit_boxed(function.kernel(), &[x], Lane::Float, &self.shape(x))
    }

    /// `function` of each pair of elements. The caller has checked that the shapes broadcast.
    pub fn zip(&mut self, function: impl Pair, a: BufferId, b: BufferId) -> BufferId {
        let (shape, walk) = broadcast_walk([a, b].map(|operand| self.shape(operand)));
        self.emit_boxed(function.kernel(walk), &[a, b], Lane::Float, &shape)
    }
}
