//! The record of a run.

use crate::support::random;
use poprun_runtime::*;

#[test]
fn a_trace_has_each_op_in_order_on_its_stage() -> Result<()> {
    let mut builder = Builder::new();
    let w = builder.variable("w", random(&[4, 4], 1))?;
    let y = builder.op("Tanh", &[w], Attributes::new())?;
    builder.virtual_graph(1);
    let loss = builder.identity_loss(y, Reduction::Sum)?;
    let options = SessionOptions::default().ipus_per_replica(2);
    let mut session = TrainingSession::new(
        &builder.finish(),
        loss,
        Sgd::new(0.1),
        DataFlow::new(1),
        options,
        Local::new(1),
    )?;
    session.start_trace();
    session.run()?;
    let spans = session.finish_trace();
    let mut seen: Vec<_> = spans
        .iter()
        .map(|span| (span.name, span.phase, span.ipu))
        .collect();
    seen.dedup();
    let expected = [
        ("Tanh", Phase::Forward, 0),
        ("IdentityLoss", Phase::Forward, 1),
        ("IdentityLoss", Phase::Backward, 1),
        ("Tanh", Phase::Backward, 0),
        ("optimizer", Phase::Update, 0),
    ];
    assert_eq!(seen, expected);
    assert!(
        spans
            .windows(2)
            .all(|pair| pair[0].start + pair[0].duration <= pair[1].start)
    );
    session.run()?;
    assert!(session.finish_trace().is_empty());
    Ok(())
}
