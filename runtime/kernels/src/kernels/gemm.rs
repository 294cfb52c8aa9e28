//! Matrix products as steps of a program. The loops themselves are in `cpu::gemm`.

use crate::cpu::finish::{Finish, Operand, Operands};
use crate::cpu::gemm::{Pack, Part, Product};
use crate::error::Result;
use crate::program::{Backward, Context, Gradients, Inputs, Kernel, Outputs, Program, no_gradient};
use crate::tensor::Lane;

pub(super) type GradientRule = Box<dyn Fn(&mut Program, &Backward) -> Gradients + Send + Sync>;

/// Multiplies input 0 by input 1. Later inputs are the operands of the steps fused into it.
pub struct Gemm {
    pub product: Product,
    gradient: Option<GradientRule>,
}

impl Gemm {
    pub(super) fn new(parts: Vec<Part>) -> Self {
        Self {
            product: Product::new(parts),
            gradient: None,
        }
    }

    pub(super) fn with_gradients(
        self,
        rule: impl Fn(&mut Program, &Backward) -> Gradients + Send + Sync + 'static,
    ) -> Self {
        Self {
            gradient: Some(Box::new(rule)),
            ..self
        }
    }
}

/// The inputs of a step that was joined to a product with this many, as that step numbers them.
pub(super) struct Later<'a>(pub(super) Inputs<'a>, pub(super) usize);

impl Operands for Later<'_> {
    fn values(&self, input: usize) -> &[f32] {
        self.0.get(self.1 + input - 1)
    }
}

impl Kernel for Gemm {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let (factors, output) = ([inputs.get(0), inputs.get(1)], outputs.take());
        self.product
            .run(context.isa, context.pool, factors, &inputs, output);
        Ok(())
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        match &self.gradient {
            Some(rule) => rule(program, flow),
            None => Err(no_gradient()),
        }
    }

    fn factors(&self) -> &'static [usize] {
        &[0, 1]
    }

    fn can_finish_with(&self, operand: Operand) -> bool {
        self.product.can_finish_with(operand)
    }

    fn finish_with(&mut self, step: Finish) {
        self.product.finish_with(step);
    }
}

impl Kernel for Pack {
    fn run(&self, context: &Context, inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        let [_, _, lines, width] = self.shape();
        context.split(outputs.take::<f32>(), lines * width, |start, chunk| {
            self.fill(context.isa, inputs.get(0), start, chunk);
        });
        Ok(())
    }
}

/// A plain product of matrices, whose gradients are two more of them.
pub fn differentiable(part: Part) -> Gemm {
    Gemm::new(vec![part.clone()]).with_gradients(move |program, flow| {
        let (Part { a, b, c }, gradient) = (part.clone(), flow.gradient());
        let of_left = Part {
            a: c.clone(),
            b: b.transposed(),
            c: a.clone(),
        };
        let of_right = Part {
            a: a.transposed(),
            b: c,
            c: b,
        };
        let (left, right) = (flow.inputs[0], flow.inputs[1]);
        let gradients = [
            (of_left, [gradient, right], left),
            (of_right, [left, gradient], right),
        ];
        let emitted = gradients.map(|(part, [first, second], like)| {
            let (part, inputs) = if part.c.columns.is_contiguous() {
                (part, [first, second])
            } else {
                (part.swapped(), [second, first])
            };
            Some(program.emit(
                Gemm::new(vec![part]),
                &inputs,
                Lane::Float,
                &program.shape(like),
            ))
        });
        Ok(emitted.to_vec())
    })
}
