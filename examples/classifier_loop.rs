//! The loop of `popart_training.py`, in Rust. An argument sets the number of steps.
//!
//! ```text
//! cargo build --release --example classifier_loop
//! poprun-rs --num-instances 2 --num-replicas 4 target/release/examples/classifier_loop
//! ```

use std::time::Instant;

use popdist::shard::{Batching, TrainingOrder};
use poprun_runtime::ndarray::{Array2, s};
use poprun_runtime::{
    Adam, AnchorKind, Builder, DType, DataFlow, GradientReduction, Reduction, SessionOptions,
    TrainingSession,
};
use poprun_worker::JobLink;
use sha2::{Digest, Sha256};

const SAMPLES: usize = 4096;
const FEATURES: usize = 784;
const HIDDEN: usize = 512;
const CLASSES: usize = 10;
const BATCH_SIZE: usize = 32;

/// Numbers from -0.5 to 0.5 that are the same on every instance.
fn noise(rows: usize, columns: usize) -> Array2<f32> {
    Array2::from_shape_fn((rows, columns), |(row, column)| {
        ((row * columns + column).pow(2) % 65521) as f32 / 65521.0 - 0.5
    })
}

fn main() -> anyhow::Result<()> {
    let steps: u64 = std::env::args().nth(1).map_or(Ok(500), |it| it.parse())?;
    let communicator = popdist::init()?;
    let topology = communicator.topology();
    let samples = noise(SAMPLES, FEATURES);
    let class = |sample: usize| {
        let scores = samples.slice(s![sample, ..CLASSES]);
        (1..CLASSES).fold(
            0,
            |best, at| if scores[at] > scores[best] { at } else { best },
        )
    };
    let classes = Vec::from_iter((0..SAMPLES).map(|sample| class(sample) as i64));

    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[BATCH_SIZE, FEATURES])?;
    let labels = builder.input("labels", DType::I32, &[BATCH_SIZE])?;
    let first = builder.variable("first", noise(FEATURES, HIDDEN) / 16.0)?;
    let last = builder.variable("last", noise(HIDDEN, CLASSES) / 16.0)?;
    let hidden = builder.matmul(x, first)?;
    let hidden = builder.relu(hidden)?;
    let logits = builder.matmul(hidden, last)?;
    let loss = builder.cross_entropy(logits, labels, Reduction::Mean)?;

    // The launcher gives each instance its share of the cores.
    let threads = std::env::var("POPRUN_THREADS").map_or(Ok(1), |it| it.parse())?;
    let mut session = TrainingSession::new(
        &builder.finish(),
        loss,
        Adam::new(0.001),
        DataFlow::new(1).anchor(loss, AnchorKind::All),
        SessionOptions::default()
            .threads(threads)
            .reduction(GradientReduction::Mean),
        JobLink::new(&communicator),
    )?;

    let mut batching = Batching::new(BATCH_SIZE, topology.num_total_replicas());
    batching.drop_remainder = true;
    let order = TrainingOrder::new(SAMPLES, 0, batching)?;
    let started = Instant::now();
    for step in 0..steps {
        let rows = topology
            .local_replicas()
            .flat_map(|replica| order.micro_batch(step, 0, replica));
        for (row, sample) in rows.enumerate() {
            let values = samples.row(sample).to_slice().expect("rows are contiguous");
            session.input_mut(x)?[row * FEATURES..][..FEATURES].copy_from_slice(values);
            session.input_mut(labels)?[row] = classes[sample];
        }
        session.run()?;
    }
    let speed =
        (steps as usize * order.samples_in_step(0)) as f64 / started.elapsed().as_secs_f64();

    let mut digest = Sha256::new();
    for weight in session.weights()?.values() {
        weight
            .to_f32()
            .for_each(|value| digest.update(value.to_le_bytes()));
    }
    if communicator.index() == 0 {
        println!(
            "{speed:.0} samples/s, loss {:.4}",
            session.anchor_slice::<f32>(loss)?[0]
        );
        println!("weights_sha256 {:x}", digest.finalize());
    }
    Ok(())
}
