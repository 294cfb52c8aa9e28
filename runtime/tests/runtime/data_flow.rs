//! Batches per step, accumulation, anchors and short batches.

use crate::support::*;
use poprun_runtime::ndarray::{ArrayD, Axis, arr1, s};
use poprun_runtime::*;

/// `y = x * w` for `x` of `[1, 3]` under the loss `sum(y)`, so the gradient of `w` is `x`.
fn scaling_session(
    flow: impl Fn(TensorId, TensorId, TensorId) -> DataFlow,
    replicas: usize,
) -> (TrainingSession, [TensorId; 3]) {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[1, 3]).unwrap();
    let w = builder.variable("w", arr1(&[1.0f32, 2.0, 3.0])).unwrap();
    let y = builder.mul(x, w).unwrap();
    let loss = builder.identity_loss(y, Reduction::Sum).unwrap();
    let session = TrainingSession::new(
        &builder.finish(),
        loss,
        Sgd::new(0.5),
        flow(x, w, y),
        SessionOptions::default(),
        Local::new(replicas),
    );
    (session.unwrap(), [x, w, y])
}

#[test]
fn every_kind_of_anchor_on_every_kind_of_tensor() {
    let data = random(&[4, 3, 2, 1, 3], 1);
    let (mut before, mut after) = (
        ArrayD::zeros(vec![4, 3, 2, 3]),
        ArrayD::zeros(vec![4, 3, 2, 3]),
    );
    let mut weight = arr1(&[1.0, 2.0, 3.0]).into_dyn();
    for (batch, inputs) in data.outer_iter().enumerate() {
        before.index_axis_mut(Axis(0), batch).assign(&weight);
        weight = weight - inputs.sum_axis(Axis(0)).sum_axis(Axis(0)).sum_axis(Axis(0)) * 0.5;
        after.index_axis_mut(Axis(0), batch).assign(&weight);
    }
    let as_rows = before.clone().insert_axis(Axis(3));
    let expected = [
        &data * &as_rows,
        before,
        data.clone().remove_axis(Axis(3)),
        as_rows,
        after,
    ];
    let anchors = |x, w, y| {
        [
            Anchor::Value(y),
            Anchor::Value(w),
            Anchor::Gradient(w),
            Anchor::Gradient(x),
            Anchor::Updated(w),
        ]
    };

    for kind in [
        AnchorKind::All,
        AnchorKind::EveryN(2),
        AnchorKind::Final,
        AnchorKind::Sum,
    ] {
        let flow = |x, w, y| {
            anchors(x, w, y)
                .into_iter()
                .fold(DataFlow::new(4).accumulation(3), |flow, it| {
                    flow.anchor(it, kind)
                })
        };
        let (mut session, [x, w, y]) = scaling_session(flow, 2);
        let start = session.state().unwrap();
        session.set_input(x, data.clone()).unwrap();
        // Twice, to show that a sum starts over with each run.
        session.run().unwrap();
        session.load_state(&start).unwrap();
        session.run().unwrap();
        for (anchor, all) in anchors(x, w, y).into_iter().zip(&expected) {
            let want = match kind {
                AnchorKind::EveryN(_) => all.select(Axis(0), &[1, 3]),
                AnchorKind::Final => all
                    .clone()
                    .index_axis_move(Axis(0), 3)
                    .index_axis_move(Axis(0), 2),
                AnchorKind::Sum => all.sum_axis(Axis(0)).sum_axis(Axis(0)),
                _ => all.clone(),
            };
            assert_close(&session.anchor(anchor).unwrap().to_f32(), &want, 1e-5);
        }
    }
}

#[test]
fn only_leading_axes_of_length_one_are_dropped() {
    let cases: [(_, _, _, _, &[usize]); 5] = [
        (4, 1, 2, AnchorKind::All, &[4, 2, 1, 3]),
        (1, 1, 1, AnchorKind::All, &[1, 3]),
        (1, 5, 1, AnchorKind::All, &[5, 1, 3]),
        (4, 1, 2, AnchorKind::EveryN(4), &[2, 1, 3]),
        (4, 2, 1, AnchorKind::Sum, &[1, 3]),
    ];
    for (batches, accumulation, replicas, kind, shape) in cases {
        let (session, [_, _, y]) = scaling_session(
            |_, _, y| {
                DataFlow::new(batches)
                    .accumulation(accumulation)
                    .anchor(y, kind)
            },
            replicas,
        );
        assert_eq!(session.anchor(y).unwrap().shape(), shape);
    }
}

#[test]
fn a_relabelled_tensor_has_a_gradient_of_its_own() {
    let mut builder = Builder::new();
    let w = builder.variable("w", arr1(&[3.0f32])).unwrap();
    let same = builder.op("Identity", &[w], Attributes::new()).unwrap();
    let loss = builder.add(w, same).unwrap();
    let flow = DataFlow::new(1)
        .anchor(Anchor::Gradient(w), AnchorKind::All)
        .anchor(Anchor::Gradient(same), AnchorKind::All);
    let mut session = TrainingSession::new(
        &builder.finish(),
        loss,
        Sgd::new(0.1),
        flow,
        SessionOptions::default(),
        Local::new(1),
    )
    .unwrap();
    session.run().unwrap();
    assert_eq!(
        [w, same].map(|id| session.anchor_slice::<f32>(Anchor::Gradient(id)).unwrap()[0]),
        [2.0, 1.0]
    );
}

#[test]
fn a_short_batch_takes_the_mean_of_its_real_rows() {
    let (data, start, labels) = (
        random(&[3, 4, 5], 1),
        random(&[5, 3], 2),
        [0, 2, 1, 1, 2, 77, 77, 77, 77, 77, 77, 77],
    );
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[4, 5]).unwrap();
    let label = builder.input("label", DType::I32, &[4]).unwrap();
    let w = builder.variable("w", start.clone()).unwrap();
    let logits = builder.matmul(x, w).unwrap();
    let loss = builder
        .cross_entropy(logits, label, Reduction::Mean)
        .unwrap();
    let options = SessionOptions::default().reduction(GradientReduction::Mean);
    let mut session = TrainingSession::new(
        &builder.finish(),
        loss,
        Sgd::new(1.0),
        DataFlow::new(1),
        options,
        Local::new(3),
    )
    .unwrap();
    session.set_input(x, data.clone()).unwrap();
    session
        .input_mut::<i64>(label)
        .unwrap()
        .copy_from_slice(&labels);
    session.set_rows(&[4, 1, 0]).unwrap();
    session.run().unwrap();

    let rows = data.to_shape((12, 5)).unwrap().slice_move(s![..5, ..]);
    let odds = rows.dot(&start.to_shape((5, 3)).unwrap()).exp();
    let mut errors = &odds / &odds.sum_axis(Axis(1)).insert_axis(Axis(1));
    let mut mean_loss = 0.0;
    for (row, &label) in labels[..5].iter().enumerate() {
        mean_loss -= errors[[row, label as usize]].ln() / 5.0;
        errors[[row, label as usize]] -= 1.0;
    }
    assert!((session.loss() - mean_loss).abs() < 1e-5);
    assert_close(
        &session.weights().unwrap()["w"].to_f32(),
        &(start - rows.t().dot(&errors) / 5.0),
        1e-5,
    );
}

#[test]
fn losses_have_their_defined_values() {
    let mut builder = Builder::new();
    let x = builder
        .variable(
            "x",
            ndarray::arr2(&[[0.25f32, 0.75], [0.0, -1.0], [0.5, 0.5]]),
        )
        .unwrap();
    let labels = builder.constant("labels", arr1(&[1, 0, 9])).unwrap();
    let ignoring = Attributes::new().with("ignore_index", 9);
    let cases = [
        (builder.l1_loss(x, 0.1, Reduction::Mean), 0.05),
        (builder.l1_loss(x, 0.1, Reduction::Sum), 0.3),
        (builder.identity_loss(x, Reduction::Mean), 1.0 / 6.0),
        (builder.reduce_sum_square(x), 2.125),
        (
            builder.op("NllLoss", &[x, labels], ignoring.clone()),
            -(0.75f32.ln() + 1e-7f32.ln()) / 2.0,
        ),
        (
            builder.op(
                "NllLoss",
                &[x, labels],
                ignoring.with("input_is_log_probability", true),
            ),
            -0.375,
        ),
    ]
    .map(|(id, value)| (id.unwrap(), value));
    let flow = cases.iter().fold(DataFlow::new(1), |flow, case| {
        flow.anchor(case.0, AnchorKind::Final)
    });
    let mut session = InferenceSession::new(
        &builder.finish(),
        flow,
        SessionOptions::default(),
        Local::new(1),
    )
    .unwrap();
    session.run().unwrap();
    for (id, value) in cases {
        assert!(
            (session.anchor_slice::<f32>(id).unwrap()[0] - value).abs() < 1e-5,
            "{value}"
        );
    }
}
