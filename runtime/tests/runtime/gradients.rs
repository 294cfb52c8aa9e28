//! Gradients against finite differences.

use crate::support::{assert_close, check_gradients, differentiate, random, spaced};
use poprun_runtime::ndarray::{arr1, arr2};
use poprun_runtime::*;

pub fn check_op(op: &str, shapes: &[&[usize]], attributes: Attributes) {
    eprintln!("{op} {shapes:?} {attributes:?}");
    let values: Vec<_> = shapes
        .iter()
        .zip(1..)
        .map(|(shape, seed)| spaced(shape, seed))
        .collect();
    check_gradients(&values, &|builder, x| builder.op(op, x, attributes.clone()));
}

#[test]
fn functions_of_one_tensor() {
    for op in [
        "Abs",
        "Cos",
        "Exp",
        "Mish",
        "Sin",
        "Neg",
        "Relu",
        "Sigmoid",
        "Tanh",
        "Identity",
        "Flatten",
        "Transpose",
    ] {
        check_op(op, &[&[2, 3, 4]], Attributes::new());
    }
    for op in ["Log", "Sqrt"] {
        check_gradients(&[random(&[3, 5], 1) + 2.0], &|builder, x| {
            builder.op(op, x, Attributes::new())
        });
    }
    check_gradients(&[random(&[2, 6], 1)], &|builder, x| {
        builder.reshape(x[0], &[3, -1])
    });
}

#[test]
fn arithmetic_with_broadcasting() {
    let pairs: [[&[usize]; 2]; 5] = [
        [&[2, 3], &[2, 3]],
        [&[2, 3], &[3]],
        [&[4, 1, 3], &[2, 1]],
        [&[], &[5]],
        [&[2, 3], &[]],
    ];
    for [a, b] in pairs {
        for op in ["Add", "Sub", "Mul", "Div"] {
            check_gradients(&[random(a, 1), random(b, 2) + 2.0], &|builder, x| {
                builder.op(op, x, Attributes::new())
            });
        }
    }
}

#[test]
fn reductions_and_softmax() {
    for op in ["ReduceSum", "ReduceMean", "ReduceSumSquare"] {
        check_op(op, &[&[2, 3, 4]], Attributes::new());
        check_op(
            op,
            &[&[2, 3, 4]],
            Attributes::new()
                .with("axes", [0, -1])
                .with("keepdims", false),
        );
        check_op(op, &[&[2, 3, 35]], Attributes::new().with("axes", [1]));
    }
    for op in ["Softmax", "LogSoftmax"] {
        check_op(op, &[&[3, 19]], Attributes::new());
        check_op(op, &[&[2, 3, 4]], Attributes::new().with("axis", 1));
    }
}

#[test]
fn a_norm_of_zero_has_the_gradient_zero() {
    let x = arr2(&[[0.0, 0.0], [3.0, 4.0]]).into_dyn();
    let got = differentiate(&[x], &|builder, x| {
        builder.op("ReduceL2", x, Attributes::new().with("axes", [1]))
    });
    let want = arr2(&[[0.0, 0.0], [0.6, 0.8]]).into_dyn() * &got.probe;
    assert_close(&got.gradients[0], &want, 1e-6);
}

#[test]
fn a_parametric_relu_passes_infinities_on() {
    let x = arr1(&[f32::INFINITY, 2.0, -2.0, f32::NEG_INFINITY]).into_dyn();
    let got = differentiate(&[x, arr1(&[0.25; 4]).into_dyn()], &|builder, x| {
        builder.op("PRelu", x, Attributes::new())
    });
    let want = arr1(&[f32::INFINITY, 2.0, -0.5, f32::NEG_INFINITY]);
    assert_eq!(got.output, want.into_dyn());
    assert_eq!(got.gradients[0], got.probe * arr1(&[1.0, 1.0, 0.25, 0.25]));
}

#[test]
fn a_nan_fills_its_own_row_of_a_softmax() {
    let mut x = random(&[4, 37], 1);
    for (row, column) in [(0, 0), (1, 20), (2, 36)] {
        x[[row, column]] = f32::NAN;
    }
    for op in ["Softmax", "LogSoftmax"] {
        let got = differentiate(&[x.clone()], &|builder, x| {
            builder.op(op, x, Attributes::new())
        });
        for (at, y) in got.output.indexed_iter() {
            assert_eq!(y.is_nan(), at[0] < 3, "{op} at {at:?}");
        }
    }
}

#[test]
fn matrix_products() {
    let pairs: [[&[usize]; 2]; 7] = [
        [&[3, 4], &[4, 5]],
        [&[2, 3, 4], &[4, 5]],
        [&[2, 1, 3, 4], &[3, 4, 2]],
        [&[3, 4], &[2, 4, 5]],
        [&[4], &[4, 5]],
        [&[3, 4], &[4]],
        [&[4], &[4]],
    ];
    for shapes in pairs {
        check_op("MatMul", &shapes, Attributes::new());
    }
    let transposed = Attributes::new().with("transA", true).with("transB", true);
    check_op(
        "Gemm",
        &[&[4, 3], &[5, 4], &[5]],
        transposed.with("alpha", 0.5).with("beta", 2.0),
    );
    // Attention reads heads out of the middle of its tensors.
    check_gradients(
        &[random(&[2, 3, 2, 4], 1), random(&[2, 3, 2, 4], 2)],
        &|builder, x| {
            let keys = builder.op("Tanh", &x[1..], Attributes::new())?;
            let queries = builder.op(
                "Transpose",
                &x[..1],
                Attributes::new().with("perm", [0, 2, 1, 3]),
            )?;
            let keys = builder.op(
                "Transpose",
                &[keys],
                Attributes::new().with("perm", [0, 2, 3, 1]),
            )?;
            builder.matmul(queries, keys)
        },
    );
}

#[test]
fn convolution_and_pooling() {
    check_op(
        "Conv",
        &[&[2, 2, 5, 4], &[3, 2, 3, 2], &[3]],
        Attributes::new().with("pads", [1, 0, 1, 1]),
    );
    check_op(
        "Conv",
        &[&[1, 16, 4], &[2, 16, 3]],
        Attributes::new().with("pads", [1, 1]).with("strides", [2]),
    );
    let window = Attributes::new().with("kernel_shape", [3, 2]);
    check_op(
        "MaxPool",
        &[&[2, 2, 5, 4]],
        window.clone().with("pads", [1, 0, 1, 1]),
    );
    check_op(
        "MaxPool",
        &[&[1, 17, 3, 2]],
        window.with("strides", [2, 2]).with("ceil_mode", true),
    );
    check_gradients(&[spaced(&[1, 2, 4, 4], 1)], &|builder, x| {
        let active = builder.relu(x[0])?;
        builder.max_pool(active, 2)
    });
}

#[test]
fn losses() {
    for reduction in ["mean", "sum", "none"] {
        let attributes = Attributes::new().with("reduction", reduction);
        check_op("L1Loss", &[&[3, 4]], attributes.clone().with("lambda", 0.3));
        check_op("IdentityLoss", &[&[3, 4]], attributes.clone());
        check_op("MseLoss", &[&[3, 4], &[3, 4]], attributes.clone());
        for op in ["NllLoss", "CrossEntropyLoss"] {
            check_gradients(&[random(&[3, 4], 1) * 0.2 + 0.5], &|builder, x| {
                let labels = builder.constant("labels", arr1(&[2, -1, 0]))?;
                builder.op(
                    op,
                    &[x[0], labels],
                    attributes.clone().with("ignore_index", -1),
                )
            });
        }
    }
}

#[test]
fn a_tensor_that_is_used_twice_gets_both_gradients() {
    check_gradients(&[random(&[3, 3], 1), random(&[3], 2)], &|builder, x| {
        let first = builder.linear(x[0], x[0], x[1])?;
        let first = builder.op("Tanh", &[first], Attributes::new())?;
        let second = builder.matmul(first, x[0])?;
        builder.add(second, first)
    });
}
