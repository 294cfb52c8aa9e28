//! Half precision, stochastic rounding and loss scaling.

use crate::support::*;
use poprun_runtime::half::f16;
use poprun_runtime::ndarray::{ArrayD, Axis, stack};
use poprun_runtime::*;

/// An f16 product under an L1 loss on two replicas; the updated weight is anchored.
fn product_session(
    optimizer: impl Into<Optimizer>,
    options: SessionOptions,
) -> (TrainingSession, TensorId, Anchor) {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F16, &[2, 4]).unwrap();
    let w = builder
        .variable("w", to_half(&random(&[4, 4], 1).abs()))
        .unwrap();
    let y = builder.matmul(x, w).unwrap();
    let loss = builder.l1_loss(y, 0.1, Reduction::Mean).unwrap();
    let flow = DataFlow::new(1)
        .anchor(loss, AnchorKind::All)
        .anchor(Anchor::Updated(w), AnchorKind::Final);
    let session = TrainingSession::new(
        &builder.finish(),
        loss,
        optimizer,
        flow,
        options,
        Local::new(2),
    )
    .unwrap();
    (session, x, Anchor::Updated(w))
}

fn stochastic() -> SessionOptions {
    SessionOptions::default().stochastic_rounding(true)
}

#[test]
fn a_stochastic_update_is_the_same_on_both_replicas() {
    let (mut session, x, updated) = product_session(Sgd::new(0.1), stochastic());
    let data = to_half(&random(&[2, 4], 2).abs());
    session.set_input(x, stack![Axis(0), data, data]).unwrap();
    session.run().unwrap();

    let copies = session.anchor(updated).unwrap();
    assert_eq!(
        (copies.dtype(), copies.shape()),
        (DType::F16, &[2, 4, 4][..])
    );
    let [first, second] = [0, 1].map(|replica| copies.to_f32().index_axis_move(Axis(0), replica));
    assert_eq!(bits(&first), bits(&second));
    // Every output is positive, so each has the gradient 0.1 / 8, on both replicas.
    let gradient = data
        .mapv(f16::to_f32)
        .sum_axis(Axis(0))
        .insert_axis(Axis(1))
        * (2.0 * 0.1 / 8.0);
    assert_close(
        &first,
        &(to_half(&random(&[4, 4], 1).abs()).mapv(f16::to_f32) - gradient * 0.1),
        1.0 / 2048.0,
    );
}

#[test]
fn rounding_follows_the_seed_and_nothing_else() {
    let train = |options: SessionOptions| {
        let (mut session, x, updated) =
            product_session(Sgd::new(0.1), options.stochastic_rounding(true));
        for step in 0..1000 {
            session
                .set_input(x, to_half(&random(&[2, 2, 4], step)))
                .unwrap();
            session.run().unwrap();
        }
        let copies = bits(&session.anchor(updated).unwrap().to_f32());
        assert_eq!(copies[..16], copies[16..]);
        copies
    };
    let first = train(SessionOptions::default());
    assert!(
        machines()
            .into_iter()
            .all(|options| train(options) == first)
    );
    assert_ne!(train(SessionOptions::default().seed(1)), first);
}

#[test]
fn tiny_updates_move_weights_by_the_right_mean() {
    let mean_after = |start: f32, update: f32, options: SessionOptions| {
        let mut builder = Builder::new();
        let w = builder
            .variable("w", ArrayD::from_elem(vec![20_000], f16::from_f32(start)))
            .unwrap();
        let wide = builder.cast(w, DType::F32).unwrap();
        let loss = builder.identity_loss(wide, Reduction::Sum).unwrap();
        let mut session = TrainingSession::new(
            &builder.finish(),
            loss,
            Sgd::new(update),
            DataFlow::new(200),
            options,
            Local::new(1),
        )
        .unwrap();
        session.run().unwrap();
        session.weights().unwrap()["w"]
            .to_f32()
            .mapv(f64::from)
            .mean()
            .unwrap()
    };
    // Across a power of two, below zero, and among the denormals.
    for (start, update) in [(1.0, 2e-5), (-1.5, 5e-5), (0.0, 2e-9)] {
        assert_eq!(
            mean_after(start, update, SessionOptions::default()),
            f64::from(start)
        );
        let moved = f64::from(start) - mean_after(start, update, stochastic());
        assert!(
            (moved / (200.0 * f64::from(update)) - 1.0).abs() < 0.02,
            "{start} moved by {moved}"
        );
    }
}

#[test]
fn products_add_up_in_single_precision_and_round_once() {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F16, &[1, 4099]).unwrap();
    let w = builder
        .variable("w", ArrayD::from_elem(vec![4099, 1], f16::ONE))
        .unwrap();
    let y = builder.matmul(x, w).unwrap();
    let flow = DataFlow::new(1).anchor(y, AnchorKind::All);
    let mut session = InferenceSession::new(
        &builder.finish(),
        flow,
        SessionOptions::default(),
        Local::new(1),
    )
    .unwrap();
    session.input_mut::<f32>(x).unwrap().fill(1.0001);
    session.run().unwrap();
    // Sums in f16 would stall at 2048.
    assert_eq!(session.anchor_slice::<f32>(y).unwrap(), [4100.0]);
}

#[test]
fn loss_scaling_rescues_gradients_that_underflow() {
    let weight_after = |scaling| {
        let mut builder = Builder::new();
        let w = builder
            .variable("w", ArrayD::from_elem(vec![1], f16::ONE))
            .unwrap();
        let y = builder.relu(w).unwrap();
        let y = builder.cast(y, DType::F32).unwrap();
        let loss = builder.l1_loss(y, 1e-8, Reduction::Sum).unwrap();
        let optimizer = Optimizer::new(Sgd::new(2.5e7)).loss_scaling(scaling);
        let mut session = TrainingSession::new(
            &builder.finish(),
            loss,
            optimizer,
            DataFlow::new(1),
            SessionOptions::default(),
            Local::new(1),
        )
        .unwrap();
        session.run().unwrap();
        session.weights().unwrap()["w"].to_f32()[0]
    };
    assert_eq!(weight_after(LossScaling::Off), 1.0);
    assert_eq!(weight_after(LossScaling::Static(32768.0)), 0.75);
}

#[test]
fn an_overflow_on_one_replica_skips_the_step_on_both() {
    let dynamic = LossScaling::Dynamic {
        initial: 1024.0,
        growth_interval: 2,
    };
    for (scaling, scales) in [
        (dynamic, [1024.0, 512.0, 512.0, 1024.0]),
        (LossScaling::Static(64.0), [64.0; 4]),
    ] {
        let (mut session, x, _) = product_session(
            Optimizer::new(Adam::new(0.01)).loss_scaling(scaling),
            stochastic(),
        );
        for (step, scale) in scales.into_iter().enumerate() {
            let mut data = to_half(&random(&[2, 2, 4], 3));
            if step == 1 {
                data[[1, 0, 0]] = f16::INFINITY;
            }
            let before = session.state().unwrap();
            session.set_input(x, data).unwrap();
            session.run().unwrap();
            let after = session.state().unwrap();
            for name in ["variables/w", "optimizer/first_moment/w", "session/updates"] {
                assert_eq!(
                    before[name] == after[name],
                    step == 1,
                    "{name} in step {step}"
                );
            }
            assert_eq!(session.loss_scale(), scale);
        }
        assert_eq!((session.steps(), session.skipped_steps()), (4, 1));
    }
}
