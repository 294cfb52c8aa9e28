//! Trains one model whole and split over two stages, and shows that the weights are the same.
//!
//!     cargo run --release --example pipeline

use poprun_runtime::ndarray::Array;
use poprun_runtime::{
    Adam, Builder, DType, DataFlow, Local, Reduction, Result, SessionOptions, TrainingSession,
};
use std::time::Instant;

const ROWS: usize = 128;
const WIDTH: usize = 256;
const MICRO_BATCHES: usize = 8;

/// A stand-in for real data and a real initialiser: values from -1 to 1.
fn wave(index: usize) -> f32 {
    (index * index % 1009) as f32 / 504.0 - 1.0
}

fn main() -> Result<()> {
    let mut builder = Builder::new();
    let input = builder.input("x", DType::F32, &[ROWS, WIDTH])?;
    let mut x = input;
    for layer in 0..6 {
        let start = Array::from_shape_fn((WIDTH, WIDTH), |(row, column)| {
            0.1 * wave(layer + row * WIDTH + column)
        });
        let weight = builder.variable(&format!("layer{layer}"), start)?;
        // `builder.virtual_graph(layer / 3)` here would place the layers by hand.
        x = builder.matmul(x, weight)?;
        x = builder.relu(x)?;
    }
    let loss = builder.mse_loss(x, input, Reduction::Mean)?;
    let graph = builder.finish();

    let mut results = Vec::new();
    for stages in [1, 2] {
        let flow = DataFlow::new(1).accumulation(MICRO_BATCHES);
        let options = SessionOptions::default().ipus_per_replica(stages);
        let mut session =
            TrainingSession::new(&graph, loss, Adam::new(1e-3), flow, options, Local::new(1))?;
        for (index, element) in session.input_mut::<f32>(input)?.iter_mut().enumerate() {
            *element = wave(index);
        }
        let start = Instant::now();
        for _ in 0..20 {
            session.run()?;
        }
        println!(
            "{}loss {:.4} after {:.2?}\n",
            session.plan(),
            session.loss(),
            start.elapsed()
        );
        results.push(session.weights()?);
    }
    println!("same weights: {}", results[0] == results[1]);
    Ok(())
}
