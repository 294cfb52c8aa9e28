//! The random factors that dropout multiplies by.

use crate::cpu::isa::vectorized;
use crate::error::Result;
use crate::program::{Context, Inputs, Kernel, Outputs};
use crate::random::{Stream, digest};

/// Writes zero with the probability `ratio`, and elsewhere what keeps the mean at 1.
pub struct Factors {
    pub ratio: f32,
    pub purpose: u64,
}

impl Kernel for Factors {
    fn run(&self, context: &Context, _: Inputs, mut outputs: Outputs) -> Result<()> {
        let stream = Stream::new(&[digest(context.coordinates), self.purpose]);
        let threshold = (f64::from(self.ratio) * 4_294_967_296.0) as u32;
        let kept = 1.0 / (1.0 - self.ratio);
        context.split_weighted(outputs.take::<f32>(), 1, 2, |start, chunk| {
            vectorized!(context.isa, {
                for (index, factor) in chunk.iter_mut().enumerate() {
                    let drops = stream.bits((start + index) as u32) < threshold;
                    *factor = if drops { 0.0 } else { kept };
                }
            });
        });
        Ok(())
    }

    fn varies(&self) -> bool {
        true
    }
}
