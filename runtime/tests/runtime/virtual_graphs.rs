//! Splitting a replica's graph over stages.

use crate::support::*;
use poprun_runtime::*;

fn layer(builder: &mut Builder, x: TensorId, name: &str) -> TensorId {
    let weight = builder
        .variable(name, to_half(&random(&[64, 64], 1)))
        .unwrap();
    builder.matmul(x, weight).unwrap()
}

/// Two products on one input and a third on another; with `joined`, their sum and a fourth.
fn branches(joined: bool) -> (Graph, TensorId) {
    let mut builder = Builder::new();
    let [left, right] =
        ["left", "right"].map(|name| builder.input(name, DType::F16, &[1, 64]).unwrap());
    let left = ["A", "B"]
        .into_iter()
        .fold(left, |x, name| layer(&mut builder, x, name));
    let mut output = layer(&mut builder, right, "C");
    if joined {
        output = builder.add(left, output).unwrap();
        output = layer(&mut builder, output, "D");
    }
    (builder.finish(), output)
}

fn chain(layers: usize) -> (Builder, TensorId) {
    let mut builder = Builder::new();
    let input = builder.input("x", DType::F16, &[1, 64]).unwrap();
    let output = (0..layers).fold(input, |x, index| {
        layer(&mut builder, x, &format!("w{index}"))
    });
    (builder, output)
}

fn on(ipus: usize) -> SessionOptions {
    SessionOptions::default().ipus_per_replica(ipus)
}

fn infer(graph: &Graph, output: TensorId, options: SessionOptions) -> Result<InferenceSession> {
    InferenceSession::new(
        graph,
        DataFlow::new(1).anchor(output, AnchorKind::Final),
        options,
        Local::new(1),
    )
}

/// The IPU of the op that reads each of the named weights, as the serialised plan has it.
fn placement(joined: bool, options: SessionOptions, names: &[&str]) -> Vec<u64> {
    let (graph, output) = branches(joined);
    let ir = serde_json::to_value(infer(&graph, output, options).unwrap().plan()).unwrap();
    let ipu_of = |name: &&str| {
        let mut ops = ir["maingraph"].as_array().unwrap().iter();
        let op = ops
            .find(|op| {
                op["inputs"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|input| input["name"] == *name)
            })
            .unwrap();
        assert_eq!(op["type"], "MatMul");
        op["attributes"]["__ipu_number"].as_u64().unwrap()
    };
    names.iter().map(ipu_of).collect()
}

#[test]
fn branches_are_spread_by_their_weights() {
    let all = ["A", "B", "C", "D"];
    assert_eq!(placement(false, on(1), &all[..3]), [0, 0, 0]);
    assert_eq!(placement(true, on(2), &all), [0, 0, 1, 1]);
    assert_eq!(placement(true, on(4), &all), [0, 1, 2, 3]);
    assert_eq!(
        placement(true, on(4).split_ratios(vec![0.2, 0.3, 0.2, 0.3]), &all),
        [0, 1, 2, 3]
    );
    assert_eq!(
        placement(true, on(2).split_ratios(vec![0.75, 0.25]), &all),
        [0, 0, 0, 1]
    );
}

#[test]
fn chains_are_cut_evenly() {
    for (layers, ipus) in [(2, 2), (16, 4)] {
        let (builder, output) = chain(layers);
        let session = infer(&builder.finish(), output, on(ipus)).unwrap();
        assert!(
            session
                .plan()
                .ipus()
                .eq((0..layers).map(|layer| layer * ipus / layers))
        );
    }
}

#[test]
fn training_adds_optimizer_state_and_saved_activations() {
    let (mut builder, output) = chain(2);
    let loss = builder.identity_loss(output, Reduction::Mean).unwrap();
    let graph = builder.finish();
    let (weights, activations) = (64 * 64 * 4, 64 * 4);
    for (rule, copies) in [
        (UpdateRule::from(Sgd::new(0.01)), 1),
        (Adam::new(0.01).into(), 3),
    ] {
        let flow = DataFlow::new(1).anchor(loss, AnchorKind::Final);
        let session = TrainingSession::new(&graph, loss, rule, flow, on(2), Local::new(1)).unwrap();
        assert_eq!(session.plan().ipus().collect::<Vec<_>>(), [0, 1, 1]);
        assert_eq!(
            session.plan().stage_bytes().collect::<Vec<_>>(),
            [copies * weights + activations; 2]
        );
    }
}

#[test]
fn impossible_splits_are_errors() {
    let (builder, output) = chain(2);
    let graph = builder.finish();
    let message = infer(&graph, output, on(4)).err().unwrap().to_string();
    assert!(
        message.starts_with("[AutoVirtualGraph] Couldn't find enough splits"),
        "{message}"
    );
    for ratios in [
        vec![1.0],
        vec![0.5, 0.25, 0.25],
        vec![1.5, -0.5],
        vec![0.0, 1.0],
        vec![0.5, 0.4],
        vec![f64::NAN, 0.5],
    ] {
        assert_refused(
            infer(&graph, output, on(2).split_ratios(ratios)),
            &["split ratios"],
        );
    }
    assert_refused(
        infer(&graph, output, on(2).max_stage_bytes(Some(16383))),
        &["IPU 0", "16384", "16383"],
    );
    assert!(infer(&graph, output, on(2).max_stage_bytes(Some(16384))).is_ok());

    let mut builder = Builder::from(graph);
    builder.virtual_graph(2);
    let output = builder.relu(output).unwrap();
    assert_refused(infer(builder.graph(), output, on(2)), &["Relu", "IPU 2"]);
    assert_refused(
        infer(
            builder.graph(),
            output,
            on(3).split_ratios(vec![0.25, 0.25, 0.5]),
        ),
        &["by hand"],
    );
}

/// Trains four layers that share a bias, with a skip from the first to the last.
fn train(
    by_hand: Option<[usize; 4]>,
    options: SessionOptions,
    last_label: i64,
) -> Result<Vec<Vec<u32>>> {
    let mut builder = Builder::new();
    let (input, labels) = (
        builder.input("x", DType::F32, &[8, 40])?,
        builder.input("labels", DType::I64, &[8])?,
    );
    let bias = builder.variable("bias", random(&[40], 9))?;
    let mut layers = vec![input];
    for index in 0..4 {
        by_hand.inspect(|ipus| builder.virtual_graph(ipus[index]));
        let weight =
            builder.variable(&format!("w{index}"), random(&[40, 40], index as u64) * 0.3)?;
        let y = builder.linear(layers[index], weight, bias)?;
        layers.push(builder.relu(y)?);
    }
    let logits = builder.add(layers[4], layers[1])?;
    let loss = builder.cross_entropy(logits, labels, Reduction::Mean)?;
    let flow = DataFlow::new(3)
        .accumulation(5)
        .anchor(logits, AnchorKind::Sum);
    let mut session = TrainingSession::new(
        &builder.finish(),
        loss,
        Adam::new(0.01),
        flow,
        options,
        Local::new(2),
    )?;
    session.set_input(input, random(&[3, 5, 2, 8, 40], 5))?;
    let all = session.input_mut::<i64>(labels)?;
    all.iter_mut()
        .zip(0..)
        .for_each(|(label, index)| *label = index % 40);
    all[all.len() - 1] = last_label;
    session.run()?;
    Ok(session
        .state()?
        .into_values()
        .chain([session.anchor(logits)?])
        .map(|tensor| bits(&tensor.to_f32()))
        .collect())
}

#[test]
fn stages_give_the_bits_of_the_unsplit_graph() {
    let whole = train(None, on(1), 0).unwrap();
    for options in [on(2), on(3), on(4), on(2).threads(4)] {
        assert!(train(None, options, 0).unwrap() == whole);
    }
    for by_hand in [[0, 0, 1, 2], [2, 0, 2, 1], [1, 1, 1, 1]] {
        assert!(train(Some(by_hand), on(3), 0).unwrap() == whole);
    }
}

#[test]
fn an_error_in_one_stage_stops_them_all() {
    assert_refused(train(None, on(3), 40), &["CrossEntropyLoss", "label 40"]);
}
