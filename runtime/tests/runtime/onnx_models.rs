//! Models in memory: graphs for any batch size, new heads, and export.

use crate::support::{assert_close, assert_refused, random};
use poprun_runtime::ndarray::{ArrayD, Axis, Slice, arr0, arr1};
use poprun_runtime::onnx::Model;
use poprun_runtime::*;

fn none() -> Attributes {
    Attributes::new()
}

/// From `[batch, 1, 4, 4]` to the probabilities of three classes.
pub fn classifier(batch: Option<usize>) -> Model {
    let mut model = Model::new();
    model.add_input("x", DType::F32, &[batch, Some(1), Some(4), Some(4)]);
    model.add_weight("filter", random(&[2, 1, 3, 3], 1));
    model.add_weight("weight", random(&[8, 3], 2));
    model.add_weight("bias", random(&[3], 3));
    model.add_constant("rows", arr1(&[batch.map_or(-1, |size| size as i64), 8]));
    model.add_node("Conv", &["x", "filter"], &["image"], none());
    model.add_node("Reshape", &["image", "rows"], &["features"], none());
    model.add_node("MatMul", &["features", "weight"], &["product"], none());
    model.add_node("Add", &["product", "bias"], &["scores"], none());
    model.add_node("Softmax", &["scores"], &["y"], none());
    model.add_output("y");
    model
}

fn run(graph: &Graph, inputs: &[Tensor]) -> Result<ArrayD<f32>> {
    let flow = DataFlow::new(1).anchor(graph.outputs()[0], AnchorKind::All);
    let mut session = InferenceSession::new(graph, flow, SessionOptions::default(), Local::new(1))?;
    for (input, value) in graph.inputs().zip(inputs) {
        session.set_input(input.id(), value.clone())?;
    }
    session.run()?;
    Ok(session.anchor(graph.outputs()[0])?.to_f32())
}

pub fn predict(model: &Model, x: ArrayD<f32>) -> Result<ArrayD<f32>> {
    run(&model.graph(&[x.shape().to_vec()])?, &[x.into()])
}

fn single_op(op_type: &str, shape: &[Option<usize>], attributes: Attributes) -> Model {
    let mut model = Model::new();
    model.add_input("x", DType::F32, shape);
    model.add_node(op_type, &["x"], &["y"], attributes);
    model.add_output("y");
    model
}

#[test]
fn a_sample_has_the_same_bits_in_any_batch() -> Result<()> {
    let x = random(&[6, 1, 4, 4], 4);
    let all = predict(&classifier(None), x.clone())?;
    for (saved_for, rows) in [(None, 1), (Some(1), 6), (Some(4), 6), (Some(4), 1)] {
        let first = |array: &ArrayD<f32>| array.slice_axis(Axis(0), Slice::from(..rows)).to_owned();
        assert_eq!(predict(&classifier(saved_for), first(&x))?, first(&all));
    }
    Ok(())
}

#[test]
fn a_fixed_batch_whose_samples_would_mix_is_refused() {
    let ops = [("Softmax", none().with("axis", 0)), ("ReduceSum", none())];
    for (op_type, attributes) in ops {
        let model = single_op(op_type, &[Some(2), Some(3)], attributes);
        assert!(model.graph(&[vec![2, 3]]).is_ok());
        assert_refused(
            model.graph(&[vec![4, 3]]),
            &["batches of 2", "symbolic", op_type],
        );
    }
}

#[test]
fn a_fixed_batch_is_refused_only_by_an_op_that_works_along_it() {
    // `x` is `[batch, 2, 2]`, and `rows` and `tuples` hold indices with the batch first.
    let model = |op_type: &str, inputs: &[&str], attributes| {
        let mut model = Model::new();
        model.add_input("x", DType::F32, &[Some(2); 3]);
        model.add_input("rows", DType::I64, &[Some(2); 3]);
        model.add_input("tuples", DType::I64, &[Some(2), Some(1)]);
        for value in [0i64, 1, -1, i64::MIN] {
            model.add_constant(&value.to_string(), arr1(&[value]));
        }
        model.add_constant("first", arr0(0i64));
        model.add_constant("longer", arr1(&[2i64, 1, 1]));
        model.add_constant("wider", arr1(&[1i64, 2, 1]));
        model.add_node("Transpose", &["x"], &["turned"], none());
        model.add_node("Flatten", &["x"], &["flat"], none().with("axis", 2));
        let outputs = if op_type == "Split" {
            &["y", "z"][..]
        } else {
            &["y"]
        };
        model.add_node(op_type, inputs, outputs, attributes);
        model.add_output("y");
        model
    };
    let (axis, end) = (|axis: i64| none().with("axis", axis), &i64::MIN.to_string());
    let cases: [(&str, &[&str], Attributes, bool); 19] = [
        ("CumSum", &["x", "0"], none(), true),
        ("CumSum", &["x", "1"], none(), false),
        ("CumSum", &["turned", "0"], none(), false),
        ("Gather", &["x", "tuples"], none(), true),
        ("Gather", &["x", "first"], axis(-1), false),
        ("Gather", &["wider", "tuples"], none(), false),
        ("GatherElements", &["x", "rows"], none(), true),
        ("GatherElements", &["x", "rows"], axis(1), false),
        ("GatherND", &["x", "tuples"], none(), true),
        (
            "GatherND",
            &["x", "tuples"],
            none().with("batch_dims", 1),
            false,
        ),
        ("Slice", &["x", "-1", end, "0", "-1"], none(), true),
        ("Slice", &["x", "-1", end, "1", "-1"], none(), false),
        ("Split", &["flat"], axis(0), true),
        ("Split", &["flat"], axis(1), false),
        ("Tile", &["x", "longer"], none(), true),
        ("Tile", &["x", "wider"], none(), false),
        ("Trilu", &["turned"], none(), true),
        ("Trilu", &["x"], none(), false),
        (
            "MaxPool",
            &["turned"],
            none().with("kernel_shape", [2]).with("pads", [1, 0]),
            true,
        ),
    ];
    for (op_type, inputs, attributes, mixes) in cases {
        eprintln!("{op_type} {inputs:?} {attributes:?}");
        let shapes = [vec![4, 2, 2], vec![4, 2, 2], vec![4, 1]];
        let outcome = model(op_type, inputs, attributes).graph(&shapes);
        if mixes {
            assert_refused(outcome, &[op_type, "mix the samples"]);
        } else {
            outcome.unwrap();
        }
    }
}

#[test]
fn shape_arithmetic_is_folded_away() -> Result<()> {
    let mut model = Model::new();
    model.add_input("x", DType::F32, &[None, None, Some(4)]);
    model.add_constant("factors", arr1(&[1i64, 4]));
    model.add_node("Shape", &["x"], &["sizes"], none().with("end", 2));
    model.add_node("Mul", &["sizes", "factors"], &["merged"], none());
    model.add_node("Reshape", &["x", "merged"], &["y"], none());
    model.add_output("y");
    let model = Model::from_bytes(&model.to_bytes()?)?;
    assert_eq!(model.outputs()[0].shape(), [None, None]);
    let graph = model.graph(&[vec![2, 5, 4]])?;
    assert_eq!(
        Vec::from_iter(graph.nodes().iter().map(Node::op_type)),
        ["Reshape"]
    );
    assert_eq!(graph.info(graph.outputs()[0])?.shape(), [2, 20]);
    Ok(())
}

#[test]
fn a_written_out_layer_norm_and_gelu_become_one_op_each() -> Result<()> {
    let written_out = |axis: i64| {
        let mut model = Model::new();
        model.add_input("x", DType::F32, &[None, Some(6)]);
        for (name, value) in [
            ("½", 0.5),
            ("1", 1.0),
            ("√2", 2f32.sqrt()),
            ("2", 2.0),
            ("ε", 0.1),
        ] {
            model.add_constant(name, arr0(value));
        }
        model.add_constant("axes", arr1(&[axis]));
        model.add_weight("scale", random(&[6], 1));
        model.add_weight("bias", random(&[6], 2));
        let program = "m ReduceMean x axes; c Sub x m; s Pow c 2; v ReduceMean s axes; r Add v ε; \
            d Sqrt r; n Div c d; p Mul n scale; h Add p bias; \
            q Div h √2; e Erf q; g Add e 1; t Mul h g; y Mul t ½";
        for line in program.split("; ") {
            let words: Vec<_> = line.split(' ').collect();
            model.add_node(words[1], &words[2..], &words[..1], none());
        }
        model.add_output("y");
        model
    };
    let op_types = |model: &Model| {
        let graph = model.graph(&[vec![2, 6]]).unwrap();
        Vec::from_iter(graph.nodes().iter().map(|node| node.op_type().to_owned()))
    };
    // Only -1 is known to be the last axis, so 1 gives the same layer norm op by op.
    let (fused, plain, x) = (written_out(-1), written_out(1), random(&[2, 6], 3));
    assert_eq!(op_types(&fused), ["LayerNormalization", "Gelu"]);
    assert_eq!(op_types(&plain).len(), 10);
    assert_close(&predict(&fused, x.clone())?, &predict(&plain, x)?, 1e-6);
    Ok(())
}

#[test]
fn a_small_model_cannot_ask_for_a_huge_tensor() {
    let mut model = single_op("Relu", &[None], none());
    model.add_constant("shape", arr1(&[1i64 << 15, 1 << 15]));
    model.add_node("ConstantOfShape", &["shape"], &["huge"], none());
    model.add_output("huge");
    assert_refused(model.graph(&[vec![1]]), &["`huge`", "out of proportion"]);
}

#[test]
fn a_small_model_cannot_ask_for_many_large_constants() {
    let mut model = single_op("Relu", &[None], none());
    model.add_constant("shape", arr1(&[1i64 << 22]));
    for name in ["a", "b", "c", "d", "e"] {
        model.add_node("ConstantOfShape", &["shape"], &[name], none());
        model.add_output(name);
    }
    assert_refused(model.graph(&[vec![1]]), &["`e`", "out of proportion"]);
}

#[test]
fn a_graph_that_mixes_its_samples_is_exported_for_its_own_batch_size() -> Result<()> {
    let graph =
        single_op("Softmax", &[None, Some(3)], none().with("axis", 0)).graph(&[vec![4, 3]])?;
    assert_eq!(
        Model::from_graph(&graph)?.inputs()[0].shape(),
        [Some(4), Some(3)]
    );
    Ok(())
}

#[test]
fn an_index_outside_a_table_is_an_error() -> Result<()> {
    let mut builder = Builder::new();
    let table = builder.variable("table", random(&[5, 2], 1))?;
    let tokens = builder.input("tokens", DType::I64, &[2])?;
    let embedded = builder.op("Gather", &[table, tokens], none())?;
    builder.output(embedded)?;
    let outcome = run(&builder.finish(), &[arr1(&[4i64, 5]).into()]);
    assert_refused(outcome, &["`tokens`", "index 5", "axis of 5"]);
    Ok(())
}

#[test]
fn a_new_head_replaces_the_last_layer_and_its_softmax() -> Result<()> {
    let (mut model, shapes) = (classifier(None), [vec![2, 1, 4, 4]]);
    let mut again = model.clone();
    assert_eq!(
        model.replace_head(&shapes, 5, 1)?,
        ["head.weight", "head.bias"]
    );
    again.replace_head(&shapes, 5, 1)?;
    assert_eq!(model.to_bytes()?, again.to_bytes()?);
    again.replace_head(&shapes, 5, 2)?;
    assert_ne!(model.to_bytes()?, again.to_bytes()?);

    let graph = Model::from_bytes(&model.to_bytes()?)?.graph(&shapes)?;
    let shapes: Vec<_> = graph.variables().map(TensorInfo::shape).collect();
    assert_eq!(shapes, [&[2, 1, 3, 3][..], &[5, 8], &[5]]);
    assert_eq!(graph.nodes().last().unwrap().op_type(), "Gemm");
    let weight = graph
        .info(graph.tensor("head.weight")?)?
        .value()
        .unwrap()
        .to_f32();
    assert!((0.25..=0.354).contains(&weight.fold(0f32, |most, it| most.max(it.abs()))));
    Ok(())
}

#[test]
fn a_head_is_appended_to_sequences_and_images() -> Result<()> {
    for (shape, features) in [(vec![2, 7, 3], 3), (vec![2, 4, 3, 3], 4)] {
        let mut model = single_op("Tanh", &vec![None; shape.len()], none());
        let shapes = [shape];
        model.replace_head(&shapes, 5, 0)?;
        let graph = model.graph(&shapes)?;
        assert_eq!(graph.variables().next().unwrap().shape(), [5, features]);
        assert_eq!(graph.info(graph.outputs()[0])?.shape(), [2, 5]);
    }
    Ok(())
}

#[test]
fn new_weights_are_checked_and_written() -> Result<()> {
    let mut model = classifier(None);
    let named = |name: &str, value: ArrayD<f32>| NamedTensors::from([(name.into(), value.into())]);
    assert_refused(
        model.set_weights(&named("bias", random(&[4], 1))),
        &["`bias`", "[3]"],
    );
    assert_refused(
        model.set_weights(&named("rows", random(&[2], 1))),
        &["no weight `rows`"],
    );
    model.set_weights(&named("bias", arr1(&[0.0, 1e3, 0.0]).into_dyn()))?;
    let y = predict(
        &Model::from_bytes(&model.to_bytes()?)?,
        random(&[1, 1, 4, 4], 1),
    )?;
    assert_eq!(y.as_slice().unwrap(), [0.0, 1.0, 0.0]);
    Ok(())
}

#[test]
fn an_exported_graph_takes_any_batch_size() -> Result<()> {
    let graph = classifier(Some(4)).graph(&[vec![4, 1, 4, 4]])?;
    let model = Model::from_bytes(&Model::from_graph(&graph)?.to_bytes()?)?;
    assert_eq!(model.inputs()[0].shape(), [None, Some(1), Some(4), Some(4)]);
    assert_eq!(model.outputs()[0].shape(), [None, Some(3)]);
    let x = random(&[7, 1, 4, 4], 1);
    assert_eq!(predict(&model, x.clone())?, predict(&classifier(None), x)?);
    Ok(())
}

#[test]
fn ops_of_our_own_are_exported_as_standard_ones() -> Result<()> {
    let (x, labels) = (random(&[3, 4], 1) + 1.0, arr1(&[1i32, 3, 0]));
    let ops = [
        ("L1Loss", none().with("lambda", 2)),
        ("IdentityLoss", none().with("reduction", "sum")),
        ("MseLoss", none().with("reduction", "none")),
        ("NllLoss", none()),
        ("CrossEntropyLoss", none().with("ignore_index", 3)),
        ("Swish", none().with("alpha", 0.5)),
    ];
    for (op_type, attributes) in ops {
        let mut builder = Builder::new();
        let mut inputs = vec![builder.input("x", DType::F32, &[3, 4])?];
        inputs.extend(match op_type {
            "MseLoss" => Some(builder.constant("target", random(&[3, 4], 2))?),
            "NllLoss" | "CrossEntropyLoss" => Some(builder.constant("labels", labels.clone())?),
            _ => None,
        });
        let result = builder.op(op_type, &inputs, attributes)?;
        let one = builder.constant("one", arr0(1f32))?;
        let output = builder.mul(result, one)?;
        builder.output(output)?;
        let graph = builder.finish();
        let model = Model::from_bytes(&Model::from_graph(&graph)?.to_bytes()?)?;
        assert!(
            model
                .graph(&[vec![3, 4]])?
                .nodes()
                .iter()
                .all(|node| node.op_type() != op_type)
        );
        assert_close(
            &predict(&model, x.clone())?,
            &run(&graph, &[x.clone().into()])?,
            1e-5,
        );
    }
    Ok(())
}

#[test]
fn an_attribute_of_a_later_opset_is_not_exported() -> Result<()> {
    let attributes = none().with("to", 10).with("round_mode", "up");
    let graph = single_op("Cast", &[None], attributes).graph(&[vec![2]])?;
    let exported = Model::from_graph(&graph)?.graph(&[vec![2]])?;
    assert_eq!(*exported.nodes()[0].attributes(), none().with("to", 10));
    Ok(())
}

#[test]
fn a_weight_of_integers_is_refused() {
    let mut model = single_op("Relu", &[None], none());
    model.add_weight("counts", arr1(&[1i64, 2]));
    model.add_output("counts");
    assert_refused(model.graph(&[vec![1]]), &["`counts`", "float"]);
}
