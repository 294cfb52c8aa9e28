//! The learning rate, as a function of the step alone, so that a resumed run follows it exactly.

/// What the learning rate does after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Decay {
    /// Stay at --learning-rate
    Constant,
    /// Fall along half a cosine, to reach zero at the end of the last epoch
    Cosine,
}

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub peak: f32,
    pub warmup_steps: u64,
    pub decay: Decay,
    pub total_steps: u64,
}

impl Schedule {
    /// The rate of the step that follows `steps_done` others.
    pub fn rate(&self, steps_done: u64) -> f32 {
        let factor = match (steps_done.checked_sub(self.warmup_steps), self.decay) {
            (None, _) => (steps_done + 1) as f64 / self.warmup_steps as f64,
            (Some(_), Decay::Constant) => 1.0,
            (Some(steps), Decay::Cosine) => {
                let length = self.total_steps.saturating_sub(self.warmup_steps).max(1);
                // (1 + cos 2x) / 2 = cos² x, which does not cancel near the end.
                let cosine = cosine(std::f64::consts::FRAC_PI_2 * steps as f64 / length as f64);
                cosine * cosine
            }
        };
        (f64::from(self.peak) * factor) as f32
    }
}

/// Taylor's series on [0, π/2]: the C library's cosine may differ between hosts in its last bit.
fn cosine(x: f64) -> f64 {
    (1..=12).rev().fold(1.0, |tail, k| {
        1.0 - x * x / f64::from(2 * k * (2 * k - 1)) * tail
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_rises_in_a_line_and_falls_along_a_cosine() {
        let schedule = Schedule {
            peak: 2.0,
            warmup_steps: 4,
            decay: Decay::Cosine,
            total_steps: 104,
        };
        assert_eq!(
            [0, 1, 2, 3, 4].map(|step| schedule.rate(step)),
            [0.5, 1.0, 1.5, 2.0, 2.0]
        );
        for step in 0..100 {
            let expected = 1.0 + (std::f64::consts::PI * step as f64 / 100.0).cos();
            assert!((f64::from(schedule.rate(4 + step)) - expected).abs() < 1e-7 * expected);
        }
        assert_eq!(
            Schedule {
                decay: Decay::Constant,
                ..schedule
            }
            .rate(103),
            2.0
        );
    }
}
