//! The gradients of the ops that resize, recur, contract and scatter, against finite differences.

use crate::gradients::check_op;
use crate::support::{assert_refused, check_gradients, differentiate, random, spaced};
use poprun_runtime::ndarray::{arr1, arr2};
use poprun_runtime::*;

fn none() -> Attributes {
    Attributes::new()
}

#[test]
fn transposed_convolutions() {
    let strided = none().with("strides", [2, 3]).with("pads", [1, 0, 0, 1]);
    check_op(
        "ConvTranspose",
        &[&[2, 2, 3, 2], &[2, 3, 3, 2], &[3]],
        strided.with("output_padding", [1, 0]),
    );
    check_op(
        "ConvTranspose",
        &[&[1, 4, 3], &[4, 1, 2]],
        none().with("group", 2).with("dilations", [2]),
    );
}

#[test]
fn resizing() {
    for mode in ["nearest", "linear", "cubic"] {
        for smooths in [false, true] {
            check_gradients(&[random(&[1, 2, 5, 3], 1)], &|builder, x| {
                let scales = builder.constant("scales", arr1(&[1f32, 1.0, 0.6, 2.5]))?;
                let attributes = none().with("mode", mode).with("antialias", smooths);
                Ok(builder.node("Resize", &[Some(x[0]), None, Some(scales)], attributes, 1)?[0])
            });
        }
    }
    for mode in ["DCR", "CRD"] {
        check_op(
            "DepthToSpace",
            &[&[1, 8, 2, 3]],
            none().with("blocksize", 2).with("mode", mode),
        );
    }
}

#[test]
fn recurrent_layers_with_every_input_and_output() {
    let cases = [
        ("LSTM", 4, none()),
        ("GRU", 3, none()),
        ("GRU", 3, none().with("linear_before_reset", true)),
    ];
    for (op, gates, attributes) in cases {
        let shapes: [&[usize]; 7] = [
            &[3, 2, 3],
            &[2, 2 * gates, 3],
            &[2, 2 * gates, 2],
            &[2, 4 * gates],
            &[2, 2, 2],
            &[2, 2, 2],
            &[2, 6],
        ];
        let shapes = &shapes[..if op == "GRU" { 5 } else { 7 }];
        let values = Vec::from_iter(
            shapes
                .iter()
                .zip(1..)
                .map(|(shape, seed)| random(shape, seed)),
        );
        check_gradients(&values, &|builder, x| {
            let mut inputs = Vec::from_iter(x.iter().copied().map(Some));
            inputs.insert(4, Some(builder.constant("lengths", arr1(&[3, 2]))?));
            let attributes = attributes.clone().with("direction", "bidirectional");
            let outputs = builder.node(op, &inputs, attributes, gates - 1)?;
            builder.op("Sum", &outputs, none())
        });
    }
}

#[test]
fn einstein_sums() {
    let cases: [(&str, &[&[usize]]); 5] = [
        ("bhqd,bhkd->bhqk", &[&[2, 2, 3, 2], &[2, 2, 4, 2]]),
        ("...ii->...i", &[&[2, 3, 3]]),
        ("ij,jk,kl", &[&[2, 3], &[3, 2], &[2, 4]]),
        ("a...x,...c->ca...", &[&[2, 1, 3], &[4, 2]]),
        ("i,i", &[&[3], &[3]]),
    ];
    for (equation, shapes) in cases {
        check_op("Einsum", shapes, none().with("equation", equation));
    }
}

#[test]
fn scatters_whose_indices_repeat() {
    for reduction in ["none", "add", "mul", "max", "min", "mean"] {
        // Drawn together, so that no update ties with what it meets.
        check_gradients(&[spaced(&[2, 3, 2], 1)], &|builder, x| {
            let [first, second] =
                [0i64, 1].map(|at| builder.constant(&at.to_string(), ndarray::arr0(at)));
            let data = builder.op("Gather", &[x[0], first?], none())?;
            let updates = builder.op("Gather", &[x[0], second?], none())?;
            let rows = builder.constant("rows", arr2(&[[2i64], [0], [-1]]))?;
            let places = builder.constant("places", arr2(&[[1i64, 0], [1, 2], [0, 2]]))?;
            let attributes = none().with("reduction", reduction);
            let by_rows = builder.op("ScatterND", &[data, rows, updates], attributes.clone())?;
            let by_elements =
                builder.op("ScatterElements", &[data, places, updates], attributes)?;
            builder.add(by_rows, by_elements)
        });
    }
}

fn top(builder: &mut Builder, x: TensorId, count: i64) -> Result<TensorId> {
    let count = builder.constant("count", arr1(&[count]))?;
    builder.op("TopK", &[x, count], none().with("axis", 0))
}

#[test]
fn the_largest_values() {
    check_gradients(&[spaced(&[5, 3], 1)], &|builder, x| top(builder, x[0], 2));
    let with_nan = arr1(&[1.0, f32::NAN, 3.0, 2.0]).into_dyn();
    let got = differentiate(&[with_nan], &|builder, x| top(builder, x[0], 2)).output;
    assert!(got[0].is_nan() && got[1] == 3.0, "{got}");
}

#[test]
fn shapes_that_do_not_fit_are_refused() -> Result<()> {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[2, 3, 4])?;
    assert_refused(top(&mut builder, x, 3), &["3 of the 2"]);
    for equation in ["ab,abc", "abc,abc->d", "abc,abc->aa", "abc", "a.c,abc"] {
        let outcome = builder.op("Einsum", &[x, x], none().with("equation", equation));
        assert_refused(outcome, &[equation, "does not fit"]);
    }
    assert_refused(
        builder.op("LSTM", &[x, x, x], none()),
        &["input 1 must be f32[1, 16, 4]"],
    );
    assert_refused(builder.op("Resize", &[x], none()), &["scale or size"]);
    assert_refused(
        builder.op("ConvTranspose", &[x, x], none()),
        &["3 channels"],
    );
    Ok(())
}
