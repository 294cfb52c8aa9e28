//! Pairs of replicas each learn their own slope, while all share one offset.
//!
//!     cargo build --release --example grouped_variables
//!     poprun-rs --num-instances 3 --num-replicas 6 target/release/examples/grouped_variables

use poprun_runtime::ndarray::Array;
use poprun_runtime::{
    Builder, CommGroup, DType, DataFlow, GradientReduction, Reduction, SessionOptions, Sgd,
    TrainingSession, VariableSettings,
};
use poprun_worker::JobLink;

const POINTS: [f32; 4] = [-1.0, -0.5, 0.5, 1.0];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let communicator = popdist::init()?;
    let topology = communicator.topology();
    let replicas = topology.num_total_replicas();
    let group_size = if replicas.is_multiple_of(2) { 2 } else { 1 };
    let groups = replicas / group_size;

    let mut builder = Builder::new();
    let x = builder.constant("x", Array::from_iter(POINTS))?;
    let y = builder.input("y", DType::F32, &[POINTS.len()])?;
    let settings = VariableSettings::new(CommGroup::Consecutive(group_size), replicas)?;
    let slope = builder.grouped_variable("slope", Array::<f32, _>::zeros(groups), settings)?;
    let offset = builder.variable("offset", Array::<f32, _>::zeros(()))?;
    let guess = builder.mul(x, slope)?;
    let guess = builder.add(guess, offset)?;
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

    // Group g sees the line y = (g + 1) x + 0.5.
    let rows = session.input_mut::<f32>(y)?.chunks_mut(POINTS.len());
    for (row, replica) in rows.zip(topology.local_replicas()) {
        row.copy_from_slice(&POINTS.map(|x| (replica / group_size + 1) as f32 * x + 0.5));
    }
    for _ in 0..100 {
        session.run()?;
    }

    // Every instance takes part in reading a grouped variable back.
    let weights = session.weights()?;
    if topology.instance_index() == 0 {
        println!("slopes {:.3}", weights["slope"].to_f32());
        println!("offset {:.3}", weights["offset"].to_f32());
    }
    Ok(())
}
