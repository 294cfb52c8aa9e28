//! Batch norm and dropout, which do one thing in training and another in inference.

use crate::support::{assert_close, differentiate, random};
use poprun_runtime::ndarray::{ArrayD, Axis, Slice, arr0, array, concatenate};
use poprun_runtime::*;

const CHANNELS: usize = 35;

/// A batch norm over `[rows, CHANNELS, 3]`: the graph, its input, its output and a loss.
fn batch_norm(rows: usize) -> Result<(Graph, [TensorId; 3])> {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[rows, CHANNELS, 3])?;
    let gain = builder.variable("gain", random(&[3], 5) + 2.0)?;
    let mut inputs = vec![builder.mul(x, gain)?];
    for (name, seed) in ["scale", "bias", "mean", "variance"].into_iter().zip(1..) {
        inputs.push(builder.variable(name, random(&[CHANNELS], seed) + 2.0)?);
    }
    let y = builder.op(
        "BatchNormalization",
        &inputs,
        Attributes::new().with("momentum", 0.75),
    )?;
    let bent = builder.op("Tanh", &[y], Attributes::new())?;
    let loss = builder.identity_loss(bent, Reduction::Mean)?;
    Ok((builder.finish(), [x, y, loss]))
}

/// The weights after one step in which each replica has these real rows.
fn step(x: &ArrayD<f32>, rows: &[usize]) -> Result<NamedTensors> {
    let (graph, [input, _, loss]) = batch_norm(x.shape()[x.ndim() - 3])?;
    let options = SessionOptions::default().reduction(GradientReduction::Mean);
    let (flow, link) = (DataFlow::new(1), Local::new(rows.len()));
    let mut session = TrainingSession::new(&graph, loss, Sgd::new(1.0), flow, options, link)?;
    session.set_input(input, x.clone())?;
    session.set_rows(rows)?;
    session.run()?;
    session.weights()
}

#[test]
fn padding_rows_change_neither_statistics_nor_gradients() -> Result<()> {
    let real = random(&[3, CHANNELS, 3], 7);
    let padded = concatenate![Axis(0), real, random(&[2, CHANNELS, 3], 8) * 50.0];
    let (got, want) = (step(&padded, &[3])?, step(&real, &[3])?);
    for (name, value) in &want {
        assert_close(&got[name].to_f32(), &value.to_f32(), 1e-5);
    }
    Ok(())
}

#[test]
fn running_statistics_weigh_each_replica_by_its_rows() -> Result<()> {
    let (x, rows) = (random(&[3, 4, CHANNELS, 3], 7), [4, 2, 0]);
    let weights = step(&x, &rows)?;
    let scaled = &x * &(random(&[3], 5) + 2.0);
    let [mut mean, mut variance] = [3, 4].map(|seed| (random(&[CHANNELS], seed) + 2.0) * 0.75);
    for (batch, real) in scaled.outer_iter().zip(rows).take(2) {
        let batch = batch.slice_axis(Axis(0), Slice::from(..real));
        for (channel, values) in batch.axis_iter(Axis(1)).enumerate() {
            let share = 0.25 * real as f32 / 6.0;
            mean[channel] += share * values.mean().unwrap();
            variance[channel] += share * values.var(0.0);
        }
    }
    assert_close(&weights["mean"].to_f32(), &mean, 1e-5);
    assert_close(&weights["variance"].to_f32(), &variance, 1e-5);
    Ok(())
}

#[test]
fn a_batch_norm_that_is_used_twice_moves_its_statistics_twice() -> Result<()> {
    let mut builder = Builder::new();
    let mut weights = Vec::new();
    for name in ["scale", "bias", "mean", "variance"] {
        weights.push(builder.variable(name, array![8f32])?);
    }
    let mut results = Vec::new();
    // Their means are 2 and 7, and their variances 1 and 9.
    for (name, x) in [("a", array![[1f32], [3.0]]), ("b", array![[4.0], [10.0]])] {
        let inputs = [&[builder.constant(name, x)?], &weights[..]].concat();
        let attributes = Attributes::new().with("momentum", 0.75);
        results.push(builder.op("BatchNormalization", &inputs, attributes)?);
    }
    let both = builder.add(results[0], results[1])?;
    let loss = builder.identity_loss(both, Reduction::Sum)?;
    let (graph, flow, options) = (
        builder.finish(),
        DataFlow::new(1),
        SessionOptions::default(),
    );
    let mut session =
        TrainingSession::new(&graph, loss, Sgd::new(0.0), flow, options, Local::new(1))?;
    session.run()?;
    for (name, first, second) in [("mean", 2.0, 7.0), ("variance", 1.0, 9.0)] {
        let want = (8.0 * 0.75 + first * 0.25) * 0.75 + second * 0.25;
        assert_close(
            &session.weights()?[name].to_f32(),
            &array![want].into_dyn(),
            1e-6,
        );
    }
    Ok(())
}

#[test]
fn constants_go_through_the_training_forms_too() {
    let train = |op: &str, constants: &[ArrayD<f32>]| {
        let outcome = differentiate(&[arr0(1.0).into_dyn()], &|builder, one| {
            let mut inputs = Vec::new();
            for (index, value) in constants.iter().enumerate() {
                inputs.push(builder.constant(&format!("c{index}"), value.clone())?);
            }
            let y = builder.op(op, &inputs, Attributes::new())?;
            builder.mul(y, one[0])
        });
        outcome.output
    };
    let mask = train("Dropout", &[ArrayD::ones(vec![100])]);
    assert!(mask.iter().all(|&y| y == 0.0 || y == 2.0), "{mask}");

    let [zero, one] = [0.0, 1.0].map(|value| array![value].into_dyn());
    let inputs = [
        array![[4.0], [10.0]].into_dyn(),
        one.clone(),
        zero.clone(),
        zero,
        one,
    ];
    let standard = array![[-1.0], [1.0]].into_dyn();
    assert_close(&train("BatchNormalization", &inputs), &standard, 1e-5);
}

#[test]
fn inference_uses_the_running_statistics() -> Result<()> {
    let ((graph, [input, y, _]), x) = (batch_norm(2)?, random(&[2, CHANNELS, 3], 7));
    let flow = DataFlow::new(1).anchor(y, AnchorKind::All);
    let mut session =
        InferenceSession::new(&graph, flow, SessionOptions::default(), Local::new(1))?;
    session.set_input(input, x.clone())?;
    session.run()?;
    let [scale, bias, mean, variance] = [1, 2, 3, 4].map(|seed| random(&[CHANNELS, 1], seed) + 2.0);
    let centred = x * (random(&[3], 5) + 2.0) - mean;
    let want = centred / (variance + 1e-5).sqrt() * scale + bias;
    assert_close(&session.anchor(y)?.to_f32(), &want, 1e-5);
    Ok(())
}

/// What two dropouts make of ones: for each of two steps, both nodes' results on two replicas.
fn dropped(options: SessionOptions) -> Result<Vec<Vec<f32>>> {
    let mut builder = Builder::new();
    let ones = builder.variable("ones", ArrayD::<f32>::ones(vec![20_000]))?;
    let ratio = builder.constant("ratio", arr0(0.2f32))?;
    let first = builder.op("Dropout", &[ones, ratio], Attributes::new())?;
    let second = builder.op("Dropout", &[ones, ratio], Attributes::new())?;
    let loss = builder.identity_loss(first, Reduction::Sum)?;
    let flow = DataFlow::new(1)
        .anchor(first, AnchorKind::All)
        .anchor(second, AnchorKind::All);
    let graph = builder.finish();

    let mut scoring = InferenceSession::new(&graph, flow.clone(), options.clone(), Local::new(1))?;
    scoring.run()?;
    assert!(
        scoring
            .anchor_slice::<f32>(first)?
            .iter()
            .all(|&y| y == 1.0)
    );

    let mut session =
        TrainingSession::new(&graph, loss, Sgd::new(0.0), flow, options, Local::new(2))?;
    let mut results = Vec::new();
    for _ in 0..2 {
        session.run()?;
        for node in [first, second] {
            results.extend(
                session
                    .anchor_slice(node)?
                    .chunks(20_000)
                    .map(<[f32]>::to_vec),
            );
        }
    }
    Ok(results)
}

#[test]
fn dropout_masks_are_independent_and_follow_the_seed() -> Result<()> {
    let mut masks = dropped(SessionOptions::default().seed(1))?;
    assert!(masks == dropped(SessionOptions::default().seed(1).threads(3))?);
    masks.extend(dropped(SessionOptions::default().seed(2))?);
    for (index, mask) in masks.iter().enumerate() {
        assert!(mask.iter().all(|&y| y == 0.0 || y == 1.25));
        // Five standard deviations around a fifth, and around a fifth of a fifth.
        assert!(mask.iter().filter(|&&y| y == 0.0).count().abs_diff(4000) < 283);
        for other in &masks[..index] {
            let shared = mask.iter().zip(other).filter(|&(a, b)| a + b == 0.0);
            assert!(shared.count().abs_diff(800) < 139);
        }
    }
    Ok(())
}

/// One step of `depth` batch norms with products between them, on replicas with these real rows.
fn deep_step(depth: usize, x: &ArrayD<f32>, rows: &[usize]) -> Result<NamedTensors> {
    let mut builder = Builder::new();
    let input = builder.input("x", DType::F32, &x.shape()[x.ndim() - 2..])?;
    let mut y = input;
    for layer in 0..depth {
        let weight = builder.variable(&format!("weight{layer}"), random(&[4, 4], layer as _))?;
        let mut inputs = vec![builder.matmul(y, weight)?];
        for name in ["scale", "bias", "mean", "variance"] {
            inputs.push(builder.variable(&format!("{name}{layer}"), random(&[4], 9) + 2.0)?);
        }
        y = builder.op("BatchNormalization", &inputs, Attributes::new())?;
    }
    let bent = builder.op("Tanh", &[y], Attributes::new())?;
    let loss = builder.identity_loss(bent, Reduction::Mean)?;
    let options = SessionOptions::default().reduction(GradientReduction::Mean);
    let (graph, flow, link) = (builder.finish(), DataFlow::new(1), Local::new(rows.len()));
    let mut session = TrainingSession::new(&graph, loss, Sgd::new(0.1), flow, options, link)?;
    session.set_input(input, x.clone())?;
    session.set_rows(rows)?;
    session.run()?;
    session.weights()
}

#[test]
fn padding_changes_nothing_at_any_depth() -> Result<()> {
    let x = random(&[2, 6, 4], 1);
    let first = x.index_axis(Axis(0), 0).to_owned();
    let one_row = first.slice_axis(Axis(0), Slice::from(..1)).to_owned();
    for (rows, real) in [(6, first), (1, one_row)] {
        let (got, want) = (
            deep_step(60, &x, &[rows, 0])?,
            deep_step(60, &real, &[rows])?,
        );
        for (name, value) in &want {
            assert!(got[name].to_f32().iter().all(|it| it.is_finite()), "{name}");
            assert_close(&got[name].to_f32(), &value.to_f32(), 1e-5);
        }
    }
    Ok(())
}

#[test]
fn one_value_for_each_channel_leaves_the_running_statistics() -> Result<()> {
    let weights = deep_step(1, &random(&[6, 4], 1), &[1])?;
    for name in ["mean0", "variance0"] {
        assert_close(&weights[name].to_f32(), &(random(&[4], 9) + 2.0), 1e-6);
    }
    Ok(())
}

#[test]
fn a_batch_norm_with_frozen_statistics_uses_them_in_training() -> Result<()> {
    let ((graph, [input, y, loss]), x) = (batch_norm(2)?, random(&[2, CHANNELS, 3], 7));
    let [scale, bias, mean, variance] = [1, 2, 3, 4].map(|seed| random(&[CHANNELS, 1], seed) + 2.0);
    let centred = &x * &(random(&[3], 5) + 2.0) - mean;
    let want = centred / (variance + 1e-5).sqrt() * scale + bias;
    for frozen in [&["mean", "variance"][..], &["mean"], &["variance"]] {
        let ids = frozen.iter().map(|name| graph.tensor(name).unwrap());
        let optimizer = ids.fold(Optimizer::new(Sgd::new(1.0)), Optimizer::freeze);
        let (flow, options) = (
            DataFlow::new(1).anchor(y, AnchorKind::All),
            SessionOptions::default(),
        );
        let mut session =
            TrainingSession::new(&graph, loss, optimizer, flow, options, Local::new(1))?;
        session.set_input(input, x.clone())?;
        let before = session.weights()?;
        session.run()?;
        assert_close(&session.anchor(y)?.to_f32(), &want, 1e-5);
        let after = session.weights()?;
        let moved = before.keys().filter(|&name| before[name] != after[name]);
        assert_eq!(Vec::from_iter(moved), ["bias", "gain", "scale"]);
    }
    Ok(())
}
