//! Variables that groups of replicas share.

use crate::support::*;
use poprun_runtime::ndarray::{ArrayD, Axis};
use poprun_runtime::*;

#[test]
fn each_replica_trains_its_own_variable_with_any_optimizer() {
    type Step = fn(f32) -> f32;
    let momentum = Sgd::new(0.1).momentum(0.9);
    // The first step of each, for the gradient 2 w.
    let cases: [(UpdateRule, Step); 4] = [
        (Adam::new(0.1).mode(AdamMode::AdamNoBias).into(), |w| {
            w - 0.1 * (0.2 * w) / ((0.004 * w * w).sqrt() + 1e-6)
        }),
        (Adam::new(0.1).into(), |w| w - 0.1 * w.signum()),
        (momentum.accumulator(Accumulator::Separate).into(), |w| {
            0.8 * w
        }),
        (momentum.accumulator(Accumulator::Combined).into(), |w| {
            0.8 * w
        }),
    ];
    for (rule, step) in cases {
        let start = Tensor::from(to_half(&random(&[2, 3], 1)));
        let mut builder = Builder::new();
        let w = builder
            .grouped_variable(
                "w",
                start.clone(),
                VariableSettings::new(CommGroup::Ungrouped, 2).unwrap(),
            )
            .unwrap();
        let loss = builder.reduce_sum_square(w).unwrap();
        let flow = DataFlow::new(1)
            .anchor(w, AnchorKind::All)
            .anchor(loss, AnchorKind::All);
        let mut session = TrainingSession::new(
            &builder.finish(),
            loss,
            rule,
            flow,
            SessionOptions::default(),
            Local::new(2),
        )
        .unwrap();
        session.run().unwrap();
        assert_eq!(session.anchor(w).unwrap(), start);
        assert_close(
            &session.anchor(loss).unwrap().to_f32(),
            &start.to_f32().pow2().sum_axis(Axis(1)).insert_axis(Axis(1)),
            1e-3,
        );
        assert_close(
            &session.weights().unwrap()["w"].to_f32(),
            &start.to_f32().mapv(step),
            1e-3,
        );
    }
}

/// A session in which replica `r`'s gradient for `w` is row `r` of `gradients`.
fn given_gradients(
    start: ArrayD<f32>,
    settings: VariableSettings,
    gradients: &ArrayD<f32>,
    optimizer: Optimizer,
) -> Result<TrainingSession> {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &gradients.shape()[1..])?;
    let w = builder.grouped_variable("w", start, settings)?;
    let y = builder.mul(x, w)?;
    let loss = builder.identity_loss(y, Reduction::Sum)?;
    let replicas = Local::new(gradients.shape()[0]);
    let mut session = TrainingSession::new(
        &builder.finish(),
        loss,
        optimizer,
        DataFlow::new(1),
        SessionOptions::default(),
        replicas,
    )?;
    session.set_input(x, gradients.clone())?;
    Ok(session)
}

#[test]
fn gradients_are_summed_within_each_group_in_ring_order() {
    let cases: [(CommGroup, &[&[usize]]); 4] = [
        (CommGroup::All, &[&[0, 1, 2, 3, 4, 5]]),
        (CommGroup::Consecutive(3), &[&[0, 1, 2], &[3, 4, 5]]),
        (CommGroup::Orthogonal(3), &[&[0, 2, 4], &[1, 3, 5]]),
        (CommGroup::Orthogonal(2), &[&[0, 3], &[1, 4], &[2, 5]]),
    ];
    for (group, members) in cases {
        let gradients = random(&[6, 50], 1).mapv(|value| value.powi(5));
        let shape = if members.len() > 1 {
            vec![members.len(), 50]
        } else {
            vec![50]
        };
        let start = random(&shape, 2) * 1e-3;
        let sums = members.iter().flat_map(|members| {
            let (size, gradients) = (members.len(), &gradients);
            (0..size).flat_map(move |slice| {
                let elements = slice * 50 / size..(slice + 1) * 50 / size;
                elements.map(move |at| {
                    (0..size).fold(0.0, |sum, hop| {
                        sum + gradients[[members[(slice + hop) % size], at]]
                    })
                })
            })
        });
        let sums = ArrayD::from_shape_vec(shape, sums.collect()).unwrap();
        let want = &start - &sums;

        let settings = VariableSettings::new(group, 6)
            .unwrap()
            .retrieval(Retrieval::AllReplicas);
        let optimizer = Sgd::new(1.0)
            .momentum(0.5)
            .accumulator(Accumulator::Separate);
        let mut session = given_gradients(start, settings, &gradients, optimizer.into()).unwrap();
        session.run().unwrap();
        let state = session.state().unwrap();
        assert_eq!(state["variables/w"].to_f32(), want);
        assert_eq!(state["optimizer/velocity/w"].to_f32(), sums);
        let group_of: Vec<_> = (0..6)
            .map(|replica| members.iter().position(|it| it.contains(&replica)).unwrap())
            .collect();
        let per_replica = want
            .to_shape((members.len(), 50))
            .unwrap()
            .select(Axis(0), &group_of);
        assert_eq!(
            session.weights().unwrap()["w"].to_f32(),
            per_replica.into_dyn()
        );
    }
}

#[test]
fn clipping_counts_each_group_once() {
    let gradients = random(&[4, 9], 1);
    let settings = VariableSettings::new(CommGroup::Consecutive(2), 4).unwrap();
    let optimizer = Optimizer::new(Sgd::new(1.0)).clip_norm(0.5);
    let mut session =
        given_gradients(ArrayD::zeros(vec![2, 9]), settings, &gradients, optimizer).unwrap();
    session.run().unwrap();
    let sums = gradients
        .to_shape((2, 2, 9))
        .unwrap()
        .sum_axis(Axis(1))
        .into_dyn();
    assert_close(
        &session.weights().unwrap()["w"].to_f32(),
        &(&sums * -0.5 / sums.pow2().sum().sqrt()),
        1e-5,
    );
}

#[test]
fn groups_that_do_not_fit_are_errors() {
    assert_refused(
        VariableSettings::new(CommGroup::Consecutive(3), 4),
        &["Consecutive(3)", "4 replicas"],
    );
    assert_refused(
        VariableSettings::new(CommGroup::Orthogonal(0), 4),
        &["Orthogonal(0)"],
    );
    let pairs = VariableSettings::new(CommGroup::Consecutive(2), 4).unwrap();
    let prepare = |groups, replicas| {
        given_gradients(
            random(&[groups, 5], 1),
            pairs,
            &random(&[replicas, 5], 1),
            Sgd::new(1.0).into(),
        )
    };
    assert_refused(prepare(3, 4), &["`w`", "2 groups"]);
    assert_refused(prepare(2, 3), &["`w`", "divide"]);
    assert_refused(prepare(2, 6), &["`w`", "6 replicas form 3"]);
}
