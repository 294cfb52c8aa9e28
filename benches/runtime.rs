//! Times the runtime alone: `cargo bench --bench runtime -- [product] [pipeline] [roi-align]`.
//!
//! Prints one JSON line for each figure. `runtime.py` sets them beside their peers.

use poprun_runtime::ndarray::{Array, ArrayD, IxDyn};
use poprun_runtime::*;
use serde_json::json;
use std::time::Instant;

/// Evenly scattered values from 0 to 1; `runtime.py` makes the same.
fn scattered(shape: &[usize]) -> ArrayD<f32> {
    let mut indices = 1u32..;
    ArrayD::from_shape_simple_fn(IxDyn(shape), || {
        let mixed = indices.next().unwrap_or(0).wrapping_mul(0x9e37_79b1);
        ((mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 8) as f32 / (1 << 24) as f32
    })
}

/// The median time of `work`, after one call to warm up.
fn median_seconds(rounds: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let mut times = Vec::new();
    for _ in 0..rounds {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok(times[rounds / 2])
}

/// A product of two inputs on one thread, packing included.
fn product() -> Result<()> {
    const SIZE: usize = 1024;
    let mut builder = Builder::new();
    let a = builder.input("a", DType::F32, &[SIZE, SIZE])?;
    let b = builder.input("b", DType::F32, &[SIZE, SIZE])?;
    let c = builder.matmul(a, b)?;
    let flow = DataFlow::new(1).anchor(c, AnchorKind::All);
    let mut session = InferenceSession::new(
        &builder.finish(),
        flow,
        SessionOptions::default(),
        Local::new(1),
    )?;
    session.set_input(a, scattered(&[SIZE, SIZE]))?;
    session.set_input(b, scattered(&[SIZE, SIZE]))?;
    let gflops = 2e-9 * SIZE.pow(3) as f64 / median_seconds(15, || session.run())?;
    println!(
        "{}",
        json!({"name": "product", "isa": Isa::default().to_string(), "gflops": gflops})
    );
    Ok(())
}

/// Training eight equal layers with eight micro-batches, on one stage and on two.
fn pipeline() -> Result<()> {
    const ROWS: usize = 128;
    const WIDTH: usize = 512;
    const MICRO_BATCHES: usize = 8;
    let mut builder = Builder::new();
    let input = builder.input("x", DType::F32, &[ROWS, WIDTH])?;
    let mut x = input;
    for layer in 0..8 {
        let weight =
            builder.variable(&format!("w{layer}"), scattered(&[WIDTH, WIDTH]) * 0.2 - 0.1)?;
        x = builder.matmul(x, weight)?;
        x = builder.relu(x)?;
    }
    let loss = builder.l1_loss(x, 1.0, Reduction::Mean)?;
    let graph = builder.finish();
    let time = |stages| {
        let flow = DataFlow::new(1).accumulation(MICRO_BATCHES);
        let options = SessionOptions::default().ipus_per_replica(stages);
        let mut session =
            TrainingSession::new(&graph, loss, Sgd::new(1e-4), flow, options, Local::new(1))?;
        session.set_input(input, scattered(&[MICRO_BATCHES, ROWS, WIDTH]))?;
        median_seconds(7, || session.run())
    };
    println!(
        "{}",
        json!({"name": "pipeline", "one_stage": time(1)?, "two_stages": time(2)?})
    );
    Ok(())
}

/// Forwards and backwards on one thread, with the output and the gradient in NCHW order.
fn roi_align() -> Result<()> {
    const BOXES: usize = 512;
    let mut builder = Builder::new();
    let images = builder.input("images", DType::F32, &[2, 256, 50, 50])?;
    let boxes = builder.input("boxes", DType::F32, &[BOXES, 4])?;
    let indices = builder.input("indices", DType::I32, &[BOXES])?;
    let settings = Attributes::new()
        .with("output_height", 7)
        .with("output_width", 7)
        .with("sampling_ratio", 2);
    let pooled = builder.op("RoiAlign", &[images, boxes, indices], settings)?;
    let loss = builder.identity_loss(pooled, Reduction::Sum)?;
    let flow = DataFlow::new(1)
        .anchor(pooled, AnchorKind::All)
        .anchor(Anchor::Gradient(images), AnchorKind::All);
    let (graph, options) = (builder.finish(), SessionOptions::default());
    let mut session =
        TrainingSession::new(&graph, loss, Sgd::new(0.0), flow, options, Local::new(1))?;
    session.set_input(images, scattered(&[2, 256, 50, 50]))?;
    session.set_input(
        boxes,
        scattered(&[BOXES, 4]) * 25.0 + ndarray::arr1(&[0.0, 0.0, 25.0, 25.0]),
    )?;
    session.set_input(
        indices,
        Array::from_iter((0..BOXES as i32).map(|index| index % 2)),
    )?;
    let seconds = median_seconds(7, || session.run())?;
    println!(
        "{}",
        json!({"name": "roi-align", "seconds": seconds, "sum": session.loss()})
    );
    Ok(())
}

fn main() -> Result<()> {
    let chosen: Vec<String> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    let all = [
        ("product", product as fn() -> Result<()>),
        ("pipeline", pipeline),
        ("roi-align", roi_align),
    ];
    if let Some(unknown) = chosen
        .iter()
        .find(|word| all.iter().all(|(name, _)| name != word))
    {
        return Err(Error::Invalid(format!("there is no benchmark `{unknown}`")));
    }
    let wanted = all
        .iter()
        .filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|word| word == name));
    wanted.into_iter().try_for_each(|(_, bench)| bench())
}
