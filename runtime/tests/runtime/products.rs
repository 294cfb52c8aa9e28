//! Matrix products against a plain loop, bit for bit.

use crate::support::{bits, differentiate, machines, random};
use poprun_runtime::ndarray::{ArrayD, ArrayViewD, IxDyn};
use poprun_runtime::*;

fn plain_product(a: ArrayViewD<f32>, b: ArrayViewD<f32>) -> ArrayD<f32> {
    ArrayD::from_shape_fn(IxDyn(&[a.shape()[0], b.shape()[1]]), |at| {
        (0..b.shape()[0]).fold(0.0, |sum, k| a[[at[0], k]].mul_add(b[[k, at[1]]], sum))
    })
}

/// Around the edges of tiles, vectors, panels and blocks.
const SIZES: [[usize; 3]; 10] = [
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

#[test]
fn each_element_is_one_chain_of_fused_multiply_adds() {
    for [rows, depth, columns] in SIZES {
        let (a, b) = (random(&[rows, depth], 1), random(&[depth, columns], 2));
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
    for ([rows, depth, columns], options) in SIZES
        .into_iter()
        .flat_map(|size| machines().into_iter().map(move |it| (size, it)))
    {
        let (x, bias, skip) = (
            random(&[rows, depth], 1),
            random(&[columns], 2),
            random(&[rows, columns], 3),
        );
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
