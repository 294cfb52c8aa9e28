//! Matrix products against a plain loop, bit for bit.

use crate::support::{bits, differentiate, machines, mostly_zeros, random};
use poprun_runtime::ndarray::{ArrayD, ArrayViewD, IxDyn, arr0};
use poprun_runtime::*;

fn plain_product(a: ArrayViewD<f32>, b: ArrayViewD<f32>) -> ArrayD<f32> {
    ArrayD::from_shape_fn(IxDyn(&[a.shape()[0], b.shape()[1]]), |at| {
        (0..b.shape()[0]).fold(0.0, |sum, k| a[[at[0], k]].mul_add(b[[k, at[1]]], sum)) + 0.0
    })
}

/// Around the edges of tiles, vectors, panels, blocks and the shares of threads.
const SIZES: [[usize; 3]; 11] = [
    [1000, 90, 150],
    [100, 101, 99],
    [1, 1, 1],
    [1, 700, 33],
    [5, 3, 7],
    [7, 17, 65],
    [13, 1300, 10],
    [32, 70, 130],
    [9, 530, 150],
    [3, 0, 4],
    [0, 3, 4],
];

/// Large enough to leave out zeros, and around the edges of that path's masks and groups.
const SPARSE_SIZES: [[usize; 3]; 5] = [
    [1030, 60, 210],
    [64, 128, 128],
    [131, 70, 300],
    [9, 333, 650],
    [150, 17, 129],
];

/// Each size with a left operand, which for the sparse sizes is two thirds zeros.
fn cases() -> impl Iterator<Item = ([usize; 3], ArrayD<f32>)> {
    let dense = SIZES.map(|size| (size, random(&size[..2], 1)));
    let sparse = SPARSE_SIZES.map(|size| (size, mostly_zeros(&size[..2], 1)));
    dense.into_iter().chain(sparse)
}

#[test]
fn each_element_is_one_chain_of_fused_multiply_adds() {
    for ([_, depth, columns], a) in cases() {
        let b = random(&[depth, columns], 2);
        let got = differentiate(&[a.clone(), b.clone()], &|builder, x| {
            builder.matmul(x[0], x[1])
        });
        assert_eq!(bits(&got.output), bits(&plain_product(a.view(), b.view())));
        assert_eq!(
            bits(&got.gradients[0]),
            bits(&plain_product(got.probe.view(), b.t()))
        );
        assert_eq!(
            bits(&got.gradients[1]),
            bits(&plain_product(a.t(), got.probe.view()))
        );
    }
}

#[test]
fn packed_weights_and_fused_steps_keep_those_bits() {
    let on_each_machine =
        |case: (_, ArrayD<f32>)| machines().into_iter().map(move |it| (case.clone(), it));
    for (([rows, depth, columns], x), options) in cases().flat_map(on_each_machine) {
        let (bias, skip) = (random(&[columns], 2), random(&[rows, columns], 3));
        let mut builder = Builder::new();
        let input = builder.input("x", DType::F32, &[rows, depth]).unwrap();
        let weight = builder
            .variable("weight", random(&[columns, depth], 4))
            .unwrap();
        let offset = builder.variable("bias", bias.clone()).unwrap();
        let residual = builder.constant("skip", skip.clone()).unwrap();
        let y = builder.linear(input, weight, offset).unwrap();
        let y = builder.mul(offset, y).unwrap();
        let y = builder.add(residual, y).unwrap();
        let y = builder.relu(y).unwrap();
        let flow = DataFlow::new(1).anchor(y, AnchorKind::All);
        let mut session =
            InferenceSession::new(&builder.finish(), flow, options, Local::new(1)).unwrap();
        session.set_input(input, x.clone()).unwrap();
        // The second round shows that new weights are packed again.
        for seed in [5, 6] {
            let weight = random(&[columns, depth], seed);
            session
                .set_weights(&[("weight".into(), weight.clone().into())].into())
                .unwrap();
            session.run().unwrap();
            let want = ((plain_product(x.view(), weight.t()) + &bias) * &bias + &skip)
                .mapv(|y| if y > 0.0 { y } else { 0.0 });
            assert_eq!(bits(&session.anchor(y).unwrap().to_f32()), bits(&want));
        }
    }
}

/// `x × weight` with weights that are packed ahead, that are an input, and that are transposed.
fn every_way(x: &ArrayD<f32>, weight: &ArrayD<f32>, options: SessionOptions) -> [ArrayD<f32>; 3] {
    let mut builder = Builder::new();
    let left = builder.input("x", DType::F32, x.shape()).unwrap();
    let flipped = builder
        .input("flipped", DType::F32, weight.t().shape())
        .unwrap();
    let rights = [
        builder.variable("fixed", weight.clone()).unwrap(),
        builder.input("given", DType::F32, weight.shape()).unwrap(),
        builder
            .op("Transpose", &[flipped], Attributes::new())
            .unwrap(),
    ];
    let products = rights.map(|right| builder.matmul(left, right).unwrap());
    let anchor = |flow: DataFlow, &id| flow.anchor(id, AnchorKind::All);
    let flow = products.iter().fold(DataFlow::new(1), anchor);
    let mut session =
        InferenceSession::new(&builder.finish(), flow, options, Local::new(1)).unwrap();
    session.set_input(left, x.clone()).unwrap();
    session.set_input(rights[1], weight.clone()).unwrap();
    session.set_input(flipped, weight.t().to_owned()).unwrap();
    session.run().unwrap();
    products.map(|id| session.anchor(id).unwrap().to_f32())
}

#[test]
fn a_zero_times_an_infinity_or_a_nan_is_a_nan() {
    let x = mostly_zeros(&[140, 100], 1);
    for (at, special) in [([0, 0], f32::INFINITY), ([99, 639], f32::NAN)] {
        let mut weight = random(&[100, 640], 2);
        weight[at] = special;
        let alike = |y: &ArrayD<f32>| y.mapv(|y| Some(y.to_bits()).filter(|_| !y.is_nan()));
        let want = alike(&plain_product(x.view(), weight.view()));
        assert!(want.iter().filter(|it| it.is_none()).count() > 70);
        for got in machines()
            .into_iter()
            .flat_map(|it| every_way(&x, &weight, it))
        {
            assert!(alike(&got) == want, "{special} at {at:?}");
        }
    }
}

#[test]
fn a_sum_that_underflows_is_a_positive_zero_with_or_without_zeros() {
    let weight = ArrayD::from_elem(IxDyn(&[64, 130]), -1e-30);
    for x in [mostly_zeros(&[64, 64], 1), random(&[64, 64], 1)] {
        let x = x.mapv(|x| x.abs() * 1e-30);
        for got in machines()
            .into_iter()
            .flat_map(|it| every_way(&x, &weight, it))
        {
            assert!(bits(&got).iter().all(|&bits| bits == 0));
        }
    }
}

#[test]
fn a_fused_division_and_gelu_give_the_bits_of_separate_steps() {
    let run = |options: SessionOptions, keep_apart: bool| {
        let mut builder = Builder::new();
        let x = builder.input("x", DType::F32, &[7, 40]).unwrap();
        let weight = builder.variable("weight", random(&[40, 150], 2)).unwrap();
        let divisor = builder.constant("divisor", arr0(0.3f32)).unwrap();
        let product = builder.matmul(x, weight).unwrap();
        let quotient = builder
            .op("Div", &[product, divisor], Attributes::new())
            .unwrap();
        let y = builder.op("Gelu", &[quotient], Attributes::new()).unwrap();
        // A tensor that the host reads is not fused away.
        let anchors = if keep_apart {
            &[y, product, quotient][..]
        } else {
            &[y]
        };
        let anchor = |flow: DataFlow, &id| flow.anchor(id, AnchorKind::All);
        let flow = anchors.iter().fold(DataFlow::new(1), anchor);
        let mut session =
            InferenceSession::new(&builder.finish(), flow, options, Local::new(1)).unwrap();
        session.set_input(x, random(&[7, 40], 1)).unwrap();
        session.start_trace();
        session.run().unwrap();
        let names: Vec<_> = session
            .finish_trace()
            .iter()
            .map(|span| span.name)
            .collect();
        assert_eq!(names.contains(&"Gelu"), keep_apart, "{names:?}");
        bits(&session.anchor(y).unwrap().to_f32())
    };
    for options in machines() {
        assert_eq!(run(options.clone(), false), run(options, true));
    }
}

#[test]
fn each_sample_gets_its_own_row_of_a_fused_mask() {
    let (queries, keys) = (random(&[3, 2, 40, 33], 1), random(&[3, 2, 33, 70], 2));
    // Only the first is a row for each block; the others must not be taken for one.
    for (shape, is_fused) in [
        ([3, 1, 1, 70], true),
        ([1, 2, 1, 70], false),
        ([3, 1, 40, 1], false),
    ] {
        let mask = random(&shape, 3);
        let scores = ArrayD::from_shape_fn(IxDyn(&[3, 2, 40, 70]), |at| {
            let term = |sum, k| {
                queries[[at[0], at[1], at[2], k]].mul_add(keys[[at[0], at[1], k, at[3]]], sum)
            };
            (0..33).fold(0.0, term)
        });
        for options in machines() {
            let mut builder = Builder::new();
            let given = [("queries", &queries), ("keys", &keys), ("mask", &mask)];
            let inputs =
                given.map(|(name, it)| builder.input(name, DType::F32, it.shape()).unwrap());
            let product = builder.matmul(inputs[0], inputs[1]).unwrap();
            let y = builder.add(product, inputs[2]).unwrap();
            let flow = DataFlow::new(1).anchor(y, AnchorKind::All);
            let mut session =
                InferenceSession::new(&builder.finish(), flow, options, Local::new(1)).unwrap();
            for (id, (_, values)) in inputs.into_iter().zip(given) {
                session.set_input(id, values.clone()).unwrap();
            }
            session.start_trace();
            session.run().unwrap();
            let has_own_step = session.finish_trace().iter().any(|span| span.name == "Add");
            assert_eq!(has_own_step, !is_fused, "{shape:?}");
            assert!(bits(&session.anchor(y).unwrap().to_f32()) == bits(&(&scores + &mask)));
        }
    }
}

#[test]
fn threads_with_several_shares_each_keep_those_bits() {
    for x in [
        random(&[730, 96], 1),
        mostly_zeros(&[730, 96], 1),
        random(&[20, 2400], 1),
        random(&[32, 1100], 1),
    ] {
        let weight = random(&[x.shape()[1], 390], 2);
        let want = bits(&plain_product(x.view(), weight.view()));
        for got in every_way(&x, &weight, SessionOptions::default().threads(2)) {
            assert!(bits(&got) == want);
        }
    }
}
