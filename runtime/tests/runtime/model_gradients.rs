//! The gradients of the ops that imported models use, against finite differences.

use crate::support::{bits, check_gradients, differentiate, machines, random, spaced};
use poprun_runtime::ndarray::{ArrayD, arr0, arr1, arr2};
use poprun_runtime::*;
use std::collections::HashMap;

/// Checks `op` on `values` and then `constants`, and again with the first value's axes reversed
/// in memory.
fn check(op: &str, values: &[ArrayD<f32>], constants: &[Tensor], attributes: Attributes) {
    check_output(op, values, constants, attributes, [0, 1]);
}

fn check_output(
    op: &str,
    values: &[ArrayD<f32>],
    constants: &[Tensor],
    attributes: Attributes,
    [output, count]: [usize; 2],
) {
    eprintln!("{op} {:?} {constants:?} {attributes:?}", values[0].shape());
    let outputs = [false, true].map(|reversed| {
        let mut values = values.to_vec();
        if reversed {
            values[0] = values[0].t().as_standard_layout().into_owned();
        }
        let build = |builder: &mut Builder, x: &[TensorId]| {
            let mut inputs: Vec<_> = x.iter().copied().map(Some).collect();
            if reversed {
                inputs[0] = Some(builder.op("Transpose", &x[..1], Attributes::new())?);
            }
            for (index, value) in constants.iter().enumerate() {
                inputs.push(Some(builder.constant(&format!("c{index}"), value.clone())?));
            }
            Ok(builder.node(op, &inputs, attributes.clone(), count)?[output])
        };
        check_gradients(&values, &build);
        crate::support::differentiate(&values, &build).output
    });
    crate::support::assert_close(&outputs[1], &outputs[0], 1e-5);
}

fn ints(values: &[i64]) -> Tensor {
    arr1(values).into()
}

fn number(value: f32) -> Tensor {
    arr0(value).into()
}

fn none() -> Attributes {
    Attributes::new()
}

#[test]
fn activations() {
    let x = [spaced(&[4, 9], 1) * 4.2];
    let ops =
        "Ceil Elu Erf Floor Gelu HardSigmoid HardSwish LeakyRelu Selu Softplus Softsign Swish";
    for op in ops.split(' ') {
        check(op, &x, &[], none());
    }
    for op in ["Elu", "HardSigmoid", "LeakyRelu", "Swish"] {
        check(op, &x, &[], none().with("alpha", 0.3));
    }
    check("Gelu", &x, &[], none().with("approximate", "tanh"));
    check("Reciprocal", &[random(&[3, 4], 1) + 2.0], &[], none());
    check("Clip", &x, &[number(-1.0), number(2.0)], none());
    let bounds = [-1.0, 2.0].map(|bound| arr0(bound).into_dyn());
    check("Clip", &[&x[..], &bounds].concat(), &[], none());
    check("PRelu", &[x[0].clone(), random(&[9], 2)], &[], none());
}

#[test]
fn arithmetic() {
    let (a, b) = (spaced(&[3, 4], 1), spaced(&[4], 2) * 0.8);
    for op in ["Max", "Min", "Mean", "Sum"] {
        check(op, &[a.clone(), b.clone()], &[number(0.3)], none());
    }
    check("Pow", &[&a + 2.0, b], &[], none());
    for exponent in [1.0, 2.0, 3.0, 4.0] {
        check("Pow", std::slice::from_ref(&a), &[number(exponent)], none());
    }
    check("Pow", &[&a + 2.0], &[number(0.5)], none());
    for fmod in [false, true] {
        let divisor = arr0(1.0).into_dyn();
        check("Mod", &[&a * 3.0, divisor], &[], none().with("fmod", fmod));
    }
    check_gradients(&[a, random(&[3, 1], 2)], &|builder, x| {
        let mask = builder.constant("mask", arr1(&[true, false, false, true]))?;
        builder.op("Where", &[mask, x[0], x[1]], none())
    });
}

#[test]
fn moving_elements() {
    let x = [random(&[2, 3, 4], 1)];
    check(
        "Concat",
        &[x[0].clone(), random(&[2, 2, 4], 2)],
        &[],
        none().with("axis", 1),
    );
    check("Expand", &[random(&[3, 1], 1)], &[ints(&[2, 1, 4])], none());
    check(
        "Slice",
        &x,
        &[[1, -1], [3, -9], [1, 2], [1, -2]].map(|it| ints(&it)),
        none(),
    );
    check_output(
        "Split",
        &x,
        &[ints(&[1, 3])],
        none().with("axis", 2),
        [1, 2],
    );
    check("Squeeze", &[random(&[2, 1, 3], 1)], &[], none());
    check("Unsqueeze", &x, &[ints(&[-1, 1])], none());
    check("Tile", &x, &[ints(&[2, 1, 3])], none());
    check("Trilu", &x, &[arr0(1i64).into()], none());
    for mode in ["constant", "edge", "reflect", "wrap"] {
        check(
            "Pad",
            &x,
            &[ints(&[0, 2, -1, 1, 1, 2]), number(0.5)],
            none().with("mode", mode),
        );
    }
}

#[test]
fn gathering_with_repeated_indices() {
    let (x, indices) = (
        [random(&[3, 4], 1)],
        [Tensor::from(arr2(&[[2i64, -1], [2, 3], [0, 0]]))],
    );
    check("Gather", &x, &indices, none().with("axis", 1));
    check("GatherElements", &x, &indices, none().with("axis", 1));
    check("GatherND", &x, &indices, none());
}

#[test]
fn reductions_and_running_sums() {
    let x = [spaced(&[2, 3, 5], 1)];
    for op in ["ReduceL2", "ReduceMax", "ReduceMin", "ReduceProd"] {
        check(op, &x, &[ints(&[1, 2])], none());
    }
    for op in ["GlobalAveragePool", "GlobalMaxPool"] {
        check(op, &x, &[], none());
    }
    for (exclusive, reverse) in [(false, false), (true, false), (true, true)] {
        let attributes = none().with("exclusive", exclusive).with("reverse", reverse);
        check("CumSum", &x, &[arr0(2i64).into()], attributes);
    }
}

#[test]
fn windows_that_keep_channels_apart() {
    let window = none().with("pads", [1, 0, 1, 1]).with("strides", [2, 1]);
    for counts_padding in [false, true] {
        let attributes = window
            .clone()
            .with("kernel_shape", [3, 2])
            .with("ceil_mode", true);
        let attributes = attributes.with("count_include_pad", counts_padding);
        check("AveragePool", &[random(&[2, 5, 4, 3], 1)], &[], attributes);
    }
    let values = [
        random(&[2, 3, 4, 3], 1),
        random(&[6, 1, 3, 2], 2),
        random(&[6], 3),
    ];
    check("Conv", &values, &[], window.with("group", 3));
    // Enough channels for every width of strip.
    let values = [random(&[1, 85, 3], 1), random(&[85, 1, 2], 2)];
    check("Conv", &values, &[], none().with("group", 85));
}

#[test]
fn layer_norm_has_the_same_bits_in_inference_as_in_training() {
    let values = [random(&[3, 2, 45], 1), random(&[45], 2), random(&[45], 3)];
    let normalize = |builder: &mut Builder, x: &[_]| builder.op("LayerNormalization", x, none());
    let trained = differentiate(&values, &normalize).output;
    let mut builder = Builder::new();
    let ids = ["x", "scale", "bias"].into_iter().zip(values);
    let ids = Vec::from_iter(ids.map(|(name, value)| builder.variable(name, value).unwrap()));
    let y = normalize(&mut builder, &ids).unwrap();
    let graph = builder.finish();
    for options in machines() {
        let flow = DataFlow::new(1).anchor(y, AnchorKind::All);
        let mut session = InferenceSession::new(&graph, flow, options, Local::new(1)).unwrap();
        session.run().unwrap();
        assert_eq!(bits(&session.anchor(y).unwrap().to_f32()), bits(&trained));
    }
}

#[test]
fn normalisation() {
    let with = |shape: &[usize]| [random(&[3, 2, 5], 1), random(shape, 2), random(shape, 3)];
    check("InstanceNormalization", &with(&[2]), &[], none());
    check("LayerNormalization", &with(&[5]), &[], none());
    check(
        "LayerNormalization",
        &with(&[2, 5]),
        &[],
        none().with("axis", 1),
    );
    for output in [1, 2] {
        let scale = [random(&[5], 2).into()];
        check_output(
            "LayerNormalization",
            &with(&[5])[..1],
            &scale,
            none(),
            [output, 3],
        );
    }
    let averages = [0.0f32, 1.0].map(|value| arr1(&[value; 2]).into());
    check("BatchNormalization", &with(&[2]), &averages, none());
    check_gradients(&[random(&[4, 6], 1)], &|builder, x| {
        builder.op("Dropout", x, none())
    });
}

#[test]
fn attention_with_shared_heads_and_a_query_that_sees_nothing() -> Result<()> {
    let mut model = onnx::Model::new();
    let values = [("q", 4), ("k", 2), ("v", 2)].map(|(name, width)| {
        model.add_input(name, DType::F32, &[Some(1), Some(3), Some(width)]);
        random(&[1, 3, width], name.as_bytes()[0].into())
    });
    model.add_constant(
        "mask",
        arr2(&[[true], [false], [true]])
            .broadcast((3, 3))
            .unwrap()
            .to_owned(),
    );
    let heads = none().with("q_num_heads", 2).with("kv_num_heads", 1);
    let attributes = heads.with("is_causal", true).with("softcap", 2.0);
    model.add_node("Attention", &["q", "k", "v", "mask"], &["y"], attributes);
    model.add_output("y");
    let graph = model.graph(&values.each_ref().map(|value| value.shape().to_vec()))?;

    // The same nodes, on variables.
    check_gradients(&values, &|builder, x| {
        let mut ids: HashMap<_, _> = graph
            .inputs()
            .map(TensorInfo::id)
            .zip(x.iter().copied())
            .collect();
        for node in graph.nodes() {
            let mut inputs = Vec::new();
            for id in node.inputs().iter().flatten() {
                let info = graph.info(*id)?;
                if let (false, Some(value)) = (ids.contains_key(id), info.value()) {
                    ids.insert(*id, builder.constant(&format!("c{id:?}"), value.clone())?);
                }
                inputs.push(ids[id]);
            }
            ids.insert(
                node.outputs()[0],
                builder.op(node.op_type(), &inputs, node.attributes().clone())?,
            );
        }
        Ok(ids[&graph.outputs()[0]])
    });
    Ok(())
}

#[test]
fn weighted_classification_losses() {
    let constants = [
        arr2(&[[2i64, 7], [0, 1]]).into(),
        (random(&[3], 2) + 1.5).into(),
    ];
    for op in ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"] {
        for reduction in ["mean", "sum", "none"] {
            let attributes = none().with("reduction", reduction).with("ignore_index", 7);
            check(op, &[random(&[2, 3, 2], 1)], &constants, attributes);
        }
    }
}
