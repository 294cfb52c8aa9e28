//! A loop of your own that heals in place: no survivor restarts, and no step is taken twice.
//!
//! ```text
//! cargo build --release --example healing_loop
//! poprun-rs --num-instances 3 --num-replicas 4 --max-restarts 5 target/release/examples/healing_loop
//! ```
//!
//! Kill an instance: the result stays the same. This program keeps no checkpoint, so it starts from
//! the beginning if every instance is lost.

use std::process::ExitCode;

use popdist::{Communicator, Error, Reduction, Result};

/// A step's sum holds the gradient, and the votes for admitting a newcomer.
type Sum = [f64; 2];

struct Loop {
    communicator: Communicator,
    /// The model is one number, which is drawn to the mean of the samples.
    weight: f64,
    /// The steps whose sum this instance has. A newcomer has none.
    finished: Option<u64>,
    /// A peer may have missed this, so it is kept until the next one is complete.
    last_sum: Sum,
}

impl Loop {
    fn step(&mut self, step: u64) -> Result<()> {
        self.communicator.begin_step(step);
        // Each sample is a function of the step and the replica, so any instance can take it over.
        let sample = |replica: usize| ((step * 37 + replica as u64 * 11) % 101) as f64 / 10.0;
        let vote = f64::from(self.communicator.has_newcomer());
        let replicas = self.communicator.topology().local_replicas();
        let rows: Vec<Sum> = replicas.map(|r| [self.weight - sample(r), vote]).collect();
        let mut sum = Sum::default();
        (self.communicator).all_reduce_replicas_into(
            rows.as_flattened(),
            &mut sum,
            Reduction::Mean,
        )?;
        self.apply(step, sum);
        if step >= 1000 && step.is_power_of_two() && self.communicator.index() == 0 {
            eprintln!("past step {step}");
        }
        if sum[1] > 0.0 {
            self.enter(self.communicator.admit(step)?)?;
        }
        Ok(())
    }

    fn apply(&mut self, step: u64, sum: Sum) {
        self.weight -= 0.001 * sum[0];
        (self.finished, self.last_sum) = (Some(step), sum);
    }

    /// Begins a generation, in which whoever is furthest helps the others to catch up.
    fn enter(&mut self, communicator: Communicator) -> Result<()> {
        self.communicator = communicator;
        let (me, handover) = (self.communicator.index(), self.communicator.handover());
        let own = (self.finished.unwrap_or(0), self.weight, self.last_sum);
        let (step, weight, sum) =
            (self.communicator).broadcast_value(Some(&own), handover.source)?;
        if handover.behind.contains(&me) {
            self.apply(step, sum);
        } else if handover.newcomers.contains(&me) {
            (self.finished, self.weight) = (Some(step), weight);
        }
        Ok(())
    }

    fn run(&mut self, steps: u64) -> Result<()> {
        let traits = [("step count".into(), steps.to_string())];
        self.communicator.start_healing(traits);
        let mut must_rejoin = self.communicator.is_newcomer();
        loop {
            let outcome = match self.finished {
                Some(finished) if !must_rejoin && finished < steps => self.step(finished + 1),
                Some(_) if !must_rejoin => match self.communicator.finish_healing() {
                    Ok(()) => return Ok(()),
                    failed => failed,
                },
                finished => self.enter(self.communicator.rejoin(finished)?),
            };
            must_rejoin = match outcome {
                Ok(()) => false,
                Err(Error::Regrouping(_)) => true,
                Err(error) => return Err(error),
            };
        }
    }
}

fn main() -> anyhow::Result<ExitCode> {
    let steps = std::env::args()
        .nth(1)
        .map_or(Ok(5_000_000), |text| text.parse())?;
    let communicator = popdist::init()?.prepare_to_heal()?;
    let mut training = Loop {
        weight: 0.0,
        finished: (!communicator.is_newcomer()).then_some(0),
        last_sum: Sum::default(),
        communicator,
    };
    match training.run(steps) {
        Ok(()) => {}
        Err(Error::Left) => return Ok(ExitCode::SUCCESS),
        Err(error) => {
            training.communicator.report_error(&error.to_string());
            return Ok(ExitCode::FAILURE);
        }
    }
    if training.communicator.index() == 0 {
        println!("weight {}", training.weight);
    }
    Ok(ExitCode::SUCCESS)
}
