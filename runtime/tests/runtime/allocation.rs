//! A step allocates nothing.

use crate::support::*;
use allocation_counter::measure;
use poprun_runtime::*;

#[test]
fn a_training_step_allocates_nothing() -> Result<()> {
    let mut builder = Builder::new();
    let (x, labels) = (
        builder.input("x", DType::F32, &[8, 16, 12, 12])?,
        builder.input("labels", DType::I32, &[8])?,
    );
    let filter = builder.variable("filter", random(&[32, 16, 3, 3], 1))?;
    let (weight, bias) = (
        builder.variable("weight", random(&[10, 1152], 2))?,
        builder.variable("bias", random(&[10], 3))?,
    );
    let y = builder.conv(x, filter, None, 1, 1)?;
    let y = builder.relu(y)?;
    let y = builder.max_pool(y, 2)?;
    let y = builder.flatten(y)?;
    let y = builder.linear(y, weight, bias)?;
    let loss = builder.cross_entropy(y, labels, Reduction::Mean)?;
    let graph = builder.finish();
    for options in [
        SessionOptions::default(),
        SessionOptions::default().threads(2),
        SessionOptions::default().ipus_per_replica(2),
    ] {
        let optimizer = Optimizer::new(Adam::new(0.01).mode(AdamMode::Lamb)).clip_norm(1.0);
        let flow = DataFlow::new(2)
            .accumulation(2)
            .anchor(Anchor::Updated(weight), AnchorKind::Final);
        let mut session =
            TrainingSession::new(&graph, loss, optimizer, flow, options, Local::new(2))?;
        let mut step = || {
            session.input_mut::<f32>(x)?.fill(0.5);
            session.input_mut::<i64>(labels)?.fill(3);
            session.set_rows(&[8, 8, 8, 8, 8, 5, 0, 0])?;
            session.set_learning_rate(0.02)?;
            session.run()
        };
        assert_eq!(measure(|| step().unwrap()).count_total, 0);
        assert!(measure(|| drop(session.weights())).count_total > 0);
    }
    Ok(())
}
