//! Convolution and its gradients against a plain loop.

use crate::support::{assert_close, differentiate, mostly_zeros, random};
use poprun_runtime::ndarray::{ArrayD, indices};
use poprun_runtime::*;

#[test]
fn any_geometry_matches_a_plain_loop() {
    for seed in 0..60 {
        let mut draws = random(&[20], seed).into_iter();
        let mut pick = |choices: &[usize]| {
            choices[((draws.next().unwrap() + 1.0) / 2.0 * choices.len() as f32) as usize]
        };
        let (groups, channels, features) = (
            pick(&[1, 1, 2]),
            pick(&[1, 3, 16, 35]),
            pick(&[1, 5, 17, 32]),
        );
        let [kernel, strides, dilations] =
            [[1, 2, 3], [1, 1, 2], [1, 1, 2]].map(|choices| [pick(&choices), pick(&choices)]);
        let pads = [(); 4].map(|()| pick(&[0, 1, 1, 3]));
        let image = random(
            &[
                pick(&[1, 2]),
                groups * channels,
                pick(&[5, 6]),
                pick(&[5, 8]),
            ],
            seed + 100,
        );
        let filter = random(
            &[groups * features, channels, kernel[0], kernel[1]],
            seed + 200,
        );

        let geometry = Geometry {
            groups,
            strides,
            dilations,
            pads,
        };
        check(&image, &filter, geometry);
    }
}

#[test]
fn an_image_that_is_mostly_zeros_matches_it_too() {
    for (groups, channels, stride) in [(1, 48, 1), (2, 20, 2), (1, 7, 1)] {
        let image = mostly_zeros(&[2, groups * channels, 9, 10], 1);
        let filter = random(&[groups * 130, channels, 3, 3], 2);
        let geometry = Geometry {
            groups,
            strides: [stride; 2],
            dilations: [1; 2],
            pads: [1; 4],
        };
        check(&image, &filter, geometry);
    }
}

struct Geometry {
    groups: usize,
    strides: [usize; 2],
    dilations: [usize; 2],
    pads: [usize; 4],
}

fn check(image: &ArrayD<f32>, filter: &ArrayD<f32>, geometry: Geometry) {
    let Geometry {
        groups,
        strides,
        dilations,
        pads,
    } = geometry;
    let (features, channels, kernel) = (
        filter.shape()[0] / groups,
        filter.shape()[1],
        &filter.shape()[2..],
    );
    let ints = |values: &[usize]| values.iter().map(|&value| value as i64).collect::<Vec<_>>();
    let attributes = Attributes::new()
        .with("group", groups as i64)
        .with("strides", ints(&strides))
        .with("dilations", ints(&dilations))
        .with("pads", ints(&pads));
    eprintln!("{:?} {:?} {attributes:?}", image.shape(), filter.shape());
    let got = differentiate(&[image.clone(), filter.clone()], &|builder, x| {
        builder.op("Conv", x, attributes.clone())
    });

    let extent = |axis: usize| {
        let padded = image.shape()[2 + axis] + pads[axis] + pads[2 + axis];
        (padded - (kernel[axis] - 1) * dilations[axis] - 1) / strides[axis] + 1
    };
    let shape = (image.shape()[0], groups * features, extent(0), extent(1));
    let mut output = ArrayD::<f32>::zeros(vec![shape.0, shape.1, shape.2, shape.3]);
    let (mut of_image, mut of_filter) = (
        ArrayD::zeros(image.raw_dim()),
        ArrayD::zeros(filter.raw_dim()),
    );
    for (sample, feature, y, x) in indices(shape) {
        for (channel, row, column) in indices((channels, kernel[0], kernel[1])) {
            let source = |axis: usize, at: usize, tap: usize| {
                (at * strides[axis] + tap * dilations[axis]).wrapping_sub(pads[axis])
            };
            let pixel = [
                sample,
                feature / features * channels + channel,
                source(0, y, row),
                source(1, x, column),
            ];
            let (tap, target) = ([feature, channel, row, column], [sample, feature, y, x]);
            if let Some(value) = image.get(pixel) {
                output[target] += value * filter[tap];
                of_image[pixel] += got.probe[target] * filter[tap];
                of_filter[tap] += got.probe[target] * value;
            }
        }
    }
    assert_close(&got.output, &output, 1e-4);
    assert_close(&got.gradients[0], &of_image, 1e-4);
    assert_close(&got.gradients[1], &of_filter, 1e-4);
}
