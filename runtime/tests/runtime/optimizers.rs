//! Optimizers against PyTorch, and against their equations where PyTorch has no such one.

use crate::support::*;
use poprun_runtime::ndarray::{ArrayD, IxDyn, arr0};
use poprun_runtime::*;

/// Three replicas with two micro-batches each take what PyTorch took as one batch of twelve.
fn check_against_pytorch(
    name: &str,
    rate: f32,
    optimizer: impl Fn(TensorId, TensorId) -> Optimizer,
) {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[2, 7]).unwrap();
    let target = builder.input("target", DType::F32, &[2, 5]).unwrap();
    let weight = builder.variable("weight", random(&[5, 7], 1)).unwrap();
    let bias = builder.variable("bias", random(&[5], 2)).unwrap();
    let y = builder.linear(x, weight, bias).unwrap();
    let y = builder.op("Tanh", &[y], Attributes::new()).unwrap();
    let loss = builder.mse_loss(y, target, Reduction::Mean).unwrap();
    let (flow, options) = (
        DataFlow::new(1).accumulation(2),
        SessionOptions::default().reduction(GradientReduction::Mean),
    );
    let mut session = TrainingSession::new(
        &builder.finish(),
        loss,
        optimizer(weight, bias),
        flow,
        options,
        Local::new(3),
    )
    .unwrap();
    for step in 0..6 {
        session
            .set_learning_rate(rate * (1.0 - step as f32 / 8.0))
            .unwrap();
        session
            .set_input(x, random(&[2, 3, 2, 7], 10 + step))
            .unwrap();
        session
            .set_input(target, random(&[2, 3, 2, 5], 20 + step))
            .unwrap();
        session.run().unwrap();
    }
    let weights = session.weights().unwrap();
    let got = weights["weight"]
        .to_f32()
        .into_iter()
        .chain(weights["bias"].to_f32())
        .collect();
    eprintln!("{name}");
    assert_close(
        &ArrayD::from_shape_vec(IxDyn(&[40]), got).unwrap(),
        &reference(&format!("optimizer/{name}")),
        2e-5,
    );
}

#[test]
fn sgd_matches_pytorch() {
    let decaying = Sgd::new(0.5).weight_decay(0.1);
    check_against_pytorch("sgd", 0.5, |_, _| decaying.into());
    for accumulator in [Accumulator::Combined, Accumulator::Separate] {
        let moving = decaying.momentum(0.9).accumulator(accumulator);
        check_against_pytorch("momentum", 0.5, |_, _| moving.into());
        check_against_pytorch("nesterov", 0.5, |_, _| moving.nesterov(true).into());
    }
}

#[test]
fn adam_matches_pytorch() {
    let adam = Adam::new(0.05).epsilon(1e-8);
    check_against_pytorch("adamw", 0.05, |_, _| adam.weight_decay(0.1).into());
    check_against_pytorch("adam", 0.05, |_, _| {
        adam.weight_decay(0.1)
            .weight_decay_mode(WeightDecayMode::L2Regularization)
            .into()
    });
    check_against_pytorch("adamax", 0.05, |_, _| adam.mode(AdamMode::AdaMax).into());
}

#[test]
fn clipping_freezing_and_own_settings_match_pytorch() {
    let clipped = || Optimizer::new(Sgd::new(0.5).momentum(0.9)).clip_norm(0.25);
    check_against_pytorch("clipped", 0.5, |_, _| clipped());
    check_against_pytorch("clipped", 0.5, |_, _| {
        clipped().loss_scaling(LossScaling::Static(1024.0))
    });
    check_against_pytorch("frozen", 0.05, |weight, _| {
        Optimizer::new(Adam::new(0.05).epsilon(1e-8)).freeze(weight)
    });
    check_against_pytorch("per_variable", 0.5, |_, bias| {
        Optimizer::new(Sgd::new(0.5).weight_decay(0.1)).with_variable(bias, Sgd::new(0.125))
    });
}

/// A session whose gradient is `2 w` on each of two replicas, so `4 w` in all.
fn bowl(optimizer: impl Into<Optimizer>) -> TrainingSession {
    let mut builder = Builder::new();
    let w = builder.variable("w", random(&[37], 1)).unwrap();
    let loss = builder.reduce_sum_square(w).unwrap();
    TrainingSession::new(
        &builder.finish(),
        loss,
        optimizer,
        DataFlow::new(1),
        SessionOptions::default(),
        Local::new(2),
    )
    .unwrap()
}

fn weights_of(session: &mut TrainingSession) -> ArrayD<f32> {
    session.weights().unwrap()["w"].to_f32()
}

#[test]
fn adam_without_bias_and_lamb_follow_their_equations() {
    let norm = |array: &ArrayD<f32>| array.pow2().sum().sqrt();
    for (mode, corrected, cap) in [
        (AdamMode::AdamNoBias, false, None),
        (AdamMode::Lamb, true, Some(10.0)),
        (AdamMode::Lamb, true, Some(1.5)),
        (AdamMode::LambNoBias, false, Some(10.0)),
    ] {
        let mut session = bowl(
            Adam::new(0.02)
                .weight_decay(0.1)
                .mode(mode)
                .max_weight_norm(cap.unwrap_or(10.0)),
        );
        let mut w = random(&[37], 1);
        let (mut m, mut v) = (&w * 0.0, &w * 0.0);
        for t in 1..=5 {
            m = m * 0.9 + &w * 4.0 * 0.1;
            v = v * 0.999 + (&w * 4.0).pow2() * 0.001;
            let [first, second] =
                [0.9f32, 0.999].map(|beta| if corrected { 1.0 - beta.powi(t) } else { 1.0 });
            let direction = &m / first / ((&v / second).sqrt() + 1e-6) + &w * 0.1;
            let ratio = cap.map_or(1.0, |cap| norm(&w).min(cap) / norm(&direction));
            w = w - direction * 0.02 * ratio;
            session.run().unwrap();
        }
        assert_close(&weights_of(&mut session), &w, 2e-5);
    }
}

#[test]
fn a_combined_accumulator_takes_new_momentum_one_step_late() {
    for (accumulator, momenta) in [
        (Accumulator::Separate, [0.9, 0.9, 0.5, 0.5]),
        (Accumulator::Combined, [0.9, 0.9, 0.9, 0.5]),
    ] {
        let sgd = Sgd::new(0.05)
            .dampening(0.25)
            .weight_decay(0.1)
            .accumulator(accumulator);
        let mut session = bowl(sgd.momentum(0.9));
        let mut w = random(&[37], 1);
        let mut velocity = &w * 0.0;
        for (step, momentum) in momenta.into_iter().enumerate() {
            if step == 2 {
                session.update_optimizer(sgd.momentum(0.5)).unwrap();
            }
            velocity = velocity * momentum + &w * 4.1 * 0.75;
            w = w - &velocity * 0.05;
            session.run().unwrap();
        }
        assert_close(&weights_of(&mut session), &w, 1e-6);
        assert_refused(session.update_optimizer(Adam::new(0.1)), &["`w`", "state"]);
    }
}

#[test]
fn dampening_applies_without_momentum() {
    let mut session = bowl(Sgd::new(0.1).dampening(0.5));
    session.run().unwrap();
    assert_close(&weights_of(&mut session), &(random(&[37], 1) * 0.8), 1e-6);
}

#[test]
fn a_state_of_another_optimizer_is_refused_whole() {
    let (mut plain, mut adam) = (bowl(Sgd::new(0.1)), bowl(Adam::new(0.1)));
    adam.run().unwrap();
    let before = plain.state().unwrap();
    assert_refused(
        plain.load_state(&adam.state().unwrap()),
        &["optimizer/first_moment/w"],
    );
    assert_refused(adam.load_state(&before), &["optimizer/first_moment/w"]);
    assert_eq!(plain.state().unwrap(), before);
}

#[test]
fn a_damaged_counter_or_scale_is_named() {
    let mut session = bowl(Sgd::new(0.1));
    let cases: [(_, Tensor); 4] = [
        ("session/steps", arr0(-1i64).into()),
        ("session/updates", arr0(1i64).into()),
        ("session/loss_scale", arr0(0f32).into()),
        ("session/loss_scale", arr0(f32::INFINITY).into()),
    ];
    for (name, value) in cases {
        let mut state = session.state().unwrap();
        state.insert(name.into(), value);
        assert_refused(session.load_state(&state), &[name]);
    }
}
