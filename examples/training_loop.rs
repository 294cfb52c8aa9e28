//! Fits a line to noisy points, with the replicas of any layout.
//!
//! ```text
//! cargo build --release --example training_loop
//! poprun-rs --num-instances 2 --num-replicas 4 target/release/examples/training_loop
//! ```

use popdist::shard::{Batching, TrainingOrder};
use poprun_runtime::ndarray::array;
use poprun_runtime::{
    Builder, DType, DataFlow, GradientReduction, Reduction, SessionOptions, Sgd, TrainingSession,
};
use poprun_worker::JobLink;

const SAMPLES: usize = 1000;
const BATCH_SIZE: usize = 8;

/// Points near y = 3x - 1.
fn point(sample: usize) -> (f32, f32) {
    let x = sample as f32 / SAMPLES as f32;
    (x, 3.0 * x - 1.0 + [0.1, -0.1][sample % 2])
}

fn main() -> anyhow::Result<()> {
    let communicator = popdist::init()?;
    let topology = communicator.topology();

    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[BATCH_SIZE, 1])?;
    let y = builder.input("y", DType::F32, &[BATCH_SIZE, 1])?;
    let slope = builder.variable("slope", array![[0f32]])?;
    let intercept = builder.variable("intercept", array![0f32])?;
    let guess = builder.linear(x, slope, intercept)?;
    let loss = builder.mse_loss(guess, y, Reduction::Mean)?;

    let options = SessionOptions::default().reduction(GradientReduction::Mean);
    let link = JobLink::new(&communicator);
    let mut session = TrainingSession::new(
        &builder.finish(),
        loss,
        Sgd::new(0.2),
        DataFlow::new(1),
        options,
        link,
    )?;

    // A replica's samples depend on the step and its own number, not on the instance that holds it.
    let replicas = topology.num_total_replicas();
    let mut batching = Batching::new(BATCH_SIZE, replicas);
    batching.drop_remainder = true;
    let order = TrainingOrder::new(SAMPLES, 0, batching)?;
    for step in 0..500 {
        let samples = topology
            .local_replicas()
            .flat_map(|replica| order.micro_batch(step, 0, replica));
        for (row, sample) in samples.enumerate() {
            let (input, target) = point(sample);
            session.input_mut(x)?[row] = input;
            session.input_mut(y)?[row] = target;
        }
        session.run()?;
    }

    let weights = session.weights()?;
    if communicator.index() == 0 {
        let [slope, intercept] = ["slope", "intercept"].map(|name| weights[name].to_f32().sum());
        println!("y = {slope} x + {intercept}");
    }
    Ok(())
}
