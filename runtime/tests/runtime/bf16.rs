//! bf16 products are f32 products of rounded operands, bit for bit.

use crate::support::{
    Build, assert_close, bits, differentiate, differentiate_on, machines, mostly_zeros, random,
};
use poprun_runtime::half::bf16;
use poprun_runtime::ndarray::{ArrayD, Ix2};
use poprun_runtime::*;

fn rounded(values: &ArrayD<f32>) -> ArrayD<f32> {
    values.mapv(|x| bf16::from_f32(x).to_f32())
}

fn bf16_machines() -> Vec<SessionOptions> {
    Vec::from_iter(machines().into_iter().map(|it| it.bf16_products(true)))
}

fn plain_product(a: &ArrayD<f32>, b: &ArrayD<f32>) -> ArrayD<f32> {
    let [a, b] = [a, b].map(|it| rounded(it).into_dimensionality::<Ix2>().unwrap());
    ArrayD::from_shape_fn(vec![a.nrows(), b.ncols()], |at| {
        let terms = a.row(at[0]).into_iter().zip(b.column(at[1]));
        terms.fold(0.0, |sum, (a, &b)| a.mul_add(b, sum)) + 0.0
    })
}

#[test]
fn a_product_and_its_gradients_round_their_operands_and_sum_in_f32() {
    for a in [
        random(&[7, 33], 1),
        random(&[50, 701], 1),
        mostly_zeros(&[70, 130], 1),
    ] {
        let b = random(&[a.shape()[1], 150], 2);
        let build: Build = &|builder, x| builder.matmul(x[0], x[1]);
        let got = differentiate_on(bf16_machines(), &[a.clone(), b.clone()], build);
        assert!(bits(&got.output) == bits(&plain_product(&a, &b)));
        assert!(bits(&got.gradients[0]) == bits(&plain_product(&got.probe, &b.t().to_owned())));
        assert!(bits(&got.gradients[1]) == bits(&plain_product(&a.t().to_owned(), &got.probe)));
    }
}

#[test]
fn each_kind_of_convolution_rounds_its_operands() {
    // The direct sums, Winograd's, and the gradients behind a max pool.
    for (features, is_pooled) in [(20, false), (32, false), (32, true)] {
        let values = [
            random(&[3, 16, 12, 12], 1),
            random(&[features, 16, 3, 3], 2),
        ];
        let build: Build = &|builder, x| {
            let y = builder.conv(x[0], x[1], None, 1, 1)?;
            if is_pooled {
                builder.max_pool(y, 2)
            } else {
                Ok(y)
            }
        };
        let got = differentiate_on(bf16_machines(), &values, build);
        let want = differentiate(&values.each_ref().map(rounded), build);
        assert!(bits(&got.output) == bits(&want.output));
        // The result's gradient is rounded too, which `want` leaves out.
        for (got, want) in got.gradients.iter().zip(&want.gradients) {
            assert_close(got, want, 0.04);
            assert!(bits(got) != bits(want));
        }
    }
}
