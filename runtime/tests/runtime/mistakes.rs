//! Mistakes in a graph or a session are errors that name the op or tensor.

use crate::support::*;
use poprun_runtime::*;

#[test]
fn the_builder_refuses_bad_ops() {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[2, 3]).unwrap();
    let half = builder.input("half", DType::F16, &[2, 3]).unwrap();
    let wide = builder.variable("wide", random(&[4, 5], 1)).unwrap();
    let foreign = Builder::new()
        .input("foreign", DType::F32, &[2, 3])
        .unwrap();
    assert_refused(
        builder.matmul(x, wide),
        &["MatMul", "`x` f32[2, 3]", "`wide` f32[4, 5]"],
    );
    assert_refused(builder.add(x, wide), &["Add", "broadcast"]);
    assert_refused(builder.add(x, half), &["Add", "f32", "f16"]);
    assert_refused(builder.relu(foreign), &["Relu", "another graph"]);
    assert_refused(builder.reshape(x, &[4, -1]), &["Reshape", "6 elements"]);
    assert_refused(builder.conv(x, wide, None, 1, 0), &["Conv", "rank"]);
    assert_refused(
        builder.nll_loss(x, x, Reduction::Mean),
        &["NllLoss", "integers"],
    );
    assert_refused(builder.op("Rellu", &[x], Attributes::new()), &["Rellu"]);
    assert_refused(
        builder.op("Relu", &[], Attributes::new()),
        &["Relu", "inputs"],
    );
    assert_refused(
        builder.op("Softmax", &[x], Attributes::new().with("dim", 1)),
        &["Softmax", "`dim`"],
    );
    assert_refused(
        builder.op("Softmax", &[x], Attributes::new().with("axis", 2)),
        &["Softmax", "axis 2"],
    );
    let axes = builder.constant("axes", ndarray::arr1(&[0i64])).unwrap();
    assert_refused(
        builder.op("ReduceSum", &[x, axes], Attributes::new().with("axes", [1])),
        &["ReduceSum", "not both"],
    );
    assert_refused(builder.input("x", DType::F32, &[1]), &["`x`", "already"]);
    assert_refused(
        builder.input("huge", DType::F32, &[usize::MAX, 2]),
        &["`huge`", "2^31"],
    );
    assert_refused(
        builder.variable("counts", ndarray::arr1(&[1])),
        &["`counts`", "float"],
    );
    assert!(builder.finish().nodes().is_empty());
}

#[test]
fn sessions_refuse_bad_settings_and_inputs() {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[2, 3]).unwrap();
    let unused = builder.variable("unused", random(&[3], 1)).unwrap();
    let loss = builder.identity_loss(x, Reduction::Sum).unwrap();
    let foreign = Builder::new()
        .input("foreign", DType::F32, &[2, 3])
        .unwrap();
    let (graph, sgd, plain) = (builder.finish(), Sgd::new(0.1), SessionOptions::default);
    let train = |loss, optimizer: Optimizer, flow| {
        TrainingSession::new(&graph, loss, optimizer, flow, plain(), Local::new(2))
    };
    let anchored =
        |anchor: Anchor, kind| train(loss, sgd.into(), DataFlow::new(4).anchor(anchor, kind));
    assert_refused(
        anchored(foreign.into(), AnchorKind::All),
        &["anchor", "unknown"],
    );
    assert_refused(
        anchored(x.into(), AnchorKind::EveryN(3)),
        &["`x`", "3 must divide"],
    );
    assert_refused(
        anchored(x.into(), AnchorKind::EveryN(0)),
        &["`x`", "0 must divide"],
    );
    assert_refused(
        anchored(Anchor::Updated(x), AnchorKind::All),
        &["`x`", "not a variable"],
    );
    assert_refused(
        anchored(Anchor::Gradient(unused), AnchorKind::All),
        &["`unused`", "does not depend"],
    );
    assert_refused(
        train(loss, sgd.into(), DataFlow::new(0)),
        &["batches per step"],
    );
    assert_refused(
        train(x, sgd.into(), DataFlow::new(1)),
        &["loss `x`", "one float"],
    );
    assert_refused(
        train(loss, Sgd::new(-1.0).into(), DataFlow::new(1)),
        &["learning rate"],
    );
    assert_refused(
        train(
            loss,
            sgd.nesterov(true).dampening(0.5).into(),
            DataFlow::new(1),
        ),
        &["Nesterov"],
    );
    assert_refused(
        train(loss, Optimizer::new(sgd).freeze(x), DataFlow::new(1)),
        &["`x`", "not a variable"],
    );
    let gradient = DataFlow::new(1).anchor(Anchor::Gradient(x), AnchorKind::All);
    assert_refused(
        InferenceSession::new(&graph, gradient, plain(), Local::new(1)),
        &["training session"],
    );
    assert_refused(
        InferenceSession::new(&graph, DataFlow::new(1), plain().threads(0), Local::new(1)),
        &["threads"],
    );
    assert_refused(
        InferenceSession::new(&graph, DataFlow::new(1), plain(), Local::new(usize::MAX)),
        &["at most 1048576 replicas"],
    );
    assert_refused(
        InferenceSession::new(&graph, DataFlow::new(1), plain(), Local::new(0)),
        &["replicas"],
    );
    assert_refused("sse".parse::<Isa>(), &["`sse`", "portable"]);

    let mut session = train(loss, sgd.into(), DataFlow::new(1)).unwrap();
    assert_refused(session.run(), &["input `x`", "missing"]);
    assert_refused(
        session.set_input(x, random(&[2, 3], 1)),
        &["`x`", "f32[2, 2, 3]"],
    );
    assert_refused(
        session.set_input(unused, random(&[3], 1)),
        &["`unused`", "not an input"],
    );
    assert_refused(session.input_mut::<i64>(x), &["`x`", "f32"]);
    assert_refused(session.anchor(x), &["`x`", "not anchored"]);
    assert_refused(session.set_rows(&[3, 0]), &["at most 2 rows"]);
    assert_refused(
        session.set_weights(&[("unused".into(), random(&[4], 1).into())].into()),
        &["`unused`", "[3]"],
    );
}

#[test]
fn every_classification_loss_refuses_a_label_outside_its_classes() -> Result<()> {
    for op in [
        "NllLoss",
        "CrossEntropyLoss",
        "NegativeLogLikelihoodLoss",
        "SoftmaxCrossEntropyLoss",
    ] {
        let mut builder = Builder::new();
        let scores = builder.variable("scores", random(&[2, 3], 1) + 2.0)?;
        let labels = builder.input("labels", DType::I64, &[2])?;
        let loss = builder.op(op, &[scores, labels], Attributes::new())?;
        let (graph, flow) = (builder.finish(), DataFlow::new(1));
        for label in [-1i64, 3] {
            let (sgd, options) = (Sgd::new(0.1), SessionOptions::default());
            let mut session =
                TrainingSession::new(&graph, loss, sgd, flow.clone(), options, Local::new(1))?;
            session.set_input(labels, ndarray::arr1(&[0, label]))?;
            assert_refused(session.run(), &[&format!("label {label} "), "3 classes"]);
        }
    }
    Ok(())
}

/// Whatever the op, shapes and types: a refusal or a graph that runs, never a panic.
#[test]
fn random_ops_never_panic() {
    const OPS: [&str; 16] = [
        "Add",
        "Div",
        "MatMul",
        "Gemm",
        "Conv",
        "MaxPool",
        "Softmax",
        "ReduceMean",
        "Flatten",
        "Transpose",
        "RoiAlign",
        "NllLoss",
        "CrossEntropyLoss",
        "MseLoss",
        "IdentityLoss",
        "Relu",
    ];
    let mut ran = 0;
    for seed in 0..20_000 {
        let mut draws = random(&[40], seed).into_iter();
        let mut below =
            |limit: usize| ((draws.next().unwrap() + 1.0) / 2.0 * limit as f32) as usize;
        let (op, mut builder) = (OPS[below(OPS.len())], Builder::new());
        let inputs: Vec<_> = (0..1 + below(3))
            .map(|index| {
                let shape: Vec<_> = (0..below(5))
                    .map(|_| [0, 1, 1, 2, 2, 2, 4][below(7)])
                    .collect();
                builder
                    .input(
                        &format!("x{index}"),
                        [DType::F32, DType::F32, DType::F32, DType::I64][below(4)],
                        &shape,
                    )
                    .unwrap()
            })
            .collect();
        let attributes = if op == "MaxPool" {
            Attributes::new().with("kernel_shape", [2])
        } else {
            Attributes::new()
        };
        let Ok(y) = builder.op(op, &inputs, attributes) else {
            continue;
        };
        let Ok(loss) = builder.identity_loss(y, Reduction::Mean) else {
            continue;
        };
        let flow = DataFlow::new(1).anchor(Anchor::Gradient(inputs[0]), AnchorKind::All);
        let mut session = TrainingSession::new(
            &builder.finish(),
            loss,
            Sgd::new(0.1),
            flow,
            SessionOptions::default(),
            Local::new(1),
        )
        .unwrap();
        for input in inputs {
            assert!(
                session.input_mut::<f32>(input).is_ok() || session.input_mut::<i64>(input).is_ok()
            );
        }
        ran += usize::from(session.run().is_ok());
    }
    assert!(ran > 1000, "{ran}");
}
